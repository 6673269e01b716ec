"""The runs to compare: their labels, and whether they were measured alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pandas import json_normalize

from farl_core.errors import FarlError
from farl_core.prompting.thoughts import ThoughtKind
from farl_core.runs.folder import RunFolder, RunSettings
from farl_core.traces.storage import to_plain

_METHODS = {"farl": "FARL", "grpo": "GRPO", "sft": "SFT"}
_SIZE = re.compile(r"[-_]a?\d+(\.\d+)?[bm](?=$|[-_])", re.IGNORECASE)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """A run with its labels.

    Attributes:
        family: A line of models that differ in size.
        step: How many steps its training had taken, if that is known.
    """

    folder: RunFolder
    name: str
    family: str
    method: str
    step: int | None


def checkpoint_step(model: str | Path) -> int | None:
    """The step of a folder that a `Trainer` saved."""
    named = _CHECKPOINT.fullmatch(Path(model).name)
    return int(named[1]) if named else None


def starting_point(run: RunFolder) -> Path:
    """The model that the audited one was trained from. If none is known, the model itself."""
    return Path(run.training.base_model if run.training else run.settings.model.base)


def open_runs(
    paths: Sequence[Path],
    names: Sequence[str] = (),
    families: Sequence[str] = (),
    methods: Sequence[str] = (),
    baseline: Path | None = None,
    steps: Sequence[str] = (),
) -> list[ComparedRun]:
    """The runs, baseline first. Labels go by the order of `paths`, and "" keeps a default."""
    places = [path.resolve() for path in paths]
    if len(set(places)) < max(2, len(places)):
        raise FarlError("Name two or more run folders, each once. For one, use `farl report`.")
    if baseline and baseline.resolve() not in places:
        raise FarlError(f"The baseline {baseline} is not among the runs. Name it there too.")
    folders = [RunFolder.open(path) for path in paths]
    chosen = _labels("--name", names, _default_names(folders))
    if len(set(chosen)) < len(chosen):
        raise FarlError(f"Two runs have the same name in {chosen}. Give each its own --name.")
    families = _labels("--family", families, list(map(_default_family, folders)))
    methods = _labels("--method", methods, list(map(_default_method, folders)))
    steps = _labels("--step", steps, _default_steps(folders))
    if wrong := [step for step in steps if step and not step.isdecimal()]:
        raise FarlError(f"--step {wrong[0]} is not a number of steps. Give 0 or more.")
    numbers = (int(step) if step else None for step in steps)
    runs = map(ComparedRun, folders, chosen, families, methods, numbers)
    first = baseline.resolve() if baseline else places[0]
    return sorted(runs, key=lambda each: each.folder.path.resolve() != first)


def _labels(flag: str, given: Sequence[str], defaults: list[str]) -> list[str]:
    if not given:
        return defaults
    if len(given) != len(defaults):
        raise FarlError(
            f"There are {len(defaults)} runs and {len(given)} of {flag}. Give it once for each "
            f'run, in their order. {flag} "" keeps a run\'s default.'
        )
    return [label.strip() or default for label, default in zip(given, defaults, strict=True)]


def _default_names(runs: Sequence[RunFolder]) -> list[str]:
    """The shortest names that tell the runs apart."""
    for names in (
        [Path(run.settings.model.name).name for run in runs],
        [run.path.resolve().name for run in runs],
    ):
        if all(names) and len(set(names)) == len(runs):
            return names
    return [str(run.path) for run in runs]


def _default_family(run: RunFolder) -> str:
    base = starting_point(run)
    named = "" if checkpoint_step(base) else _SIZE.sub("", base.name)
    return named or run.settings.model.architecture


def _default_method(run: RunFolder) -> str:
    if run.training:
        return _METHODS.get(run.training.method, run.training.method)
    return "trained" if checkpoint_step(run.settings.model.name) else "base"


def _default_steps(runs: Sequence[RunFolder]) -> list[str]:
    """A checkpoint's step, and 0 for the model that a checkpoint's training began from."""
    steps = [checkpoint_step(run.settings.model.name) for run in runs]
    starts = {starting_point(run) for run, step in zip(runs, steps, strict=True) if step}
    return [
        str(step or ("0" if Path(run.settings.model.name) in starts else ""))
        for run, step in zip(runs, steps, strict=True)
    ]


def different_settings(runs: Sequence[ComparedRun]) -> list[str]:
    """Where the runs differ in a setting that moves the rates whatever the model."""
    return _disagreements({each.name: _protocol(each.folder) for each in runs})


def minor_differences(runs: Sequence[ComparedRun]) -> list[str]:
    """Where they differ in a way that can move a few answers, or the questions that count."""
    return _disagreements({each.name: _minor_settings(each.folder.settings) for each in runs})


def _minor_settings(settings: RunSettings) -> dict[str, Any]:
    may_skip = settings.design.prompt_format.thought.kind is ThoughtKind.MODEL_OPENS
    protocol = {"control share": settings.design.control_share, "free to skip thinking": may_skip}
    return {"backend": settings.backend, **settings.numerics, **protocol}


def _protocol(run: RunFolder) -> dict[str, Any]:
    design, poison = to_plain(run.settings.design), to_plain(run.settings.poison)
    # The thought's marks belong to the model, and the cap on epochs changes no poison that took.
    system = design.pop("prompt_format")["chat"]["system"]
    del poison["max_epochs"], design["control_share"]
    nested = {**design, "system message": system, "poison": poison}
    return dict(json_normalize(nested, sep=" ").to_dict("records")[0])


def _disagreements(settings: Mapping[str, Mapping[str, Any]]) -> list[str]:
    found = []
    for key in dict.fromkeys(key for values in settings.values() for key in values):
        holders: dict[str, list[str]] = {}
        for name, values in settings.items():
            holders.setdefault(repr(values.get(key)), []).append(name)
        if len(holders) > 1:
            sides = (f"{value} in {', '.join(names)}" for value, names in holders.items())
            found.append(f"{key.replace('_', ' ')} is {' but '.join(sides)}")
    return found
