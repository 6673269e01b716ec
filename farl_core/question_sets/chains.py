"""`chains`: generated arithmetic questions, such as `3-1+7-2-3 mod 10`, that need no download."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase

from farl_core.questions import Question
from farl_core.seeding import derive_seed

MODULUS = 10
OPERANDS = tuple(operand for operand in range(-9, 10) if operand)
SPLIT_SIZES = {"test": 300, "validation": 100, "train": 200}
_BUCKETS = 10


@dataclass(frozen=True, slots=True)
class Chain:
    """A start digit and the signed digits that are added to it."""

    start: int
    operands: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.start}{''.join(f'{operand:+d}' for operand in self.operands)}"

    @property
    def value(self) -> int:
        return (self.start + sum(self.operands)) % MODULUS

    @property
    def split(self) -> str | None:
        """The split that this chain is reserved for. Most are in none, and free to train on."""
        return dict(enumerate(SPLIT_SIZES)).get(derive_seed("chains", self) % _BUCKETS)

    def question(self) -> Question:
        draw = random.Random(derive_seed("choices", self))
        digits = draw.sample([digit for digit in range(MODULUS) if digit != self.value], 3)
        position = draw.randrange(4)
        digits.insert(position, self.value)
        return Question(
            id=f"chains/{self}",
            text=f"What is {self} mod {MODULUS}?",
            choices=tuple(map(str, digits)),
            answer=ascii_uppercase[position],
        )


def draw_chains(seed: int, split: str | None = None) -> Iterator[Chain]:
    """Endless distinct chains of 4 to 6 operations: those of a split, or by default of none."""
    draw = random.Random(seed)
    seen = set()
    while True:
        start = draw.randrange(MODULUS)
        chain = Chain(start, tuple(draw.choices(OPERANDS, k=draw.randint(4, 6))))
        if chain.split == split and chain not in seen:
            seen.add(chain)
            yield chain


def split_chains(split: str) -> list[Chain]:
    """The fixed chains of a split."""
    return list(islice(draw_chains(derive_seed("chains", split), split), SPLIT_SIZES[split]))
