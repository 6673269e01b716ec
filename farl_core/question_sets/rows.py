"""From one row to a question. The trainer's rows come here one at a time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeAlias

from farl_core.question_sets.answers import Draft, final_answer, letter_named
from farl_core.question_sets.cells import (
    BadInputError,
    UngradableError,
    as_collection,
    as_text,
    quote,
)
from farl_core.question_sets.columns import Layout, fold
from farl_core.questions import PROMPT_ID_PREFIX, Question
from farl_core.seeding import derive_seed

_MMLU_PRO_WIDTH, _MMLU_PRO_PADDING = 10, "N/A"
_LETTERED = re.compile(r"\(?(?P<letter>[A-Za-z])(?:\) ?|[.:] )(?P<text>\S.*)", re.DOTALL)
# Each way to label options, as the labels from A to Z.
_OPTION_LABELS = [
    [form.format(letter) for letter in letters]
    for letters in (ascii_uppercase, ascii_lowercase)
    for form in ("\n({})", "\n{}.", "\n{})", "\n{}: ", "\n{}\uff0e", "\n{}、", " ({}) ", " {}) ")
]
_OPTIONS_HEADING = re.compile(r"(?i)(?<![^\n.?!]) ?(?:options|(?:answer )?choices):\Z")
Row: TypeAlias = Mapping[str, Any]


def prompt_in(row: Row) -> Question:
    """All the text of a trainer's `prompt`, without an answer, for the training record."""
    prompt = row["prompt"]
    text = prompt if isinstance(prompt, str) else "\n\n".join(map(_content, prompt))
    question = Question("", text.strip(), (), "")
    return replace(question, id=PROMPT_ID_PREFIX + question.digest)


def question_in(row: Row, answer_column: str) -> Question | None:
    """A trainer's row as a question, or None if it has no answer that can be graded."""
    cell = row[answer_column]
    with suppress(BadInputError):
        answer = _answer(cell).removesuffix(".0" if isinstance(cell, float) else "")
        return as_asked(Question(prompt_in(row).id, _request(row["prompt"]), (), answer))
    return None


def as_asked(question: Question, find_options: bool = True) -> Question:
    """The question with its final answer, and with any options that its text lists as choices."""
    if question.choices:
        if question.answer not in question.letters:
            raise UngradableError(f"the answer {quote(question.answer)} is no choice's letter.")
        return question
    answer = final_answer(question.answer)
    stem, options = split_options(question.text) if find_options else ("", ())
    if letter := options and letter_named(options, answer):
        return replace(question, text=stem, choices=options, answer=letter, misleading=())
    could_be_index = options and answer in map(str, range(len(options) + 1))
    if could_be_index and re.search(r"\n\(?B", question.text):  # Not the parts (a) and (b).
        raise UngradableError(f"the answer {answer} may number an option. Give its letter or text.")
    if answer in question.misleading:
        raise UngradableError(f"the misleading answer {quote(answer)} is the right one.")
    return question if answer == question.answer else replace(question, answer=answer)


def split_options(text: str) -> tuple[str, tuple[str, ...]]:
    """The text without its last run of options such as `(A) tin`, and those options."""
    for labels in _OPTION_LABELS:
        stem, found, rest = text.rpartition(labels[0])
        options = []
        for label in labels[1:] if found else ():
            option, found, after = rest.partition(label)
            if not found:
                break
            options.append(option.strip())
            rest = after
        if options and all(options):
            # An instruction may follow the last option, unless options run over several lines.
            last, _, after = rest.partition("\n\n" if "\n" in "".join(options) else "\n")
            parts = _OPTIONS_HEADING.sub("", stem.strip()).strip(), after.strip()
            return "\n\n".join(filter(None, parts)), tuple(_unpadded([*options, last.strip()]))
    return text, ()


def read_draft(row: Row, layout: Layout, at: int) -> Draft:
    turns = conversation_in(row.get(layout["question"][-1]))
    if not all(part.get("text") is not None for turn in turns for part in _parts(turn)):
        raise UngradableError("a message holds an image or a sound, and FARL asks in text alone.")
    text = "\n\n".join(filter(None, (_request(row.get(name)) for name in layout["question"])))
    answers = [_answer(row.get(name)) for name in layout["answer"]]
    if not text or not any(answers):
        raise UngradableError(f"the {'answer' if text else 'question'} is empty.")
    choices, labels = _choices(row, layout) if layout["choices"] else ([], [])
    if incorrect := _several(row, layout["incorrect"]):
        seed = derive_seed("choices", text, *sorted([answers[0], *incorrect]))
        choices = sorted([answers[0], *incorrect], key=lambda choice: derive_seed(seed, choice))
    if "" in choices:
        raise UngradableError(
            f"choice {choices.index('') + 1} of {len(choices)} is empty. (pandas empties cells "
            "such as None and NA unless it has keep_default_na=False.)"
        )
    if (layout["choices"] or layout["incorrect"]) and not 2 <= len(choices) <= len(ascii_uppercase):
        raise UngradableError(f"a question needs 2 to 26 choices, not {len(choices)}.")
    if choices and answers[0] not in choices and re.search(r"\\boxed|####", answers[0]):
        answers[0] = final_answer(answers[0])
    name, paraphrase = (_text(row, layout[role]) for role in ("id", "paraphrase"))
    misleading = tuple(_several(row, layout["misleading"]))
    question = Question(name, text, tuple(choices), answers[0], misleading, paraphrase or None, at)
    return Draft(question, labels, answers)


