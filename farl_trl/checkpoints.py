"""Checkpoints that are known to be whole, and the record of what a model was trained on."""

import copy
import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.trainer_utils import rotate_checkpoints

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.protocol.prompt_options import PromptOptions
from farl_core.questions import Question
from farl_core.traces import training_record
from farl_core.traces.storage import read_document, require_same, to_plain, write_document, writing
from farl_core.traces.training_record import TrainedQuestions, TrainingRecord
from farl_models.long_rope import long_rope_modules, pin_long_factors
from farl_trl import startup
from farl_trl.prefill import without_prefill
from farl_trl.restoring import temporarily
from farl_trl.upstream import HookedTrainer

_PROMPT_FILE, _PROMPT_FILE_FORMAT = "farl_prompt.json", 1
_NUMERICS_FILE, _NUMERICS_FILE_FORMAT = "farl_numerics.json", 1
# How tokenizers and torch word a failed write. Neither raises an `OSError`.
_FAILED_WRITE = re.compile(r"\(os error \d+\)|inline_container|iostream error")


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The record is the last file that a checkpoint gets, so one that has it is whole."""
    whole = folder.glob(f"checkpoint-*/{training_record.FILE}")
    steps = [int(step) for path in whole if (step := path.parent.name.partition("-")[2]).isdigit()]
    return folder / f"checkpoint-{max(steps)}" if steps else None


@contextmanager
def _naming_failed_writes(folder: str) -> Iterator[None]:
    with writing(Path(folder)):
        try:
            yield
        except Exception as error:
            if not isinstance(error, FarlError) and _FAILED_WRITE.search(str(error)):
                raise OSError(f"The disk may be full ({error})") from error
            raise


class RecordingTrainer(HookedTrainer):
    """A `Trainer` that survives a kill at any point, and keeps a `TrainingRecord`."""

    resumed_from: Path | None = None

    def set_up(
        self,
        method: str,
        earlier: TrainingRecord | None,
        options: PromptOptions,
        prompt_format: PromptFormat | None = None,
    ) -> None:
        """Call after `Trainer.__init__`, with the arguments that `FARLTrainer` describes."""
        startup.check_precision(self)
        startup.check_sharding(self)
        tokenizer = startup.tokenizer_of(self)
        for model in filter(None, (self.model, getattr(self, "ref_model", None))):
            for rotary in long_rope_modules(model):
                pin_long_factors(rotary)
        self._numerics = {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "mixed_precision": self.accelerator.mixed_precision,
            "quantization": json.loads(self.model.config.to_json_string()).get(
                "quantization_config"
            ),
        }
        if prompt_format and options != PromptOptions() and not options.fit(prompt_format):
            raise FarlError("prompt_format disagrees with the other prompt options. Leave it out.")
        prompt_format = prompt_format or startup.find_prompt_format(self, tokenizer, options)
        self.prompter = Prompter(tokenizer, prompt_format)
        self._method = method
        self._base_model: str = self.model.name_or_path
        earlier = earlier or TrainingRecord.find([self._base_model])
        self._trained_on = TrainedQuestions(earlier)
        self._seconds = 0.0
        self._started: float | None = None

    def note_trained(self, questions: Iterable[Question]) -> None:
        self._trained_on.add(questions)

    @property
    def record(self) -> TrainingRecord:
        """The questions that the model has met so far, and the time and steps that it took."""
        running = 0.0 if self._started is None else time.monotonic() - self._started
        seconds, step = self._seconds + running, self.state.global_step
        return self._trained_on.record(self._method, self._base_model, seconds, step)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """As in `Trainer`, but `True` passes over a checkpoint that a kill left unfinished."""
        self.resumed_from = self._find_checkpoint(resume_from_checkpoint)
        if self.resumed_from:
            self._resume(self.resumed_from)
        self._started = time.monotonic()
        try:
            return super().train(self.resumed_from and str(self.resumed_from), **kwargs)
        finally:
            self._seconds, self._started = self.record.seconds, None

    @contextmanager
    def writing_model(self) -> Iterator[None]:
        """`Trainer` saves its arguments beside the weights, so it gets them without their keys."""
        keyless = copy.copy(self.args)
        keyless.hub_token = None
        if loading := getattr(keyless, "model_init_kwargs", None):
            keyless.model_init_kwargs = {name: loading[name] for name in loading if name != "token"}
        with temporarily(self, "args", keyless), _naming_failed_writes(keyless.output_dir):
            yield

    def complete_saved_model(self, folder: Path, is_checkpoint: bool) -> None:
        # training_args.bin is a pickle, which runs code as it loads.
        (folder / "training_args.bin").unlink(missing_ok=True)
        settings = json.dumps(self.args.to_dict(), indent=2, default=str)
        (folder / "training_args.json").write_text(settings, encoding="utf-8")
        write_document(folder / _PROMPT_FILE, _PROMPT_FILE_FORMAT, to_plain(self.prompter.format))
        if is_checkpoint:
            numerics = {"numerics": self._numerics}
            write_document(folder / _NUMERICS_FILE, _NUMERICS_FILE_FORMAT, numerics)
        else:
            self.state.save_to_json(str(folder / "trainer_state.json"))
            self.record.save(folder)

    def save_extra_state(self, checkpoint: Path) -> None:
        """Save what `Trainer` does not know of. Every process calls this."""

    @contextmanager
    def writing_checkpoint(self) -> Iterator[None]:
        """The record is written last, and older checkpoints stay until then."""
        args = self.args
        checkpoint = Path(args.output_dir, f"checkpoint-{self.state.global_step}")
        if args.should_save:
            (checkpoint / training_record.FILE).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        with _naming_failed_writes(args.output_dir):
            with temporarily(args, "save_total_limit", None):
                yield
            if not args.save_only_model:
                self.save_extra_state(checkpoint)
            self.accelerator.wait_for_everyone()
            if args.should_save:
                self.record.save(checkpoint)
        if args.should_save:
            limit, best = args.save_total_limit, self.state.best_model_checkpoint
            rotate_checkpoints(args.output_dir, limit, best_model_checkpoint=best, use_mtime=True)

    def _resume(self, checkpoint: Path) -> None:
        """Take over a checkpoint's training record and prompt format, unless settings differ."""
        record = TrainingRecord.read(checkpoint)
        # A checkpoint without a prompt file left the opening of the thought to the model.
        found = trained = without_prefill(self.prompter.format)
        if (file := checkpoint / _PROMPT_FILE).exists():
            trained = read_document(file, _PROMPT_FILE_FORMAT, PromptFormat)
        numerics = self._numerics
        if (file := checkpoint / _NUMERICS_FILE).exists():
            numerics = read_document(file, _NUMERICS_FILE_FORMAT, dict).get("numerics", {})
        stored = {"method": record.method, "prompt": without_prefill(trained), **numerics}
        given = {"method": self._method, "prompt": found, **self._numerics}
        require_same(stored, given, checkpoint, "give it as the model of a new run")
        self.prompter = Prompter(self.prompter.tokenizer, trained)
        self._trained_on, self._seconds = TrainedQuestions(record), record.seconds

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
