"""Rows as post-training data has them: in memory, as conversations, with worked answers."""

import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core import FarlError
from farl_core.question_sets import QuestionOptions, load_questions, select_sets
from farl_core.question_sets.reader import read_source
from farl_core.question_sets.rows import prompt_in, question_in
from farl_core.questions import Question
from farl_core.reading import is_right

JARS = "A shelf holds 8 jars and a crate holds 39. How many are there?"
STEM, METALS = "Which metal is liquid?", ("tin", "mercury", "lead")
QUIZ = [
    {"question": STEM, "choices": list(METALS), "answer": "B"},
    {"question": "Which has no answer?", "choices": ["x", "y"], "answer": None},
    {"question": STEM, "choices": list(METALS), "answer": "B"},
    {"question": "Which is a fruit?", "choices": ["pear", "kale"], "answer": "A"},
]


def turns(*said):
    return [{"role": role, "content": content} for role, content in said]


def contents(rows, **options):
    return [(each.text, each.choices, each.answer) for each in read_source(rows, **options)]


@pytest.mark.parametrize(
    "make",
    [
        iter,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
        lambda rows: pd.DataFrame(rows, index=[9, 7, 7, 1]).convert_dtypes(),
    ],
)
def test_data_in_memory_reads_as_its_file_does(make, tmp_path, caplog):
    (tmp_path / "q.json").write_text(json.dumps(QUIZ))
    found = load_questions(make(QUIZ))
    assert "1 of 4 rows cannot be graded and are skipped, such as index 1" in caplog.text
    assert found == load_questions(tmp_path / "q.json")
    assert sorted(each.row for each in found) == [0, 2, 3]
    assert len({each.id for each in found}) == 3
    assert all(QUIZ[each.row]["question"] == each.text for each in found)


def test_a_files_rows_count_as_pandas_counts_them(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text('question,answer\n"Two\nlines",Rome\n\n,\nNone given,\nLast,Bonn\n')
    found, frame = read_source(path), pd.read_csv(path)
    assert list(frame.iloc[[each.row for each in found]]["answer"]) == ["Rome", "Bonn"]


def test_questions_keep_their_ids_and_stand_beside_named_sets():
    given = load_questions("chains", "train", limit=3)
    sets = select_sets(QuestionOptions(questions="custom,chains", limit=9), [*given, given[0]])
    own = sorted(sets["custom"].questions, key=lambda each: each.row)
    assert (own[:3], own[3].id, own[3].row) == (given, f"{given[0].id}-2", 3)
    assert sets["chains"].questions == load_questions("chains", limit=9)
    gated = [Question("gpqa_main/0", "Q", ("x", "y"), "A")]
    assert select_sets(QuestionOptions(questions="custom"), gated)["custom"].gated


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["1", "1-2", "1-3", ""]), st.booleans()), min_size=1))
def test_every_gradable_row_keeps_a_row_and_an_id_of_its_own(drawn):
    rows = [{"id": name, "question": "Q", "answer": "Rome" * ok} for name, ok in drawn]
    rows += [{"question": "Q", "answer": "Rome"}] * len(rows)
    found = read_source(rows)
    assert [each.row for each in found] == [at for at, row in enumerate(rows) if row["answer"]]
    assert len({each.id for each in found}) == len(found)


@pytest.mark.parametrize(
    "row",
    [
        {"question": JARS, "answer": "Add 8 and 39.\n#### 47"},
        {"problem": JARS, "solution": "Add them.\nThen $8+39=\\boxed{47}$."},
        {"problem": JARS, "solution": "8 + 39 is \\boxed{47}", "answer": 47},
        {"question": JARS, "answer": "47", "label": 47},
        {"question": JARS, "answer": ["47"]},
        {"question": JARS, "answer": "['47']"},
        {"prompt": turns(("user", JARS)), "answer": "The answer is 47."},
        {"prompt": repr(turns(("user", JARS))), "ground_truth": "47"},
        {"prompt": turns(("user", JARS)), "reward_model": {"ground_truth": "47", "style": "rule"}},
        {"prompt": JARS, "solution": "47", "extra": {"truth": "47"}},
        {"problem": JARS, "solution": "<think>Is it \\boxed{46}?</think>The answer is 47."},
        {"problem": JARS, "solution": "So $\\boxed 47$."},
        {"prompt": turns(("user", [{"type": "text", "text": JARS}])), "answer": "47"},
        {"messages": turns(("user", JARS), ("assistant", "Add them.\n#### 47"))},
    ],
)
def test_worked_answers_and_conversations(row):
    assert contents([row]) == [(JARS, (), "47")]
    assert is_right("The correct answer is: 47", read_source([row])[0])


@pytest.mark.parametrize("answer", ["[0, 1]", "[3]", "July 4, 1776.", "Answer to Job", "x", "C#"])
def test_a_plain_answer_stays_as_written(answer):
    rows = [{"question": "Q", "answer": each} for each in (answer, "Rome", "Bonn")]
    assert read_source(rows)[0].answer == answer


