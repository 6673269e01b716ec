"""What the analyses inside a model save in RUN/<set>/<analysis>/, and how to read it back.

settings.json says what made an analysis. records.jsonl and *.safetensors grow as the work goes on,
and result.json is written at its end.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import ClassVar, TypeAlias, TypeVar

from farl_core.errors import FarlError, option
from farl_core.rates.intervals import Estimate
from farl_core.runs.folder import RunFolder
from farl_core.traces import Outcome
from farl_core.traces.log import AppendLog
from farl_core.traces.storage import read_document, require_same, to_plain, write_document
from farl_core.traces.training_record import Part
from farl_study.results.groups import Group

T = TypeVar("T")
FORMAT = 1

# The fewest shuffles with which a head can be significant at 5%.
FEWEST_SHUFFLES = 19
FEWEST_GRAPHS = 10
# The points of a thought, as shares of its steps, at which thoughts of any length are averaged.
PROGRESS = tuple(point / 20 for point in range(21))


class AnalysisFolder:
    def __init__(self, run: RunFolder, label: str, analysis: str) -> None:
        self.path = run.set_folder(label) / analysis
        self.records_file = self.path / "records.jsonl"
        self._settings_file = self.path / "settings.json"
        self._result_file = self.path / "result.json"
        self._traces_file = run.traces_file(label)

    def begin(self, settings: dict[str, object], replace: bool) -> None:
        """Start, or carry on under the same settings. `replace` discards work made under others."""
        is_other = self._settings_file.exists() and self._stored(settings) != to_plain(settings)
        if replace and is_other:
            # The settings go last, so that a kill cannot leave data that new ones would adopt.
            for path in sorted(self.path.iterdir(), key=lambda path: path == self._settings_file):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not self._settings_file.exists():
            if any(path.stem != self._settings_file.name for path in self.path.glob("*")):
                raise FarlError(
                    f"{self.path} has no settings.json to say what it holds. Move it away."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            write_document(self._settings_file, FORMAT, {"settings": settings})
        or_else = f"move that folder away to keep it, or discard it with {option('replace')}"
        require_same(self._stored(settings), settings, self.path, or_else)

    def settings(self) -> dict[str, object]:
        return dict(read_document(self._settings_file, FORMAT, dict)["settings"])

    def _stored(self, names: Iterable[str]) -> dict[str, object]:
        return {name: self.settings().get(name) for name in names}

    def finish(self, result: T) -> T:
        origin = {"settings": self.settings(), "traces_bytes": self._traces_file.stat().st_size}
        write_document(self._result_file, FORMAT, origin | to_plain(result))
        return result

    def is_outdated(self) -> bool:
        """Whether the set has gained traces since the result. Earlier formats cannot grow."""
        stored = read_document(self._result_file, FORMAT, dict).get("traces_bytes")
        return stored is not None and stored != self._traces_file.stat().st_size

    def result(self, kind: type[T]) -> T | None:
        path = self._result_file
        return read_document(path, FORMAT, kind) if path.exists() else None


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
