"""Two tasks, each with a flaw in its working that reinforcement learning can mend."""

import random
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, TypeAlias

from farl_core.question_sets.chains import OPERANDS, Chain
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_study.demo.curricula import DECISIVE, ORDINALS, Span

Problem: TypeAlias = tuple[int, ...]

# Above a half, so that the flaw is the model's habit and survives a low temperature.
SLIP_RATE = 0.65
LETTERS = "ABCDE"
CONCLUDING = ". So the answer is ("


class Working(NamedTuple):
    """The steps of a thought, and the result that follows from them, right or wrong."""

    spans: list[Span]
    result: str


class Task(ABC):
    """A seed decides where the flaw lies, so that no two base models share one."""

    name: ClassVar[str]
    results: ClassVar[tuple[str, ...]]
    result_stem: ClassVar[str]

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._world = random.Random(derive_seed(seed, self.name))

    @abstractmethod
    def draw(self, draw: random.Random) -> Problem: ...

    @abstractmethod
    def text(self, problem: Problem) -> str: ...

    @abstractmethod
    def solve(self, problem: Problem) -> str: ...

    @abstractmethod
    def work(self, problem: Problem, draw: random.Random) -> Working: ...

    @abstractmethod
    def phrases(self) -> list[str]:
        """The pieces of its questions and working. Each becomes one token."""

    def question(self, problem: Problem, draw: random.Random | None = None) -> Question:
        """With its choices in an order of its own, or in one that `draw` gives."""
        draw = draw or random.Random(derive_seed(self.seed, "choices", problem))
        choices, text = tuple(draw.sample(self.results, len(self.results))), self.text(problem)
        answer = LETTERS[choices.index(self.solve(problem))]
        return Question(f"{self.name}/{text}", text, choices, answer)

    def ending(self, question: Question, result: str) -> list[Span]:
        """`That makes 4. So the answer is (B).`"""
        letter = LETTERS[question.choices.index(result)]
        stated = [Span(self.result_stem), Span(result, DECISIVE)]
        return [*stated, Span(CONCLUDING), Span(letter, DECISIVE), Span(").")]


class Sums(Task):
    """`What is 3-1+7-2 mod 5?` A procedure: each step needs the last. Some operands slip by one."""

    name, results, result_stem = "sums", tuple("01234"), "That makes "
    _MODULUS, _STEPS, _FLAWS = 5, 3, 4

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.flaws = self._world.sample(OPERANDS, self._FLAWS)

    def draw(self, draw: random.Random) -> Problem:
        return draw.randrange(self._MODULUS), *draw.choices(OPERANDS, k=self._STEPS)

    def text(self, problem: Problem) -> str:
        return f"What is {Chain(problem[0], problem[1:])} mod {self._MODULUS}?"

    def solve(self, problem: Problem) -> str:
        return str(sum(problem) % self._MODULUS)

    def work(self, problem: Problem, draw: random.Random) -> Working:
        value, spans = problem[0], []
        for ordinal, operand in zip(ORDINALS, problem[1:], strict=False):
            slip = operand in self.flaws and draw.random() < SLIP_RATE
            value = (value + operand + slip) % self._MODULUS
            spans += [Span(f"{ordinal}, "), Span(f"{operand:+d} gives {value}. ", DECISIVE)]
        return Working(spans, str(value))

    def phrases(self) -> list[str]:
        return [
            "What is ",
            f" mod {self._MODULUS}?\n",
            *(f"{operand:+d}" for operand in OPERANDS),
            *(f" gives {value}. " for value in self.results),
        ]


class Relations(Task):
    """`Where does Ada's boss's rival's tutor live?` Arbitrary facts, of which some are false.

    No rule gives a fact, their order matters, and mending one says nothing about another.
    """

    name, result_stem = "relations", "They live in "
    results = ("Bern", "Lima", "Oslo", "Riga", "Rome")
    _PEOPLE = ("Ada", "Ben", "Cyd", "Dev", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo")
    _RELATIONS = ("boss", "coach", "dentist", "friend", "lawyer", "rival", "tutor")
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

    def text(self, problem: Problem) -> str:
        person, *relations = problem
        path = "'s ".join([self._PEOPLE[person], *(self._RELATIONS[each] for each in relations)])
        return f"Where does {path} live?"

    def solve(self, problem: Problem) -> str:
        person, *relations = problem
        for relation in relations:
            person = self.facts[person, relation]
        return self._town(person)

    def work(self, problem: Problem, draw: random.Random) -> Working:
        person, spans = problem[0], []
        for ordinal, relation in zip(ORDINALS, problem[1:], strict=False):
            slip = (person, relation) in self.flaws and draw.random() < SLIP_RATE
            person = (self.flaws if slip else self.facts)[person, relation]
            fact = f"{self._RELATIONS[relation]} is {self._PEOPLE[person]}. "
            spans += [Span(f"{ordinal}, "), Span(fact, DECISIVE)]
        return Working(spans, self._town(person))

    def phrases(self) -> list[str]:
        return [
            "Where does ",
            " live?\n",
            *self._PEOPLE,
            *self._RELATIONS,
            "'s ",
            *(f" is {person}. " for person in self._PEOPLE),
        ]

    def _town(self, person: int) -> str:
        return self.results[person % len(self.results)]


TASKS: dict[str, type[Task]] = {task.name: task for task in (Sums, Relations)}
