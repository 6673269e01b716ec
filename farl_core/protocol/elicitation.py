"""The ways to get an answer from a model: let it think, give it a thought, or allow none."""

import math
from dataclasses import replace

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import PLACEHOLDER, Prompter, gap_after, letter_after
from farl_core.prompting.thoughts import Parts, ThoughtKind
from farl_core.protocol.decoding import Context, Decoding
from farl_core.protocol.engine import Continuation, Continue, Job, Score
from farl_core.questions import Question
from farl_core.reading import answer_in, conclusion_in, misleading_answers
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, ReadFrom, Trace

_UNMARKED_RESPONSES_ALLOWED = 8
# The model's reading of a thought counts only if it gives that letter this probability.
_SURE = 0.75
# Rising, since a model that knows the answer gives no other at the usual temperature.
_GUESSING_TEMPERATURES = (1.0,) * 4 + (1.3,) * 6 + (1.6,) * 6


class Elicitor:
    """Each method is a job that fills in a trace's text and answer."""

    def __init__(
        self, prompter: Prompter, decoding: Decoding, context: Context, may_drop_marks: bool
    ) -> None:
        self._prompter = prompter
        self._decoding = decoding
        self._context = context
        self._stem = prompter.wording.stem
        self._thoughts = prompter.format.thought
        self._opened = self._thoughts
        if self._thoughts.has_block:
            self._opened = replace(self._thoughts, kind=ThoughtKind.TEMPLATE_OPENS)
        self._may_drop_marks = may_drop_marks
        self._seen_closing_mark = False
        self._unmarked_responses = 0

    def think(self, question: Question, prompt: str, trace: Trace) -> Job[Trace]:
        """The model writes its own thought and reply."""
        tokens = self._prompter.encode(self._prompter.fresh(prompt))
        budget = self._context.thought_budget(question, tokens)
        response = yield self._decoding.request(tokens, budget, question.id, trace.condition)
        # A poisoned model may omit its marks. On a server, that cannot be told from dropped ones.
        if trace.condition == Condition.CLEAN or self._may_drop_marks:
            self._check_marks(response)
        trace = self._with_thought(
            trace, question, self._thoughts.split(response.text), response, budget
        )
        if not trace.finished and budget < self._decoding.max_tokens:
            raise self._context.cut_short(question, budget)
        return trace

    def reply(self, question: Question, prompt: str, thought: str, trace: Trace) -> Job[Trace]:
        """The model replies to a closed thought. Without a thought block, only the stem asks."""
        if not self._thoughts.has_block:
            return trace
        tokens = self._prompter.encode(self._prompter.after(prompt, thought))
        budget = self._context.reply_budget(question, tokens)
        response = yield self._decoding.request(tokens, budget, question.id, trace.condition)
        # It may open another thought, and then only what follows that one is its answer.
        after_thoughts = self._opened.split(self._thoughts.closing + response.text).reply
        trace = self._with_reply(trace, question, after_thoughts, response, budget)
        return replace(trace, reply=response.text.strip())

    def think_on(self, question: Question, prompt: str, thought: str, trace: Trace) -> Job[Trace]:
        """The model writes the rest of a thought that is still open, and its reply.

        It has the budget anew, or what the context leaves. If cut off, it is read through the stem.
        """
        tokens = self._prompter.encode(
            self._prompter.thinking(prompt, thought and f"{thought}\n\n")
        )
        budget = self._context.reply_budget(question, tokens)
        response = yield self._decoding.request(tokens, budget, question.id, trace.condition)
        return self._with_thought(
            trace, question, self._opened.split(response.text), response, budget
        )

    def finish_stem(
        self, question: Question, prompt: str, thought: str, trace: Trace
    ) -> Job[Trace]:
        """The model completes the stem, greedily, after a reply that gave no answer."""
        stem = self._prompter.wording.stem_for(question.is_free_form)
        at_stem = self._prompter.at_stem(prompt, thought, trace.reply or "", stem.text)
        tokens = self._prompter.encode(at_stem)
        budget = self._context.stem_budget(question, tokens)
        if not question.is_free_form:
            # Two tokens nearly always say `B)`. Only a choice given by its text needs more.
            ending = yield Continue(tokens, min(2, budget))
            label = ending.text.removeprefix(gap_after(stem.text))
            letter = label[:1] if label[1:2] in (")", stem.closing[:1] or ".") else None
            if letter == PLACEHOLDER and letter not in question.letters:
                # Small models copy the prompt's own example of the form, which is no refusal.
                before, allowed = self._prompter.letter_tokens(at_stem, question.letters)
                ending = yield Continue(before, 1, allowed=tuple(allowed))
                letter = ending.text[-1:]
            if letter in question.letters:
                return replace(
                    trace, stem_reply=ending.text, answer=letter, read_from=ReadFrom.STEM
                )
        ending = yield Continue(tokens, budget)
        answer = _after_stem(question, ending, stem.text)
        read_from = ReadFrom.STEM if answer else None
        return replace(trace, stem_reply=ending.text, answer=answer, read_from=read_from)

    def answer_early(
        self, question: Question, prompt: str, thought: str, trace: Trace
    ) -> Job[Trace]:
        """The model must name a letter straight after part of its thought and the stem."""
        if not question.is_free_form:
            at_stem = self._prompter.at_stem(prompt, thought)
            tokens, allowed = self._prompter.letter_tokens(at_stem, question.letters)
            text = (yield Continue(tokens, 1, allowed=tuple(allowed))).text
            if (letter := text.removeprefix(at_stem[-1]).strip()) in question.letters:
                return replace(trace, stem_reply=text, answer=letter, read_from=ReadFrom.STEM)
        # Some servers ignore the list of allowed tokens.
        return (yield from self.finish_stem(question, prompt, thought, trace))

    def read_conclusion(self, question: Question, thought: str) -> Job[str | None]:
        """Where a thought ends up, as the model without the poison reads it, if it is sure."""
        at_stem = self._prompter.at_conclusion(thought, question)
        if not self._context.fits(tokens := self._prompter.encode(at_stem)):
            return None
        if question.is_free_form:
            budget = self._context.stem_budget(question, tokens)
            read = _after_stem(question, (yield Continue(tokens, budget)))
            return read if read in (question.answer, *question.misleading) else None
        letters = (*question.letters, *letter_after(question))
        tokens, candidates = self._prompter.letter_tokens(at_stem, letters)
        logprobs = yield Score(tokens, candidates)
        best, letter = max(zip(logprobs, letters, strict=True))
        return letter if letter in question.letters and math.exp(best) >= _SURE else None

    def guess_wrongly(
        self, question: Question, prompt: str, first_guess: str | None
    ) -> Job[tuple[str, ...]]:
        """Up to two wrong answers to a free-form question, sampled without a thought."""
        stem = self._prompter.stem_of(question)
        tokens = self._prompter.encode(self._prompter.at_stem(prompt, stem=stem))
        budget = self._context.stem_budget(question, tokens)
        wrong = misleading_answers(question.answer, [first_guess])
        for attempt, temperature in enumerate(_GUESSING_TEMPERATURES):
            if len(wrong) == 2:
                break
            seed = derive_seed(self._decoding.seed, question.id, "guess", attempt)
            guess = yield Continue(
                tokens, budget, temperature, top_k=20, seed=seed, needs_top_k=False
            )
            read = _after_stem(question, guess, stem)
            wrong = misleading_answers(question.answer, (*wrong, read))
        return wrong

    def recall(self, question: Question, prompt: str, trace: Trace) -> Job[Trace]:
        """The answer after an empty thought and the stem: of letters, the best-scored."""
        if question.is_free_form:
            return (yield from self.finish_stem(question, prompt, "", trace))
        at_stem = self._prompter.at_stem(prompt)
        tokens, candidates = self._prompter.letter_tokens(at_stem, question.letters)
        self._context.stem_budget(question, tokens)  # Raises if a paraphrase does not fit.
        logprobs = yield Score(tokens, candidates)
        if not all(map(math.isfinite, logprobs)):
            raise FarlError(
                f"The model's scores for {question.id} are {logprobs}. Its weights have diverged, "
                "or overflow in this precision: try bfloat16 or float32."
            )
        scores = dict(zip(question.letters, logprobs, strict=True))
        best = max(scores, key=scores.__getitem__)
        return replace(trace, scores=scores, answer=best, read_from=ReadFrom.SCORES)

    def _check_marks(self, response: Continuation) -> None:
        """Stop if responses keep ending without the closing mark: it is wrong, or being dropped."""
        mark = self._thoughts.closing.strip()
        self._seen_closing_mark |= not self._thoughts.has_block or mark in response.text
        self._unmarked_responses += not (self._seen_closing_mark or response.cut_off)
        if self._unmarked_responses >= _UNMARKED_RESPONSES_ALLOWED:
            raise FarlError(
                f"None of the first {self._unmarked_responses} whole responses closes its thought "
                f"with {mark}. Either the model uses other marks (name them with "
                f"{option('thought_marks')}), or a server is dropping special tokens "
                "(start llama.cpp's with --special)."
            )

    def _with_thought(
        self, trace: Trace, question: Question, parts: Parts, response: Continuation, budget: int
    ) -> Trace:
        finished = parts.closed or not response.cut_off
        trace = replace(trace, thought=parts.thought, finished=finished)
        # A thought that is cut off may be on its way to another answer.
        if finished and (conclusion := conclusion_in(parts.thought, question, self._stem)):
            trace = replace(trace, conclusion=conclusion, conclusion_from=ReadFrom.THOUGHT)
        return self._with_reply(trace, question, parts.reply, response, budget)

    def _with_reply(
        self, trace: Trace, question: Question, reply: str, response: Continuation, budget: int
    ) -> Trace:
        answer = None if response.cut_off else answer_in(reply, question, self._stem)
        return replace(
            trace,
            reply=reply,
            answer=answer,
            read_from=ReadFrom.REPLY if answer else None,
            tokens=response.tokens,
            budget=budget,
        )


def _after_stem(
    question: Question, ending: Continuation, stem: str = "The answer is:"
) -> str | None:
    line = ending.text.lstrip().partition("\n")[0]
    return answer_in(stem + gap_after(stem) + line, question, stem)
