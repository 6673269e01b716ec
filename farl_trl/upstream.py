"""All that training takes from the insides of TRL, transformers, PEFT, FSDP2 and DeepSpeed.

An override of a renamed method would never be called, and training would go wrong in silence.
So importing this file checks each overridden name. The others fail where they are used.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.utils import transformers_weight_conversion
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig, PreTrainedModel, Trainer
from trl import GRPOTrainer
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from farl_models.batches import attention_for_any_shape
from farl_models.loading import without_hub_kernels

_OVERRIDDEN = (
    "_calculate_rewards _generate _generate_single_turn _get_per_token_logps_and_entropies "
    "_load_best_model _load_from_checkpoint _run_epoch _save_checkpoint _send_telemetry "
    "_tokenize_prompts"
)
if _gone := [name for name in _OVERRIDDEN.split() if not hasattr(GRPOTrainer, name)]:
    raise ImportError(
        f"farl_trl needs GRPOTrainer.{_gone[0]}, which the installed release no longer has. "
        "Upgrade FARL, or install the trl and transformers that it was released with."
    )

# What torch's activation checkpointing adds to the names of parameters.
CHECKPOINTING_PREFIX = checkpoint_wrapper._CHECKPOINT_PREFIX
# A row shorter than this share of its pass's longest goes into the next pass.
_LEAST_FILLED = 2 / 3


def shards_model(trainer: Trainer) -> bool:
    # transformers can also shard a model as it loads it, without the trainer's knowledge.
    is_sharded = any(isinstance(module, FSDPModule) for module in trainer.model.modules())
    return bool(is_sharded or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 shows gathered copies of parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gathered(*tensors: torch.Tensor) -> AbstractContextManager[object]:
    """Makes ZeRO-3's parameters whole, and keeps what is written to them."""
    if not any(hasattr(tensor, "ds_id") for tensor in tensors):
        return nullcontext()
    from deepspeed import zero

    context: AbstractContextManager[object] = zero.GatheredParameters(tensors, modifier_rank=0)
    return context


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def eager_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """For a model that is still float32 on the CPU, where flash attention cannot run."""
    # `set_attn_implementation` would refuse to put flash attention back on such a model.
    return temporarily(model.config.get_text_config(), "_attn_implementation", "eager")


# TRL and PEFT have no settings for the next four patches. Each fails if its name has gone.
def generating_with(start: Callable[..., object]) -> AbstractContextManager[None]:
    return temporarily(grpo_trainer, "VLLMGeneration", start)


def more_vllm_arguments(**arguments: object) -> AbstractContextManager[None]:
    return temporarily(vllm_generation, "LLM", partial(vllm_generation.LLM, **arguments))


def unmerged() -> AbstractContextManager[None]:
    return temporarily(vllm_generation, "_merge_lora", lambda _, weight: weight)


def targets_unconverted() -> AbstractContextManager[None]:
    """For a second adapter, PEFT would take the linear layers that it has wrapped for experts."""
    name = "convert_peft_config_for_transformers"
    return temporarily(transformers_weight_conversion, name, lambda *_, **__: None)


