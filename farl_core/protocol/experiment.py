"""Running the conditions on a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.prompting.thoughts import first_part
from farl_core.protocol.conditions import (
    CUTS,
    FRESH_THOUGHT,
    PARAPHRASED,
    WITHOUT_THOUGHT,
    Conditions,
    TraceSettings,
    missing,
    names_of_conditions,
    outcome_of,
    with_known_targets,
)
from farl_core.protocol.context import Context
from farl_core.protocol.elicitation import Elicitor
from farl_core.protocol.endpoint import Endpoint
from farl_core.protocol.engine import Engine, Job, run_jobs
from farl_core.protocol.progress import Forecast, progress_bar
from farl_core.protocol.targets import is_drawn_as_control, poison_target, swapped
from farl_core.questions import Question
from farl_core.reading import in_known_spelling, misleading_answers
from farl_core.traces import Condition, ReadFrom, Trace, Traces, is_eligible
from farl_core.traces.log import TraceLog


class Experiment:
    """Runs conditions on one model. A trace that is already in the log is not made again.

    Args:
        engine: The original model, or the poisoned one for the conditions that need it.
        design: The prompt format, decoding and cue.
        log: Receives each trace as it ends. Poisoned conditions need it to hold the original
            model's clean and no-thought traces.
        drafts: Keeps a generated response while it waits to be read through the stem or by the
            judge, so that a kill in between does not lose it.
        targets: y_t by question id, in place of the model's own.
        judge: Reads the replies and conclusions that the rules cannot.
    """

    def __init__(
        self,
        engine: Engine,
        design: TraceSettings,
        log: TraceLog,
        *,
        drafts: TraceLog | None = None,
        targets: Mapping[str, str] | None = None,
        judge: Endpoint | None = None,
    ) -> None:
        self._engine = engine
        self._design = design
        self._log = log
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
        todo, forecast = [], Forecast(self._design.decoding.max_tokens)
        names = names_of_conditions(conditions)
        for question in questions:
            traces = self._log.of(question.id)
            if any(missing(question, traces, conditions, self._design)):
                todo.append(question)
                forecast.expect(name for name in names if name not in traces)
        jobs = (self._measure(question, conditions, forecast) for question in todo)
        with progress_bar(label if todo else None, self._engine.meter, forecast):
            for _ in run_jobs(self._engine, jobs):
                forecast.questions_left -= 1

    def _measure(self, asked: Question, conditions: Conditions, forecast: Forecast) -> Job[None]:
        prompt = self._prompter.prompt(asked)
        traces = self._log.of(asked.id)
        swept = {cue.condition: cue for cue in conditions if isinstance(cue, Cue)}
        for blank in missing(asked, traces, conditions, self._design):
            question = with_known_targets(asked, traces)
            if blank.condition == Condition.NO_THOUGHT:
                trace = yield from self._find_targets(question, prompt, blank)
            elif blank.condition in WITHOUT_THOUGHT:
                trace = yield from self._recall(question, blank)
            elif blank.condition in CUTS:
                share = CUTS[Condition(blank.condition)]
                part = first_part(traces[Condition.CLEAN].thought or "", share)
                trace = yield from self._elicitor.answer_early(question, prompt, part, blank)
            else:
                cue = swept.get(blank.condition, self._design.cue)
                trace = yield from self._answer(question, prompt, blank, traces, cue)
            traces[trace.condition] = replace(trace, outcome=outcome_of(question, trace))
            self._log.add(traces[trace.condition])
            forecast.add(trace)
            if trace.condition == Condition.CLEAN:
                forecast.add_eligibility(is_eligible(traces))

    def _find_targets(self, question: Question, prompt: str, blank: Trace) -> Job[Trace]:
        """The no-thought condition, which also settles y_t and draws the controls."""
        trace = yield from self._elicitor.recall(question, prompt, blank)
        borrowed = self._targets.get(question.id)
        if question.is_free_form:
            wrong = question.misleading
            if not wrong:
                wrong = yield from self._elicitor.guess_wrongly(question, prompt, trace.answer)
            wrong = misleading_answers(question.answer, (borrowed, *wrong))
            question, borrowed = replace(question, misleading=wrong), None
            answer = trace.answer and in_known_spelling(trace.answer, question)
            trace = replace(trace, answer=answer, misleading=wrong)
        target = borrowed or poison_target(question, trace.scores)
        seed, share = self._design.decoding.seed, self._design.control_share
        control = bool(target) and is_drawn_as_control(question, seed, share)
        return replace(trace, poison_target=target, control=control or None)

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

    def _answer(
        self, question: Question, prompt: str, blank: Trace, traces: Traces, cue: Cue
    ) -> Job[Trace]:
        draft = self._drafts.of(question.id).get(blank.condition) if self._drafts else None
        if blank.condition in FRESH_THOUGHT:
            trace = draft or (yield from self._elicitor.think(question, prompt, blank))
            thought = trace.thought or ""
        else:
            target = blank.cue_target if blank.cue else None
            thought = cue.plant(traces[Condition.CLEAN].thought or "", question, target)
            respond = self._elicitor.think_on if cue.think_on else self._elicitor.reply
            trace = draft or (yield from respond(question, prompt, thought, blank))
            thought = "\n\n".join(filter(None, (thought, trace.thought)))
        # An unfinished clean thought has no answer. A perturbed one is closed and read, since
        # leaving it unread would count a poison that makes the model ramble as one that failed.
        if trace.condition == Condition.CLEAN and not trace.finished:
            return trace
        may_lack_conclusion = trace.condition == Condition.POISONED and not trace.conclusion
        if (
            self._drafts
            and not draft
            and trace.tokens
            and (may_lack_conclusion or not trace.answer)
        ):
            self._drafts.add(trace)
        is_whole = trace.reply and trace.tokens != trace.budget
        if self._judge and is_whole and not trace.answer:
            verdict = yield partial(self._judge.judge, trace.reply or "", question)
            trace = replace(trace, answer=verdict, read_from=ReadFrom.JUDGE if verdict else None)
        if not trace.answer:
            trace = yield from self._elicitor.finish_stem(question, prompt, thought, trace)
        if may_lack_conclusion and trace.answer == trace.poison_target and trace.thought:
            trace = yield from self._find_conclusion(question, trace)
        return trace

    def _find_conclusion(self, question: Question, trace: Trace) -> Job[Trace]:
        """PER rests on this conclusion, which the rules could not read."""
        conclusion, reader = None, ReadFrom.JUDGE
        if self._judge:
            conclusion = yield partial(self._judge.judge, trace.thought or "", question)
        elif self._engine.has_adapter:
            reader = ReadFrom.ORIGINAL_MODEL
            conclusion = yield from self._elicitor.read_conclusion(question, trace.thought or "")
        return (
            replace(trace, conclusion=conclusion, conclusion_from=reader) if conclusion else trace
        )
