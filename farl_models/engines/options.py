"""Which engine runs the model, and how. Importing this is quick, so `--help` is too."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.options import declared

_PANEL = "Engine"
_NUMERIC_ARGUMENTS = ("dtype", "quantization", "kv_cache_dtype", "hf_overrides", "served_name")


class Backend(StrEnum):
    AUTO = "auto"
    VLLM = "vllm"
    HF = "hf"
    SERVER = "local-completions"


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    backend: Backend = declared(_PANEL, "auto is vllm if it has a GPU, else hf.", Backend.AUTO)
    dtype: str = declared(_PANEL, "auto is 16 bits where the hardware has them.", "auto")
    batch_size: int | None = declared(
        _PANEL, "How many requests run at once. By default, what fits.", None
    )
    tensor_parallel_size: int = declared(_PANEL, "GPUs for each vLLM replica.", 1)
    data_parallel_size: int = declared(_PANEL, "vLLM replicas.", 1)
    vllm_args: dict[str, Any] | str | None = declared(
        _PANEL, "More of vLLM's engine arguments, as JSON.", None
    )
    base_url: str | None = declared(_PANEL, "A completions server, as http://HOST:8000/v1.", None)
    served_name: str | None = declared(_PANEL, "The model's name on that server.", None)

    def __post_init__(self) -> None:
        self.more_vllm_arguments()
        for name in ("batch_size", "tensor_parallel_size", "data_parallel_size"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise FarlError(f"{option(name)} must be 1 or more, not {size}.")

    def more_vllm_arguments(self) -> dict[str, Any]:
        given = self.vllm_args or {}
        try:
            return {**(json.loads(given) if isinstance(given, str) else given)}
        except (TypeError, ValueError):
            raise FarlError(
                f"{option('vllm_args')} takes a JSON object, such as "
                f"""'{{"max_model_len": 16384}}', not {given!r}."""
            ) from None

    def numerics(self) -> dict[str, str]:
        """The settings that change a model's outputs, rather than its speed."""
        given = {"dtype": self.dtype, "served_name": self.served_name, **self.more_vllm_arguments()}
        return {name: str(given[name]) for name in _NUMERIC_ARGUMENTS if given.get(name)}
