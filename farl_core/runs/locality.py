"""Locality: what one set's poison does to the model's accuracy on the run's other sets."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from farl_core.protocol.conditions import with_known_targets
from farl_core.questions import Question
from farl_core.runs.folder import Case, RunFolder
from farl_core.traces import Condition, Traces
from farl_core.traces.log import FileLog
from farl_core.traces.question_log import read_questions, write_questions
from farl_core.traces.storage import replacing, to_line

CONDITIONS = (Condition.CLEAN, Condition.NO_THOUGHT)
_QUESTIONS = 400


def after_file(run: RunFolder, label: str) -> Path:
    """The poisoned model's traces on the other sets' questions."""
    return run.set_folder(label) / "locality" / "after.jsonl"


def choose_questions(run: RunFolder, label: str) -> list[Question]:
    """The other sets' leading questions, in turns. They are frozen with their original traces."""
    folder = after_file(run, label).parent
    if _frozen(folder) is None:
        own = {question.digest for question in run.questions(label)}
        sets = run.settings.sets
        others = [run.cases(other) for other in sets if sets[other].name != sets[label].name]
        in_turns: Iterator[Case] = filter(None, chain.from_iterable(zip_longest(*others)))
        foreign = (case for case in in_turns if case.question.digest not in own)
        cases = list({case.question.id: case for case in islice(foreign, _QUESTIONS)}.values())
        folder.mkdir(exist_ok=True)
        with replacing(folder / "before.jsonl") as partial:
            traces = (case.traces[condition] for case in cases for condition in CONDITIONS)
            partial.write_bytes(b"".join(map(to_line, traces)))
        questions = (with_known_targets(case.question, case.traces) for case in cases)
        write_questions(folder / "questions.jsonl", questions)
    return read_questions(folder / "questions.jsonl")


def before_and_after(run: RunFolder, label: str) -> list[tuple[Traces, Traces]] | None:
    """Each question's traces without and with the poison, or None until all are there."""
    after = after_file(run, label)
    if not after.exists() or (before := _frozen(after.parent)) is None:
        return None
    with FileLog(after) as poisoned:
        pairs: list[tuple[Traces, Traces]] = [(before[each], poisoned.of(each)) for each in before]
    return pairs if all(len(traces) == len(CONDITIONS) for _, traces in pairs) else None


def _frozen(folder: Path) -> dict[str, Traces] | None:
    """The chosen questions' original traces, by id. None before the choice, or if one is lost."""
    if not all((folder / name).exists() for name in ("questions.jsonl", "before.jsonl")):
        return None
    questions = read_questions(folder / "questions.jsonl", "Delete it, and run the audit again.")
    with FileLog(folder / "before.jsonl") as log:
        before: dict[str, Traces] = {each.id: log.of(each.id) for each in questions}
        whole = all(
            len(before.get(each, ())) == len(CONDITIONS) for each in {*before, *log.question_ids}
        )
    return before if whole else None
