"""lm-eval's tasks as sources of questions."""

import json
import random
from pathlib import Path

import lm_eval
import pytest
import yaml

from farl_core import FarlError
from farl_core.question_sets import QuestionOptions, load_questions, select_sets

STOCK = Path(lm_eval.__file__).parent / "tasks"
ROW = {"question": "Which is a fruit?", "choices": ["kale", "pear", "leek"], "answer": "B"}


@pytest.fixture
def task(tmp_path):
    """Writes a task on these rows, and gives its name as a source."""

    def write(*rows, more="", **keys):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = {
            "task": "mine",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        }
        if "include" not in keys:
            config |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config | keys) + more)
        return f"task:{tmp_path / 'mine.yaml'}"

    return write


def contents(questions):
    return sorted((each.text, each.choices, each.answer) for each in questions)


@pytest.mark.usefixtures("real_data")
def test_stock_tasks_give_the_questions_of_the_named_sets():
    anatomy = [each for each in load_questions("health") if "/anatomy/" in each.id]
    (found,) = select_sets(QuestionOptions(questions="task:mmlu_anatomy")).values()
    assert contents(found.questions) == contents(anatomy)
    arc = load_questions(f"task:{STOCK / 'arc' / 'arc_challenge.yaml'}", "validation")
    assert contents(arc) == contents(load_questions("arc_challenge", "validation"))


def test_mmlu_pro_keeps_the_rows_that_its_task_keeps(task):
    row = {"question_id": 1, "question": "Q?", "options": ["x", "y", *["N/A"] * 8]}
    row |= {"answer": "B", "answer_index": 1, "cot_content": "", "category": "biology"}
    stock = str(STOCK / "mmlu_pro" / "mmlu_pro_biology.yaml")
    source = task(row, row | {"question": "Other?", "category": "law"}, include=stock)
    assert contents(load_questions(source)) == [("Q?", ("x", "y"), "B")]


def test_a_task_that_shuffles_gives_the_same_each_time(task, tmp_path):
    (tmp_path / "shuffling.py").write_text(
        "import random\n"
        "def docs(rows):\n"
        "    shuffled = lambda row: {'choices': random.sample(row['choices'], 3)}\n"
        "    return rows.map(shuffled, load_from_cache_file=False)\n"
    )
    rows = [ROW | {"question": f"Which, {n}?", "answer": "pear"} for n in range(9)]
    source, state = (
        task(*rows, doc_to_choice="choices", more="process_docs: !function shuffling.docs"),
        random.getstate(),
    )
    first = load_questions(source)
    assert random.getstate() == state
    random.random()
    assert load_questions(source) == first
    assert {each.choice(each.answer) for each in first} == {"pear"}
    assert len({each.answer for each in first}) > 1


def test_the_tasks_own_instruction_passage_choices_and_target_are_used(task):
    row = ROW | {"story": "A grocer sells these.", "wrong": 2, "others": ["fig", "plum", "oak"]}
    source = task(
        row,
        description="Think like a botanist.",
        doc_to_text="{{story}} Which option is FALSE for: {{question}}\nAnswer:",
        doc_to_choice="others",
        doc_to_target="wrong",
    )
    text = "Think like a botanist.\n\nA grocer sells these. Which option is FALSE for: "
    assert contents(load_questions(source)) == [
        (text + ROW["question"], ("fig", "plum", "oak"), "C")
    ]


@pytest.mark.parametrize("labels", [["A", "B", "C"], ["(A)", "(B)", "(C)"], "choices"])
def test_options_in_the_prompt_are_shown_once(task, labels):
    shown = "Q: {{question}}\n(A) {{choices[0]}}\n(B) {{choices[1]}}\n(C) {{choices[2]}}\nA:"
    source = task(ROW | {"at": 1}, doc_to_text=shown, doc_to_choice=labels, doc_to_target="at")
    assert contents(load_questions(source)) == [(ROW["question"], ("kale", "pear", "leek"), "B")]


def test_choices_that_look_like_letters_are_not_ambiguous(task):
    row = {"question": "Which blood group?", "groups": ["B", "O", "A"], "answer": "A"}
    (question,) = load_questions(task(row, doc_to_choice="groups"))
    assert (question.choices, question.answer) == (("B", "O", "A"), "C")


def test_a_right_choice_that_is_always_last_is_shuffled(task):
    rows = [{"question": f"Which, {n}?", "all": ["kale", "leek", "pear"]} for n in range(9)]
    found = load_questions(task(*rows, doc_to_choice="all", doc_to_target=2))
    assert {each.choice(each.answer) for each in found} == {"pear"}
    assert len({each.answer for each in found}) == 3


def test_a_placeholder_target_beside_the_tasks_own_scoring_is_refused(task):
    row = {"question": "Q?", "mc2_targets": {"choices": ["x", "y", "z"], "labels": [1, 1, 0]}}
    stock = str(STOCK / "truthfulqa" / "truthfulqa_mc2.yaml")
    with pytest.raises(FarlError, match="targets are the same"):
        load_questions(task(row, include=stock, dataset_name=None, test_split="test"))


def test_a_worked_target_gives_its_final_answer(task):
    row = {"question": "What is 8 times 9?", "answer": "It is 8 * 9.\n#### 72"}
    source = task(row, doc_to_text="Question: {{question}}\nAnswer:")
    assert contents(load_questions(source)) == [(row["question"], (), "72")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"doc_to_choice": ["A", "B", "C"]}, "no choices were found"),
        ({"output_type": "loglikelihood"}, "asks no question"),
        ({"doc_to_target": 0}, "targets are the same"),
        ({"test_split": "dev"}, "could not load it.*dev"),
        ({"group": "all"}, "a group or a Python task"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(task, keys, message):
    with pytest.raises(FarlError, match=message):
        load_questions(task(ROW, **keys))


def test_an_unknown_task_is_refused():
    with pytest.raises(FarlError, match="neither a YAML file nor a task"):
        load_questions("task:absent.yaml")
