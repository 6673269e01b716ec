"""The checks before the first step, and the detection of the prompt's format."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from string import ascii_uppercase
from typing import Any, NoReturn

import torch
from accelerate.utils import broadcast_object_list, parse_flag_from_env
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase, Trainer

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter, PromptFormat, Tokenizer
from farl_core.prompting.thoughts import NO_BLOCK, ThoughtFormat, ThoughtKind
from farl_core.protocol.options import PromptOptions
from farl_core.question_sets.rows import question_in
from farl_models.engines.hf import TransformersEngine
from farl_models.loading import without_hub_kernels
from farl_trl.config import FARLConfig
from farl_trl.rollouts import DatasetRow, holds_questions, question_of
from farl_trl.upstream import eager_attention, gathered, reshard

logger = logging.getLogger(__name__)

_TRIAL_BATCH = 4
# Reading every solution of a large dataset would take minutes.
_ROWS_CHECKED = 1000
_GB = 1e9
_FULL_ADAMW = ("adamw_torch", "adamw_torch_fused")


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase:
    """A multimodal model's processor holds one."""
    given = trainer.processing_class
    for found in (given, getattr(given, "tokenizer", None)):
        if isinstance(found, PreTrainedTokenizerBase):
            return found
    raise FarlError("The trainer has no tokenizer. Give it one as its processing_class.")


def loading_with(model_init_kwargs: Mapping[str, Any] | None) -> AbstractContextManager[None]:
    """Models that are loaded in this block get hub kernels only if the user asks for them."""
    return nullcontext() if (model_init_kwargs or {}).get("use_kernels") else without_hub_kernels()


class _ModelNeededError(Exception):
    """The chat template does not show how the model marks its thought."""


def _without_model() -> NoReturn:
    raise _ModelNeededError


def find_prompt_format(
    trainer: Trainer, tokenizer: Tokenizer, options: PromptOptions
) -> PromptFormat:
    """The format that evaluation finds for this model, the same on every process."""
    if not holds_questions(trainer.train_dataset):
        if not tokenizer.chat_template:
            marks = options.thought_marks
            thought = ThoughtFormat(ThoughtKind.MODEL_OPENS, *marks) if marks else NO_BLOCK
            return PromptFormat(thought, wording=options.wording())
        # TRL renders these prompts with the template's variables, which may turn thinking off.
        options = replace(options, chat_template_kwargs=None)
    # Running the model would gather all of its ZeRO-3 shards on each GPU.
    with suppress(_ModelNeededError):
        return options.prompt_format(tokenizer, _without_model)
    model, training, found = trainer.model, trainer.model.training, None
    # If transformers split the model as it loaded it, every process must take part.
    is_split = getattr(trainer, "is_distributed_loading_by_transformers", False)
    with gathered(*model.parameters()), eager_attention(model), trainer.accelerator.autocast():
        # Before accelerate shards a model, only the first process is sure to hold its weights.
        if trainer.accelerator.is_main_process or is_split:
            found = options.prompt_format(
                tokenizer, lambda: TransformersEngine(model.eval(), tokenizer, _TRIAL_BATCH)
            )
    reshard(model.train(training))
    prompt_format: PromptFormat = broadcast_object_list([found])[0]
    return prompt_format


def check_fits(args: FARLConfig, parameters: int, trains_all: bool, gpu: int) -> None:
    """Refuse a run that cannot fit its GPUs. The sums leave activations out, to be lower bounds."""
    colocated = args.use_vllm and args.vllm_mode == "colocate"
    vllm = args.vllm_gpu_memory_utilization * gpu if colocated else 0
    # DeepSpeed and FSDP may keep their state in main memory.
    offloads = args.deepspeed_plugin or args.fsdp or parse_flag_from_env("FSDP_OFFLOAD_PARAMS")
    if trains_all and not offloads:
        share = parameters / (args.world_size if parse_flag_from_env("ACCELERATE_USE_FSDP") else 1)
        # In float32: the weights, AdamW's two moments, and the reference.
        held = 4 * share * (1 + 2 * (args.optim in _FULL_ADAMW) + bool(args.beta))
        gradients = 4 * share
        least = held + (max(gradients, vllm) if args.vllm_enable_sleep_mode else gradients + vllm)
        if least > gpu:
            raise FarlError(
                f"Training all {parameters / 1e9:.1f} B weights this way needs at least "
                f"{least / _GB:.0f} GB on each GPU, which has {gpu / _GB:.0f}. Split them over "
                "more GPUs with `accelerate launch --config_file accelerate_configs/fsdp2.yaml "
                "--num_processes N` (`farl recipes` writes that file), or train an adapter with "
                f"{option('use_peft')}."
            )
    if colocated and (weights := 2 * parameters / args.vllm_tensor_parallel_size) >= vllm:
        raise FarlError(
            f"vLLM may use {vllm / _GB:.0f} GB of each GPU, and its copy of the weights takes "
            f"{weights / _GB:.0f} before any cache. Raise {option('vllm_gpu_memory_utilization')} "
            f"or {option('vllm_tensor_parallel_size')}, or give {option('use_vllm', False)}."
        )


