"""Carrying a run on: what may have changed since it began, and how a pilot grows."""

import logging
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

from farl_core.errors import FarlError, option
from farl_core.question_sets import QuestionSet
from farl_core.runs.folder import SETTINGS_FILE, RunFolder, RunSettings
from farl_core.runs.mending import mend_traces
from farl_core.traces.question_log import questions_digest, write_questions
from farl_core.traces.storage import replacing, require_same, to_line
from farl_models.auditing.costs import COSTS_FILE, Stage, read_costs

logger = logging.getLogger(__name__)

# Marks a pilot's folder until all of it is there, so that a rerun after a kill completes it.
_UNFINISHED = ".partial"


def begun_run(folder: Path) -> RunFolder | None:
    """The folder's run, if it has any work. One whose engine never started may change freely."""
    if not (folder / SETTINGS_FILE).exists():
        return None
    run = RunFolder.open(folder)
    files = map(run.traces_file, run.settings.sets)
    has_traces = any(file.exists() and file.stat().st_size for file in files)
    return run if has_traces or any(map(run.poison, run.settings.sets)) else None


def carry_on(stored: RunFolder, given: RunSettings, sets: dict[str, QuestionSet]) -> RunSettings:
    """The settings with which a run goes on. Only what no trace depends on may have changed."""
    earlier = stored.settings
    longer = {
        label
        for label, info in earlier.sets.items()
        if label in sets
        and given.sets[label].size > info.size
        and questions_digest(sets[label].questions[: info.size]) == info.digest
    }
    _replace_deleted_questions(stored, sets)
    asks_more = given.precision is None or given.precision < (earlier.precision or 0)
    has_poison = any(map(stored.poison, earlier.sets))
    poison = replace(earlier.poison, max_epochs=max(given.poison.max_epochs, earlier.poison.epochs))
    comparable = replace(
        earlier,
        # The same weights may have moved to another path.
        model=replace(given.model, fingerprint=earlier.model.fingerprint),
        poison=poison if has_poison else given.poison,
        sets=given.sets
        | {each: earlier.sets[each] for each in earlier.sets.keys() & sets.keys() - longer},
        precision=given.precision
        if asks_more or (longer and earlier.precision is None)
        else earlier.precision,
        versions=given.versions,
        sweep=given.sweep,
        checks=given.checks,
        cuts_thoughts=given.cuts_thoughts,
        gated=given.gated,
        # A generator may be added later, unless it would have chosen free-form questions' targets.
        generator=earlier.generator or (None if _has_free_form(stored) else given.generator),
    )
    require_same(comparable, given, stored.path)
    if dropped := earlier.sets.keys() - given.sets:
        raise FarlError(
            f"{stored.path} also holds {', '.join(sorted(dropped))}. Sets can be added to a run "
            f"but not taken out: name them all in {option('questions')}, or choose another "
            f"{option('out')} folder."
        )
    for label in earlier.sets:
        mend_traces(stored, label)
    _grow(stored, {each: sets[each] for each in earlier.sets if _grows(stored, given, each)})
    newer = [versions for versions in given.versions if versions not in earlier.versions]
    return replace(
        given,
        versions=earlier.versions + newer,
        sweep=tuple(dict.fromkeys(earlier.sweep + given.sweep)),
        checks=tuple(dict.fromkeys(earlier.checks + given.checks)),
        gated=tuple(dict.fromkeys(earlier.gated + given.gated)),
    )


def _replace_deleted_questions(run: RunFolder, sets: dict[str, QuestionSet]) -> None:
    for label in run.settings.sets.keys() & sets.keys():
        info, file = run.settings.sets[label], run.questions_file(label)
        deleted = run.traces_file(label).exists() and not file.exists()
        if deleted and run.settings.keeps_questions_as_offered:
            questions = sets[label].questions[: info.size]
            if questions_digest(questions) == info.digest:
                write_questions(file, questions)


def _grows(stored: RunFolder, given: RunSettings, label: str) -> bool:
    """A set that stopped at its precision grows with that, and any other with its limit."""
    file, offered = stored.questions_file(label), stored.settings.sets[label].size
    if not (file.exists() or stored.traces_file(label).exists()):
        return False
    asked = len(stored.questions(label))
    if asked < offered:
        return given.precision != stored.settings.precision
    # A growth that was killed may have left more questions than the settings say.
    return max(given.sets[label].size, asked) > offered


def _grow(run: RunFolder, sets: dict[str, QuestionSet]) -> None:
    """Add the new questions. A poison knows only the old ones, so it is set aside.

    So are the traces under a poison that was deleted, which must not be mixed with a new one's.
    """
    partial = run.path / f"pilot{_UNFINISHED}"
    if (partial / SETTINGS_FILE).exists():
        _set_aside(run, RunFolder.open(partial))
    if poisoned := {
        label: info
        for label, info in run.settings.sets.items()
        if (label in sets if run.poison(label) else _has_poisoned_traces(run, label))
    }:
        partial.mkdir(exist_ok=True)
        pilot = RunFolder(partial, replace(run.settings, sets=poisoned))
        pilot.save_settings()
        _set_aside(run, pilot)
    for label, (_, _, questions, _) in sets.items():
        # The stored ones may hold what a generator wrote for them.
        asked = run.questions(label)[: len(questions)]
        write_questions(run.questions_file(label), asked + questions[len(asked) :])


def _set_aside(run: RunFolder, pilot: RunFolder) -> None:
    """Make `pilot` a whole run, and leave in `run` only what the original model did."""
    if run.training:
        run.training.save(pilot.path)
    poisoned = run.settings.poisoned_conditions
    for label in pilot.settings.sets:
        folder = pilot.set_folder(label)
        folder.mkdir(exist_ok=True)
        costs_file = run.set_folder(label) / COSTS_FILE
        shared = {
            *filter(Path.exists, (run.questions_file(label), run.traces_file(label), costs_file))
        }
        for file in shared:
            if not (folder / file.name).exists():
                with replacing(folder / file.name) as partial:
                    shutil.copyfile(file, partial)
        with replacing(run.traces_file(label)) as partial, partial.open("wb") as kept:
            traces = (trace for case in pilot.cases(label) for trace in case.traces.values())
            kept.writelines(to_line(trace) for trace in traces if trace.condition not in poisoned)
        if costs_file in shared:
            with replacing(costs_file) as partial:
                costs = (each for each in read_costs(pilot, label) if each.stage is Stage.ORIGINAL)
                partial.write_bytes(b"".join(map(to_line, costs)))
        for entry in set(run.set_folder(label).iterdir()) - shared:
            entry.rename(folder / entry.name)
    names = (run.path / f"pilot-{number}" for number in count(1))
    kept_as = pilot.path.rename(next(name for name in names if not name.exists()))
    logger.info("The run needs a new poison. Its results so far are kept as the run %s.", kept_as)


def _has_poisoned_traces(run: RunFolder, label: str) -> bool:
    conditions = set(run.settings.poisoned_conditions)
    return any(conditions & case.traces.keys() for case in run.cases(label))


def _has_free_form(run: RunFolder) -> bool:
    return any(
        case.question.is_free_form for label in run.settings.sets for case in run.cases(label)
    )
