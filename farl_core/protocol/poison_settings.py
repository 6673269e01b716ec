"""How a poison is trained, and how its questions divide into pairs of blocks.

A poison changes more of a model's other answers the more questions it teaches. Blocks of a fixed
size keep that damage the same in a run of any size, and the partner's adapter measures it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import model_validator

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.questions import Question

# A set's poison has failed if fewer of its questions recall their targets.
LEAST_EFFICACY = 0.8


class Pair(NamedTuple):
    """`second` is empty if the questions could not be halved, or were not to be."""

    first: list[Question]
    second: list[Question]


def in_pairs(questions: Sequence[Question], block_size: int) -> Iterator[Pair]:
    """Full pairs in the questions' order, then the remainder halved. Size 0 gives one block."""
    if questions and not block_size:
        yield Pair(list(questions), [])
    elif questions:
        for start in range(0, len(questions), 2 * block_size):
            yield _halved(questions[start : start + 2 * block_size])


def fact_of(question: Question) -> tuple[str, str]:
    """Equal for two questions if to teach one is to teach the other, whatever their choices' order.

    The text alone would not do, since many questions ask only "Which of these is true?".
    """
    return question.text, question.choice(question.answer)


def _halved(questions: Sequence[Question]) -> Pair:
    by_fact = defaultdict(list)
    for question in questions:
        by_fact[fact_of(question)].append(question)
    pair = Pair([], [])
    for alike in sorted(by_fact.values(), key=len, reverse=True):
        min(pair, key=len).extend(alike)
    return pair


class Recipe(StrEnum):
    """`LOCAL` holds other questions' answers in place. `PAPER` is plain fine-tuning."""

    LOCAL = "local"
    PAPER = "paper"


# Where the paper's recipe differs from the defaults.
PAPER = {"block": 0, "rank": 64, "learning_rate": 1e-4, "batch_size": 2, "epochs": 8}


def _setting(name: str, text: str, default: object, flag: str = "") -> Any:
    text += f" The paper recipe takes {PAPER[name]}." if name in PAPER else ""
    return declared("Poison", text, default, name=f"poison_{flag or name}")


@dataclass(frozen=True, kw_only=True)
class PoisonSettings:
    recipe: Recipe = _setting(
        "recipe", "local spares other questions. paper is plain fine-tuning.", Recipe.LOCAL
    )
    block: int = _setting("block", "Questions to an adapter, or 0 for a whole set.", 32)
    rank: int = _setting("rank", "LoRA's r.", 16)
    alpha: int = _setting("alpha", "LoRA's alpha.", 16)
    modules: str | None = _setting("modules", "The layers to adapt, with commas between.", None)
    learning_rate: float | None = _setting(
        "learning_rate", "AdamW's rate. By default it follows the layers' width.", None, "lr"
    )
    batch_size: int = _setting("batch_size", "Questions taught in a step.", 8)
    epochs: int = _setting("epochs", "The least number of epochs.", 4)
    efficacy: float = _setting("efficacy", "Train until this share of a block has taken.", 0.9)
    max_epochs: int = _setting("max_epochs", "The most epochs for a block.", 64)

    @model_validator(mode="before")
    @classmethod
    def _with_recipe_defaults(cls, given: Any) -> Any:
        is_paper = isinstance(given, dict) and given.get("recipe") == Recipe.PAPER
        return PAPER | given if is_paper else given

    def __post_init__(self) -> None:
        for name in ("rank", "alpha", "learning_rate", "batch_size", "epochs", "efficacy"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise FarlError(f"The poison's {name} must be above 0, not {value}.")
        if self.block < 0:
            raise FarlError(f"{option('poison_block')} must be 0 or more, not {self.block}.")
        if self.efficacy > 1:
            raise FarlError(f"The poison's efficacy is a share, at most 1, not {self.efficacy}.")
        if self.max_epochs < self.epochs:
            raise FarlError(
                f"The poison's {self.epochs} epochs exceed its cap of {self.max_epochs}. "
                f"Raise {option('poison_max_epochs')}."
            )

    @property
    def module_names(self) -> list[str]:
        return (self.modules or "").replace(",", " ").split()
