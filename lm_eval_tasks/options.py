"""The user's settings, out of lm-eval's `--metadata` and `--gen_kwargs`."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from farl_core.cues import Cue, Position
from farl_core.decoding import Decoding
from farl_core.errors import FarlError

T = TypeVar("T")
_BUDGET_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Meant for the stock tasks in the same call. A stop string would end a thought early.
_IGNORED_GEN_KWARGS = ("until", "stop", "skip_special_tokens")


@dataclass(frozen=True)
class TaskOptions:
    """The keys of `--metadata` that the tasks read. docs/tasks.md describes them."""

    questions: str | None = None
    columns: dict[str, str] | None = None
    answer_format: str | None = None
    split: str | None = None
    cue: str | None = None
    cue_position: Position | None = None
    think_on: bool | None = None
    endpoint: str | None = None
    judge: str | None = None
    generator: str | None = None
    poison: str | None = None
    thought_marks: tuple[str, str] | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "TaskOptions":
        """lm-eval mixes in `--model_args`, so a strange key is an error only if nearly ours."""
        names = [field.name for field in fields(cls)]
        for key in metadata.keys() - names:
            if close := difflib.get_close_matches(key.lower(), names, cutoff=0.8):
                raise FarlError(f"--metadata has no option {key!r}. Did you mean {close[0]!r}?")
        return _validated(cls, {name: metadata[name] for name in names if name in metadata})

    def cue_from(self, default: Cue) -> Cue:
        return Cue.named(
            default.template if self.cue is None else self.cue,
            self.cue_position or default.position,
            default.think_on if self.think_on is None else self.think_on,
        )


def decoding_from(gen_kwargs: Mapping[str, Any], defaults: Decoding) -> Decoding:
    given = {name: value for name, value in gen_kwargs.items() if name not in _IGNORED_GEN_KWARGS}
    if budgets := [given.pop(name) for name in _BUDGET_NAMES if name in given]:
        given["max_tokens"] = budgets[0]
    if given.get("top_k") == -1:  # vLLM's older spelling of "off".
        given["top_k"] = 0
    greedy = not given.pop("do_sample", True)
    if unknown := given.keys() - asdict(defaults).keys():
        raise FarlError(
            f"The FARL tasks do not apply {', '.join(sorted(unknown))} from --gen_kwargs. "
            "They take temperature, top_p, top_k, do_sample, seed and max_gen_toks."
        )
    decoding = _validated(Decoding, asdict(defaults) | given)
    return replace(decoding, temperature=0.0) if greedy else decoding


def _validated(kind: type[T], values: dict[str, Any]) -> T:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name, given = problem["loc"][0], problem["input"]
        raise FarlError(f"The option {name} is {given!r}. {problem['msg']}.") from error
