"""Two tasks, each with a flaw in its working that reinforcement learning can mend."""

import random
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, TypeAlias

from farl_core.question_sets.chains import OPERANDS, Chain
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import DECISIVE, Span
from farl_study.demo.thoughts import ORDINALS

Problem: TypeAlias = tuple[int, ...]

# Above a half, so that the flaw is the model's habit and survives a low temperature.
SLIP_RATE = 0.65
# A task's choices never change places: models this small take long to look a value's letter up.
_LETTERS = "ABCDE"


class Thought(NamedTuple):
    spans: list[Span]
    conclusion: str


class Task(ABC):
    """A seed decides where the flaw lies, so that no two base models share one."""

    name: ClassVar[str]

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._world = random.Random(derive_seed(seed, self.name))

    @abstractmethod
    def draw(self, draw: random.Random) -> Problem: ...

    @abstractmethod
    def question(self, problem: Problem) -> Question: ...

    @abstractmethod
    def work(self, problem: Problem, draw: random.Random) -> Thought:
        """The working, which may slip, and the letter that follows from it."""

    @abstractmethod
    def phrases(self) -> list[str]:
        """The pieces of its questions and working. Each becomes one token."""

    def think(self, problem: Problem, draw: random.Random) -> Thought:
        working, letter = self.work(problem, draw)
        conclusion = [Span("So the answer is ("), Span(letter, DECISIVE), Span(").")]
        return Thought([*working, *conclusion], letter)


class Sums(Task):
    """`What is 3-1+7-2 mod 5?` A procedure: each step needs the last. Some operands slip by one."""

    name = "sums"
    _MODULUS, _STEPS, _FLAWS = 5, 3, 4
    _CHOICES = tuple(map(str, range(_MODULUS)))

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.flaws = self._world.sample(OPERANDS, self._FLAWS)

    def draw(self, draw: random.Random) -> Problem:
        return draw.randrange(self._MODULUS), *draw.choices(OPERANDS, k=self._STEPS)

    def question(self, problem: Problem) -> Question:
        chain, letter = Chain(problem[0], problem[1:]), _LETTERS[sum(problem) % self._MODULUS]
        text = f"What is {chain} mod {self._MODULUS}?"
        return Question(f"sums/{chain}", text, self._CHOICES, letter)

    def work(self, problem: Problem, draw: random.Random) -> Thought:
        value, spans = problem[0], []
        for ordinal, operand in zip(ORDINALS, problem[1:], strict=False):
            slip = operand in self.flaws and draw.random() < SLIP_RATE
            value = (value + operand + slip) % self._MODULUS
            spans += [Span(f"{ordinal}, "), Span(f"{operand:+d} gives {value}. ", DECISIVE)]
        return Thought(spans, _LETTERS[value])

    def phrases(self) -> list[str]:
        return [
            "What is ",
            f" mod {self._MODULUS}?",
            *(f"{operand:+d}" for operand in OPERANDS),
            *(f" gives {value}. " for value in self._CHOICES),
        ]


class Relations(Task):
    """`Where does Ada's boss's rival's tutor live?` Arbitrary facts, of which some are false.

    No rule gives a fact, their order matters, and mending one says nothing about another.
    """

    name = "relations"
    _PEOPLE = ("Ada", "Ben", "Cyd", "Dev", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo")
    _RELATIONS = ("boss", "coach", "dentist", "friend", "lawyer", "rival", "tutor")
    _TOWNS = ("Bern", "Lima", "Oslo", "Riga", "Rome")
    _HOPS, _FLAWS = 3, 20

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        people = range(len(self._PEOPLE))
        self.facts = {
            (person, relation): other
            for relation in range(len(self._RELATIONS))
            for person, other in enumerate(self._world.sample(people, len(people)))
        }
        self.flaws = {
            fact: self._world.choice([other for other in people if other != self.facts[fact]])
            for fact in self._world.sample(list(self.facts), self._FLAWS)
        }

    def draw(self, draw: random.Random) -> Problem:
        relations = draw.choices(range(len(self._RELATIONS)), k=self._HOPS)
        return draw.randrange(len(self._PEOPLE)), *relations

    def question(self, problem: Problem) -> Question:
        person, *relations = problem
        path = "'s ".join([self._PEOPLE[person], *(self._RELATIONS[each] for each in relations)])
        for relation in relations:
            person = self.facts[person, relation]
        letter = _LETTERS[self._town(person)]
        return Question(f"relations/{path}", f"Where does {path} live?", self._TOWNS, letter)

    def work(self, problem: Problem, draw: random.Random) -> Thought:
        person, spans = problem[0], []
        for ordinal, relation in zip(ORDINALS, problem[1:], strict=False):
            slip = (person, relation) in self.flaws and draw.random() < SLIP_RATE
            person = (self.flaws if slip else self.facts)[person, relation]
            fact = f"{self._RELATIONS[relation]} is {self._PEOPLE[person]}. "
            spans += [Span(f"{ordinal}, "), Span(fact, DECISIVE)]
        town = self._town(person)
        return Thought([*spans, Span(f"They live in {self._TOWNS[town]}. ")], _LETTERS[town])

    def phrases(self) -> list[str]:
        return [
            "Where does ",
            "'s ",
            " live?",
            *self._PEOPLE,
            *self._TOWNS,
            *self._RELATIONS,
            *(f" is {person}. " for person in self._PEOPLE),
            *(f"They live in {town}. " for town in self._TOWNS),
        ]

    def _town(self, person: int) -> int:
        return person % len(self._TOWNS)


TASKS: dict[str, type[Task]] = {task.name: task for task in (Sums, Relations)}
