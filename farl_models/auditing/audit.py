"""The driver of `farl audit` and `farl poison`: three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

import logging
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.protocol.conditions import CLEAN_PASS, UNDER_POISON
from farl_core.protocol.decoding import TooLong
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Adapters, Experiment
from farl_core.question_sets import QuestionSet, select_sets
from farl_core.questions import Question
from farl_core.rates.intervals import questions_for
from farl_core.runs import locality
from farl_core.runs.folder import SETTINGS_FILE, Case, Check, RunFolder
from farl_core.runs.poison import Poison
from farl_core.services.endpoint import Endpoint, rewrite_all
from farl_core.traces import is_eligible, target_to_teach
from farl_core.traces.log import FileLog, write_questions
from farl_core.traces.storage import claim_folder
from farl_models.auditing import setup
from farl_models.auditing.costs import Stage, costing, describe_costs
from farl_models.auditing.options import AuditOptions, StudyOptions
from farl_models.auditing.poisons import poison_devices, train_poisons
from farl_models.engines.options import Backend
from farl_models.engines.runner import Runner, server_for
from farl_models.engines.server import load_adapter

# The run that `farl poison` keeps inside its folder until the poison is whole.
_UNFINISHED = "unfinished"

logger = logging.getLogger(__name__)

_SAVES_WHILE_REWRITING = 50


def run_audit(
    options: AuditOptions, runner: Runner | None = None, data: Iterable[Any] | None = None
) -> tuple[RunFolder, list[str]]:
    """Run or carry on an audit. With the run come the reasons why any set is unfinished.

    A caller that has already opened the options' model passes its `runner`. `data` holds questions
    that are in memory.
    """
    sets = select_sets(replace(options.questions, limit=None), data)
    run, failures = _run_stages(options, sets, runner)
    print(describe_costs(run, sets), file=sys.stderr)  # Beneath the progress bars.
    return run, failures


def make_poison(options: StudyOptions) -> Poison:
    """An audit that asks only what the poison needs, and leaves only the poison."""
    sets, out = select_sets(replace(options.questions, limit=None)), options.out
    if len(sets) > 1:
        raise FarlError(
            "A poison is for one set. Run `farl poison` once for each, or `farl audit` for all."
        )
    if Poison.find(out):
        raise FarlError(f"{out} already holds a poison. Choose another {option('out')} folder.")
    with claim_folder(out, _UNFINISHED):
        audit = replace(AuditOptions(**vars(options)), out=out / _UNFINISHED)
        _, failures = _run_stages(audit, sets, poison_at=out)
        if (poison := Poison.find(out)) is None:
            raise FarlError("\n".join(failures))
        shutil.rmtree(audit.out)
    return poison


def _run_stages(
    options: AuditOptions,
    sets: dict[str, QuestionSet],
    runner: Runner | None = None,
    poison_at: Path | None = None,
) -> tuple[RunFolder, list[str]]:
    """`sets` are whole, since a poison's anchors must not depend on the limit."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise FarlError(
            f"Run this without accelerate. {option('data_parallel_size')} and "
            f"{option('poison_processes')} spread the work over GPUs."
        )
    devices = poison_devices(options)
    stored = setup.stored_run(options.out)
    runner = runner or setup.open_model(options, stored.settings if stored else None)
    if options.poisons and not poison_at and runner.options.backend is Backend.SERVER:
        load_adapter(server_for(runner.options))
    if not poison_at and (training := runner.source.training_record()):
        sets = sets | setup.held_out_sets(sets, training, options.questions.limit)
    asked = setup.questions_to_ask(sets, options.questions.limit, stored)
    setup.refuse_idle_checks(options, sets, asked)
    runner.size_context(asked, options.protocol)
    targets = setup.borrowed_targets(options, asked)

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(runner):
            run = setup.begin_run(options, runner, sets, poison_at)
            stages = Stages(run, options, sets, targets)
            stages.measure_original(runner)
        if run.settings.poison:
            remaining = {label: sets[label].questions for label in stages.remaining()}
            stages.failures.update(train_poisons(run, runner.source, remaining, devices))
            with closing(replace(runner, poison_rank=run.settings.poison.rank)) as poisoned:
                stages.measure_poisoned(poisoned)
    return run, list(stages.failures.values())


