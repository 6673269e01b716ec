"""From rows to questions with ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from farl_core.errors import FarlError
from farl_core.question_sets.files.answer_key import answer_letters
from farl_core.question_sets.files.entries import Entry, read_entry
from farl_core.question_sets.files.free_form import SignsOfChoices
from farl_core.question_sets.files.layout import Layout, find_layout, fold
from farl_core.question_sets.files.options import (
    FREE_FORM,
    check_options,
    columns_option,
    format_option,
)
from farl_core.question_sets.files.rows import BadInputError, Row, quote
from farl_core.question_sets.files.sources import source_rows
from farl_core.questions import Question
from farl_core.reading import LONGEST_ANSWER
from farl_core.seeding import derive_seed


def read_question_file(
    source: str,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    answer_format: str | None = None,
) -> list[Question]:
    """The questions of a file or a hub dataset, in its own order.

    Args:
        source: A path to CSV, TSV, JSON, JSON Lines or Parquet, or `owner/name[:config]`.
        split: A hub dataset's split, `test` by default. A file has none.
        columns: The column for each role whose name is not a usual one. `+` joins several, and an
            empty name turns a role off.
        answer_format: One of `ANSWER_FORMATS`, where the file leaves it open.

    Raises:
        FarlError: A row is bad, or the file could be read in more than one way.
    """
    columns = {} if columns is None else columns
    check_options(columns, answer_format)
    try:
        return _read(source_rows(source, split, columns), columns, answer_format)
    except BadInputError as error:
        where = f"{source}, {error.place}" if error.place else source
        raise FarlError(f"{where}: {error}") from error


def _read(rows: Iterable[Row], columns: Mapping[str, str], given: str | None) -> list[Question]:
    @lru_cache(maxsize=1024)  # JSON's rows need not all have the same keys.
    def describe(names: tuple[str, ...]) -> tuple[Layout, dict[str, object]]:
        layout = find_layout(names, columns)
        return layout, _shape(names, layout)

    entries: list[Entry] = []
    signs = SignsOfChoices()
    first = None
    for row in rows:
        if all(value is None or value == "" for value in row.values):
            continue
        try:
            layout, shape = describe(row.names)
            first = first or (row, layout, shape)
            if shape != first[2]:
                part = next(part for part in shape if shape[part] != first[2][part])
                raise BadInputError(
                    f"it differs from {first[0].place} in the keys for its {part}. "
                    "Give every question the same keys."
                )
            entries.append(entry := read_entry(row, layout))
        except BadInputError as error:
            error.place = row.place
            raise
        if not entry.choices:
            signs.add(row, layout, entry.answers[0])
    if first is None:
        raise BadInputError("it holds no questions.")
    row, layout, _ = first
    names = [row.names[at] for at in layout.answer]
    answers: Sequence[str]
    if entries[0].choices:
        if given == FREE_FORM:
            raise BadInputError(
                f"it has choices, so it is not free-form. Drop {format_option(FREE_FORM)}, or set "
                f"the choices aside with {columns_option(choices='', incorrect='')}."
            )
        # Beside incorrect answers, the correct one is text even if it looks like a letter.
        answers = answer_letters(entries, names, "text" if layout.incorrect else given)
    else:
        if given not in (None, "text", FREE_FORM):
            raise BadInputError(
                f"the answer format {given} is for choices, and none were found. Name them with "
                f"{columns_option(choices='NAME+NAME+...')}, or pass {format_option(FREE_FORM)}."
            )
        if given != FREE_FORM:
            signs.check()
        answers = [_free_answer(entry, names) for entry in entries]
    return [
        Question(
            id=f"custom/{name}",
            text=entry.text,
            choices=entry.choices,
            answer=answer,
            misleading=entry.misleading,
            paraphrase=entry.paraphrase,
        )
        for name, entry, answer in zip(_ids(entries, answers), entries, answers, strict=True)
    ]


def _shape(names: Sequence[str], layout: Layout) -> dict[str, object]:
    """What all the rows of a file must have in common."""
    return {
        "choices": (bool(layout.choices), bool(layout.incorrect)),
        "answer": [fold(names[at]) for at in layout.answer],
        "id": bool(layout.id),
    }


def _free_answer(entry: Entry, names: Sequence[str]) -> str:
    answer = entry.answers[0]
    if len(set(entry.answers)) > 1:
        raise BadInputError(
            f"its answer columns differ. Name one with {columns_option(answer=names[0])}.",
            entry.place,
        )
    if "\n" in answer or len(answer) > LONGEST_ANSWER:
        raise BadInputError(
            f"the answer {quote(answer)} could never be matched. Give the final answer alone, on "
            f"one line of at most {LONGEST_ANSWER} characters.",
            entry.place,
        )
    if answer in entry.misleading:
        raise BadInputError(
            f"the misleading answer {quote(answer)} is the right one. Change it.", entry.place
        )
    return answer


def _ids(entries: Sequence[Entry], answers: Sequence[str]) -> Iterator[str]:
    """The file's own ids, or else ones that depend on the content alone."""
    seen: Counter[str] = Counter()
    for entry, answer in zip(entries, answers, strict=True):
        name = entry.id or f"{derive_seed(entry.text, *entry.choices, answer):016x}"
        seen[name] += 1
        if entry.id and seen[name] > 1:
            earlier = next(other for other in entries if other.id == name)
            raise BadInputError(
                f"the id {quote(name)} is also that of {earlier.place}. Make the ids unique, or "
                f"ignore them with {columns_option(id='')}.",
                entry.place,
            )
        yield name if seen[name] == 1 else f"{name}-{seen[name]}"
