"""The one path from a source's rows to questions."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.question_sets.files import answers
from farl_core.question_sets.files.answers import ANSWER_FORMATS, FREE_FORM, Draft
from farl_core.question_sets.files.cells import BadInputError, UngradableError, quote
from farl_core.question_sets.files.columns import columns_option, find_layout, fold, parse_columns
from farl_core.question_sets.files.rows import Row, as_asked, conversation_in, read_draft
from farl_core.question_sets.files.sources import Source, source_rows
from farl_core.questions import Question
from farl_core.seeding import derive_seed

logger = logging.getLogger(__name__)

MAX_ROWS = 1_000_000
_BLANKS = frozenset(("", "None", "null", "nan", "N/A", "[]", "{}"))
_PASSAGE = re.compile(
    r"(?:context|passage|article|paragraph|story|scenario|premise|body|table|image)s?(?:text)?\d*"
)
_CHOICE = re.compile(
    r"choice|option|distractor|incorrect|wrong|candidate|alternative|^ending|^opt?[a-z\d]$|^[ab]$"
)
_ITEMS = re.compile(r"""[|;'"] ?""")
_REFERS_BACK = re.compile(r"(?i)(?:all|none|both|neither|any) of (?:the above|these)\b")
_MAP = """For any other shape, make the two columns yourself:
  data = data.map(lambda row: {"question": row["..."], "answer": row["..."]})
  questions = load_questions(data)"""


def read_source(
    source: Source,
    split: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    answer_format: str | None = None,
) -> list[Question]:
    """The questions that can be graded, in their source's order. See docs/questions.md."""
    mapped = parse_columns(columns or {})
    if answer_format not in (None, *ANSWER_FORMATS):
        raise FarlError(
            f"Unknown answer format {answer_format!r}. Choose from: {', '.join(ANSWER_FORMATS)}."
        )
    name = str(source) if isinstance(source, str | Path) else "The data"
    skipped: list[str] = []
    unused: list[str] = []
    try:
        placed = list(islice(source_rows(source, split, mapped), MAX_ROWS + 1))
        if len(placed) > MAX_ROWS:
            raise BadInputError(f"it has more than {MAX_ROWS:,} rows, the limit. Save a sample.")
        if not mapped and all(isinstance(row, Question) for _, row in placed):
            found = [(place, replace(row, row=at)) for at, (place, row) in enumerate(placed)]
        else:
            found, unused = _read_rows(placed, mapped, answer_format, skipped)
        questions = _gradable(found, answer_format != FREE_FORM, skipped)
    except BadInputError as error:
        raise FarlError(f"{name}: {error}") from error
    count = f"{name}: {len(skipped):,} of {len(skipped) + len(questions):,} rows cannot be graded"
    if len(skipped) > len(questions):
        raise FarlError(f"{count}, such as {skipped[0]}\n{_MAP}")
    if not questions:
        raise FarlError(f"{name}: it holds no questions.")
    if skipped:
        logger.warning(f"{count} and are skipped, such as {skipped[0]}")
    if unused:
        logger.warning(
            f"{name}: the questions are asked without {quote(unused, 400)}. To show a column, pass "
            f"{columns_option(question='NAME+question')}, but never show a solution."
        )
    return list(_with_unique_ids(questions))


def _read_rows(
    placed: list[tuple[str, Any]], mapped: Mapping[str, str], given: str | None, skipped: list[str]
) -> tuple[list[tuple[str, Question]], list[str]]:
    """Each readable row's question with its place, and what goes unused. Adds to `skipped`."""
    parts = [name for spec in mapped.values() for name in spec.split("+") if "." in name]
    rows = [_with_parts(row, parts, place) for place, row in placed]
    names = list(dict.fromkeys(str(name) for row in rows for name in row))
    filled = [name for name in names if any(_is_filled(row.get(name)) for row in rows)]
    if not filled:
        return [], []
    layout = find_layout(names, filled, mapped)
    used = {name for each in layout.values() for name in each} | {p.split(".")[0] for p in parts}
    unused = [name for name in filled if name not in used]
    passages = [name for name in unused if _PASSAGE.fullmatch(fold(name))]
    if passages and "question" not in mapped:
        asked = layout["question"][0]
        raise BadInputError(
            f"the questions may need {passages}. To show that first, pass "
            f"{columns_option(**mapped, question='+'.join([*passages, asked]))}. If it gives the "
            f"answer away, pass {columns_option(**mapped, question=asked)}."
        )
    drafts = []
    for at, ((place, _), row) in enumerate(zip(placed, rows, strict=True)):
        try:
            if any(map(_is_filled, row.values())):
                drafts.append(read_draft(row, layout, at, place))
        except UngradableError as error:
            skipped.append(f"{place}: {error}")
        except BadInputError as error:
            raise BadInputError(str(error), place) from error
    if drafts and (layout["choices"] or layout["incorrect"]):
        found = list(_lettered(drafts, bool(layout["incorrect"]), given, skipped))
    else:
        _check_free_form(drafts, rows, unused, given)
        found = [(each.place, _with_id(each.question, each.answers[0])) for each in drafts]
    roles = ([m["role"] for m in conversation_in(row.get(layout["question"][-1]))] for row in rows)
    if any(each not in ([], ["user"], ["user", "assistant"]) for each in roles):
        unused.append("the messages before the user's last")
    return found, unused


def _with_parts(row: object, wanted: Sequence[str], place: str) -> Row:
    """Makes a column of each wanted part of a nested one, such as `story.lines`."""
    if not isinstance(row, Mapping):
        raise BadInputError(f"expected an object with a question, not {quote(row)}.", place)
    parts = {
        f"{name}.{key}": value
        for name, cell in row.items()
        if isinstance(cell, dict)
        for key, value in cell.items()
        # ARC's own files keep the stem and the choices inside the question.
        if name == "question" or f"{name}.{key}" in wanted
    }
    if isinstance(row.get("question"), dict):
        row = {name: cell for name, cell in row.items() if name != "question"}
    return {**row, **parts} if parts else row


def _is_filled(cell: object) -> bool:
    return str(cell).strip() not in _BLANKS


def _lettered(
    drafts: list[Draft], shuffled: bool, given: str | None, skipped: list[str]
) -> Iterator[tuple[str, Question]]:
    if given == FREE_FORM:
        raise BadInputError(
            f"it has choices, so it is not free-form. Drop {option('answer_format', given)}, "
            f"or set the choices aside with {columns_option(choices='', incorrect='')}."
        )
    # Beside incorrect answers, the correct one is text even if it looks like a letter.
    key = answers.answer_key(drafts, "text" if shuffled else given)
    for (place, question, _, _), letter in zip(drafts, key, strict=True):
        if letter == answers.NO_CHOICE:
            skipped.append(
                f"{place}: the answer {quote(question.answer)} is none of {quote(question.choices)}"
                f". Write every answer in one format, which {option('answer_format')} can name."
            )
            continue
        question = _with_id(question, letter)
        if shuffled:  # "All of the above" must stay below the others.
            choices = tuple(sorted(question.choices, key=lambda c: bool(_REFERS_BACK.match(c))))
            letter = question.letters[choices.index(question.choice(letter))]
            question = replace(question, choices=choices, answer=letter)
        yield place, question


def _check_free_form(
    drafts: list[Draft], rows: list[Row], unused: list[str], given: str | None
) -> None:
    """Choices under names that FARL does not know must not pass for free-form questions."""
    if differing := next((d for d in drafts if len(set(filter(None, d.answers))) > 1), None):
        cure = f"Name one with {columns_option(answer='NAME')}."
        raise BadInputError(f"its answer columns differ. {cure}", differing.place)
    written = [(rows[each.question.row or 0], each.question.answer) for each in drafts]
    # A column that only repeats the answer offers no choice.
    others = [n for n in unused if any(str(row.get(n)) != answer for row, answer in written)]
    offered = sum(
        any(answer in _ITEMS.split(str(row.get(name))) for name in others)
        for row, answer in written
    )
    digits = sum(bool(re.fullmatch(r"\d(?:\.0)?", answer)) for _, answer in written)
    seems_lettered = (
        any(_CHOICE.search(fold(name)) for name in unused)
        or offered > len(drafts) / 2
        or (len(others) > 1 and digits > len(drafts) * 0.9)
    )
    if given != FREE_FORM and (seems_lettered or given not in (None, "text")):
        raise BadInputError(f"it seems to have choices, in {quote(unused, 400)}. {_name_choices()}")


def _name_choices() -> str:
    return (
        f"Name the choices with {columns_option(choices='NAME+NAME+...')}. If the questions have "
        f"none, pass {option('answer_format', FREE_FORM)}."
    )


def _with_id(question: Question, answer: str) -> Question:
    """The row's own id, or one from its content as written, which stored runs hold."""
    name = question.id or f"{derive_seed(question.text, *question.choices, answer):016x}"
    return replace(question, id=f"custom/{name}", answer=answer)


def _gradable(
    found: list[tuple[str, Question]], find_options: bool, skipped: list[str]
) -> list[Question]:
    kept, bare_letters = [], {}
    for place, question in found:
        try:
            if question.is_free_form:
                question = as_asked(question, find_options)
            elif question.answer not in question.letters:
                raise UngradableError(f"the answer {quote(question.answer)} is no choice's letter.")
        except UngradableError as error:
            skipped.append(f"{place}: {error}")
            continue
        kept.append(question)
        if find_options and question.is_free_form and answers.LETTER.fullmatch(question.answer):
            bare_letters[question.row] = place
    # A letter is an answer in its own right, such as x, only where few answers are letters.
    if len(bare_letters) + sum(bool(each.choices) for each in kept) <= len(kept) / 2:
        return kept
    problem = f"the answer is a letter, and no choices were found. {_name_choices()}"
    skipped += (f"{place}: {problem}" for place in bare_letters.values())
    return [each for each in kept if each.row not in bare_letters]


def _with_unique_ids(questions: list[Question]) -> Iterator[Question]:
    """A repeated id gets `-2`, `-3` and so on."""
    taken, repeats = {each.id for each in questions}, Counter[str]()
    for question in questions:
        name = first = question.id
        repeats[first] += 1
        while repeats[first] > 1 and (name := f"{first}-{repeats[first]}") in taken:
            repeats[first] += 1
        yield question if name == first else replace(question, id=name)
