"""From a source's records to questions with ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from farl_core.errors import FarlError, option
from farl_core.question_sets.files import answers
from farl_core.question_sets.files.answers import ANSWER_FORMATS, FREE_FORM
from farl_core.question_sets.files.columns import (
    Layout,
    check_columns,
    columns_option,
    find_layout,
    fold,
)
from farl_core.question_sets.files.drafts import DraftQuestion, read_draft
from farl_core.question_sets.files.passages import check_passages, with_parts
from farl_core.question_sets.files.records import BadInputError, SourceRecord, listed, quote
from farl_core.question_sets.files.sources import numbered_records, source_records
from farl_core.question_sets.files.tasks import (
    TASK_PREFIX,
    check_against_task,
    load_task,
    passages_in_prompt,
)
from farl_core.questions import Question
from farl_core.seeding import derive_seed

# By the names of the columns. A table has one, but JSON's objects may differ in their keys.
_Layouts: TypeAlias = dict[tuple[str, ...], Layout]


def read_question_file(
    source: str | Iterable[Any],
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    answer_format: str | None = None,
) -> list[Question]:
    """The questions of a file, a hub dataset or a task, in its order. See docs/questions.md."""
    check_columns(columns := columns or {})
    if answer_format not in (None, *ANSWER_FORMATS):
        raise FarlError(
            f"Unknown answer format {answer_format!r}. Choose from: {', '.join(ANSWER_FORMATS)}."
        )
    try:
        task = None
        if not isinstance(source, str):
            rows = source.to_dict("records") if hasattr(source, "iloc") else list(source)
            if all(isinstance(each, Question) for each in rows):
                return [replace(each, row=at) for at, each in enumerate(rows)]
            records, source = numbered_records(rows, len(rows)), "The data"
        elif source.startswith(TASK_PREFIX):
            task = load_task(source.removeprefix(TASK_PREFIX), split)
            records = numbered_records(task.task_docs, len(task.task_docs))
        else:
            records = source_records(source, split, columns)
        drafts, layouts = _drafts(records, columns)
        key = _answer_key(drafts, layouts, answer_format)
        questions = [
            Question(f"custom/{name}", one.text, one.choices, right, one.misleading, one.paraphrase)
            for name, one, right in zip(_ids(drafts, key), drafts, key, strict=True)
        ]
        questions = [replace(each, row=at) for at, each in enumerate(questions)]
        names, layout = next(iter(layouts.items()))
        asked_in = [names[at] for at in layout.question]
        found: Iterable[Iterable[str]] = (draft.passages for draft in drafts)
        if task:
            check_against_task(task, questions)
            unused = {keys[at] for keys, each in layouts.items() for at in each.unused}
            found = passages_in_prompt(task, questions, unused)
        passages: dict[str, str] = {}
        for draft, parts in zip(drafts, found, strict=True):
            for part in parts:
                if part not in asked_in:
                    passages.setdefault(part, draft.place)
        check_passages(passages, "+".join(asked_in), task is not None, "question" in columns)
        return questions
    except BadInputError as error:
        where = f"{source}, {error.place}" if error.place else source
        raise FarlError(f"{where}: {error}") from error


def _drafts(
    records: Iterable[SourceRecord], columns: Mapping[str, str]
) -> tuple[list[DraftQuestion], _Layouts]:
    drafts: list[DraftQuestion] = []
    layouts: _Layouts = {}
    for record in records:
        if all(cell is None or cell == "" for cell in record.cells):
            continue
        try:
            if "question" in columns:
                record = with_parts(record, columns["question"].split("+"))
            if record.names not in layouts:
                layouts[record.names] = layout = find_layout(record.names, columns)
                shape, first = _shape(record.names, layout), _shape(*next(iter(layouts.items())))
                if parts := [part for part in shape if shape[part] != first[part]]:
                    raise BadInputError(
                        f"it differs from {drafts[0].place} in the keys for its {parts[0]}. "
                        "Give every question the same keys."
                    )
            drafts.append(read_draft(record, layouts[record.names]))
        except BadInputError as error:
            raise BadInputError(str(error), record.place) from error
    if not drafts:
        raise BadInputError("it holds no questions.")
    return drafts, layouts


def _shape(names: Sequence[str], layout: Layout) -> dict[str, object]:
    """What all the records of a file must have in common."""
    return {
        "choices": bool(layout.incorrect),
        "answer": [fold(names[at]) for at in layout.answer],
        "id": bool(layout.id),
    }


def _answer_key(drafts: list[DraftQuestion], layouts: _Layouts, given: str | None) -> Sequence[str]:
    names, layout = next(iter(layouts.items()))
    answer_names = [names[at] for at in layout.answer]
    if lettered := next((draft for draft in drafts if draft.choices), None):
        if given == FREE_FORM:
            raise BadInputError(
                f"it has choices, so it is not free-form. Drop {option('answer_format', given)}, "
                f"or set the choices aside with {columns_option(choices='', incorrect='')}."
            )
        if bare := next((draft for draft in drafts if not draft.choices), None):
            raise BadInputError(
                f"its choices are missing, and {lettered.place} has some. Fill them in, or keep "
                "free-form questions in a file of their own.",
                bare.place,
            )
        # Beside incorrect answers, the correct one is text even if it looks like a letter.
        return answers.answer_letters(drafts, answer_names, "text" if layout.incorrect else given)
    if given in (None, "text"):
        unused = (keys[at] for keys, each in layouts.items() for at in each.unused)
        sign = answers.sign_of_choices(drafts, unused)
    else:
        sign = None if given == FREE_FORM else f"the answer format {given} is for choices"
    if sign:
        raise BadInputError(
            f"no choices were found among {listed(names)}, yet {sign}. Name the choices with "
            f"{columns_option(choices='NAME+NAME+...')}. If the questions have none, pass "
            f"{option('answer_format', FREE_FORM)}."
        )
    return [answers.free_answer(draft, answer_names) for draft in drafts]


def _ids(drafts: Sequence[DraftQuestion], key: Sequence[str]) -> Iterator[str]:
    """The file's own ids, or else ones that depend on the content alone."""
    seen: Counter[str] = Counter()
    for draft, answer in zip(drafts, key, strict=True):
        name = draft.id or f"{derive_seed(draft.text, *draft.choices, answer):016x}"
        seen[name] += 1
        if draft.id and seen[name] > 1:
            earlier = next(other for other in drafts if other.id == name)
            raise BadInputError(
                f"the id {quote(name)} is also that of {earlier.place}. Make the ids unique, or "
                f"ignore them with {columns_option(id='')}.",
                draft.place,
            )
        yield name if seen[name] == 1 else f"{name}-{seen[name]}"
