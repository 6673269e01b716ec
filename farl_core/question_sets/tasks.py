"""An lm-eval task as rows, made from its own prompt, choices and target."""

import random
import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from farl_core.question_sets.cells import BadInputError
from farl_core.question_sets.hub import mirrored
from farl_core.question_sets.rows import split_options

_SPLIT_KEYS = {"test": "test_split", "validation": "validation_split", "train": "training_split"}
_FOR_EXAMPLES = ("training_split", "validation_split", "fewshot_split", "fewshot_config")
# The words that only set up a completion, which FARL's own prompt replaces.
_FRAME = re.compile(
    r"\A(?:Question|Q|Problem):\s*|\s(?:Answer|A|Solution):(?: Let's think step by step\.)?\s*\Z"
    r"|\AThe following are multiple choice questions \(with answers\) about [^.]*\."
    r"(?: Think step by step and then finish your answer with .*)?"
)


def task_rows(name: str, split: str | None) -> list[dict[str, Any]]:
    state = random.getstate()
    random.seed(0)  # Some tasks shuffle their choices, and a question must stay the same.
    try:
        task = _load(name, split)
        rows = [_row(task, doc) for doc in task.task_docs]
    except BadInputError:
        raise
    except Exception as error:  # It runs the task's own code.
        raise BadInputError(f"lm-eval could not load it: {error!r}") from error
    finally:
        random.setstate(state)
    # A task that scores each choice apart may always keep the right one in one place.
    fixed = isinstance(task.config.doc_to_target, int) or len(rows) >= 10
    if fixed and len({str(row["answer"]) for row in rows}) == 1:
        if task.config.process_results or not all(row["choices"] for row in rows):
            raise BadInputError("all its targets are the same, so they are not its answers.")
        for row in rows:
            row["answer"] = row["choices"].pop(ascii_uppercase.index(row["answer"][0]))
            row["distractors"] = row.pop("choices")
    return rows


def _load(name: str, split: str | None) -> Any:
    from lm_eval.api.task import ConfigurableTask  # Slow to import, and no other source needs it.
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    if not (file := Path(name).expanduser()).is_file():
        entry = None if name.endswith(".yaml") else TaskManager().task_index.get(name)
        if not (entry and entry.yaml_path):
            raise BadInputError("this is neither a YAML file nor a task in `lm_eval ls tasks`.")
        file = entry.yaml_path
    config = dict(load_yaml(file))
    if "class" in config or "group" in config:
        raise BadInputError("it is a group or a Python task. Name one task with a dataset.")
    own = config.get("test_split") or config.get("validation_split")
    config["test_split"] = (config.get(_SPLIT_KEYS.get(split, "")) or split) if split else own
    config |= dict.fromkeys(_FOR_EXAMPLES) | {"num_fewshot": 0}
    if (path := config.get("dataset_path")) and (local := mirrored(path)):
        config["dataset_path"] = str(local)
    task = ConfigurableTask(config=config)
    if task.multiple_input or "loglikelihood" in task.config.output_type:
        raise BadInputError("it scores a text's likelihood, and asks no question. Choose another.")
    return task


def _row(task: Any, doc: dict[str, Any]) -> dict[str, Any]:
    parts = (task.resolve_field(doc, task.config.description) or "", task.doc_to_text(doc))
    text = "\n\n".join(filter(None, (_FRAME.sub("", str(part).strip()).strip() for part in parts)))
    answer, choices = task.doc_to_target(doc), []
    if task.config.doc_to_choice is not None:
        choices = [str(choice).strip() for choice in task.doc_to_choice(doc)]
        letters = dict(zip(choices, ascii_uppercase, strict=False))
        answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
        if isinstance(answer, int):  # A target is a choice's position, or else its text.
            answer = dict(enumerate(ascii_uppercase[: len(choices)])).get(answer)
        else:
            answer = letters.get(str(answer).strip())
        stem, shown = split_options(text)
        are_labels = all(choice.strip("().").upper() == letters.get(choice) for choice in choices)
        if are_labels or list(shown) == choices:
            text, choices = stem, list(shown)
        answer = answer and f"{answer})"  # A bare letter could also be a choice's text.
    return {"id": doc.get("id"), "question": text, "choices": choices, "answer": answer}
