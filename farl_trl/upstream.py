"""Every private name of TRL, transformers and torch that training relies on.

An override of a renamed method would never be called, and training would go wrong in silence.
So importing this file checks each name.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, Trainer
from trl import GRPOTrainer
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from farl_trl.restoring import temporarily

_NEEDED = {
    GRPOTrainer: "_calculate_rewards _generate _generate_single_turn _metrics _send_telemetry "
    "_tokenize_prompts",
    Trainer: "_clip_grad_norm _get_grad_norm _internal_call _run_epoch _save_checkpoint",
    PretrainedConfig: "_attn_implementation",
}


def _require(owner: type, names: str) -> None:
    """`__init__` sets the attributes, and `save_model` has the one private parameter."""
    found = {*dir(owner), *inspect.unwrap(vars(owner)["__init__"]).__code__.co_names}
    found |= {*inspect.signature(Trainer.save_model).parameters}
    if gone := [name for name in names.split() if name not in found]:
        raise ImportError(
            f"farl_trl needs {owner.__name__}.{gone[0]}, which the installed release no longer "
            "has. Upgrade FARL, or install the trl and transformers that it was released with."
        )


for _owner, _names in _NEEDED.items():
    _require(_owner, _names)

# What torch's activation checkpointing adds to the names of parameters.
CHECKPOINTING_PREFIX = checkpoint_wrapper._CHECKPOINT_PREFIX


def eager_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """For a model that is still float32 on the CPU, where flash attention cannot run."""
    # `set_attn_implementation` would refuse to put flash attention back on such a model.
    return temporarily(model.config.get_text_config(), "_attn_implementation", "eager")


# TRL has no settings for these three. Each fails at once if the name that it replaces has gone.
def generating_with(start: Callable[..., object]) -> AbstractContextManager[None]:
    return temporarily(grpo_trainer, "VLLMGeneration", start)


def more_vllm_arguments(**arguments: object) -> AbstractContextManager[None]:
    return temporarily(vllm_generation, "LLM", partial(vllm_generation.LLM, **arguments))


def unmerged() -> AbstractContextManager[None]:
    return temporarily(vllm_generation, "_merge_lora", lambda _, weight: weight)


class HookedTrainer(Trainer):
    """Resumes exactly, and calls a subclass's `writing_*` and `complete_saved_model`."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # `push_to_hub` makes an internal call too, but names no folder.
        is_checkpoint = _internal_call and output_dir is not None
        with self.writing_model():
            # An internal call does not upload, so the folder can be completed first.
            super().save_model(output_dir, _internal_call=True)
            if self.args.should_save:
                self.complete_saved_model(Path(output_dir or self.args.output_dir), is_checkpoint)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def clip_gradients(self, model: torch.nn.Module) -> float:
        """Clip as `Trainer` does, across any mix of shardings. Returns the norm before it."""
        clipped = self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        return float(self._get_grad_norm(model, grad_norm=clipped))

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        # `on_save` comes too late: `Trainer` has deleted the older checkpoints by then.
        with self.writing_checkpoint():
            super()._save_checkpoint(model, trial)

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

    _added_rewards = 0

    def sample(self, prompts: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        """The tokens of these prompts and of a rollout for each, with nothing logged."""
        prompt_ids, completion_ids, *_ = self._generate(prompts)
        self._metrics["eval"].clear()
        return prompt_ids, completion_ids

    def plain_tokens(self, prompts: list[Any]) -> list[list[int]]:
        """As TRL tokenizes these prompts, without the opening of a thought."""
        ids: list[list[int]] = super()._tokenize_prompts(prompts)[0]
        return ids

    def add_reward(self, function: Callable[..., list[float]], weight: float) -> None:
        """Beside the user's, whose lists stay as they are."""
        self.reward_funcs: list[Any] = [*self.reward_funcs, function]
        self.reward_func_names: list[str] = [*self.reward_func_names, function.__name__]
        self.reward_processing_classes: list[Any] = [*self.reward_processing_classes, None]
        self.reward_weights: torch.Tensor = torch.tensor([*self.reward_weights.tolist(), weight])
        self._added_rewards += 1

    def _send_telemetry(self) -> None:
        """TRL would report each trainer's model type and hardware to the hub."""

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], object]:
        ids, images = super()._tokenize_prompts(prompts)
        return [prompt + prefill for prompt, prefill in map(self.start_of, prompts, ids)], images

    def _generate_single_turn(self, prompt_ids: list[Any], images: object, generations: int) -> Any:
        generate, size = super()._generate_single_turn, self.args.rollout_batch_size
        model = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        # transformers fills each sampling setting that TRL leaves open, such as `min_p`, from the
        # model's own. Rollouts would then not be drawn from the policy.
        with temporarily(model, "generation_config", GenerationConfig()):
            if (
                self.use_vllm
                or self.use_transformers_continuous_batching
                or len(prompt_ids) <= size
            ):
                return generate(prompt_ids, images, generations)
            # TRL has transformers generate a whole batch at once, whatever memory that takes.
            batches = [prompt_ids[at : at + size] for at in range(0, len(prompt_ids), size)]
            return [ids for batch in batches for ids in generate(batch, None, 1)[0]], None, None

    def _calculate_rewards(
        self, rows: list[Any], prompts: list[Any], completions: list[Any], ids: list[list[int]]
    ) -> Any:
        """A reward function could read `completion_ids`, but not hand its reading to the others."""
        starts = list(map(self.start_of, prompts, self.plain_tokens(prompts)))
        rows, completions, ids = self.read_batch(rows, starts, completions, ids)
        rewards = super()._calculate_rewards(rows, prompts, completions, ids)
        # TRL leaves out a rollout for which every function returns None. Ours must not undo that.
        users = rewards[:, : rewards.size(1) - self._added_rewards]
        return rewards.masked_fill(users.isnan().all(dim=1, keepdim=True), torch.nan)
