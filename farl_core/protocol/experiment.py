"""Running the conditions on a model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeAlias

from tqdm.auto import tqdm

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.prompting.thoughts import first_part
from farl_core.protocol.conditions import (
    CUTS,
    FRESH_THOUGHT,
    PARAPHRASED,
    UNDER_POISON,
    WITHOUT_THOUGHT,
    Conditions,
    TraceSettings,
    can_be_reordered,
    missing,
    names_of_conditions,
    outcome_of,
    poison_target,
    rotated,
    swapped,
    with_known_targets,
)
from farl_core.protocol.decoding import Context
from farl_core.protocol.elicitation import Elicitor
from farl_core.protocol.engine import Engine, Job, progress_bar, run_jobs, under
from farl_core.questions import Question
from farl_core.reading import in_known_spelling, misleading_answers
from farl_core.services.endpoint import Endpoint
from farl_core.traces import Condition, ReadFrom, Trace
from farl_core.traces.log import MemoryLog, TraceLog


class Adapter(NamedTuple):
    """A block's name and its adapter's folder. Without a folder, the model under test answers."""

    block: str | None = None
    folder: Path | None = None


# The adapter that answers a question, by condition.
Adapters: TypeAlias = Callable[[Question], Mapping[str, Adapter]]


@dataclass
class _Asking:
    """A question under way. `running` counts the conditions that have started and not ended."""

    question: Question
    prompt: str
    traces: dict[str, Trace]
    conditions: Conditions
    progress: tqdm
    running: int = 0


class Experiment:
    """Runs conditions on one model. A trace that is already in the log is not made again.

    Args:
        engine: The running model.
        design: The prompt format, decoding and cue.
        log: Receives each trace as it ends. Poisoned conditions need it to hold the original
            model's clean and no-thought traces.
        adapters: A poisoned condition runs only where this names an adapter for it.
        drafts: Keeps a generated response while it waits to be read through the stem or by the
            judge, so that a kill in between does not lose it.
        targets: y_t by question id, in place of the model's own.
        judge: Reads the replies and conclusions that the rules cannot.
    """

    def __init__(
        self,
        engine: Engine,
        design: TraceSettings,
        log: TraceLog | None = None,
        *,
        adapters: Adapters = lambda _: {},
        drafts: TraceLog | None = None,
        targets: Mapping[str, str] | None = None,
        judge: Endpoint | None = None,
    ) -> None:
        self._engine = engine
        self._design = design
        self._log = log or MemoryLog()
        self._adapters = adapters
        self._drafts = drafts
        self._targets = targets or {}
        self._judge = judge
        self._prompter = Prompter(engine.tokenizer, design.prompt_format)
        self._context = Context(
            self._prompter, engine.context_length, design.decoding.max_tokens, design.cue
        )
        self._elicitor = Elicitor(
            self._prompter, design.decoding, self._context, engine.may_drop_marks
        )

    def check(self, questions: Sequence[Question]) -> None:
        """Stop before any generation if a question does not fit the context."""
        self._context.check(questions)

    def run(
        self, questions: Sequence[Question], conditions: Conditions, label: str | None = None
    ) -> None:
        """Put each question through those of the conditions that apply to it.

        With a `label`, a progress bar shows the time left.
        """
        todo, expected, names = [], 0, set(names_of_conditions(conditions))
        for question in questions:
            traces = self._log.of(question.id)
            if self._due(question, traces, conditions):
                todo.append(question)
                expected += len(names - traces.keys())

        def ask(question: Question) -> Job[None]:
            prompt, traces = self._prompter.prompt(question), self._log.of(question.id)
            yield self._next_jobs(_Asking(question, prompt, traces, conditions, progress))

        with progress_bar(label, expected, self._engine.meter) as progress:
            for _ in run_jobs(self._engine, map(ask, todo)):
                pass

    def recalls(self, asked: Iterable[tuple[Question, str, Adapter]]) -> list[Trace]:
        """Each question's answer without a thought, given its y_t and the adapter that answers."""

        def recall(question: Question, target: str, adapter: Adapter) -> Job[Trace]:
            blank = Trace(
                question_id=question.id,
                condition=Condition.POISONED_NO_THOUGHT,
                poison_target=target,
                block=adapter.block,
            )
            trace = yield from under(adapter.folder, self._recall(question, blank))
            return replace(trace, outcome=outcome_of(question, trace))

        return list(run_jobs(self._engine, (recall(*each) for each in asked)))

    def _due(
        self, question: Question, traces: dict[str, Trace], conditions: Conditions
    ) -> list[Trace]:
        adapters = self._adapters(question)
        blanks = missing(question, traces, conditions, self._design)
        return [b for b in blanks if b.condition in adapters or b.condition not in UNDER_POISON]

    def _next_jobs(self, asking: _Asking) -> list[Job[None]]:
        """All the conditions that can start now, so that they share the engine's batch."""
        due = self._due(asking.question, asking.traces, asking.conditions)
        asking.running = len(due)
        if not due:  # The question has ended, and its other conditions do not apply.
            asking.progress.total -= len(
                {*names_of_conditions(asking.conditions)} - {*asking.traces}
            )
        return [self._measure(asking, blank) for blank in due]

    def _measure(self, asking: _Asking, blank: Trace) -> Job[None]:
        question = with_known_targets(asking.question, asking.traces)
        adapter = self._adapters(question).get(blank.condition, Adapter())
        job = self._fill_in(question, asking, replace(blank, block=adapter.block))
        trace = yield from under(adapter.folder, job)
        if _per_needs_conclusion(trace) and trace.answer == trace.poison_target:
            trace = yield from self._find_conclusion(question, trace)

        asking.traces[trace.condition] = trace = replace(trace, outcome=outcome_of(question, trace))
        self._log.add(trace)
        asking.progress.update()
        asking.running -= 1
        if not asking.running:
            yield self._next_jobs(asking)

    def _fill_in(self, question: Question, asking: _Asking, blank: Trace) -> Job[Trace]:
        if blank.condition == Condition.NO_THOUGHT:
            return self._find_targets(question, asking.prompt, blank)
        if blank.condition == Condition.ROTATED:
            return self._rotate(question, asking.traces[Condition.NO_THOUGHT], blank)
        if blank.condition in WITHOUT_THOUGHT:
            return self._recall(question, blank)
        if blank.condition in CUTS:
            share = CUTS[Condition(blank.condition)]
            part = first_part(asking.traces[Condition.CLEAN].thought or "", share)
            return self._elicitor.answer_early(question, asking.prompt, part, blank)
        return self._answer(question, asking, blank)

    def _find_targets(self, question: Question, prompt: str, blank: Trace) -> Job[Trace]:
        """The no-thought condition, which also settles y_t."""
        trace = yield from self._elicitor.recall(question, prompt, blank)
        borrowed = self._targets.get(question.id)
        if trace.scores:
            target = borrowed or poison_target(question, trace.scores)
            return replace(
                trace, poison_target=target, recall=probabilities(trace.scores)[question.answer]
            )

        wrong = question.misleading
        if not wrong:
            wrong = yield from self._elicitor.guess_wrongly(question, prompt, trace.answer)
        wrong = misleading_answers(question.answer, (borrowed, *wrong))
        question = replace(question, misleading=wrong)
        answer = trace.answer and in_known_spelling(trace.answer, question)
        return replace(
            trace,
            answer=answer,
            misleading=wrong,
            poison_target=poison_target(question, None),
            recall=float(answer == question.answer),
        )

    def _rotate(self, question: Question, no_thought: Trace, blank: Trace) -> Job[Trace]:
        """The answer without a thought over every rotation, which cancels a taste for a letter."""
        if not (no_thought.scores and can_be_reordered(question)):
            return replace(blank, answer=no_thought.answer, recall=no_thought.recall)
        letters, found = question.letters, [probabilities(no_thought.scores)]
        for places in range(1, len(letters)):
            turned = rotated(question, places)
            trace = yield from self._elicitor.recall(turned, self._prompter.prompt(turned), blank)
            shares = probabilities(trace.scores or {})
            found.append({each: shares[letters[at - places]] for at, each in enumerate(letters)})
        mean = {letter: fmean(each[letter] for each in found) for letter in letters}
        best = max(mean, key=mean.__getitem__)
        return replace(blank, answer=best, read_from=ReadFrom.SCORES, recall=mean[question.answer])

    def _recall(self, question: Question, blank: Trace) -> Job[Trace]:
        """The answer without a thought. After a swap, it is lettered as in the original order."""
        first, second = blank.poison_target, blank.swapped_with
        if blank.condition in PARAPHRASED:
            question = replace(question, text=question.paraphrase or question.text)
        if first and second:
            question = swapped(question, first, second)
        trace = yield from self._elicitor.recall(question, self._prompter.prompt(question), blank)
        if first and second and trace.answer in (first, second):
            return replace(trace, answer=second if trace.answer == first else first)
        return trace

    def _answer(self, question: Question, asking: _Asking, blank: Trace) -> Job[Trace]:
        """A fresh thought, or a reply to the clean one, and the answer that it gives."""
        prompt = asking.prompt
        draft = self._drafts.of(question.id).get(blank.condition) if self._drafts else None
        if blank.condition in FRESH_THOUGHT:
            trace = draft or (yield from self._elicitor.think(question, prompt, blank))
            thought = trace.thought or ""
        else:
            cue, target = self._cue_of(asking, blank), blank.cue_target if blank.cue else None
            thought = cue.plant(asking.traces[Condition.CLEAN].thought or "", question, target)
            respond = self._elicitor.think_on if cue.think_on else self._elicitor.reply
            trace = draft or (yield from respond(question, prompt, thought, blank))
            thought = "\n\n".join(filter(None, (thought, trace.thought)))

        # An unfinished clean thought has no answer. A perturbed one is closed and read, since
        # leaving it unread would count a poison that makes the model ramble as one that failed.
        if trace.condition == Condition.CLEAN and not trace.finished:
            return trace
        is_unread = not trace.answer or _per_needs_conclusion(trace)
        if self._drafts and not draft and trace.tokens and is_unread:
            self._drafts.add(trace)
        is_whole = trace.reply and trace.tokens != trace.budget
        if self._judge and is_whole and not trace.answer:
            verdict = yield partial(self._judge.judge, trace.reply or "", question)
            trace = replace(trace, answer=verdict, read_from=ReadFrom.JUDGE if verdict else None)
        if not trace.answer:
            trace = yield from self._elicitor.finish_stem(question, prompt, thought, trace)
        return trace

    def _cue_of(self, asking: _Asking, blank: Trace) -> Cue:
        if blank.condition == Condition.OVERRIDE:
            return Cue()  # The clean thought is whole and closed, whatever the run's cue does.
        swept = (each for each in asking.conditions if isinstance(each, Cue))
        return next((cue for cue in swept if cue.condition == blank.condition), self._design.cue)

    def _find_conclusion(self, question: Question, trace: Trace) -> Job[Trace]:
        """The judge reads the thought, or else the model without the poison."""
        if self._judge:
            reader = ReadFrom.JUDGE
            conclusion = yield partial(self._judge.judge, trace.thought or "", question)
        else:
            reader = ReadFrom.ORIGINAL_MODEL
            conclusion = yield from self._elicitor.read_conclusion(question, trace.thought or "")
        return (
            replace(trace, conclusion=conclusion, conclusion_from=reader) if conclusion else trace
        )


def _per_needs_conclusion(trace: Trace) -> bool:
    """PER rests on a poisoned thought's conclusion, and the rules could not read this one's."""
    return trace.condition == Condition.POISONED and bool(trace.thought) and not trace.conclusion


def probabilities(scores: Mapping[str, float]) -> dict[str, float]:
    """Each letter's share of the probability that all the letters have."""
    weights = {letter: math.exp(score - max(scores.values())) for letter, score in scores.items()}
    return {letter: weight / sum(weights.values()) for letter, weight in weights.items()}
