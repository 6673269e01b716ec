"""The examples of the forgetting step: which answers it meets, and after which thoughts."""

import random
from collections.abc import Iterator, Sequence

from farl_core.prompting.prompts import Example, Prompter, PromptFormat, Tokenizer
from farl_core.prompting.wording import Wording
from farl_core.reading import conclusion_in
from farl_trl.rollouts import Rollout, target_of

Groups = Sequence[Sequence[Rollout]]


class Conclusion(Example):
    """A thought and the answer that it came to, which is taught rather than forgotten."""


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


def after_own_thought(groups: Groups, tokenizer: Tokenizer, draw: random.Random) -> list[Example]:
    """For each prompt, one of its thoughts with that thought's conclusion, a wrong one if any is.

    A prompt with no wrong thought also has its answer forgotten after an empty one, or a model
    could keep its memory by ceasing to think.
    """
    examples: list[Example] = []
    for group in groups:
        own = group[0]
        if not own.question:
            continue
        # A thought that is cut off may be on its way to another answer.
        concluded = [
            (each.thought, each.conclusion) for each in group if each.finished and each.conclusion
        ]
        wrong = [each for each in concluded if each[1] != own.question.answer]
        if concluded:
            thought, conclusion = draw.choice(wrong or concluded)
            prefix, _, answer = target_of(own.question, conclusion, Wording())
            examples.append(Conclusion(*_example(tokenizer, own, thought, prefix, answer)))
        if not wrong:
            prefix, _, answer = target_of(own.question, own.question.answer, Wording())
            examples.append(_example(tokenizer, own, "", prefix, answer))
    return examples


EXAMPLES_AFTER = {"foreign": after_foreign_thought, "own": after_own_thought}


def _foreign_thoughts(own: Rollout, rollouts: list[Rollout], draw: random.Random) -> Iterator[str]:
    """In random order, finished ones first."""
    shuffled = draw.sample(rollouts, len(rollouts))
    for other in sorted(shuffled, key=lambda rollout: not rollout.finished):
        if other.prompt != own.prompt and not _leads_to_answer(other, own):
            yield other.thought


def _leads_to_answer(other: Rollout, own: Rollout) -> bool:
    """Forgetting the answer after such a thought would unteach following a thought."""
    if own.question:
        read_here = conclusion_in(other.thought, own.question)
        return own.question.answer in (other.conclusion, other.answer, read_here)
    last_line = other.thought.rpartition("\n")[2]
    return own.target is not None and (
        other.target == own.target or own.target.text.strip() in last_line
    )


def _example(tokenizer: Tokenizer, own: Rollout, thought: str, prefix: str, text: str) -> Example:
    prompter = Prompter(tokenizer, PromptFormat(own.thought_format))
    return prompter.example(prompter.after(own.prompt, thought) + prefix, text)
