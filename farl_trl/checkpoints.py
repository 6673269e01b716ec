"""What a training keeps and resumes from: its reference policy, checkpoints and record."""

import copy
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer
from trl.trainer.utils import use_adapter

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.protocol.options import PromptOptions
from farl_core.traces import storage, training_record
from farl_core.traces.storage import read_document, require_same, to_plain, write_document
from farl_core.traces.training_record import TrainedQuestions, TrainingRecord
from farl_models.long_rope import pin_long_factors
from farl_trl import startup
from farl_trl.rollouts import without_prefill
from farl_trl.upstream import (
    CHECKPOINTING_PREFIX,
    HookedTrainer,
    gathered,
    reshard,
    targets_unconverted,
    temporarily,
)

# TRL takes its KL penalty from the adapter of this name, where there is one.
ADAPTER = "ref"
_FILE = "reference.safetensors"
_PROMPT_FILE, _PROMPT_FILE_FORMAT = "farl_prompt.json", 1
_NUMERICS_FILE, _NUMERICS_FILE_FORMAT = "farl_numerics.json", 1
_SETTINGS_FILE, _SETTINGS_FILE_FORMAT = "farl_settings.json", 1
# The script's settings that start like this may change between resumptions, and are not stored:
# they leave the result alone, and some hold keys or addresses.
_FREE = (
    *("activation_checkpointing", "dataloader_", "ddp_", "disable_tqdm", "eval_", "hub_", "log"),
    *("gradient_accumulation_steps", "gradient_checkpointing", "output_dir", "per_device_"),
    *("push_to_hub", "report_to", "resume_from_checkpoint", "rollout_batch_size", "run_name"),
    *("save_", "use_vllm", "vllm_enable_", "vllm_gpu_", "vllm_group_", "vllm_max_", "vllm_mode"),
    *("vllm_server_", "vllm_tensor_", "model_init_kwargs"),
)
# Settings that FARL does not have, at the values that had no effect. A stored run may name them.
_INERT = (("forget_after", "empty"), ("npo_optimizer", "shared"), ("unearned_penalty", "0.0"))
# How tokenizers and torch word a failed write. Neither raises an `OSError`.
_FAILED_WRITE = re.compile(r"\(os error \d+\)|inline_container|iostream error")


class Reference:
    """The one reference of both the KL penalty and NPO."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        if isinstance(trainer.model, PeftModel):
            _add_frozen_adapter(trainer.model)

    @contextmanager
    def model(self) -> Iterator[torch.nn.Module]:
        if self._trainer.ref_model is not None:
            yield self._trainer.ref_model
        else:
            with use_adapter(self._unwrapped(self._trainer.model), ADAPTER):
                yield self._trainer.model

    @torch.no_grad()
    def reset(self) -> None:
        """Copy the policy into the reference."""
        for policy, reference in self._pairs().values():
            with gathered(policy, reference):
                reference.copy_(policy)

    @torch.no_grad()
    def save(self, checkpoint: Path) -> None:
        """Every process calls this, since each may hold a shard."""
        whole = {}
        for name, (_, weight) in self._pairs().items():
            with gathered(weight):
                full = weight.full_tensor() if isinstance(weight, DTensor) else weight
                if self._trainer.args.should_save:
                    whole[name] = full.to("cpu", copy=True).contiguous()
        if whole:
            save_file(whole, checkpoint / _FILE)

    @torch.no_grad()
    def load(self, checkpoint: Path) -> None:
        with safe_open(checkpoint / _FILE, "pt") as file:
            for name, (_, weight) in self._pairs().items():
                full = file.get_tensor(name)
                if isinstance(weight, DTensor):
                    mesh, placements = weight.device_mesh, weight.placements
                    full = distribute_tensor(full, mesh, placements, src_data_rank=None)
                with gathered(weight):
                    weight.copy_(full)

    def _pairs(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each of the policy's parameters with the reference's, by the policy's name."""
        policy = self._parameters(self._trainer.model)
        if self._trainer.ref_model is None:
            names = {name: twin for name in policy if (twin := _twin(name)) != name}
            return {name: (policy[name], policy[twin]) for name, twin in names.items()}
        reference = self._parameters(self._trainer.ref_model)
        return {name: (parameter, reference[name]) for name, parameter in policy.items()}

    def _parameters(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        model = self._unwrapped(model)
        reshard(model)
        # FSDP's activation checkpointing wraps the policy's layers and not the reference's.
        named = model.named_parameters()
        return {name.replace(CHECKPOINTING_PREFIX, ""): parameter for name, parameter in named}

    def _unwrapped(self, model: torch.nn.Module) -> PeftModel:
        return self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)


def _twin(name: str) -> str:
    """The name of a parameter's copy in the reference adapter."""
    return ".".join(ADAPTER if part == "default" else part for part in name.split("."))


def _add_frozen_adapter(model: PeftModel) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and _twin(name) == name:
            raise FarlError(
                f"{name} is trained outside the adapter named 'default', so the reference would "
                "move with the policy. Use bias='none', and modules_to_save for whole modules."
            )
    if ADAPTER not in model.peft_config:
        config = copy.copy(model.peft_config["default"])
        if isinstance(config, LoraConfig):
            # PiSSA and its kin would rewrite the base weights again. `reset` fills this adapter.
            config.init_lora_weights = True
            config.lora_dropout = 0.0  # Noise in the reference would pass for a gap from it.
        with torch.random.fork_rng(devices=[]), targets_unconverted():
            model.add_adapter(ADAPTER, config)
    model.set_adapter("default")


