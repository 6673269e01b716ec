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
    source, state = task(*rows, more="process_docs: !function shuffling.docs"), random.getstate()
    first = load_questions(source)
    assert random.getstate() == state
    random.random()
    assert load_questions(source) == first
    assert {each.choice(each.answer) for each in first} == {"pear"}
    assert len({each.answer for each in first}) > 1


def test_a_passage_in_the_prompt_is_never_dropped(task):
    story = "A grocer sells these three."
    source = task(ROW | {"story": story}, doc_to_text="{{story}} {{question}}")
    with pytest.raises(FarlError, match="prompt also shows 'story'"):
        load_questions(source)
    (question,) = load_questions(source, columns={"question": "story+question"})
    assert question.text.startswith(story)


@pytest.mark.parametrize(
    ("cell", "template", "part", "shown"),
    [
        ("x = 3", "{{story}}", "story", "x = 3"),
        (7, "Take {{story + 1}}.", "story", "7"),
        ("A long story, cut", "{{story[:12] | upper}}", "story", "A long story, cut"),
        (["One.", "Two."], "{{story | join(' ')}}", "story", "One.\nTwo."),
        (
            {"lines": ["One.", "Two."], "why": "Pear."},
            "{{story.lines}}",
            "story.lines",
            "One.\nTwo.",
        ),
    ],
)
def test_a_short_or_nested_passage_is_noticed_and_the_cure_works(task, cell, template, part, shown):
    source = task(ROW | {"story": cell}, doc_to_text=template + " {{question}}")
    with pytest.raises(FarlError, match=f"'question': '{part}[+]question'"):
        load_questions(source)
    (question,) = load_questions(source, columns={"question": f"{part}+question"})
    assert question.text == f"{shown}\n\n{ROW['question']}"


def test_what_stands_in_a_prompt_by_chance_or_as_its_subject_is_no_passage(task):
    row = ROW | {"kind": "Quiz", "subject": "botany", "context": "Never shown."}
    (question,) = load_questions(task(row, doc_to_text="Quiz on {{subject}}: {{question}}"))
    assert question.text == ROW["question"]


def test_a_lettered_choice_is_no_passage(task):
    choices = tuple(f"a long way of saying {each}" for each in ROW["choices"])
    row = ROW | {"choices": [f"({at}) {each}" for at, each in zip("ABC", choices, strict=True)]}
    (question,) = load_questions(task(row, doc_to_text="{{question}} {{choices}}"))
    assert question.choices == choices


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"question": "Capital of Peru?", "answer": "Lima"}, {}, "only a multiple-choice task"),
        (
            ROW | {"gold": 2},
            {"doc_to_target": "gold", "doc_to_choice": "choices"},
            "target gives 2",
        ),
        (ROW, {"test_split": "dev"}, "could not load its split 'dev'"),
        (ROW, {"group": "all"}, "a group or a Python task"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(task, row, keys, message):
    with pytest.raises(FarlError, match=message):
        load_questions(task(row, **keys))


def test_an_unknown_task_is_refused():
    with pytest.raises(FarlError, match="neither one of lm-eval's tasks nor a file"):
        load_questions("task:absent.yaml")
