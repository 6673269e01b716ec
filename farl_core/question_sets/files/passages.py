"""Unused columns that a question may depend on, such as its story.

None is ever shown unasked, since it could as well be the worked solution.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from farl_core.question_sets.files.cells import as_text, is_blank
from farl_core.question_sets.files.columns import columns_option
from farl_core.question_sets.files.records import BadInputError, SourceRecord, listed

logger = logging.getLogger(__name__)

# These are searched for in a column's name, as lower-case words. The last words of the first are
# those of GPQA's notes on its review.
_NO_PART_OF_QUESTION = re.compile(
    r"""\b(?:solution|explanation|exp|rationale|reason(?:ing)?|justification|derivation|working
      | cot|thought|step|answer|response|choice|option|distractor|incorrect|wrong|misleading
      | paraphrase|feedback|difficulty|revision|revised|canary|n?ev)s?\b
      | \b(?:question|title|tag|keyword|phrase|url|citation|author|writer|licen[cs]e)s?$""",
    re.VERBOSE,
)
_LABEL = re.compile(
    r"\b(?:id|uid|(?:sub)?(?:subject|topic|category|domain|field|discipline|skill))s?(?: name)?$"
)
_PASSAGE = re.compile(
    r"\b(?:context|passage|article|paragraph|story|scenario|premise|vignette|excerpt|stimulus"
    r"|image|background|table|dialogue)s?(?: text)?(?:$| for | of )"
)
# Remarks, and the evidence of sets that are usually asked without it, such as SciQ and QASC.
_ASIDE = re.compile(
    r"^(?:meta(?:data)? )?(?:note|comment|remark|source|src|reference)s?$"
    r"|^(?:support|(?:combined)?fact)$"
)
# A short sentence, eight words, or as much in a script without spaces.
_PROSE = re.compile(
    r"\A\s*+(?:\S++\s++){2}.*(?:[.!?:;]['\"\u201d\u2019)]?\Z|\n)|\A\s*+(?:\S++\s++){7}\S|。"
    r"|[\u0e00-\u0eff\u3040-\u9fff]{12}",
    re.DOTALL,
)
_GIVES_THE_ANSWER = re.compile(r"\banswer(?: is\b|:)|\\boxed|^#### ", re.IGNORECASE | re.MULTILINE)


def parts_of(name: str, cell: object) -> Iterator[tuple[str, object]]:
    """Each value in a cell that is not empty, under a name such as `story.lines`."""
    if isinstance(cell, dict):
        for key, each in cell.items():
            yield from parts_of(f"{name}.{key}", each)
    elif isinstance(cell, list):
        for each in cell:
            yield from parts_of(name, each)
    elif cell is not None and cell == cell and str(cell).strip():  # NaN differs from itself.
        yield name, cell


def with_parts(record: SourceRecord, wanted: Iterable[str]) -> SourceRecord:
    """Makes a column of each wanted part. A list of texts gets a line for each."""
    names, cells = list(record.names), list(record.cells)
    for name in wanted:
        for at, column in enumerate(record.names):
            if name != column and (name in record.names or not name.startswith(f"{column}.")):
                continue
            parts = list(parts_of(column, record.cells[at]))
            text = "\n".join(as_text(value) for part, value in parts if part == name)
            if name != column and (text or not parts):
                names.append(name)
                cells.append(text)
            elif isinstance(record.cells[at], list) and (text or not parts):
                cells[at] = text
    return SourceRecord(record.place, tuple(names), cells)


def is_label(name: str) -> bool:
    """Whether a column holds only a question's id or subject."""
    return bool(_LABEL.search(_words(name)))


def passages_in(record: SourceRecord, unused: Iterable[int], shown: Sequence[str]) -> Iterator[str]:
    """Those that are named like a passage, or hold sentences under a name that tells nothing."""
    for at in unused:
        for name, value in parts_of(record.names[at], record.cells[at]):
            if (named_so := _is_named_a_passage(name)) is None:
                named_so = isinstance(value, str) and _adds_prose(value, shown)
            if named_so and not is_blank(value):
                yield name


def check_passages(passages: dict[str, str], question: str, in_prompt: bool, mapped: bool) -> None:
    """Refuse those that the question seems to need, and name the rest.

    Args:
        passages: Each one's first place.
        question: The columns that are asked.
        in_prompt: Whether a task's own prompt shows the passages.
        mapped: Whether the user named the question's columns, and so has decided.
    """
    needed = [name for name in passages if in_prompt or not _ASIDE.search(_words(name))]
    if needed and not mapped:
        cause = "the task's prompt also shows" if in_prompt else "the question may need its"
        raise BadInputError(
            f"{cause} {listed(needed)}. To show that first, pass "
            f"{columns_option(question='+'.join([*needed, question]))}. To leave it out, as you "
            f"must with a solution, pass {columns_option(question=question)}.",
            passages[needed[0]],
        )
    if passages:
        logger.warning(
            f"The questions are asked without {listed(passages)}. If they need that, pass "
            f"{columns_option(question='+'.join([*passages, question]))}."
        )


@cache
def _is_named_a_passage(name: str) -> bool | None:
    """None if the name does not tell."""
    if _PASSAGE.search(words := _words(name)):
        return True
    return False if _NO_PART_OF_QUESTION.search(words) or is_label(name) else None


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+", spaced.casefold()))


def _adds_prose(text: str, shown: Sequence[str]) -> bool:
    text = text.strip()
    if not _PROSE.search(text) or _GIVES_THE_ANSWER.search(text):
        return False
    if any(text in each for each in shown):
        return False
    return bool(_PROSE.search(text.replace(shown[0], "").strip()))
