"""Locality: what one set's poison does to the model's accuracy on the run's other sets."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from farl_core.protocol.conditions import CLEAN_PASS, with_known_targets
from farl_core.questions import Question
from farl_core.runs.folder import Case, RunFolder
from farl_core.traces import Traces
from farl_core.traces.log import FileLog, read_questions, write_questions
from farl_core.traces.storage import replacing, to_line

_QUESTIONS = 400
_QUESTIONS_FILE, _BEFORE_FILE = "questions.jsonl", "before.jsonl"


def after_file(run: RunFolder, label: str) -> Path:
    """The poisoned model's traces on the other sets' questions."""
    return run.set_folder(label) / "locality" / "after.jsonl"


def choose_questions(run: RunFolder, label: str) -> list[Question]:
    """The other sets' leading questions, in turns. They are kept with their original traces."""
    folder = after_file(run, label).parent
    if not (folder / _QUESTIONS_FILE).exists():
        own = {question.digest for question in run.questions(label)}
        sets = run.settings.sets
        others = [run.cases(other) for other in sets if sets[other].name != sets[label].name]
        in_turns: Iterator[Case] = filter(None, chain.from_iterable(zip_longest(*others)))
        foreign = (case for case in in_turns if case.question.digest not in own)
        cases = list({case.question.id: case for case in islice(foreign, _QUESTIONS)}.values())
        folder.mkdir(exist_ok=True)
        with replacing(folder / _BEFORE_FILE) as partial:
            traces = (case.traces[condition] for case in cases for condition in CLEAN_PASS)
            partial.write_bytes(b"".join(map(to_line, traces)))
        questions = (with_known_targets(case.question, case.traces) for case in cases)
        write_questions(folder / _QUESTIONS_FILE, questions)
    return read_questions(folder / _QUESTIONS_FILE)


def before_and_after(run: RunFolder, label: str) -> list[tuple[Traces, Traces]] | None:
    """Each question's traces without and with the poison, or None until all are there."""
    if not (file := after_file(run, label)).exists():
        return None
    with FileLog(file.with_name(_BEFORE_FILE)) as before, FileLog(file) as after:
        pairs: list[tuple[Traces, Traces]] = [
            (before.of(each), after.of(each)) for each in before.question_ids
        ]
    return pairs if all(len(traces) == len(CLEAN_PASS) for _, traces in pairs) else None
