"""vLLM, set up so that it samples from the very policy that is trained."""

import shutil
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedModel
from trl.generation.vllm_generation import (
    VLLMGeneration,
    round_lora_rank,
    save_lora_adapter,
    validate_lora_for_vllm_sync,
)

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import question_message
from farl_core.protocol.options import PromptOptions
from farl_models.long_rope import check_long_factors, least_context
from farl_trl import upstream
from farl_trl.rollouts import holds_questions, question_of
from farl_trl.startup import evaluation_sets, tokenizer_of
from farl_trl.upstream import HookedGRPOTrainer, gathered

# For the template's switches and the opening of the thought, which are found after vLLM starts.
_SPARE_PROMPT_TOKENS = 256
_ROUNDS_AWAY = (
    "vLLM would get the adapter merged into 16-bit weights, where most of it rounds away."
)


def started_for(trainer: HookedGRPOTrainer, options: PromptOptions) -> AbstractContextManager[None]:
    """In this block, `GRPOTrainer.__init__` starts vLLM with FARL's settings and checks."""

    def start(model: PreTrainedModel, **settings: Any) -> VLLMGeneration:
        if trainer.args.vllm_mode == "server":
            generation = VLLMGeneration(model, **settings)
            _check_server(generation)
            return generation
        context = trainer.args.vllm_max_model_length = _context(trainer, options)
        kind = _AdapterGeneration if isinstance(model, PeftModel) else VLLMGeneration
        return kind(model, **settings | {"max_model_length": context})

    return upstream.generating_with(start)


class _AdapterGeneration(VLLMGeneration):
    """Hands colocated vLLM the base weights and the adapter apart, where TRL would merge them."""

    def __init__(self, model: PeftModel, **settings: Any) -> None:
        rank = round_lora_rank(_servable_rank(model))
        with upstream.more_vllm_arguments(enable_lora=True, max_lora_rank=rank):
            super().__init__(model, **settings)
        # `Trainer` uploads no folder whose name begins with an underscore.
        self._folder = Path(settings["lora_sync_output_dir"], "_vllm_adapter").resolve()
        self._generate_without_adapter = self.llm.generate

    def sync_weights(self) -> None:
        from farl_models.engines.vllm import lora_request

        # A sleeping vLLM has dropped the base weights, and those on disk may not be the policy's.
        with upstream.unmerged():
            super().sync_weights()
        model, accelerator = self.model, self.accelerator
        with gathered(*(each for each in model.parameters() if each.requires_grad)):
            save_lora_adapter(model, accelerator, model.active_adapter, str(self._folder))
        accelerator.wait_for_everyone()
        self.llm.llm_engine.add_lora(adapter := lora_request(self._folder))
        self.llm.generate = partial(self._generate_without_adapter, lora_request=adapter)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            shutil.rmtree(self._folder)


def _servable_rank(model: PeftModel) -> int:
    try:
        config = validate_lora_for_vllm_sync(model)
    except ValueError as error:
        raise FarlError(
            f"{str(error).partition('. ')[0].rstrip('.')}. So {_ROUNDS_AWAY} Train a plain LoRA "
            f"adapter on the decoder's linear layers, or give {option('use_vllm', False)}."
        ) from error
    return int(max(config.r, *config.rank_pattern.values(), 0))


def _check_server(generation: VLLMGeneration) -> None:
    model = generation.model
    if isinstance(model, PeftModel):
        rank = round_lora_rank(_servable_rank(model))
        if not generation.lora_sync:
            raise FarlError(
                f"{_ROUNDS_AWAY} Start one replica of the server with "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-lora-rank {rank} "
                "--max-loras 2."
            )
    if least_context(model.config):
        asks = generation.accelerator.is_main_process
        (server,) = broadcast_object_list([asks and generation.vllm_client.get_server_info()])
        check_long_factors(model.config, server["model_config"]["max_model_len"])


def _context(trainer: HookedGRPOTrainer, options: PromptOptions) -> int | None:
    """Left alone, vLLM insists on room for the model's whole context, often 128k tokens."""
    args, config = trainer.args, trainer.model.config.get_text_config()
    context: int | None = args.vllm_max_model_length
    whole = getattr(config, "max_position_embeddings", None)
    if not context and args.max_completion_length and (prompt := _longest_prompt(trainer, options)):
        needed = prompt + _SPARE_PROMPT_TOKENS + args.max_completion_length
        context = min(needed, whole or needed)
    if least := least_context(config):
        return max(context or whole or 0, least)
    return context


def _longest_prompt(trainer: HookedGRPOTrainer, options: PromptOptions) -> int | None:
    """None where it cannot be known: in a stream, or where a rollout may take several turns."""
    datasets = [trainer.train_dataset, *evaluation_sets(trainer)]
    takes_turns = trainer.tools or trainer.environment_factories or trainer.rollout_func
    if takes_turns or not all(isinstance(each, Dataset) for each in datasets):
        return None
    render = partial(options.chat().render, tokenizer_of(trainer))
    prompts = (
        render(question_message(question_of(row), options.wording()))
        if on_questions
        else row["prompt"]
        for dataset, on_questions in zip(datasets, map(holds_questions, datasets), strict=True)
        for row in dataset
    )
    return max(len(trainer.plain_tokens([prompt])[0]) for prompt in prompts)
