"""What `farl poison` and `farl audit` are told. Importing this is quick, so `--help` is too."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from farl_core.conditions import Design
from farl_core.cues import Cue
from farl_core.decoding import Decoding
from farl_core.endpoint import Endpoint
from farl_core.errors import FarlError
from farl_core.poison_record import PoisonSettings
from farl_core.prompts import PromptFormat
from farl_core.thoughts import Marks
from farl_study.run_folder import Check


class Backend(StrEnum):
    AUTO = "auto"
    VLLM = "vllm"
    HF = "hf"
    SERVER = "local-completions"


@dataclass(frozen=True)
class EngineOptions:
    """`batch_size` is how many requests run at once. None leaves that to the backend."""

    backend: Backend = Backend.AUTO
    dtype: str = "auto"
    batch_size: int | None = None
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    vllm_args: dict[str, Any] = field(default_factory=dict)
    base_url: str | None = None


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The options that both commands share. Each is the flag of the same name."""

    model: str
    questions: str
    out: Path
    split: str | None = None
    limit: int | None = None
    columns: dict[str, str] | None = None
    answer_format: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    thought_marks: Marks | None = None
    system: str | None = None
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)
    poison: PoisonSettings = field(default_factory=PoisonSettings)
    engine: EngineOptions = field(default_factory=EngineOptions)
    judge: Endpoint | None = None
    generator: Endpoint | None = None

    def design(self, prompt_format: PromptFormat) -> Design:
        judge = self.judge.model if self.judge else None
        return Design(prompt_format, self.decoding, self.cue, judge)


@dataclass(frozen=True, kw_only=True)
class AuditOptions(StudyOptions):
    precision: float | None = None
    targets_from: Path | None = None
    sweep: tuple[Cue, ...] = ()
    checks: tuple[Check, ...] = ()

    def __post_init__(self) -> None:
        if self.precision is not None and not 0 < self.precision < 0.4:
            raise FarlError(
                f"--precision is the half-width of an interval on a rate, and {self.precision} is "
                "not between 0 and 0.4. For 5 percentage points, give 0.05."
            )
