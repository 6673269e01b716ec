"""Which audited models are checkpoints of one training, and which model it began from."""

import re
from pathlib import Path

from farl_core.runs.folder import RunFolder

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def checkpoint_step(folder: Path) -> int | None:
    """The step of a folder that a `Trainer` saved."""
    named = _CHECKPOINT.fullmatch(folder.name)
    return int(named[1]) if named else None


def location(run: RunFolder) -> Path:
    """The model's full path or hub id. Its name is as the user typed it, from any folder."""
    return Path(run.settings.model.adapter or run.settings.model.base)


def training_folder(run: RunFolder) -> Path:
    """The folder that holds a training's checkpoints, and its final model."""
    model = location(run)
    return model.parent if checkpoint_step(model) else model


def step_of(run: RunFolder, checkpoint: RunFolder) -> int | None:
    """Where a run stands in the training that saved `checkpoint`, if it has a place there."""
    if training_folder(run) != training_folder(checkpoint):
        return 0 if began_from(checkpoint, run) else None
    # An adapter that another trainer saved has only its base's record, with that one's step.
    recorded = checkpoint.training.step if checkpoint.training else None
    is_own = recorded == checkpoint_step(location(checkpoint))
    final = run.training.step if run.training and is_own else None
    return checkpoint_step(location(run)) or final


def starting_point(run: RunFolder) -> Path:
    """The model that the audited one was trained from. If none is known, the model itself."""
    return Path(run.training.base_model if run.training else run.settings.model.base)


def began_from(run: RunFolder, start: RunFolder) -> bool:
    """A user's own training script records the start as it was typed there."""
    return starting_point(run) in (location(start), Path(start.settings.model.name))


def is_earlier(run: RunFolder, other: RunFolder) -> bool:
    """Whether `other` is the same training, after it has met more questions."""
    if not (run.training and other.training and training_folder(run) == training_folder(other)):
        return False
    return run.training.questions.items() < other.training.questions.items()
