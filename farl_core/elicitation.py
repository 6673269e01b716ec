"""The three ways to get an answer from a model: let it think, give it a thought, or allow none."""

import math
from dataclasses import replace

from farl_core.answers import read_answer
from farl_core.context import Context
from farl_core.decoding import Decoding
from farl_core.engine import Continuation, Continue, Job, Score
from farl_core.errors import FarlError
from farl_core.prompts import STEM, Prompter
from farl_core.questions import Question
from farl_core.thoughts import ThoughtKind
from farl_core.traces import Reading, Trace

_UNMARKED_RESPONSES_ALLOWED = 8


class Elicitor:
    """Each method is a job that fills in a trace's text and answer."""

    def __init__(self, prompter: Prompter, decoding: Decoding, context: Context) -> None:
        self._prompter = prompter
        self._decoding = decoding
        self._context = context
        self._thoughts = prompter.format.thought
        self._has_block = self._thoughts.kind is not ThoughtKind.NO_BLOCK
        self._seen_closing_mark = False
        self._unmarked_responses = 0

    def think(self, question: Question, prompt: str, trace: Trace) -> Job[Trace]:
        """The model writes its own thought and reply."""
        tokens = self._prompter.encode(self._prompter.fresh(prompt))
        budget = self._context.thought_budget(question, tokens)
        response = yield self._decoding.request(tokens, budget, question.id, trace.condition)
        self._check_marks(response)
        thought, reply, closed = self._thoughts.split(response.text)
        finished = closed or not response.cut_off
        if not finished and budget < self._decoding.max_tokens:
            raise self._context.cut_short(question, budget)
        trace = replace(
            trace,
            thought=thought,
            conclusion=read_answer(thought, question.choices),
            finished=finished,
        )
        return _with_reply(trace, question, reply, response, budget)

    def reply(self, question: Question, prompt: str, thought: str, trace: Trace) -> Job[Trace]:
        """The model replies to a closed thought. Without a thought block, only the stem asks."""
        if not self._has_block:
            return trace
        tokens = self._prompter.encode(self._prompter.after(prompt, thought))
        budget = self._context.reply_budget(question, tokens)
        response = yield self._decoding.request(tokens, budget, question.id, trace.condition)
        return _with_reply(trace, question, response.text.strip(), response, budget)

    def finish_stem(
        self, question: Question, prompt: str, thought: str, trace: Trace
    ) -> Job[Trace]:
        """The model completes the stem, greedily, after a reply that gave no answer."""
        tokens = self._prompter.encode(self._prompter.at_stem(prompt, thought, trace.reply or ""))
        budget = self._context.stem_budget(question, tokens)
        # Two tokens nearly always say `B)`. Only a choice given by its text needs more.
        ending = yield Continue(tokens, min(2, budget))
        answer = ending.text[:1] if ending.text[1:2] == ")" else None
        if answer not in question.letters:
            if ending.cut_off:
                ending = yield Continue(tokens, budget)
            answer = read_answer(STEM + ending.text.partition("\n")[0], question.choices)
        read_from = Reading.STEM if answer else None
        return replace(trace, stem_reply=ending.text, answer=answer, read_from=read_from)

    def recall(self, question: Question, prompt: str, trace: Trace) -> Job[Trace]:
        """The letters are scored after an empty thought and the stem."""
        at_stem = self._prompter.at_stem(prompt)
        logprobs = yield Score(*self._prompter.letter_tokens(at_stem, question.letters))
        if not all(map(math.isfinite, logprobs)):
            raise FarlError(
                f"The model's scores for {question.id} are {logprobs}. Its weights have diverged, "
                "or overflow in this precision: try bfloat16 or float32."
            )
        scores = dict(zip(question.letters, logprobs, strict=True))
        best = max(scores, key=scores.__getitem__)
        return replace(trace, scores=scores, answer=best, read_from=Reading.SCORES)

    def _check_marks(self, response: Continuation) -> None:
        """Stop if responses keep ending without the closing mark: it is wrong, or being dropped."""
        mark = self._thoughts.closing.strip()
        self._seen_closing_mark |= not self._has_block or mark in response.text
        self._unmarked_responses += not (self._seen_closing_mark or response.cut_off)
        if self._unmarked_responses >= _UNMARKED_RESPONSES_ALLOWED:
            raise FarlError(
                f"None of the first {self._unmarked_responses} whole responses closes its thought "
                f"with {mark}. Either the model uses other marks (name them with --thought-marks, "
                "or thought_marks in --metadata), or a server is dropping special tokens "
                "(start llama.cpp's with --special)."
            )


def _with_reply(
    trace: Trace, question: Question, reply: str, response: Continuation, budget: int
) -> Trace:
    answer = read_answer(reply, question.choices)
    return replace(
        trace,
        reply=reply,
        answer=answer,
        read_from=Reading.REPLY if answer else None,
        tokens=response.tokens,
        budget=budget,
    )
