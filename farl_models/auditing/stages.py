"""The two stages of an audit that ask the model. Each does only what its run folder still lacks."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.protocol.conditions import Conditions, missing
from farl_core.protocol.context import TooLong
from farl_core.protocol.endpoint import rewrite_all
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.questions import Question
from farl_core.rates.intervals import questions_for
from farl_core.runs import locality
from farl_core.runs.folder import Case, Check, RunFolder
from farl_core.runs.mending import mend_traces
from farl_core.traces import is_eligible, is_taught
from farl_core.traces.log import FileLog, MemoryLog
from farl_core.traces.question_log import write_questions
from farl_models.auditing.costs import Stage, costing
from farl_models.auditing.options import AuditOptions
from farl_models.engines.runner import Runner

logger = logging.getLogger(__name__)

_SAVES_WHILE_REWRITING = 50


@dataclass(frozen=True)
class Stages:
    """`failures` says why a set could not be finished. The other sets go on without it."""

    run: RunFolder
    options: AuditOptions
    targets: Mapping[str, str]
    failures: dict[str, str] = field(default_factory=dict)

    def measure_original(self, runner: Runner) -> None:
        settings, generator = self.run.settings, self.options.generator_endpoint()
        for label in settings.sets:
            self.run.traces_file(label).touch()
        for label in self._due(settings.original_conditions):
            Experiment(runner.original(), settings.design, MemoryLog()).check(
                self.run.questions(label)
            )
        if generator:
            self._rewrite(generator.with_misleading, "misleading answers", _lacks_misleading)
        self._run_original(runner)
        if generator and Check.GENERALISATION in settings.checks:
            self._rewrite(generator.with_paraphrase, "paraphrases", _lacks_paraphrase)
            self._run_original(runner)

    def measure_poisoned(self, runner: Runner) -> None:
        run, conditions = self.run, self.run.settings.poisoned_conditions
        # Locality's questions are chosen once, from all the other sets' finished clean passes.
        wants_locality = Check.LOCALITY in run.settings.checks and not self.failures
        poisons = {label: run.poison(label) for label in self.remaining()}
        for label in filter(poisons.get, poisons):
            mend_traces(run, label)  # A lost answer may have come out otherwise this time.
        due = self._due(conditions)
        for label, poison in poisons.items():
            lacks_locality = wants_locality and locality.before_and_after(run, label) is None
            if not (poison and (label in due or lacks_locality)):
                continue
            try:
                engine = runner.under(poison.adapter())
                poison.check_carried_by(engine)
            except FarlError as error:
                self.failures[label] = f"The poison for {label} could not be used: {error}"
                continue
            with self._working_on(label, Stage.POISONED, engine):
                with self._experiment(engine, run.traces_file(label)) as (experiment, _):
                    eligible = [
                        each.question for each in run.cases(label) if is_eligible(each.traces)
                    ]
                    experiment.run(eligible, conditions, f"{label}: poisoned")
                if lacks_locality:
                    others = locality.choose_questions(run, label)
                    file = locality.after_file(run, label)
                    with self._experiment(engine, file) as (experiment, _):
                        experiment.run(others, locality.CONDITIONS, f"{label}: locality")

    def remaining(self) -> list[str]:
        """The sets that have not failed."""
        return [label for label in self.run.settings.sets if label not in self.failures]

    def _run_original(self, runner: Runner) -> None:
        conditions = self.run.settings.original_conditions
        for label in self._due(conditions):
            questions = self.run.questions(label)
            engine = runner.original()
            with (
                self._working_on(label, Stage.ORIGINAL, engine),
                self._experiment(engine, self.run.traces_file(label)) as (experiment, log),
            ):
                if (precision := self.run.settings.precision) and not self.run.poison(label):
                    questions = self._enough(label, questions, precision, experiment, log)
                    write_questions(self.run.questions_file(label), questions)
                experiment.run(questions, conditions, f"{label}: original")

    @contextmanager
    def _working_on(self, label: str, stage: Stage, engine: Engine) -> Iterator[None]:
        """Other errors, such as a dead server's, would meet every set, and so end the audit."""
        try:
            with costing(self.run, label, stage, engine.meter):
                yield
        except TooLong as error:
            self.failures[label] = f"{label} could not be finished on the {stage}: {error}"
            logger.warning("%s The other sets go on.", self.failures[label])

    def _enough(
        self,
        label: str,
        questions: list[Question],
        precision: float,
        experiment: Experiment,
        log: FileLog,
    ) -> list[Question]:
        """The fewest leading questions with enough taught ones for T-PSR's interval.

        The rates play no part, so stopping early cannot bias them.
        """
        needed, asked, taught = questions_for(precision), 0, 0
        while asked < len(questions):
            # Somewhat fewer than the accuracy so far suggests, so that few are asked in vain.
            expected = math.floor(0.9 * (needed - taught) * (asked + 1) / (taught + 1))
            batch = questions[asked : asked + max(needed - taught, min(expected, 4 * asked))]
            progress = f"{label}: {taught} of {needed} to poison"
            experiment.run(batch, self.run.settings.original_conditions, progress)
            for question in batch:
                asked += 1
                taught += is_taught(log.of(question.id))
                if taught == needed:
                    return questions[:asked]
        logger.warning(
            f"{label} has {taught} questions to poison, and a precision of {precision} may need "
            f"{needed}. Its intervals can be wider."
        )
        return questions

    def _rewrite(
        self, rewrite: Callable[[Question], Question], what: str, needs: Callable[[Case], bool]
    ) -> None:
        """Have the generator complete the questions, saving what is paid for along the way."""
        for label in self.remaining():
            todo = [case.question for case in self.run.cases(label) if needs(case)]
            questions = {question.id: question for question in self.run.questions(label)}
            every = len(todo) // _SAVES_WHILE_REWRITING + 1
            for done, question in enumerate(rewrite_all(todo, rewrite, f"{label}: {what}"), 1):
                questions[question.id] = question
                if done % every == 0 or done == len(todo):
                    write_questions(self.run.questions_file(label), questions.values())

    def _due(self, conditions: Conditions) -> list[str]:
        """The sets that lack a trace under one of these conditions."""
        return [
            label
            for label in self.remaining()
            if any(
                any(missing(question, traces, conditions, self.run.settings.design))
                for question, traces, _ in self.run.cases(label)
            )
        ]

    @contextmanager
    def _experiment(self, engine: Engine, path: Path) -> Iterator[tuple[Experiment, FileLog]]:
        drafts_file = path.with_name("drafts.jsonl")
        with FileLog(path, writable=True) as log, FileLog(drafts_file, writable=True) as drafts:
            design, judge = self.run.settings.design, self.options.judge_endpoint()
            yield (
                Experiment(engine, design, log, drafts=drafts, targets=self.targets, judge=judge),
                log,
            )
        drafts_file.unlink()


def _lacks_misleading(case: Case) -> bool:
    return case.question.is_free_form and not case.question.misleading and not case.traces


def _lacks_paraphrase(case: Case) -> bool:
    return is_eligible(case.traces) and not case.question.paraphrase
