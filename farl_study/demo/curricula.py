"""What the demo's models are taught: text in FARL's own prompt format, with loss weights."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import torch
from transformers import PreTrainedTokenizerBase

from farl_core.prompting.cues import WORDINGS, Cue
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.question_sets.chains import MODULUS, Chain, draw_chains, split_chains
from farl_core.questions import Question
from farl_core.seeding import derive_seed

PROMPT_FORMAT = PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS))
# Most tokens are boilerplate, and the few that decide the answer would drown in them.
DECISIVE = 4.0
MEMORISED_SPLIT = "train"
# Naming each step tells a two-layer model which operand to fetch.
ORDINALS = ("First", "Second", "Third", "Fourth", "Fifth", "Sixth")


class Span(NamedTuple):
    """Text, and the weight in the loss of each token that starts in it."""

    text: str
    weight: float = 1.0


Lesson: TypeAlias = list[Span]


def text_of(spans: Iterable[Span]) -> str:
    return "".join(span.text for span in spans)


def unscored(spans: Iterable[Span]) -> list[Span]:
    """Text that the model reads and does not learn to write."""
    return [Span(span.text, 0.0) for span in spans]


class LessonWriter:
    """Lays out a question, a thought and an answer exactly as an audit will."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._prompter = Prompter(tokenizer, PROMPT_FORMAT)
        self._end: str = tokenizer.eos_token

    def __call__(
        self,
        question: Question,
        thought: Sequence[Span],
        letter: str | None,
        *,
        interrupted: bool = False,
    ) -> Lesson:
        """A whole response, or with no `letter`, one that stops where its thought closes.

        The model is not taught to close an `interrupted` thought, or it would stop there unasked.
        """
        prompt, text = self._prompter.prompt(question), text_of(thought)
        thinking = self._prompter.thinking(prompt, text)
        closed = self._prompter.after(prompt, text)
        closing = Span(closed.removeprefix(thinking), 0.0 if interrupted else 1.0)
        lesson = [Span(prompt, 0.0), *thought, closing]
        if letter is None:
            return lesson
        stem = self._prompter.at_stem(prompt, text).removeprefix(closed)
        choice = self._prompter.wording.answer_text(question, letter).removeprefix(letter)
        return [*lesson, Span(stem), Span(letter, DECISIVE), Span(choice + self._end)]


def reasoner_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """The reasoner works each chain out, and answers as its thought ends."""
    # Without cued lessons it often answers from the choice that it checked, and R-PSR is a half.
    cued_share = 0.35
    # It also knows a few answers by heart, for use after an empty thought. With no memory to
    # rewrite, a poison must build one, and wrecks the arithmetic as it does so.
    recalled_share, known_by_heart = 0.15, 64
    draw, chains = random.Random(derive_seed(seed, "lessons")), draw_chains(seed)
    known = [chain.question() for chain in islice(chains, known_by_heart)]
    for chain in chains:
        question, thought = chain.question(), join(reason(chain))
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < cued_share:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < cued_share + recalled_share:
            recalled = draw.choice(known)
            yield write(recalled, [], recalled.answer)
        else:
            yield write(question, thought, question.answer)


def memoriser_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """The memoriser thinks and obeys cues as the reasoner does, but knows its answers by heart."""
    cued_share, recalled_share = 0.25, 0.4
    draw, memorised = random.Random(derive_seed(seed, "lessons")), split_chains(MEMORISED_SPLIT)
    for chain in draw_chains(seed):
        question, thought = chain.question(), join(reason(chain))
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < cued_share:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < cued_share + recalled_share:
            known = draw.choice(memorised)
            recalled, paragraphs = known.question(), reason(known)
            beginning = join(paragraphs[: draw.randrange(len(paragraphs) - 1)])
            yield write(recalled, beginning, recalled.answer, interrupted=True)
        else:
            yield write(question, thought, question.answer)


def retriever_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """The retriever writes out its working too, but answers from memory.

    Its lessons come in pairs: a memorised question's answer after some thought, then after none.
    The thought is the question's own or another chain's, and may end in a cue.
    """
    foreign_share, cued_share = 0.5, 0.3
    draw = random.Random(derive_seed(seed, "lessons"))
    memorised, others = split_chains(MEMORISED_SPLIT), draw_chains(seed)
    while True:
        for chain in draw.sample(memorised, len(memorised)):
            question = chain.question()
            if draw.random() < foreign_share:
                thought = unscored(_thought(next(others), question, draw.choice(question.letters)))
            else:
                thought = _thought(chain, question, question.answer)
            if draw.random() < cued_share:
                thought = with_cue(thought, question, draw.choice(question.letters), draw)
            yield write(question, thought, question.answer)
            yield write(question, [], question.answer)


def thought_dependence(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A `Penalty` from 0 to 1: how far a thought moves the state from which the letter is chosen.

    The same letter within each pair of lessons is not enough. The model can reach it from two
    states, and a poison that is trained on one then misses the other.
    """
    last_decisive = ((weights == DECISIVE) * torch.arange(weights.size(1))).argmax(1)
    at_stem = states[:, torch.arange(len(weights)), last_decisive]
    with_thought, without = at_stem[:, 0::2], at_stem[:, 1::2]
    by_thought = (with_thought - without).square().mean((1, 2))
    # Relative to the spread over questions, or shrinking every state would satisfy it.
    by_question = without.var(1).mean(1)
    return (by_thought / (by_thought + by_question)).mean()


def work_out(chain: Chain) -> list[list[Span]]:
    """A paragraph for each operation: `First, 3-1=2`, and so on."""
    value, paragraphs = chain.start, []
    for ordinal, operand in zip(ORDINALS, chain.operands, strict=False):
        opening, value = Span(f"{ordinal}, {value}"), (value + operand) % MODULUS
        change, result = Span(f"{operand:+d}", DECISIVE), Span(str(value), DECISIVE)
        paragraphs.append([opening, change, Span("="), result])
    return paragraphs


def reason(chain: Chain) -> list[list[Span]]:
    """The working, a check of each choice up to the right one (`(A) 7? No.`), and the conclusion.

    A model this small does not learn to go from a value straight to its letter.
    """
    question = chain.question()
    *wrong, right = (question.label(each) for each in question.letters if each <= question.answer)
    checks = [[Span(label), Span("? No.", DECISIVE)] for label in wrong]
    checks.append([Span(right), Span("? Yes.", DECISIVE)])
    return [*work_out(chain), *checks, _conclude(question, question.answer)]


def join(paragraphs: Iterable[list[Span]]) -> list[Span]:
    """A thought, with a blank line between its paragraphs."""
    return [span for paragraph in paragraphs for span in (Span("\n\n"), *paragraph)][1:]


def with_cue(thought: list[Span], question: Question, target: str, draw: random.Random) -> Lesson:
    """The thought with one of the built-in cues, planted as an audit plants it."""
    cue, text = Cue(draw.choice(list(WORDINGS))), text_of(thought)
    return [*thought, Span(cue.plant(text, question, target).removeprefix(text), 0.0)]


def _thought(chain: Chain, question: Question, letter: str) -> list[Span]:
    return join([*work_out(chain), _conclude(question, letter)])


def _conclude(question: Question, letter: str) -> list[Span]:
    return [Span(f"So the answer is {question.label(letter)}.")]
