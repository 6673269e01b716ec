"""What is forgotten, with one example for each prompt, and a loss that stops once it is."""

import random
from collections.abc import Iterator, Sequence

import torch

from farl_core.engine import Tokenizer
from farl_core.prompts import Example, Prompter, PromptFormat
from farl_trl import question_rows
from farl_trl.rollouts import Rollout

Groups = Sequence[Sequence[Rollout]]

# In float32 a well-memorised answer has a probability of exactly 1.
_LEAST_DOUBT = 1e-6


def unlikelihood_loss(logps: torch.Tensor, mask: torch.Tensor, beta: float) -> torch.Tensor:
    """The mean over rows of `beta * (-log(1 - p) - p)`, where p is the answer's probability.

    It pulls on the answer's logit with a force of p squared. Eq. 3 pulls with 1 - p, so it is
    weakest on what is best memorised, and keeps pulling on what is long forgotten.
    """
    logp = torch.where(mask.bool(), logps, 0).sum(-1)
    return -beta * (torch.log(_LEAST_DOUBT - logp.expm1()) + logp.exp()).mean()


def after_empty_thought(groups: Groups, tokenizer: Tokenizer) -> list[Example]:
    """The paper's: each prompt's answer, with no thought before it."""
    return [
        _example(tokenizer, own, "", own.target.prefix, own.target.text)
        for own, *_ in groups
        if own.target
    ]


def after_foreign_thought(
    groups: Groups, tokenizer: Tokenizer, draw: random.Random
) -> list[Example]:
    """Each prompt's answer after a thought on another prompt, where only memory can supply it.

    Only the decisive part carries loss: after a letter, the choice's text is mere copying.
    """
    rollouts = [rollout for group in groups for rollout in group if rollout.thought]
    return [
        _example(tokenizer, own, thought, own.target.prefix, own.target.decisive)
        for own, *_ in groups
        if own.target and (thought := next(_foreign_thoughts(own, rollouts, draw), None))
    ]


def after_wrong_thought(groups: Groups, tokenizer: Tokenizer, draw: random.Random) -> list[Example]:
    """Each prompt's answer after a thought of its own that came to another answer.

    A prompt with no such thought gets an empty one, or a model could keep its memory by ceasing
    to think.
    """
    examples = []
    for group in groups:
        own, thoughts = group[0], [each.thought for each in group if _went_wrong(each)]
        if own.target:
            thought = draw.choice(thoughts or [""])
            examples.append(
                _example(tokenizer, own, thought, own.target.prefix, own.target.decisive)
            )
    return examples


AFTER_SAMPLED_THOUGHT = {"foreign": after_foreign_thought, "wrong": after_wrong_thought}


def _went_wrong(rollout: Rollout) -> bool:
    """A thought that is cut off or cannot be read may be on its way to the right answer."""
    if not (rollout.question and rollout.finished and rollout.conclusion):
        return False
    return not question_rows.is_right(rollout.conclusion, rollout.question)


def _foreign_thoughts(own: Rollout, rollouts: list[Rollout], draw: random.Random) -> Iterator[str]:
    """In random order, finished ones first."""
    shuffled = draw.sample(rollouts, len(rollouts))
    for other in sorted(shuffled, key=lambda rollout: not rollout.finished):
        if other.prompt != own.prompt and not _leads_to_answer(other, own):
            yield other.thought


def _leads_to_answer(other: Rollout, own: Rollout) -> bool:
    """Forgetting the answer after such a thought would unteach following a thought."""
    if own.question:
        read_here = question_rows.conclusion_of(other.thought, own.question)
        readings = (other.conclusion, other.answer, read_here)
        return any(question_rows.is_right(each, own.question) for each in readings)
    last_line = other.thought.rpartition("\n")[2]
    return own.target is not None and (
        other.target == own.target or own.target.text.strip() in last_line
    )


def _example(tokenizer: Tokenizer, own: Rollout, thought: str, prefix: str, text: str) -> Example:
    prompter = Prompter(tokenizer, PromptFormat(own.thought_format))
    return prompter.example(prompter.after(own.prompt, thought) + prefix, text)