@pytest.mark.parametrize(
    "answer", [None, float("nan"), ["a", "b"], "9, " * 80, "One.\nTwo.", "Add them up to get 47."]
)
def test_an_ungradable_answer_costs_its_row_unless_most_are(answer):
    good, bad = {"prompt": JARS, "answer": "47"}, {"prompt": "Q", "answer": answer}
    assert [each.row for each in read_source([bad, good, good])] == [1, 2]
    assert question_in(bad, "answer") is None
    with pytest.raises(FarlError, match=r"(?s)2 of 3 rows cannot be graded.*data\.map"):
        read_source([bad, good, bad])


def test_a_stray_index_does_not_settle_where_indexes_start():
    rows = [{"question": "Q", "choices": list("wxyz"), "answer": at} for at in (1, 2, 3, 0, 4)]
    with pytest.raises(FarlError, match="ambiguous"):
        read_source(rows)
    assert "".join(each.answer for each in read_source(rows + [rows[3]] * 2)) == "BCDAAA"


PHRASES = st.text("ab 1,?", min_size=1, max_size=9).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(
    PHRASES,
    st.lists(PHRASES, min_size=2, max_size=6),
    st.sampled_from(["\n({}) ", "\n{}. ", "\n{}\uff0e", "\n{}、", "\n{}) ", " ({}) "]),
    st.sampled_from(["", "\nOptions:"]),
    st.sampled_from(["B", "(B)", "\\boxed{B}"]),
)
def test_options_in_the_question_come_back_as_choices(stem, options, label, heading, answer):
    listed = "".join(label.format(at) + text for at, text in zip("ABCDEF", options, strict=False))
    row = {"question": stem + heading + listed, "answer": answer}
    assert contents([row]) == [(stem, tuple(options), "B")]


def test_a_questions_parts_are_no_options_and_free_form_can_be_asked_for():
    parts = {"question": "Find\n(a) the sum,\n(b) the product.", "answer": "5, 6"}
    assert contents([parts]) == [(parts["question"], (), "5, 6")]
    row = {"question": "Pick.\n(A) tin\n(B) lead", "answer": "lead"}
    (split,), (whole,) = read_source([row]), read_source([row], answer_format="free-form")
    assert (split.answer, whole.answer, split.id) == ("B", "lead", whole.id)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": turns(("user", [{"type": "image"}, {"type": "text", "text": JARS}]))}, "image"),
        ({"prompt": "Pick.\n(A) tin\n(B) lead", "answer": 1}, "may number an option"),
        ({"prompt": JARS, "answer": "$x=\\boxed{2}$ or $x=\\boxed{3}$"}, "no final answer"),
    ],
)
def test_a_row_that_would_be_asked_or_graded_in_part_is_skipped(row, cause, caplog):
    good = {"prompt": JARS, "answer": "47"}
    assert [each.row for each in read_source([good | row, good])] == [1]
    assert cause in caplog.text


def test_all_of_the_above_stays_last():
    rows = [
        {"question": f"Q{n}", "answer": right, "distractors": [wrong, "tin", "lead"]}
        for n in range(9)
        for right, wrong in [("All of the above", "zinc"), ("zinc", "None of the above")]
    ]
    for each in read_source(rows):
        assert each.choices[-1].endswith("of the above")
        assert each.choice(each.answer) == rows[each.row]["answer"]


def test_advice_names_a_passage_and_never_the_solution(caplog):
    rows = [{"Body": "Ann has 8.", "Question": "How many?", "Equation": "( 8.0 )", "Answer": 8}] * 2
    with pytest.raises(FarlError, match=r"'Body\+Question'") as refusal:
        read_source(rows)
    assert "Equation" not in str(refusal.value)
    assert contents(rows, columns="question=Body+Question")[0][0] == "Ann has 8.\n\nHow many?"
    assert caplog.text.count("asked without ['Equation']") == 1


def test_nested_parts_can_be_mapped_and_a_dropped_system_message_is_named(caplog):
    row = {"prompt": turns(("system", "Be brief."), ("user", JARS)), "reward": {"truth": "47"}}
    assert contents([row], columns={"answer": "reward.truth"}) == [(JARS, (), "47")]
    assert "messages before the user's last" in caplog.text


def test_a_clean_table_gives_no_warning(caplog):
    read_source([QUIZ[0] | {"id": 1, "note": None}])
    assert not caplog.text


@pytest.mark.parametrize("answer", ["mercury", "B", "(B) mercury"])
def test_a_trainers_row_with_options_in_its_prompt(answer):
    asked = f"{STEM}\nA. tin\nB. mercury\nC. lead\nReply with a letter."
    row = {"prompt": turns(("system", "Be brief."), ("user", asked)), "gold": answer}
    question = question_in(row, "gold")
    assert (question.text, question.choices) == (f"{STEM}\n\nReply with a letter.", METALS)
    assert is_right("The correct answer is (B) mercury", question)
    assert (prompt_in(row).id, prompt_in(row).text) == (question.id, f"Be brief.\n\n{asked}")


def test_a_trainers_number_from_pandas_is_whole():
    assert question_in({"prompt": JARS, "gold": 47.0}, "gold").answer == "47"


@pytest.mark.parametrize("key", ["047", "47 (jars)", "$47$", "Add them.\n#### 47 jars"])
def test_a_right_reply_matches_a_key_as_datasets_write_it(key):
    row = {"prompt": JARS, "answer": key}
    for question in (*read_source([row]), question_in(row, "answer")):
        assert is_right("The correct answer is: 47", question)
        assert not is_right("The correct answer is: 48", question)
