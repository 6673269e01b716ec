"""An lm-eval task as a source of questions, named `task:NAME` or `task:FILE.yaml`.

Its rows are read as a file's are, and then checked against the task's own prompt and target.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize

from farl_core.question_sets.files.columns import columns_option
from farl_core.question_sets.files.records import BadInputError, quote
from farl_core.question_sets.hub import mirrored
from farl_core.questions import Question

TASK_PREFIX = "task:"
_SPLIT_KEYS = {"test": "test_split", "validation": "validation_split", "train": "training_split"}
_FOR_EXAMPLES = ("training_split", "validation_split", "fewshot_split", "fewshot_config")
# A shorter cell, such as a label, may stand in a prompt by chance.
_SHORTEST_PASSAGE = 20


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


def check_against_task(task: Any, questions: Sequence[Question], question_is_mapped: bool) -> None:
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
        if not question_is_mapped and (column := _dropped_column(task, doc, question)):
            raise BadInputError(
                f"the task's prompt also shows {quote(column)}. Name all the columns of the "
                f"question, as in {columns_option(question=f'{column}+question')}.",
                place,
            )


def _has_target(task: Any, doc: dict[str, Any], question: Question) -> bool:
    """A target is a choice's position, or else its text or letter."""
    target = task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = dict(enumerate(task.doc_to_choice(doc))).get(target)
    is_letter = str(target).strip(" ().").upper() == question.answer
    return is_letter or _folded(target) == _folded(question.choice(question.answer))


def _dropped_column(task: Any, doc: dict[str, Any], question: Question) -> str | None:
    prompt = _folded(task.doc_to_text(doc))
    shown = _folded(" ".join((question.text, *question.choices)))
    for name, cell in doc.items():
        for text in map(_folded, _strings(cell)):
            # A choice may have lost its letter, and a column may hold the whole prompt, ready made.
            is_part = text[len("(A) ") :] in shown or _folded(question.text) in text
            if len(text) >= _SHORTEST_PASSAGE and text in prompt and not is_part:
                return name
    return None


def _strings(cell: object) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | dict):
        for each in cell.values() if isinstance(cell, dict) else cell:
            yield from _strings(each)


def _folded(value: object) -> str:
    return " ".join(normalize("NFC", str(value)).casefold().split())
