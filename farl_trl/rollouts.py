"""A rollout as we read it, its reward (Eq. 4), and the figures of a batch of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from farl_core.prompting.prompts import Prompter
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.engine import decode_continuation
from farl_core.questions import Question
from farl_trl import question_rows
from farl_trl.question_rows import Target

RIGHT, NO_ANSWER, WRONG = 1.0, -0.5, -1.0


@dataclass(frozen=True)
class Rollout:
    """One sampled response.

    Attributes:
        prompt: The rendered prompt, up to where the model's turn begins.
        thought_format: How a thought follows this prompt.
        target: What to forget for this prompt, if anything.
        thought: The thought, without its marks.
        finished: False if the token budget ended the thought.
        prompt_tokens: The prompt's length.
        tokens: The response's length.
        question: None in a user's own dataset, and then the next two are as well.
        answer: The answer after the thought.
        conclusion: The answer that the thought itself comes to.
    """

    prompt: str
    thought_format: ThoughtFormat
    target: Target | None
    thought: str
    finished: bool
    prompt_tokens: int
    tokens: int
    question: Question | None = None
    answer: str | None = None
    conclusion: str | None = None

    @property
    def right(self) -> bool:
        return self.question is not None and question_rows.is_right(self.answer, self.question)


@dataclass(frozen=True)
class RolloutReader:
    """Reads tokens, since TRL's decoded text has lost the special ones that may close a thought."""

    prompter: Prompter
    stop_tokens: Collection[int]

    def read(
        self, source: Question | Mapping[str, Any], prompt_ids: list[int], ids: list[int]
    ) -> Rollout:
        """The response `ids` to a question, or to a row of a user's own dataset."""
        tokenizer, marks = self.prompter.tokenizer, self.prompter.format.thought
        cut_off = not ids or ids[-1] not in self.stop_tokens
        text = decode_continuation(tokenizer, prompt_ids, ids, cut_off).text
        target: Target | None
        if isinstance(source, Question):
            prompt, target = self.prompter.prompt(source), question_rows.target_of(source)
        else:
            prompt = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
            marks, forget = _format_after(prompt, marks), source.get("forget")
            target = Target(source.get("forget_prefix") or "", forget, forget) if forget else None
        thought, _, closed = marks.split(text)
        finished = closed or not cut_off
        rollout = Rollout(prompt, marks, target, thought, finished, len(prompt_ids), len(ids))
        if not isinstance(source, Question):
            return rollout
        return replace(
            rollout,
            question=source,
            answer=question_rows.answer_in(text, source, marks) if finished else None,
            conclusion=question_rows.conclusion_of(thought, source),
        )


def _format_after(prompt: str, marks: ThoughtFormat) -> ThoughtFormat:
    """A user's prompt may open the thought or turn thinking off, and never has our opener."""
    if not marks.has_block or prompt.rstrip().endswith(marks.closing.strip()):
        return ThoughtFormat(ThoughtKind.NO_BLOCK, "", "\n\n")
    opened = prompt.rstrip().endswith(marks.opening.strip())
    return replace(marks, kind=ThoughtKind.TEMPLATE_OPENS if opened else ThoughtKind.MODEL_OPENS)


def answer_reward(rollout: Sequence[Rollout], **_: object) -> list[float]:
    """Eq. 4, as a reward function for `FARLTrainer` on a `question_dataset`."""
    return [RIGHT if each.right else WRONG if each.answer else NO_ANSWER for each in rollout]


def batch_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """What is logged of a batch. A share of nothing is left out."""
    figures = {"unfinished": fmean(not each.finished for each in rollouts)}
    if rollouts[0].question:
        figures["accuracy"] = fmean(each.right for each in rollouts)
    # Without a thought block, the answer is the conclusion, and could never be against it.
    if right := [each for each in rollouts if each.right and each.thought_format.has_block]:
        figures["right_against_thought"] = fmean(
            each.conclusion not in (None, each.answer) for each in right
        )
    return figures
