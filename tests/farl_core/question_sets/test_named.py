import re
from collections import Counter

import datasets
import pytest

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_core.question_sets.named import MMLU_GROUPS

SIZES = {
    "mathlogic": 1353,
    "scieng": 1088,
    "computing": 412,
    "lifesci": 1249,
    "health": 2133,
    "businessecon": 1461,
    "society": 3953,
    "humanities": 1610,
    "arc_easy": 2376,
    "arc_challenge": 1172,
}


@pytest.mark.usefixtures("real_data")
class TestRealData:
    def test_sets_have_the_papers_sizes_and_unique_ids(self):
        sets = {name: load_questions(name) for name in SIZES}
        assert {name: len(questions) for name, questions in sets.items()} == SIZES
        assert len({each.id for questions in sets.values() for each in questions}) == sum(
            SIZES.values()
        )
        assert len(load_questions("mathlogic", "validation")) == 147

    def test_a_limit_samples_every_subject(self):
        subjects = {each.id.split("/")[1] for each in load_questions("mathlogic", limit=100)}
        assert subjects == set(MMLU_GROUPS["mathlogic"].split())

    def test_arc_is_lettered_by_position(self):
        questions = load_questions("arc_easy")
        assert Counter(len(each.choices) for each in questions) == {4: 2365, 3: 7, 5: 4}
        assert {each.answer for each in questions} == set("ABCDE")
        assert all(each.answer in each.letters for each in questions)


def test_gpqa_choices_are_shuffled_the_same_way_each_time(tmp_path, monkeypatch):
    folder = tmp_path / "Idavidrein" / "gpqa"
    folder.mkdir(parents=True)
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    (folder / "gpqa_main.csv").write_text(
        header + "".join(f"Made up {n}?,right ,x,y,z\n" for n in range(40))
    )
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: gpqa_main\n  data_files: gpqa_main.csv\n---\n"
    )
    monkeypatch.setenv("FARL_DATA_DIR", str(tmp_path))

    questions = load_questions("gpqa")
    assert questions == load_questions("gpqa")
    assert {each.choice(each.answer) for each in questions} == {"right"}
    assert {each.answer for each in questions} == set("ABCD")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            datasets.exceptions.DatasetNotFoundError("It is a gated dataset"),
            "is gated: accept.*hf auth login",
        ),
        (ConnectionError("Couldn't reach the Hub"), "Check the network, or set FARL_DATA_DIR"),
    ],
)
def test_a_hub_failure_names_its_cure(monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.delenv("FARL_DATA_DIR", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(FarlError, match=message):
        load_questions("gpqa")


def test_an_unknown_set_lists_the_known_ones():
    with pytest.raises(FarlError, match=r"Unknown question set 'maths'.*mathlogic"):
        load_questions("maths")


@pytest.mark.parametrize("given", [{"columns": {"question": "prompt"}}, {"answer_format": "text"}])
def test_a_named_set_refuses_what_describes_a_file(given):
    with pytest.raises(FarlError, match="describe a file, and 'chains' is a named set"):
        load_questions("chains", **given)


def test_chains_are_right_and_their_splits_are_apart():
    splits = [load_questions("chains", split) for split in ("train", "validation", "test")]
    questions = [each for split in splits for each in split]
    assert len({each.text for each in questions}) == len(questions)
    for each in questions:
        total = sum(map(int, re.findall(r"[+-]?\d", each.text.removesuffix("mod 10?"))))
        assert each.choice(each.answer) == str(total % 10)
        assert len(set(each.choices)) == 4
