"""Tells free-form questions from multiple-choice ones whose choices went unrecognised."""

import re
from dataclasses import dataclass

from farl_core.question_sets.files.answer_key import INDEX, LETTER
from farl_core.question_sets.files.cells import as_collection
from farl_core.question_sets.files.layout import Layout, fold, listed
from farl_core.question_sets.files.options import FREE_FORM, columns_option, format_option
from farl_core.question_sets.files.rows import MAX_CHOICES, BadInputError, Row, quote

_CHOICE_WORD = re.compile(
    r"choice|option|distractor|incorrect|wrong|candidate|alternative|^ending|^opt?[a-z\d]$|^[ab]$"
)
_LIST_SEPARATOR = re.compile(r"[|;,\n]")


@dataclass(slots=True)
class SignsOfChoices:
    """Counts the rows without choices that look as if they had some."""

    rows: int = 0
    letters: int = 0
    indexes: int = 0
    repeated: int = 0
    column: str | None = None
    names: tuple[str, ...] = ()

    def add(self, row: Row, layout: Layout, answer: str) -> None:
        self.rows += 1
        self.letters += bool(LETTER.fullmatch(answer))
        self.indexes += bool((index := INDEX.fullmatch(answer)) and int(index[1]) <= MAX_CHOICES)
        self.repeated += any(_offers(row.values[at], answer) for at in layout.unused)
        if row.names != self.names:
            self.names = row.names
            unused = (row.names[at] for at in layout.unused)
            self.column = next((n for n in unused if _CHOICE_WORD.search(fold(n))), self.column)

    def check(self) -> None:
        if self.column:
            sign = f"{quote(self.column)} is named like a choice"
        elif self.letters > self.rows / 2:
            sign = "the answers look like letters"
        elif (
            self.indexes >= self.rows * 0.9
        ):  # Small numbers are common answers in their own right.
            sign = "the answers look like indexes"
        elif self.repeated > self.rows / 2:
            sign = "the answers also stand in other columns"
        else:
            return
        raise BadInputError(
            f"no choices were found among {listed(self.names)}, yet {sign}. Name the choices with "
            f"{columns_option(choices='NAME+NAME+...')}. If the questions have none, pass "
            f"{format_option(FREE_FORM)}."
        )


def _offers(cell: object, answer: str) -> bool:
    """Whether the cell is the answer, or a list that has it."""
    if answer not in (text := str(cell).strip()):
        return False
    if text == answer or as_collection(cell):
        return True
    return answer in map(str.strip, _LIST_SEPARATOR.split(text))
