"""An lm-eval task as a source of questions, named `task:NAME` or `task:FILE.yaml`.

Its rows are read as a file's are, and then checked against the task's own prompt and target.
"""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize

from farl_core.question_sets.files.columns import columns_option
from farl_core.question_sets.files.passages import is_label, parts_of
from farl_core.question_sets.files.records import BadInputError, quote
from farl_core.question_sets.hub import mirrored
from farl_core.questions import Question

TASK_PREFIX = "task:"
_SPLIT_KEYS = {"test": "test_split", "validation": "validation_split", "train": "training_split"}
_FOR_EXAMPLES = ("training_split", "validation_split", "fewshot_split", "fewshot_config")
_MARK = "farlmark"


def load_task(name: str, split: str | None) -> Any:
    """The task, with the rows of its own split or of `split` as its `task_docs`."""
    from lm_eval.api.task import ConfigurableTask  # Slow to import, and no other source needs it.

    config = _config(name)
    if "class" in config or "group" in config:
        raise BadInputError("it is a group or a Python task. Name one task with a dataset.")
    own = config.get("test_split") or config.get("validation_split")
    config["test_split"] = (config.get(_SPLIT_KEYS.get(split, "")) or split) if split else own
    config |= dict.fromkeys(_FOR_EXAMPLES) | {"num_fewshot": 0}
    if (path := config.get("dataset_path")) and (local := mirrored(path)):
        config["dataset_path"] = str(local)
    try:
        with _fixed_draws():
            return ConfigurableTask(config=config)
    except Exception as error:  # It runs the task's own code.
        raise BadInputError(
            f"lm-eval could not load its split {config['test_split']!r}: {error!r}"
        ) from error


def _config(name: str) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    file = Path(name).expanduser()
    if not file.is_file():
        entry = None if name.endswith(".yaml") else TaskManager().task_index.get(name)
        if not (entry and entry.yaml_path):
            raise BadInputError(
                "this is neither one of lm-eval's tasks nor a file. `lm_eval ls tasks` lists "
                f"those. Name your own by its file, as {TASK_PREFIX}FILE.yaml."
            )
        file = entry.yaml_path
    try:
        return dict(load_yaml(file))
    except Exception as error:  # It imports the task's own code.
        raise BadInputError(f"lm-eval could not read its YAML: {error}") from error


@contextmanager
def _fixed_draws() -> Iterator[None]:
    """Some tasks shuffle their choices, and a question must be the same each time it is loaded."""
    state = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(state)


def check_against_task(task: Any, questions: Sequence[Question]) -> None:
    for at, (doc, question) in enumerate(zip(task.task_docs, questions, strict=True)):
        place = f"row {at + 1} (index {at})"
        if question.is_free_form:
            raise BadInputError(
                "no choices were found in its rows, and only a multiple-choice task fits. If it "
                f"is one, name its choices with {columns_option(choices='NAME+NAME+...')}."
            )
        if not _has_target(task, doc, question):
            raise BadInputError(
                f"its columns give the answer {quote(question.label(question.answer))}, and the "
                f"task's doc_to_target gives {quote(task.doc_to_target(doc))}. Name the task's "
                f"own columns with {columns_option(choices='NAME', answer='NAME')}.",
                place,
            )


def _has_target(task: Any, doc: dict[str, Any], question: Question) -> bool:
    """A target is a choice's position, or else its text or letter."""
    target = task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = dict(enumerate(task.doc_to_choice(doc))).get(target)
    is_letter = str(target).strip(" ().").upper() == question.answer
    return is_letter or _folded(target) == _folded(question.choice(question.answer))


def passages_in_prompt(
    task: Any, questions: Sequence[Question], unused: Collection[str]
) -> Iterator[list[str]]:
    """For each row, the unused columns that the task's prompt shows and the question lacks."""
    for doc, question in zip(task.task_docs, questions, strict=True):
        lacking = {
            (column, part): None
            for column in doc
            if column in unused
            for part, value in parts_of(column, doc[column])
            if not is_label(part) and not _is_in(question, value)
        }
        yield [part for column, part in lacking if _shows(task, doc, column, part)]


def _is_in(question: Question, value: object) -> bool:
    """A choice may have lost its letter, and a column may hold the whole prompt, ready made."""
    text, asked = _folded(value), _folded(question.text)
    choices = map(_folded, question.choices)
    is_choice = any(text.endswith(each) and len(text) <= len(f"(A) {each}") for each in choices)
    return is_choice or asked in text or (" " in text and text in asked)


def _shows(task: Any, doc: dict[str, Any], column: str, part: str) -> bool:
    """Whether a mark in its place reaches the prompt. A short text could stand there by chance."""

    def marked(name: str, cell: object) -> object:
        if isinstance(cell, dict):
            return {key: marked(f"{name}.{key}", each) for key, each in cell.items()}
        if isinstance(cell, list):
            return [marked(name, each) for each in cell]
        return _MARK if name == part else cell

    try:
        return _MARK in _folded(task.doc_to_text(doc | {column: marked(column, doc[column])}))
    except Exception:  # The task's own code computes something from it.
        return True


def _folded(value: object) -> str:
    return " ".join(normalize("NFC", str(value)).casefold().split())