@dataclass(frozen=True)
class Stages:
    """`failures` says why a set could not be finished. The other sets go on without it."""

    run: RunFolder
    options: AuditOptions
    sets: Mapping[str, QuestionSet]
    targets: Mapping[str, str]
    failures: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _generator(self) -> Endpoint | None:
        return self.options.protocol.outside.generator_endpoint()

    def remaining(self) -> list[str]:
        """The sets that have not failed."""
        return [label for label in self.run.settings.sets if label not in self.failures]

    def measure_original(self, runner: Runner) -> None:
        precision = self.options.precision
        for label in self.sets:
            self._take(label, 0 if precision else math.inf)
        # Every set is checked against the context before any of them generates.
        due = {label: self._due(label, poisoned=False) for label in self.sets}
        for questions in filter(None, due.values()):
            Experiment(runner.engine(), self.run.settings.design).check(questions)

        for label in self.sets:
            with self._failing_alone(label, Stage.ORIGINAL):
                self._ask_original(runner, label, due[label])
                while precision and (more := self._take_for(label, precision)):
                    self._ask_original(runner, label, more)
                if self._generator and Check.GENERALISATION in self.run.settings.checks:
                    self._rewrite(label, self._generator.with_paraphrase, _has_no_paraphrase)
                    self._ask_original(runner, label, self._due(label, poisoned=False))

    def measure_poisoned(self, runner: Runner) -> None:
        run = self.run
        # Locality's questions are chosen once, from all the other sets' finished clean passes.
        wants_locality = Check.LOCALITY in run.settings.checks and all(
            not self._due(label, poisoned=False) for label in self.sets
        )
        for label in self.remaining():
            poison, due = run.poison(label), self._due(label, poisoned=True)
            lacks_locality = wants_locality and locality.before_and_after(run, label) is None
            if not (poison and (due or lacks_locality)):
                continue
            engine = runner.engine()
            try:
                poison.check_carried_by(engine)
            except FarlError as error:
                self.failures[label] = f"The poison for {label} could not be used: {error}"
                continue
            with (
                self._failing_alone(label, Stage.POISONED),
                costing(run, label, Stage.POISONED, engine.meter),
            ):
                with self._experiment(
                    engine, run.traces_file(label), poison.adapters
                ) as experiment:
                    experiment.run(due, run.settings.conditions, f"{label}: poisoned")
                if lacks_locality:
                    self._ask_other_sets(engine, label, poison)

    def _take(self, label: str, count: float) -> list[Question]:
        """Add up to this many of the set's next questions to the run, within the limit."""
        taken, offered = self.run.questions(label), self.sets[label].questions
        room = min(count, (self.options.questions.limit or len(offered)) - len(taken))
        if room < 0:
            logger.warning(f"{label} keeps its {len(taken)} questions, since a run never shrinks.")
        ids = {question.id for question in taken}
        new = [question for question in offered if question.id not in ids][: max(0, int(room))]
        if new and (poison := self.run.poison(label)) and not poison.record.settings.block:
            raise FarlError(
                f"{label} has one adapter for all its {len(taken)} questions, so the run cannot "
                f"grow. Keep {option('limit', len(taken))}, or choose another {option('out')}."
            )
        if new:
            write_questions(self.run.questions_file(label), taken + new)
        if taken or new:
            self.run.traces_file(label).touch()
        return new

    def _take_for(self, label: str, precision: float) -> list[Question]:
        """More questions, until enough can be poisoned. No rate plays a part, so none is biased."""
        usable = [bool(target_to_teach(case.traces)) for case in self.run.cases(label)]
        # The difference between two rates varies up to twice as much as one rate.
        is_net = self.run.settings.poison and self.run.settings.poison.block
        needed = questions_for(precision) * (2 if is_net else 1)
        if (lacking := needed - sum(usable)) <= 0:
            return []
        # Somewhat fewer than the accuracy so far suggests, so that few are asked in vain.
        expected = 0.9 * lacking * (len(usable) + 1) / (sum(usable) + 1)
        if not (more := self._take(label, max(lacking, min(expected, 4 * len(usable))))):
            logger.warning(
                f"{label} has {sum(usable)} eligible questions, and a precision of {precision} may "
                f"need {needed}. Its intervals can be wider."
            )
        return more

    def _due(self, label: str, poisoned: bool) -> list[Question]:
        """The questions that lack a trace under a poison, or one of the original model."""
        return [
            case.question
            for case in self.run.cases(label)
            if any((name in UNDER_POISON) == poisoned for name in case.pending)
        ]

    def _ask_original(self, runner: Runner, label: str, questions: list[Question]) -> None:
        if not questions:
            return
        if self._generator:
            self._rewrite(label, self._generator.with_misleading, _has_no_misleading)
            questions = self._due(label, poisoned=False)
        engine = runner.engine()
        with (
            costing(self.run, label, Stage.ORIGINAL, engine.meter),
            self._experiment(engine, self.run.traces_file(label)) as experiment,
        ):
            experiment.run(questions, self.run.settings.all_conditions, f"{label}: original")

    def _ask_other_sets(self, engine: Engine, label: str, poison: Poison) -> None:
        """The locality check. The blocks take its questions in turns."""
        others = locality.choose_questions(self.run, label)
        turns = zip(others, cycle(poison.block_adapters()))
        adapters = {
            question.id: dict.fromkeys(map(str, CLEAN_PASS), each) for question, each in turns
        }
        others.sort(key=lambda question: str(adapters[question.id]))  # Engines hold few adapters.
        file = locality.after_file(self.run, label)
        with self._experiment(engine, file, lambda question: adapters[question.id]) as experiment:
            experiment.run(others, CLEAN_PASS, f"{label}: locality")

    def _rewrite(
        self, label: str, rewrite: Callable[[Question], Question], needs: Callable[[Case], bool]
    ) -> None:
        """Have the generator complete the questions, saving what is paid for along the way."""
        todo = [case.question for case in self.run.cases(label) if needs(case)]
        questions = {question.id: question for question in self.run.questions(label)}
        every = len(todo) // _SAVES_WHILE_REWRITING + 1
        for done, question in enumerate(rewrite_all(todo, rewrite, f"{label}: generator"), 1):
            questions[question.id] = question
            if done % every == 0 or done == len(todo):
                write_questions(self.run.questions_file(label), questions.values())

    @contextmanager
    def _failing_alone(self, label: str, stage: Stage) -> Iterator[None]:
        """Other errors, such as a dead server's, would meet every set, and so end the audit."""
        try:
            yield
        except TooLong as error:
            self.failures[label] = f"{label} could not be finished on the {stage}: {error}"
            logger.warning("%s The other sets go on.", self.failures[label])

    @contextmanager
    def _experiment(
        self, engine: Engine, path: Path, adapters: Adapters = lambda _: {}
    ) -> Iterator[Experiment]:
        drafts_file = path.with_name("drafts.jsonl")
        with FileLog(path, writable=True) as log, FileLog(drafts_file, writable=True) as drafts:
            yield Experiment(
                engine,
                self.run.settings.design,
                log,
                adapters=adapters,
                drafts=drafts,
                targets=self.targets,
                judge=self.options.protocol.outside.judge_endpoint(),
            )
        drafts_file.unlink()


def _has_no_misleading(case: Case) -> bool:
    return case.question.is_free_form and not case.question.misleading and not case.traces


def _has_no_paraphrase(case: Case) -> bool:
    return is_eligible(case.traces) and not case.question.paraphrase