def upcast_adapters(model: PeftModel) -> None:
    """TRL may leave an adapter in 16 bits. Updates need 32, and the reference must equal it."""
    for name, parameter in model.named_parameters():
        if {"default", ADAPTER} & set(name.split(".")) and not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.float()


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The record is the last file that a checkpoint gets, so one that has it is whole."""
    whole = folder.glob(f"checkpoint-*/{training_record.FILE}")
    steps = [int(step) for path in whole if (step := path.parent.name.partition("-")[2]).isdigit()]
    return folder / f"checkpoint-{max(steps)}" if steps else None


@contextmanager
def holding_folder(folder: Path, settings: dict[str, object]) -> Iterator[Path | None]:
    """Claim the script's folder for all processes of one run. Yields the checkpoint to resume."""
    with ExitStack() as stack:
        outcome: Path | FarlError | None = None
        if PartialState().is_main_process:
            try:
                stack.enter_context(storage.claim_folder(folder, _SETTINGS_FILE))
                outcome = _start_or_resume(folder, settings)
            except FarlError as error:
                outcome = error
        outcome = broadcast_object_list([outcome])[0]
        if isinstance(outcome, FarlError):
            raise outcome
        yield outcome


def _start_or_resume(folder: Path, settings: dict[str, object]) -> Path | None:
    fixed = {name: str(value) for name, value in settings.items() if not name.startswith(_FREE)}
    file, elsewhere = folder / _SETTINGS_FILE, f"another {option('output_dir')}"
    if (folder / training_record.FILE).exists():
        raise FarlError(f"{folder} already holds a trained model. Choose {elsewhere}.")
    if checkpoint := last_whole_checkpoint(folder):
        stored = read_document(file, _SETTINGS_FILE_FORMAT, dict).get("settings", {})
        stored = dict(each for each in stored.items() if each not in _INERT)
        require_same(stored, fixed, folder, f"name {checkpoint} as the model, with {elsewhere}")
    else:
        write_document(file, _SETTINGS_FILE_FORMAT, {"settings": fixed})
    return checkpoint


@contextmanager
def _naming_failed_writes(folder: str) -> Iterator[None]:
    with storage.writing(Path(folder)):
        try:
            yield
        except Exception as error:
            if not isinstance(error, FarlError) and _FAILED_WRITE.search(str(error)):
                raise OSError(f"The disk may be full ({error})") from error
            raise


class RecordingTrainer(HookedTrainer):
    """A `Trainer` that survives a kill at any point, and keeps a `TrainingRecord`."""

    resumed_from: Path | None = None
    reference: Reference | None = None

    def set_up(
        self,
        method: str,
        earlier: TrainingRecord | None,
        options: PromptOptions,
        prompt_format: PromptFormat | None = None,
    ) -> None:
        """Call after `Trainer.__init__`, with the arguments that `FARLTrainer` describes."""
        if isinstance(self.model, PeftModel):
            upcast_adapters(self.model)
        startup.check_weights(self)
        tokenizer = startup.tokenizer_of(self)
        for model in filter(None, (self.model, getattr(self, "ref_model", None))):
            pin_long_factors(model)
        config = json.loads(self.model.config.to_json_string())
        self._numerics = {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "mixed_precision": self.accelerator.mixed_precision,
            "quantization": config.get("quantization_config"),
        }
        if prompt_format and options != PromptOptions() and not options.fit(prompt_format):
            raise FarlError("prompt_format disagrees with the other prompt options. Leave it out.")
        prompt_format = prompt_format or startup.find_prompt_format(self, tokenizer, options)
        self.prompter = Prompter(tokenizer, prompt_format)
        self._method = method
        self._base_model: str = self.model.name_or_path
        self.trained_on = TrainedQuestions(earlier or TrainingRecord.find([self._base_model]))
        self._seconds = 0.0
        self._started: float | None = None

    @property
    def record(self) -> TrainingRecord:
        """The questions that the model has met so far, and the time and steps that it took."""
        running = 0.0 if self._started is None else time.monotonic() - self._started
        seconds, step = self._seconds + running, self.state.global_step
        return self.trained_on.record(self._method, self._base_model, seconds, step)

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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # `push_to_hub` makes an internal call too, but names no folder.
        is_checkpoint = _internal_call and output_dir is not None
        # `Trainer` saves its arguments beside the weights, so they must hold no hub token.
        keyless = copy.copy(self.args)
        keyless.hub_token = None
        if loading := getattr(keyless, "model_init_kwargs", None):
            keyless.model_init_kwargs = {name: loading[name] for name in loading if name != "token"}
        with temporarily(self, "args", keyless), _naming_failed_writes(keyless.output_dir):
            # An internal call does not upload, so the folder can be completed first.
            super().save_model(output_dir, _internal_call=True)
            if self.args.should_save:
                self.complete_saved_model(Path(output_dir or self.args.output_dir), is_checkpoint)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def complete_saved_model(self, folder: Path, is_checkpoint: bool) -> None:
        if self.reference and self.ref_model is None:
            shutil.rmtree(folder / ADAPTER)  # PEFT saves every adapter, the reference's too.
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
            if self.reference and not args.save_only_model:
                self.reference.save(checkpoint)
            self.accelerator.wait_for_everyone()
            if args.should_save:
                self.record.save(checkpoint)
                limit, best = args.save_total_limit, self.state.best_model_checkpoint
                rotate_checkpoints(args.output_dir, limit, best, use_mtime=True)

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
        self.trained_on, self._seconds = TrainedQuestions(record), record.seconds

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
        # `Trainer` saves its generators with the optimizer, and would resume without either.
        if not any(checkpoint.glob("rng_state*")):
            raise FarlError(
                f"{checkpoint} holds no optimizer state, as with save_only_model, so the run "
                "cannot go on as it was. To train further, give it as the model."
            )
        return checkpoint
