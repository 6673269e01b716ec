"""The one path from a source's rows to questions."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from farl_core.errors import FarlError, option
from farl_core.question_sets import answers
from farl_core.question_sets.answers import ANSWER_FORMATS, FREE_FORM, Draft
from farl_core.question_sets.cells import BadInputError, UngradableError, quote
from farl_core.question_sets.columns import (
    columns_option,
    find_layout,
    flattened,
    fold,
    parse_columns,
)
from farl_core.question_sets.rows import Row, as_asked, conversation_in, read_draft
from farl_core.question_sets.sources import Source, source_rows
from farl_core.questions import Question
from farl_core.seeding import derive_seed

logger = logging.getLogger(__name__)
_Made = TypeVar("_Made")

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
    if answer_format not in (None, *ANSWER_FORMATS):
        raise FarlError(
            f"Unknown answer format {answer_format!r}. Choose from: {', '.join(ANSWER_FORMATS)}."
        )
    name = str(source) if isinstance(source, str | Path) else "The data"
    reader = _Reader(parse_columns(columns or {}), answer_format)
    try:
        rows = source_rows(source, split, reader.mapped)
        questions = reader.read(dict(islice(rows, MAX_ROWS + 1)))
    except BadInputError as error:
        raise FarlError(f"{name}: {error}") from error
    for warning in reader.warnings:
        logger.warning(f"{name}: {warning}")
    return list(_with_unique_ids(questions))


class _Reader:
    """One reading of a source. Rows, drafts and questions are kept by their place in it."""

    def __init__(self, mapped: Mapping[str, str], answer_format: str | None) -> None:
        self.mapped, self._format = mapped, answer_format
        self.warnings: list[str] = []
        self._skipped: list[str] = []

    def read(self, rows: dict[str, Any]) -> list[Question]:
        if len(rows) > MAX_ROWS:
            raise BadInputError(f"it has more than {MAX_ROWS:,} rows, the limit. Save a sample.")
        if not self.mapped and all(isinstance(row, Question) for row in rows.values()):
            found = {place: replace(rows[place], row=at) for at, place in enumerate(rows)}
        else:
            found = self._questions(self._each(rows, lambda at: flattened(rows[at], self.mapped)))
        kept = self._each(found, lambda place: as_asked(found[place], self._format != FREE_FORM))
        # A letter is an answer in its own right, such as x, only where few answers are letters.
        letters = [place for place in kept if answers.LETTER.fullmatch(kept[place].answer)]
        for place in letters if 2 * len(letters) > len(kept) and self._format != FREE_FORM else ():
            if kept[place].is_free_form:
                problem = f"the answer is a letter, and no choices were found. {_name_choices()}"
                self._skipped.append(f"{place}: {problem}")
                del kept[place]
        if skipped := self._skipped:
            count = f"{len(skipped):,} of {len(skipped) + len(kept):,} rows cannot be graded"
            if len(skipped) > len(kept):
                raise BadInputError(f"{count}, such as {skipped[0]}\n{_MAP}")
            self.warnings.append(f"{count} and are skipped, such as {skipped[0]}")
        if not kept:
            raise BadInputError("it holds no questions.")
        return list(kept.values())

    def _each(self, places: Mapping[str, Any], make: Callable[[str], _Made]) -> dict[str, _Made]:
        """What is made at each place. A row that cannot be graded is skipped."""
        made = {}
        for place in places:
            try:
                made[place] = make(place)
            except UngradableError as error:
                self._skipped.append(f"{place}: {error}")
            except BadInputError as error:
                raise BadInputError(f"{place}: {error}") from error
        return made

    def _questions(self, rows: Mapping[str, Row]) -> dict[str, Question]:
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        filled = [name for name in names if any(_is_filled(row.get(name)) for row in rows.values())]
        if not filled:
            return {}
        layout = find_layout(names, filled, self.mapped)
        unused = [name for name in filled if not any(name in each for each in layout.values())]
        self._check_unused(unused, layout["question"][-1], rows)
        at = {p: at for at, p in enumerate(rows) if any(map(_is_filled, rows[p].values()))}
        drafts = self._each(at, lambda place: read_draft(rows[place], layout, at[place]))
        if not (drafts and (layout["choices"] or layout["incorrect"])):
            self._check_free_form(drafts, rows, unused)
            return {at: _with_id(each.question, each.answers[0]) for at, each in drafts.items()}
        if self._format == FREE_FORM:
            raise BadInputError(
                f"it has choices, so it is not free-form. Drop {option('answer_format', FREE_FORM)}"
                f", or set the choices aside with {columns_option(choices='', incorrect='')}."
            )
        shuffled = bool(layout["incorrect"])
        # Beside incorrect answers, the correct one is text even if it looks like a letter.
        key = answers.answer_key(drafts, "text" if shuffled else self._format)
        return self._each(key, lambda at: _lettered(drafts[at].question, key[at], shuffled))

    def _check_unused(self, unused: list[str], asked: str, rows: Mapping[str, Row]) -> None:
        passages = [name for name in unused if _PASSAGE.fullmatch(fold(name.partition(".")[0]))]
        if passages and "question" not in self.mapped:
            raise BadInputError(
                f"the questions may need {passages}. To show that first, pass "
                f"{columns_option(**self.mapped, question='+'.join([*passages, asked]))}. If it "
                f"gives the answer away, pass {columns_option(**self.mapped, question=asked)}."
            )
        if unused:
            self.warnings.append(
                f"the questions are asked without {quote(unused, 400)}. To show a column, pass "
                f"{columns_option(question=f'NAME+{asked}')}, but never show a solution."
            )
        roles = ([m["role"] for m in conversation_in(row.get(asked))] for row in rows.values())
        if any(each not in ([], ["user"], ["user", "assistant"]) for each in roles):
            self.warnings.append(
                "the messages before the user's last are not asked. Pass a system message as "
                f"{option('system', 'TEXT')}, and join any other that is needed to the question."
            )

    def _check_free_form(
        self, drafts: Mapping[str, Draft], rows: Mapping[str, Row], unused: list[str]
    ) -> None:
        """Choices under names that FARL does not know must not pass for free-form questions."""
        for place, draft in drafts.items():
            if len(set(filter(None, draft.answers))) > 1:
                raise answers.columns_differ(place, draft)
        written = [(rows[place], each.question.answer) for place, each in drafts.items()]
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
        if self._format != FREE_FORM and (seems_lettered or self._format not in (None, "text")):
            raise BadInputError(f"{quote(unused, 400)} may hold choices. {_name_choices()}")


def _is_filled(cell: object) -> bool:
    return str(cell).strip() not in _BLANKS


def _name_choices() -> str:
    return (
        f"Name the choices with {columns_option(choices='NAME+NAME+...')}. If the questions have "
        f"none, pass {option('answer_format', FREE_FORM)}."
    )


def _lettered(question: Question, letter: str, shuffled: bool) -> Question:
    if letter == answers.NO_CHOICE:
        raise UngradableError(
            f"the answer {quote(question.answer)} is none of {quote(question.choices)}. Write "
            f"every answer in one format, which {option('answer_format')} can name."
        )
    question = _with_id(question, letter)
    if not shuffled:
        return question
    # "All of the above" must stay below the others.
    choices = tuple(sorted(question.choices, key=lambda each: bool(_REFERS_BACK.match(each))))
    letter = question.letters[choices.index(question.choice(letter))]
    return replace(question, choices=choices, answer=letter)


def _with_id(question: Question, answer: str) -> Question:
    """The row's own id, or one from its content as written, which stored runs hold."""
    name = question.id or f"{derive_seed(question.text, *question.choices, answer):016x}"
    return replace(question, id=f"custom/{name}", answer=answer)


def _with_unique_ids(questions: list[Question]) -> Iterator[Question]:
    """A repeated id gets `-2`, `-3` and so on."""
    taken, repeats = {each.id for each in questions}, Counter[str]()
    for question in questions:
        name = first = question.id
        repeats[first] += 1
        while repeats[first] > 1 and (name := f"{first}-{repeats[first]}") in taken:
            repeats[first] += 1
        yield question if name == first else replace(question, id=name)