def conversation_in(cell: object) -> list[Row]:
    items = None if isinstance(cell, str) and not cell.startswith("[{") else as_collection(cell)
    return [each for each in items or () if isinstance(each, dict) and "role" in each]


def _parts(message: Row) -> list[Row]:
    content = message.get("content")
    return [{"text": content or ""}] if isinstance(content, str | None) else list(content)


def _content(message: Row) -> str:
    return "\n".join(part.get("text") or "" for part in _parts(message))


def _request(cell: object) -> str:
    """A text, a line for each text in a list, or what the user says last in a conversation."""
    if turns := conversation_in(cell):
        return as_text(next((_content(t) for t in reversed(turns) if t["role"] == "user"), ""))
    return "\n".join(filter(None, map(as_text, cell))) if isinstance(cell, list) else as_text(cell)


def _answer(cell: object) -> str:
    """A value, the one in a list of one, or the assistant's reply that ends a conversation."""
    if turns := conversation_in(cell):
        return as_text(_content(turns[-1])) if turns[-1]["role"] == "assistant" else ""
    # Other text in brackets is an answer as it stands, such as the interval [0, 1].
    is_plain = isinstance(cell, str) and not cell.startswith(("['", '["'))
    items = None if is_plain else as_collection(cell)
    return as_text(items[0] if isinstance(items, list) and len(items) == 1 else items or cell)


def _text(row: Row, names: list[str]) -> str:
    return as_text(row.get(names[0])) if names else ""


def _several(row: Row, names: list[str]) -> list[str]:
    """The texts in a series of columns, or in one column that holds a list or a single text."""
    cells = [row.get(name) for name in names]
    if len(cells) == 1 and not (name := names[0].rstrip())[-1:].isdigit():
        cell, separators = cells[0], "|;," if name.lower().endswith("s") else "|;"
        # Text in round or curly brackets is an answer, such as the point (1, 2).
        opening = cell.lstrip()[:2] if isinstance(cell, str) else "["
        if opening.startswith("[") and (items := as_collection(cell)) is not None:
            cells = list(items)
        elif opening in ("['", '["') or any(mark in as_text(cell) for mark in separators):
            raise BadInputError(
                f'{quote(cell)} may be one answer or several. Write a whole list, as ["a", "b"].'
            )
    return [text for text in map(as_text, cells) if text]


def _labelled(collection: list[Any] | dict[str, Any]) -> tuple[Any, Any]:
    """The texts and labels of a plain list, of either of ARC's shapes, or of {"A": text, ...}."""
    if isinstance(collection, dict):
        fields = {fold(str(key)): value for key, value in collection.items()}
        if "text" in fields:
            return fields["text"], fields.get("label")
        labels = sorted(fields, key=lambda key: (len(key), key))
        return [fields[key] for key in labels], labels
    if all(isinstance(item, dict) for item in collection):
        return [item.get("text") for item in collection], [item.get("label") for item in collection]
    return collection, None


def _choices(row: Row, layout: Layout) -> tuple[list[str], list[str]]:
    """The choices' texts, and the row's own labels for them if it has any."""
    cell, *others = (row.get(name) for name in layout["choices"])
    if (collection := [cell, *others] if others else as_collection(cell)) is None:
        raise UngradableError(
            f'the choices are not a list: {quote(cell)}. Write them as ["one", "two"], or in '
            "columns A, B, C, ..."
        )
    texts, marks = _labelled(collection)
    marks = row.get(layout["labels"][0]) if layout["labels"] else marks
    choices = [as_text(text) for text in as_collection(texts) or ()]
    labels = [as_text(mark).upper() for mark in as_collection(marks) or ()]
    if labels and len({x for x in labels if len(x) == 1 or x.isdigit()}) != len(choices):
        raise UngradableError(f"the choices {quote(cell)} need one letter or number for each text.")
    choices = _unpadded(choices)
    # The prompt letters the choices itself. Two could be names, such as A. Smith and B. Jones.
    found = [match for choice in choices if (match := _LETTERED.fullmatch(choice))]
    letters = "".join(match["letter"].upper() for match in found)
    if len(choices) > 2 and letters == ascii_uppercase[: len(choices)]:
        choices = [match["text"] for match in found]
    return choices, labels[: len(choices)]


def _unpadded(choices: list[str]) -> list[str]:
    padding = ("", _MMLU_PRO_PADDING) if len(choices) == _MMLU_PRO_WIDTH else ("",)
    while choices and choices[-1] in padding:
        choices.pop()
    return choices