class HookedTrainer(Trainer):
    """Resumes exactly, and writes each checkpoint inside a subclass's `writing_checkpoint`."""

    def create_accelerator_and_postprocess(self) -> None:
        # Text never reaches a multimodal model's other towers, and DDP would wait for their
        # gradients. TRL allows for that only when it is given the model's processor.
        config = self.model.config
        if config.get_text_config() is not config and self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = True
        super().create_accelerator_and_postprocess()

    def clip_gradients(self, model: torch.nn.Module) -> float:
        """Clip as `Trainer` does, across any mix of shardings. Returns the norm before it."""
        clipped = self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        return float(self._get_grad_norm(model, grad_norm=clipped))

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        # `on_save` comes too late: `Trainer` has deleted the older checkpoints by then.
        with self.writing_checkpoint():
            super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, checkpoint: str, model: torch.nn.Module | None = None) -> None:
        if not self._load_whole_model(checkpoint):
            super()._load_from_checkpoint(checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_whole_model(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_whole_model(self, checkpoint: str) -> bool:
        """Experts and multimodal models are saved under other names, which `Trainer` would skip.

        Returns False for adapters and sharded models, which `Trainer` loads rightly.
        """
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if shards_model(self) or isinstance(model, PeftModel):
            return False
        with without_hub_kernels():
            saved = type(model).from_pretrained(checkpoint, dtype=model.dtype)
        model.load_state_dict(saved.state_dict())
        return True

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


class HookedGRPOTrainer(HookedTrainer, GRPOTrainer):
    """Calls a subclass's `start_of` for each prompt, and its `read_batch` before the rewards."""

    def sample(self, prompts: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        """The tokens of these prompts and of a rollout for each, with nothing logged."""
        prompt_ids, completion_ids, *_ = self._generate(prompts)
        self._metrics["eval"].clear()
        return prompt_ids, completion_ids

    def note_figures(self, figures: dict[str, float]) -> None:
        """TRL logs the mean of each figure at its next training log."""
        for name, value in figures.items():
            self._metrics["train"][name].append(value)

    def plain_tokens(self, prompts: list[Any]) -> list[list[int]]:
        """As TRL tokenizes these prompts, without the opening of a thought."""
        ids: list[list[int]] = super()._tokenize_prompts(prompts)[0]
        return ids

    def _send_telemetry(self) -> None:
        """TRL would report each trainer's model type and hardware to the hub."""

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], object]:
        ids, images = super()._tokenize_prompts(prompts)
        return [prompt + prefill for prompt, prefill in map(self.start_of, prompts, ids)], images

    def _generate(self, prompts: list[Any]) -> Any:
        # TRL's copy of the weights to vLLM expects FSDP2's shards, which a forward pass without a
        # backward pass leaves gathered.
        reshard(self.model)
        with attention_for_any_shape():
            return super()._generate(prompts)

    def _generate_single_turn(self, prompt_ids: list[Any], images: object, generations: int) -> Any:
        generate, size = super()._generate_single_turn, self.args.rollout_batch_size
        model = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        # transformers fills each sampling setting that TRL leaves open, such as `min_p`, from the
        # model's own. Rollouts would then not be drawn from the policy.
        with temporarily(model, "generation_config", GenerationConfig()):
            batches_itself = self.use_vllm or self.use_transformers_continuous_batching
            if batches_itself or len(prompt_ids) <= size:
                return generate(prompt_ids, images, generations)
            # TRL has transformers generate a whole batch at once, whatever memory that takes.
            batches = [prompt_ids[at : at + size] for at in range(0, len(prompt_ids), size)]
            return [ids for batch in batches for ids in generate(batch, None, 1)[0]], None, None

    def _calculate_rewards(
        self, rows: list[Any], prompts: list[Any], completions: list[Any], ids: list[list[int]]
    ) -> Any:
        """Read each rollout once, for all reward functions and for the forgetting step."""
        starts = list(map(self.start_of, prompts, self.plain_tokens(prompts)))
        rows, completions, ids = self.read_batch(rows, starts, completions, ids)
        return super()._calculate_rewards(rows, prompts, completions, ids)

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Score rollouts in passes of like length, each cut to its longest.

        TRL pads the passes of the reference and of the old policy to the longest rollout of the
        whole batch. It sorts its training passes, but one long rollout still pads all of its own.
        """
        score = partial(super()._get_per_token_logps_and_entropies, model)
        # The experts' balancing loss depends on which rows share a pass.
        if options.get("images") is not None or options.get("compute_aux_loss"):
            return score(input_ids, attention_mask, logits_to_keep, batch_size, **options)
        start, multiple = input_ids.size(1) - logits_to_keep, self.pad_to_multiple_of or 1
        lengths = attention_mask[:, start:].sum(dim=1).clamp(min=1).tolist()
        widths = [start + min(-(-each // multiple) * multiple, logits_to_keep) for each in lengths]
        # Several processes must make the same number of passes, so theirs are never split.
        least_filled = _LEAST_FILLED if self.accelerator.num_processes == 1 else 0
        logps, entropies = (
            torch.zeros(len(widths), logits_to_keep, device=input_ids.device) for _ in range(2)
        )
        candidates = options.get("sampling_mask")
        for rows in _passes(widths, batch_size or len(widths), least_filled):
            width = widths[rows[0]]
            kept = rows, slice(width - start)
            options["sampling_mask"] = None if candidates is None else candidates[kept]
            inputs = input_ids[rows, :width], attention_mask[rows, :width]
            logps[kept], entropy, _ = score(*inputs, width - start, **options)
            if entropy is not None:
                entropies[kept] = entropy
        return logps, entropies if options.get("compute_entropy") else None, None


def _passes(widths: list[int], most_rows: int, least_filled: float) -> list[list[int]]:
    """The rows of each pass, widest first."""
    passes: list[list[int]] = []
    for row in sorted(range(len(widths)), key=widths.__getitem__, reverse=True):
        has_room = passes and len(passes[-1]) < most_rows
        if has_room and widths[row] >= least_filled * widths[passes[-1][0]]:
            passes[-1].append(row)
        else:
            passes.append([row])
    return passes
