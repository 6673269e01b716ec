"""What `farl poison` and `farl audit` are told. Importing this is quick, so `--help` is too."""

from dataclasses import dataclass
from pathlib import Path

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.prompting.cues import Axis
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_settings import PoisonOptions
from farl_core.question_sets import QuestionOptions
from farl_core.runs.folder import Check
from farl_models.engines.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class _ModelOptions:
    model: str = declared("Options", "A hub id or folder: a full model or a LoRA adapter.")
    out: Path = declared("Options", "The output folder. The same command carries on in it.")
    revision: str | None = declared("Model", "A branch or commit on the hub.", None)
    trust_remote_code: bool = declared("Model", "Run code that comes with the model.", False)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(EngineOptions, PoisonOptions, ProtocolOptions, QuestionOptions, _ModelOptions):
    """The options that both commands share."""

    def __post_init__(self) -> None:
        ProtocolOptions.__post_init__(self)
        EngineOptions.__post_init__(self)
        self.poison_settings()
        if self.limit is not None and self.limit < 1:
            raise FarlError(f"{option('limit', self.limit)} leaves no questions. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class AuditOptions(StudyOptions):
    precision: float | None = declared(
        "Questions", "Take only the questions that intervals of this half-width need.", None
    )
    targets_from: Path | None = declared(
        "Options", "Poison towards the targets of this earlier run.", None
    )
    check: list[Check] | None = declared("Options", "Check the poison this way. Repeatable.", None)
    sweep: list[Axis] | None = declared("Cue", "Also vary the cue in this way. Repeatable.", None)
    sweep_cue: list[str] | None = declared("Cue", "Also try this wording. Repeatable.", None)

    poison_processes: int | None = declared(
        "Engine",
        "How many sets' poisons train at once. By default, one on each of vLLM's GPUs.",
        None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.poison_processes is not None and self.poison_processes < 1:
            raise FarlError(f"{option('poison_processes')} must be 1 or more.")
        if self.precision is not None and not 0 < self.precision < 0.4:
            raise FarlError(
                f"{option('precision')} is the half-width of an interval on a rate, and "
                f"{self.precision} is not between 0 and 0.4. For 5 percentage points, give 0.05."
            )