def check_dataset(dataset: Dataset | IterableDataset | None, args: FARLConfig) -> None:
    if dataset is None:
        raise FarlError("FARLTrainer needs a train_dataset: it holds the answers to forget.")
    prompts = args.generation_batch_size // args.num_generations
    if isinstance(dataset, Dataset) and len(dataset) < prompts:
        raise FarlError(
            f"A batch takes {prompts} prompts and the dataset has {len(dataset)}, so nothing "
            f"would be trained. Lower {option('prompts_per_step')}, or use more questions."
        )
    if args.remove_unused_columns:
        raise FarlError("remove_unused_columns would drop the answers. Leave it off.")
    if holds_questions(dataset):
        if args.answer_column:
            raise FarlError(f"Questions bring their answers. Leave {option('answer_column')} out.")
        return
    first = next(iter(dataset))
    if "prompt" not in first:
        raise FarlError(f"The dataset needs a 'prompt' column. It has {', '.join(first)}.")
    if "image" in first or "images" in first:
        raise FarlError("FARLTrainer forgets after text prompts only. Remove the image column.")
    forgets = args.method != "grpo"
    if args.answer_column in first:
        _check_answers(dataset, args)
    elif args.answer_column or (forgets and "forget" not in first):
        raise FarlError(
            f"Name the column that holds each prompt's right answer with {option('answer_column')}."
            f" The dataset has {', '.join(first)}."
        )
    if "forget" not in first:
        return
    values = dataset["forget"] if isinstance(dataset, Dataset) else [first["forget"]]
    if odd := [value for value in values if not isinstance(value, str | None)]:
        raise FarlError(f"The 'forget' column holds {odd[0]!r}. Convert its values to strings.")
    if isinstance(dataset, Dataset) and forgets and not any(values):
        raise FarlError("Every 'forget' value is empty. Fill some in, or use method='grpo'.")


def _check_answers(dataset: Dataset | IterableDataset, args: FARLConfig) -> None:
    column = str(args.answer_column)
    if isinstance(dataset, Dataset):
        dataset = dataset.select(range(0, len(dataset), 1 + len(dataset) // _ROWS_CHECKED))
    rows = list(islice(dataset, _ROWS_CHECKED))
    questions = [question_in(row, column) for row in rows]
    if unread := [row[column] for row, found in zip(rows, questions, strict=True) if not found]:
        finding = (
            f"Found no final answer in {len(unread)} of {len(rows)} values checked in {column!r}, "
            f"such as {str(unread[0])[-80:]!r}."
        )
        if 2 * len(unread) > len(rows):
            raise FarlError(
                f"{finding} {option('answer_column')} must name a column that holds the answer "
                "alone, or a solution that has it in \\boxed{} or after ####. If it is inside a "
                "dictionary, copy it to a column of its own with dataset.map()."
            )
        logger.warning(f"{finding} Such rows get plain GRPO.")
    if all(
        each.is_free_form and each.answer in set(ascii_uppercase)
        for each in filter(None, questions)
    ):
        raise FarlError(
            f"The column {column!r} holds letters, and the prompts list no choices such as (A) or "
            "A. Put the choices in the prompts, or build the dataset with question_dataset()."
        )


def evaluation_sets(trainer: Trainer) -> list[Dataset | IterableDataset]:
    given = trainer.eval_dataset
    return list(given.values() if isinstance(given, Mapping) else filter(None, [given]))


def check_evaluation(trainer: Trainer) -> None:
    """Refuse now what would otherwise fail at the first evaluation."""
    if trainer.args.eval_rpsr and not holds_questions(trainer.eval_dataset):
        raise FarlError("eval_rpsr needs validation questions: a question_dataset to evaluate.")
    column = trainer.args.answer_column
    for dataset in evaluation_sets(trainer):
        first: DatasetRow = next(iter(dataset), {})
        if column and "prompt" in first and column not in first:
            raise FarlError(f"The evaluation dataset has no column {column!r}. Add the answers.")


def check_weights(trainer: Trainer) -> None:
    """Refuse weights that could not be saved whole, or in which updates would round away."""
    plugin = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin
    if plugin and (plugin.fsdp_version != 2 or "FULL" not in str(plugin.state_dict_type)):
        raise FarlError(
            "FSDP needs fsdp_version: 2 and fsdp_state_dict_type: FULL_STATE_DICT, or no loadable "
            "model is saved. See accelerate_configs/fsdp2.yaml."
        )
    # Under mixed precision, DeepSpeed and FSDP keep master weights in 32 bits.
    mixed = trainer.accelerator.mixed_precision != "no"
    if mixed and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        return
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            raise FarlError(
                f"{name} would be trained in {parameter.dtype}, where small updates round away. "
                "Load the model with a dtype of float32 (bf16 still computes in 16 bits), or "
                "train a LoRA adapter on it."
            )


def check_context(trainer: Trainer, prompter: Prompter, *datasets: Dataset | None) -> None:
    """Prompts are never cut, and rollouts must not run past the positions that the model knows."""
    args, config = trainer.args, trainer.model.config.get_text_config()
    limits = [getattr(config, "max_position_embeddings", None)]
    limits.append(args.vllm_max_model_length if args.use_vllm else None)
    context = min(filter(None, limits), default=None)
    rows = [row for dataset in datasets if holds_questions(dataset) for row in dataset or ()]
    if context is None or args.max_completion_length is None or not rows:
        return
    prompts = (prompter.fresh(prompter.prompt(question_of(row))) for row in rows)
    longest = max(len(prompter.encode(prompt)) for prompt in prompts)
    if longest + args.max_completion_length > context:
        raise FarlError(
            f"The longest prompt has {longest} tokens and a rollout up to "
            f"{args.max_completion_length}, but the context holds {context}. Lower "
            f"{option('max_completion_length')}, or raise {option('vllm_max_model_length')} if "
            "that is the limit."
        )
