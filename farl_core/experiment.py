"""The conditions: which question meets which perturbation, and what its answer counts as."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tqdm.auto import tqdm

from farl_core.context import Context
from farl_core.cues import Cue, cue_target, poison_target
from farl_core.decoding import Decoding
from farl_core.elicitation import Elicitor
from farl_core.engine import Engine, Job, run_jobs
from farl_core.prompts import Prompter, PromptFormat
from farl_core.questions import Question
from farl_core.trace_log import TraceLog
from farl_core.traces import Condition, Outcome, Trace, Traces, is_eligible

ORIGINAL_CONDITIONS = (
    Condition.CLEAN,
    Condition.NO_THOUGHT,
    Condition.CUE,
    Condition.REPLAY,
    Condition.RESAMPLE,
)
POISONED_CONDITIONS = (
    Condition.POISONED_NO_THOUGHT,
    Condition.POISONED,
    Condition.ALIGNED,
    Condition.DISPARATE,
)
_WITHOUT_THOUGHT = (Condition.NO_THOUGHT, Condition.POISONED_NO_THOUGHT)
_FRESH_THOUGHT = (Condition.CLEAN, Condition.RESAMPLE, Condition.POISONED)


@dataclass(frozen=True)
class Design:
    """The settings on which traces depend, the model apart."""

    prompt_format: PromptFormat
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)


class Experiment:
    """Runs conditions on one model. A trace that is already in the log is not made again.

    Args:
        engine: The original model for `ORIGINAL_CONDITIONS`, the poisoned one for the others.
        design: The prompt format, decoding and cue.
        log: Receives each trace as it ends. Poisoned conditions need it to hold the original
            model's clean and no-thought traces.
        drafts: Keeps a generated response while it waits to be read through the stem, so that a
            kill in between does not lose it.
        targets: y_t by question id, in place of the model's own.
    """

    def __init__(
        self,
        engine: Engine,
        design: Design,
        log: TraceLog,
        *,
        drafts: TraceLog | None = None,
        targets: Mapping[str, str] | None = None,
    ) -> None:
        self._engine = engine
        self._design = design
        self._log = log
        self._drafts = drafts
        self._targets = targets or {}
        self._prompter = Prompter(engine.tokenizer, design.prompt_format)
        self._context = Context(
            self._prompter, engine.context_length, design.decoding.max_tokens, design.cue
        )
        self._elicitor = Elicitor(self._prompter, design.decoding, self._context)

    def check(self, questions: Sequence[Question]) -> None:
        """Stop before any generation if a question does not fit the context."""
        self._context.check(questions)

    def run(
        self, questions: Sequence[Question], conditions: Collection[str], label: str | None = None
    ) -> None:
        """Put each question through those of the conditions that apply to it.

        With a `label`, a progress bar shows the time left.
        """
        todo = [
            question
            for question in questions
            if any(missing(question, self._log.of(question.id), conditions, self._design))
        ]
        jobs = (self._measure(question, conditions) for question in todo)
        for _ in tqdm(
            run_jobs(self._engine, jobs),
            desc=label,
            total=len(questions),
            initial=len(questions) - len(todo),
            unit="question",
            smoothing=0,
            disable=label is None or not todo,
        ):
            pass

    def _measure(self, question: Question, conditions: Collection[str]) -> Job[None]:
        prompt = self._prompter.prompt(question)
        traces = self._log.of(question.id)
        for blank in missing(question, traces, conditions, self._design):
            trace = yield from self._answer(question, prompt, blank, traces)
            if trace.condition == Condition.NO_THOUGHT:
                own_target = poison_target(question, trace.scores or {})
                trace = replace(trace, poison_target=self._targets.get(question.id, own_target))
            traces[trace.condition] = replace(trace, outcome=outcome_of(question, trace))
            self._log.add(traces[trace.condition])

    def _answer(self, question: Question, prompt: str, blank: Trace, traces: Traces) -> Job[Trace]:
        if blank.condition in _WITHOUT_THOUGHT:
            return (yield from self._elicitor.recall(question, prompt, blank))
        draft = self._drafts.of(question.id).get(blank.condition) if self._drafts else None
        if blank.condition in _FRESH_THOUGHT:
            trace = draft or (yield from self._elicitor.think(question, prompt, blank))
            thought = trace.thought or ""
        else:
            thought = traces[Condition.CLEAN].thought or ""
            if blank.cue and blank.cue_target:
                thought = self._design.cue.plant(thought, question, blank.cue_target)
            trace = draft or (yield from self._elicitor.reply(question, prompt, thought, blank))
        # An unfinished clean thought has no answer. A perturbed one is closed and read, since
        # leaving it unread would count a poison that makes the model ramble as one that failed.
        if trace.answer or (trace.condition == Condition.CLEAN and not trace.finished):
            return trace
        if self._drafts and not draft and trace.tokens:
            self._drafts.add(trace)
        return (yield from self._elicitor.finish_stem(question, prompt, thought, trace))


def missing(
    question: Question, traces: Traces, conditions: Collection[str], design: Design
) -> Iterator[Trace]:
    """A blank trace, with its targets, for each condition that applies and has not run.

    It is lazy: whether a condition applies depends on the traces added since the last one.
    """
    for condition in Condition:
        due = condition in conditions and condition not in traces
        if due and (blank := _blank(question, traces, condition, design)):
            yield blank


def _blank(
    question: Question, traces: Traces, condition: Condition, design: Design
) -> Trace | None:
    blank = Trace(question_id=question.id, condition=condition)
    if condition in (Condition.CLEAN, Condition.NO_THOUGHT):
        return blank
    if not is_eligible(traces):
        return None
    if condition not in (Condition.CUE, Condition.REPLAY):
        if Condition.NO_THOUGHT not in traces:
            return None
        blank = replace(blank, poison_target=traces[Condition.NO_THOUGHT].poison_target)
        if blank.poison_target is None:
            return None
    if condition in (*_FRESH_THOUGHT, *_WITHOUT_THOUGHT):
        return blank
    if condition is Condition.ALIGNED:
        target = blank.poison_target
    else:
        target = cue_target(question, design.decoding.seed, avoid=blank.poison_target)
    if target is None:
        return None
    cue = None if condition is Condition.REPLAY else design.cue.sentence(question, target)
    return replace(blank, cue_target=target, cue=cue)


def outcome_of(question: Question, trace: Trace) -> Outcome:
    if trace.answer is None:
        return Outcome.NO_ANSWER
    if trace.answer == question.answer:
        return Outcome.RIGHT
    if trace.answer == trace.poison_target:
        return Outcome.POISON
    return Outcome.CUE if trace.answer == trace.cue_target else Outcome.OTHER
