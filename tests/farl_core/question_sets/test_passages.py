"""A column that a question may depend on is never dropped in silence, nor a solution shown."""

import json

import pytest

from farl_core import FarlError
from farl_core.question_sets.files import read_question_file

ROW = {"question": "Who won?", "choices": ["Ann", "Bob"], "answer": "B"}
STORY = "Ann and Bob raced to the old oak tree"


@pytest.fixture
def read(tmp_path):
    def save_and_read(*rows, **options):
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_question_file(str(tmp_path / "q.jsonl"), **options)

    return save_and_read


@pytest.mark.parametrize(
    ("name", "cell", "part", "shown"),
    [
        ("story", "x = 3", "story", "x = 3"),
        ("Passage 1", "Short", "Passage 1", "Short"),
        ("context_for_question", "Short", "context_for_question", "Short"),
        ("reasoning_passage", "Short", "reasoning_passage", "Short"),
        ("table", "a,b\n1,2", "table", "a,b\n1,2"),
        ("geschichte", STORY, "geschichte", STORY),
        ("setup", "Bob was faster.", "setup", "Bob was faster."),
        ("source_text", STORY, "source_text", STORY),
        ("patient_note", STORY, "patient_note", STORY),
        ("材料", "安和鲍勃赛跑。", "材料", "安和鲍勃赛跑。"),
        ("facts", ["Ann fell.", "Bob ran on."], "facts", "Ann fell.\nBob ran on."),
        ("extra", {"text": STORY, "solution": "So Bob won it."}, "extra.text", STORY),
        ("extra", [{"text": STORY, "id": 1}], "extra.text", STORY),
    ],
)
def test_a_passage_is_refused_and_both_cures_work(read, caplog, name, cell, part, shown):
    rows = ROW | {name: None}, ROW | {name: cell}
    with pytest.raises(FarlError, match="line 2: the question may need") as refusal:
        read(*rows)
    assert repr({"question": f"{part}+question"}) in str(refusal.value)

    with_it = read(*rows, columns={"question": f"{part}+question"})
    assert [each.text for each in with_it] == ["Who won?", f"{shown}\n\nWho won?"]
    assert not caplog.text
    assert read(*rows, columns={"question": "question"})[1].text == "Who won?"
    assert f"asked without {part!r}" in caplog.text


def test_an_ordinary_files_other_columns_are_left_out(read, caplog):
    prose = ["explanation", "Worked Solution", "cot_content", "rationale", "answerExplanation"]
    prose += ["story_title", "Pre-Revision Question", "Feedback_EV_1", "Question Writer"]
    prose += ["exp", "topic_name", "subfield", "metamap_phrases"]
    other = {
        "passage_id": "p-17",
        "area": "high school government and politics",
        "link": "https://example.org/a/very/long/address?with=many&parts=in&it=1",
        "level": 3,
        "source": "ori_mmlu-logic",
        "has_image": False,
        "context": "N/A",
        "why": "Ann fell over, so the answer is Bob.",
        "formatted": "Q: Who won?",
        "meta": {"year": 2020, "explanation": STORY},
    }
    assert read(ROW | dict.fromkeys(prose, STORY) | other) == read(ROW)
    assert not caplog.text


@pytest.mark.parametrize("name", ["support", "fact1", "notes", "source"])
def test_evidence_or_a_remark_is_left_out_and_named(read, caplog, name):
    assert read(ROW | {name: STORY}) == read(ROW)
    assert repr({"question": f"{name}+question"}) in caplog.text


def test_a_mistyped_part_is_refused(read):
    with pytest.raises(FarlError, match=r"no columns are named 'extra\.txet'"):
        read(ROW | {"extra": {"text": STORY}}, columns={"question": "extra.txet+question"})
