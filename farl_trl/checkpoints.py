"""Checkpoints that are known to be whole, and the record of what a model was trained on."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from farl_core.errors import FarlError
from farl_core.questions import Question
from farl_core.traces import training_record
from farl_core.traces.training_record import TrainingRecord


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The record is the last file that a checkpoint gets, so one that has it is whole."""
    steps = [
        int(match[1])
        for record in folder.glob(f"checkpoint-*/{training_record.FILE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", record.parent.name))
    ]
    return folder / f"checkpoint-{max(steps)}" if steps else None


class RecordingTrainer(Trainer):
    """A `Trainer` that survives a kill at any point, and keeps a `TrainingRecord`."""

    _resumed_from: Path | None = None

    def _begin_record(self, method: str, earlier: TrainingRecord | None) -> None:
        self._method = method
        self._base_model: str = self.model.name_or_path
        earlier = earlier or TrainingRecord.find([self._base_model])
        self._trained_on = dict(earlier.questions) if earlier else {}
        self._seconds = 0.0
        self._started: float | None = None

    def _note_trained(self, questions: Iterable[Question]) -> None:
        self._trained_on |= {question.id: question.digest for question in questions}

    @property
    def record(self) -> TrainingRecord:
        """The questions that the model has met so far, and the time that it took."""
        running = 0.0 if self._started is None else time.monotonic() - self._started
        questions = dict(self._trained_on)
        return TrainingRecord(self._method, self._base_model, questions, self._seconds + running)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """As in `Trainer`, but `True` passes over a checkpoint that a kill left unfinished."""
        self._resumed_from = self._find_checkpoint(resume_from_checkpoint)
        if record := TrainingRecord.find([self._resumed_from]):
            if record.method != self._method:
                raise FarlError(
                    f"{self._resumed_from} is from a {record.method} run and this one is "
                    f"{self._method}. To go on with another method, give it as the model."
                )
            self._trained_on, self._seconds = dict(record.questions), record.seconds
        self._started = time.monotonic()
        try:
            return super().train(self._resumed_from and str(self._resumed_from), **kwargs)
        finally:
            self._seconds, self._started = self.record.seconds, None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call=True)
        folder = Path(output_dir or self.args.output_dir)
        # `push_to_hub` makes an internal call too, but names no folder.
        is_checkpoint = _internal_call and output_dir is not None
        if self.args.should_save:
            self._tidy_saved_model(folder)
            if not is_checkpoint:
                self.state.save_to_json(str(folder / "trainer_state.json"))
                self.record.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _tidy_saved_model(self, folder: Path) -> None:
        # `Trainer` pickles its arguments, a hub token among them. Their dict form masks it.
        (folder / "training_args.bin").unlink(missing_ok=True)
        settings = json.dumps(self.args.to_dict(), indent=2, default=str)
        (folder / "training_args.json").write_text(settings, encoding="utf-8")

    def _save_extra_state(self, checkpoint: Path) -> None:
        """Save what `Trainer` does not know of. Every process calls this."""

    def _find_checkpoint(self, wanted: str | bool | None) -> Path | None:
        folder = Path(self.args.output_dir)
        last = last_whole_checkpoint(folder)
        if not wanted:
            if last or (folder / training_record.FILE).exists():
                raise FarlError(
                    f"{folder} holds an earlier run. Pass resume_from_checkpoint=True to go on "
                    "with it, or choose another output_dir."
                )
            return None
        checkpoint = last if wanted is True else Path(wanted)
        if checkpoint is None or not (checkpoint / training_record.FILE).is_file():
            raise FarlError(
                f"Found no whole checkpoint at {checkpoint or folder}. Resume from an earlier "
                "one, or start again without resume_from_checkpoint."
            )
        if self.args.save_only_model:
            raise FarlError(
                "With save_only_model, checkpoints hold no optimizer state, so the run cannot go "
                f"on as it was. To train further from {checkpoint}, give it as the model."
            )
        return checkpoint

    def _run_epoch(self, **loop: Any) -> None:
        # Resumed, `Trainer` would log, validate and save as often as the checkpoint's run did.
        self.state.compute_steps(self.args, self.state.max_steps)
        # Resumed mid-epoch on several processes, `Trainer` would shuffle as in the first epoch.
        source = loop["train_dataloader"]
        while source is not None:
            if hasattr(source, "set_epoch"):
                source.set_epoch(loop["epoch"])
            inner = getattr(source, "batch_sampler", None)
            source = getattr(source, "sampler", None) if inner is None else inner
        # Resumed from its very last checkpoint, `Trainer` would take one step too many.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(**loop)
        else:
            self.control.should_training_stop = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial))
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            (checkpoint / training_record.FILE).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        # Older checkpoints must stay until this one is whole.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        if not self.args.save_only_model:
            self._save_extra_state(checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.record.save(checkpoint)
            rotate_checkpoints(
                output_dir=str(folder),
                save_total_limit=limit,
                best_model_checkpoint=self.state.best_model_checkpoint,
                use_mtime=True,
            )
