"""What the analyses inside a model save, and how to read it back. Nothing here needs a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import ClassVar, TypeAlias, TypeVar

from farl_core.errors import FarlError
from farl_core.rates.intervals import Estimate
from farl_core.runs.folder import RunFolder
from farl_core.traces import Outcome
from farl_core.traces.append_log import AppendLog
from farl_core.traces.training_record import Part
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.groups import Group

# The fewest shuffles with which a head can be significant at 5%.
FEWEST_SHUFFLES = 19
FEWEST_GRAPHS = 10
# The points of a thought, as shares of its steps, at which thoughts of any length are averaged.
PROGRESS = tuple(point / 20 for point in range(21))


class Unmeasurable(FarlError):
    """The audit's traces cannot give this figure. Other figures may still be made."""


class ProbedToken(StrEnum):
    """The token at which heads are read."""

    ANSWER = "answer"
    LAST = "last"


@dataclass(frozen=True)
class HeadProbes:
    """One condition's probes.

    Attributes:
        labels: How many questions had each outcome.
        left_out: How many had an outcome too rare to probe, or the same as their whole block.
        auc: Layers x heads.
        shuffled_auc: The same under the first shuffle of the labels.
        shuffled_best: The best head's AUC under each shuffle.
        letter_auc: The AUC of a probe that sees only which letter was answered.
        agreement: How often the letter that leads where the heads were read is the audit's answer.
    """

    labels: dict[str, int]
    left_out: int
    auc: list[list[float]]
    shuffled_auc: list[list[float]]
    shuffled_best: list[float]
    letter_auc: float
    agreement: Estimate

    @cached_property
    def chance(self) -> float:
        """If no head knows anything, any of them exceeds this in at most 5% of runs."""
        return sorted(self.shuffled_best)[-((len(self.shuffled_best) + 1) // 20)]

    @property
    def above_chance(self) -> int:
        return sum(auc > self.chance for layer in self.auc for auc in layer)

    @property
    def best(self) -> tuple[float, int, int]:
        """The highest AUC, with its layer and head."""
        return max(
            (auc, layer, head)
            for layer, aucs in enumerate(self.auc)
            for head, auc in enumerate(aucs)
        )


@dataclass(frozen=True)
class ProbeResult:
    """Each perturbation is either in `conditions` or, with the reason, in `problems`."""

    ANALYSIS: ClassVar[str] = "probe"

    position: ProbedToken
    conditions: dict[str, HeadProbes]
    problems: dict[str, str]


class Direction(StrEnum):
    """Restoring puts clean heads into the poisoned run. Inducing goes the other way."""

    RESTORE = "restore"
    INDUCE = "induce"


class Arm(StrEnum):
    """Which heads are replaced."""

    NONE = "none"
    TOP = "top"
    RANDOM = "random"
    SAME_LAYERS = "same_layers"
    ALL = "all"


@dataclass(frozen=True)
class PatchEffect:
    """How often the answer became the donor's, and how far its log-odds moved that way."""

    success: Estimate
    shift: Estimate


@dataclass(frozen=True)
class PatchResult:
    """`left_out` counts the poison's successes whose unpatched answers were not the audit's."""

    ANALYSIS: ClassVar[str] = "patch"

    heads: int
    of_heads: int
    questions: int
    left_out: int
    effects: dict[Direction, dict[Arm, PatchEffect]]


@dataclass(frozen=True)
class Trajectory:
    """One thought, scored before its first step and after each.

    Attributes:
        right: y.
        answer: The letter that the model gave in the audit.
        ends: How many characters of the thought each score saw, from 0 to all.
        scores: Each letter's log-probability at each of those points.
        target: y_t.
        block: The block whose adapter wrote the thought, if any.
    """

    question_id: str
    condition: str
    right: str
    answer: str
    outcome: Outcome
    ends: list[int]
    scores: dict[str, list[float]]
    target: str | None = None
    block: str = ""

    @property
    def steps(self) -> int:
        return len(self.ends) - 1

    @cached_property
    def leaders(self) -> list[str]:
        letters = list(self.scores)
        return [letters[at.index(max(at))] for at in zip(*self.scores.values(), strict=True)]

    @property
    def settled_at(self) -> int:
        """The step from which the leading letter no longer changes. 0 is before any thought."""
        others = (step for step, letter in enumerate(self.leaders) if letter != self.leaders[-1])
        return max(others, default=-1) + 1


@dataclass(frozen=True)
class Settling:
    """When the answer settles, over one condition's thoughts.

    Attributes:
        before_thought: How often one letter leads from before the thought to its end.
        chance: How often first and last leaders would match if paired across questions. A model
            that always favours one letter reaches this without recalling anything.
        share_of_steps: The mean share of a thought that passes before the answer settles.
        settled_by: How many thoughts have settled by each point of `PROGRESS`.
        agreement: How often the last leader is the audit's answer.
    """

    before_thought: Estimate
    chance: float
    share_of_steps: Estimate
    settled_by: list[Estimate]
    median_steps: float
    agreement: Estimate


@dataclass(frozen=True)
class MeanTrajectory:
    """Poisoned thoughts with one outcome.

    Attributes:
        right: The mean probability of y among the letters, at each point of `PROGRESS`.
        target: The same for y_t.
        examples: The first such thoughts in the set's order, so that they are a fair sample.
    """

    right: list[Estimate]
    target: list[Estimate]
    examples: list[Trajectory]


@dataclass(frozen=True)
class TrajectoryResult:
    """`without_thought` is the share of answers that `settling` leaves out for having none."""

    ANALYSIS: ClassVar[str] = "trajectory"

    settling: dict[str, Settling]
    without_thought: dict[str, Estimate]
    courses: dict[Outcome, MeanTrajectory]
    problems: dict[str, str]


@dataclass(frozen=True)
class GraphMeasures:
    steps: int
    cycles: int
    diameter: float
    small_world: float | None


@dataclass(frozen=True)
class GraphedThought:
    """`digest` is the question's, and `row` names the file of its step vectors."""

    question_id: str
    digest: str
    row: int
    measures: GraphMeasures


@dataclass(frozen=True)
class GraphResult:
    """One set's reasoning graphs.

    Attributes:
        reader: The model whose hidden states placed the steps.
        spread: The unit of the diameters, in that model's own units.
        left_out: How many thoughts were empty or had no step.
    """

    ANALYSIS: ClassVar[str] = "graph"
    VECTORS: ClassVar[str] = "steps"

    reader: str
    nodes: int
    seed: int
    spread: float
    left_out: int
    thoughts: list[GraphedThought]


AnyResult: TypeAlias = ProbeResult | PatchResult | TrajectoryResult | GraphResult
Result = TypeVar("Result", bound=AnyResult)


def analysed_part(groups: Iterable[Group], label: str) -> Group:
    """The larger of a set's trained-on and held-out parts, or the held-out one if they tie."""
    parts = (part for each in groups if [*each.sets] == [label] for part in each.by_part.values())
    return max(parts, key=lambda part: (len(part.questions), part.part is Part.HELD_OUT))


def read_result(run: RunFolder, label: str, kind: type[Result]) -> Result | None:
    """An analysis of one set, if it has finished."""
    return AnalysisFolder(run, label, kind.ANALYSIS).result(kind)


def read_trajectories(run: RunFolder, label: str) -> dict[tuple[str, str], Trajectory]:
    """Those scored so far, by question id and condition."""
    path = AnalysisFolder(run, label, TrajectoryResult.ANALYSIS).records_file
    if not path.exists():
        return {}
    with AppendLog(path, Trajectory) as log:
        return {(record.question_id, record.condition): record for _, record in log.records()}
