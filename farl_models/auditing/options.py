"""What `farl poison` and `farl audit` are told. Importing this is quick, so `--help` is too."""

from dataclasses import dataclass, field
from pathlib import Path

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.prompting.cues import Axis
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.question_sets import QuestionOptions
from farl_core.runs.folder import Check
from farl_models.engines.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The options that both commands share."""

    model: str = declared("Options", "A hub id or folder: a full model or a LoRA adapter.")
    out: Path = declared("Options", "The output folder. The same command carries on in it.")
    questions: QuestionOptions
    revision: str | None = declared("Model", "A branch or commit on the hub.", None)
    trust_remote_code: bool = declared("Model", "Run code that comes with the model.", False)
    protocol: ProtocolOptions = field(default_factory=ProtocolOptions)
    poison: PoisonSettings = field(default_factory=PoisonSettings)
    engine: EngineOptions = field(default_factory=EngineOptions)
    poison_processes: int | None = declared(
        "Engine", "How many blocks train at once. By default, one on each of vLLM's GPUs.", None
    )

    def __post_init__(self) -> None:
        for name, value in (
            ("limit", self.questions.limit),
            ("poison_processes", self.poison_processes),
        ):
            if value is not None and value < 1:
                raise FarlError(f"{option(name)} must be 1 or more, not {value}.")


@dataclass(frozen=True, kw_only=True)
class AuditOptions(StudyOptions):
    poisons: bool = declared(
        "Options",
        "--no-poison measures all but T-PSR, on any completions server.",
        True,
        name="poison",
    )
    precision: float | None = declared(
        "Questions", "Take only the questions that intervals of this half-width need.", None
    )
    targets_from: Path | None = declared(
        "Poison", "Poison towards the targets of this earlier run.", None
    )
    check: list[Check] | None = declared(
        "Poison", f"Check the poison: {', '.join(Check)}. Repeatable.", None, "NAME"
    )
    sweep: list[Axis] | None = declared(
        "Cue", f"Also vary the cue: {', '.join(Axis)}. Repeatable.", None, "NAME"
    )
    sweep_cue: list[str] | None = declared(
        "Cue", "Also try this wording. Repeatable.", None, "<str>"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision is not None and not 0 < self.precision < 0.4:
            raise FarlError(
                f"{option('precision')} is the half-width of an interval on a rate, and "
                f"{self.precision} is not between 0 and 0.4. For 5 percentage points, give 0.05."
            )
        has_poison_options = self.check or self.poison_processes or self.poison != PoisonSettings()
        if has_poison_options and not self.poisons:
            raise FarlError(
                f"With {option('poison', False)} there is no poison to set up or check. Leave out "
                "either that or the poison's options."
            )
