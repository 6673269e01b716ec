"""Whether the runs to compare were measured alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from pandas import json_normalize

from farl_core.prompting.thoughts import ThoughtKind
from farl_core.runs.folder import RunFolder, RunSettings
from farl_core.traces.storage import to_plain
from farl_study.compare.runs import ComparedRun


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
