"""The runs to compare, and their labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.runs.folder import RunFolder

_METHODS = {"farl": "FARL", "grpo": "GRPO", "sft": "SFT"}
_SIZE = re.compile(r"[-_]a?\d+(\.\d+)?[bm](?=$|[-_])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """A run with its labels. A `family` is a line of models that differ in size."""

    folder: RunFolder
    name: str
    family: str
    method: str

    @property
    def training_folder(self) -> Path:
        """The folder that holds a training's checkpoints, and its final model."""
        model = _location(self.folder)
        return model.parent if checkpoint_step(model) else model

    @property
    def step(self) -> int | None:
        """The step in the model's `checkpoint-N` name, or else in its own training record."""
        model, record = self.folder.settings.model, self.folder.training
        if record and model.adapter and Path(record.base_model).name != Path(model.base).name:
            record = None  # An adapter that another trainer saved has only its base's record.
        return checkpoint_step(_location(self.folder)) or (record.step if record else None)


def checkpoint_step(folder: Path) -> int | None:
    """The step of a folder that a `Trainer` saved."""
    named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(named[1]) if named else None


def lines_by_step(runs: Sequence[ComparedRun]) -> dict[str, list[tuple[int, ComparedRun]]]:
    """For each folder of checkpoints, its runs in order. A baseline with no step is at step 0."""
    folders = {run.training_folder: run for run in runs if checkpoint_step(_location(run.folder))}
    start = [] if runs[0].step or runs[0].training_folder in folders else [(0, runs[0])]
    names_suffice = len({path.name for path in folders}) == len(folders)
    lines = {}
    for path in folders:
        line = start + [(run.step, run) for run in runs if run.step and run.training_folder == path]
        if len(line) > 1:
            lines[path.name if names_suffice else str(path)] = sorted(line, key=itemgetter(0))
    return lines


def open_runs(
    paths: Sequence[Path],
    names: Sequence[str] = (),
    families: Sequence[str] = (),
    methods: Sequence[str] = (),
    baseline: Path | None = None,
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
    runs = map(ComparedRun, folders, chosen, families, methods)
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


def _location(run: RunFolder) -> Path:
    """The model's full path or hub id. Its name is as the user typed it, from any folder."""
    return Path(run.settings.model.adapter or run.settings.model.base)


def _default_family(run: RunFolder) -> str:
    base = Path(run.training.base_model if run.training else run.settings.model.base)
    named = "" if checkpoint_step(base) else _SIZE.sub("", base.name)
    return named or run.settings.model.architecture


def _default_method(run: RunFolder) -> str:
    if run.training:
        return _METHODS.get(run.training.method, run.training.method)
    return "trained" if checkpoint_step(_location(run)) else "base"
