"""Train a model with FARL, or with one of its baselines. See docs/training.md.

accelerate launch -m farl_trl.train --model_name_or_path M --questions mathlogic --output_dir OUT
"""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import PreTrainedModel, TrainingArguments, set_seed
from trl import ModelConfig, get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from farl_core.errors import FarlError, as_flag, option, spelling_options
from farl_core.options import validated
from farl_core.protocol.options import PromptOptions
from farl_core.question_sets import CUSTOM, QuestionOptions, select_sets
from farl_core.question_sets.sources import is_question_file
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_core.traces.training_record import Part, TrainedQuestions, TrainingRecord
from farl_models.batches import gpu_memory
from farl_models.loading import ADAPTER_CONFIG, ModelSource, with_adapter
from farl_models.poisoning.adapter import lora_targets
from farl_trl import arguments, startup
from farl_trl.arguments import DEFAULTS, Settings, given_for
from farl_trl.checkpoints import holding_folder
from farl_trl.config import FARLConfig
from farl_trl.rollouts import question_dataset
from farl_trl.trainer import PROMPT_KEYWORDS, AnswerTrainer, FARLTrainer

logger = logging.getLogger("farl_trl.train")

_TRIAL = (
    "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --questions chains --split train "
    "--limit 4 --prompts_per_step 2 --num_generations 4 --max-tokens 96 --max_steps 2 "
    "--save_strategy no --eval_on_start false"
)


def _as_trl_flag(name: str, value: object) -> str:
    """TRL's parser takes `--switch false`, and has no `--no-switch`."""
    return as_flag(name, "false" if value is False else value)


@spelling_options(_as_trl_flag)
def main(argv: Sequence[str]) -> None:
    """Train as the command line says, or run a short trial if it says nothing."""
    if argv:
        train(arguments.parse(list(argv)))
        return
    folder = next(path for n in count(1) if not (path := Path(f"farl-trial-{n}")).exists())
    logger.info(
        "With no arguments, this is a trial that takes a few minutes on a CPU and is far too "
        f"small to teach the model anything:\n  {_TRIAL} --output_dir {folder}"
    )
    train(arguments.parse([*_TRIAL.split(), "--output_dir", str(folder)]))
    logger.info("That was only a trial. `farl recipes` writes the settings of real runs.")


def train(given: Settings) -> None:
    asked = validated(QuestionOptions, given_for(QuestionOptions, DEFAULTS | given))
    prompting = validated(PromptOptions, given_for(PromptOptions, given))
    trusted = given.get("trust_remote_code", False)
    source = ModelSource.find(given["model_name_or_path"], given.get("model_revision"), trusted)
    earlier = source.training_record()
    questions, held_out = _load_questions(asked, earlier)
    supervised = given.get("method") == "sft"
    quantised = "quantization_config" in source.config()
    try:
        args = (
            arguments.sft_config(given, bool(held_out))
            if supervised
            else arguments.rl_config(given, len(questions), bool(held_out), quantised)
        )
    except ValueError as error:
        raise FarlError(str(error)) from error
    if args.n_gpu > 1:
        raise FarlError(
            f"One process sees {args.n_gpu} GPUs, which would multiply its batch. Choose one, as "
            "in CUDA_VISIBLE_DEVICES=0, or start a process for each with `accelerate launch`."
        )
    if not supervised and (gpu := gpu_memory(args.device)):
        trains_all = not (given.get("use_peft") or source.adapter)
        startup.check_fits(args, source.skeleton().num_parameters(), trains_all, gpu)
    sequences = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    settings = given | {
        "processes": args.world_size,
        "sequences_per_step": sequences,
        "questions_digest": derive_seed(*(question.digest for question in questions)),
    }
    with holding_folder(Path(args.output_dir), settings) as checkpoint:
        resume = args.resume_from_checkpoint
        if not resume or str(resume).lower() == "true":
            resume = checkpoint and str(checkpoint)
        if resume:
            logger.info(f"Resuming from {resume}.")
            args.eval_on_start = False
        tokenizer = source.load_tokenizer()
        tokenizer.padding_side = "left"
        prompt = {name: getattr(prompting, name) for name in PROMPT_KEYWORDS}
        kind = partial(AnswerTrainer, prompting) if supervised else partial(FARLTrainer, **prompt)
        trainer = kind(
            model=_load_model(source, given, args, resume),
            args=args,
            processing_class=tokenizer,
            train_dataset=question_dataset(questions),
            eval_dataset=question_dataset(held_out) if held_out else None,
            earlier=earlier,
        )
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
    logger.info(f"Saved the model in {args.output_dir}.")


def _load_questions(
    asked: QuestionOptions, earlier: TrainingRecord | None
) -> tuple[list[Question], list[Question]]:
    """The training questions, and the validation questions that no training has included."""
    sets = select_sets(asked).values()
    questions = [question for each in sets for question in each.questions]
    names = dict.fromkeys(each.name for each in sets)
    validation = [question for name in names for question in _validation_split(name, asked)]
    trained = TrainedQuestions(earlier)
    trained.add(questions)
    record = trained.record(method="", base_model="", seconds=0)
    held_out = [each for each in validation if record.part_of(each) is not Part.TRAINED_ON]
    logger.info(
        f"{len(questions)} questions to train on and {len(held_out)} to validate on "
        f"({len(validation) - len(held_out)} more are left out as trained on)."
    )
    return questions, held_out


def _validation_split(name: str, asked: QuestionOptions) -> list[Question]:
    """The validation split of a named set or a hub dataset. A file has no splits."""
    options = QuestionOptions(questions=name, limit=asked.limit)
    if name == CUSTOM:
        source = next(filter(is_question_file, asked.questions.split(","))).strip()
        if any(Path(each).expanduser().is_file() for each in (asked.questions, source)):
            return []
        options = replace(asked, questions=source)
    try:
        (found,) = select_sets(replace(options, split="validation")).values()
    except FarlError as error:
        logger.warning(f"Training goes on without validation for {options.questions}. {error}")
        return []
    return found.questions


def _load_model(
    source: ModelSource, given: Settings, args: TrainingArguments, checkpoint: str | None
) -> str | PreTrainedModel | PeftModel:
    """The model to train: whole, under a new adapter, or under the adapter that was named."""
    config = arguments.model_config(given)
    if source.adapter and (flags := [name for name in given if name.startswith("lora_")]):
        raise FarlError(
            f"{source.name} is an adapter, which goes on training in the shape that it has. "
            f"Leave out --{flags[0]}, or merge the adapter into its base model first."
        )
    adapted = config.use_peft or source.adapter
    # Only weights that are trained need 32 bits.
    dtype = "bfloat16" if adapted and args.bf16 and "dtype" not in given else config.dtype
    loading = {
        "revision": source.revision,
        "dtype": dtype,
        "attn_implementation": config.attn_implementation,
        "trust_remote_code": source.trust_remote_code,
        "device_map": None,
    } | (getattr(args, "model_init_kwargs", None) or {})
    if quantization := get_quantization_config(config):
        loading |= {"quantization_config": quantization, "device_map": {"": args.device}}
    if not adapted and isinstance(args, FARLConfig):
        # TRL loads the model and its reference alike.
        args.model_init_kwargs = loading
        return source.base
    args.model_init_kwargs = None
    set_seed(args.seed)
    with startup.loading_with(loading):
        model = create_model_from_path(source.base, **loading)
    if not adapted:
        return model
    if source.adapter:
        model = with_adapter(model, source.adapter)
        model.set_adapter("default")  # A loaded adapter is frozen until it is set.
        return model
    if checkpoint and Path(checkpoint, ADAPTER_CONFIG).exists():
        # A resumed run keeps the layers that its checkpoint adapts.
        lora = replace(LoraConfig.from_pretrained(checkpoint), inference_mode=False)
    else:
        lora = _lora_config(model, config, getattr(args, "use_vllm", False))
    return get_peft_model(model, lora, revision=source.revision)


def _lora_config(model: PreTrainedModel, config: ModelConfig, uses_vllm: bool) -> LoraConfig:
    """Unless the user names layers, the language model's linear layers and experts."""
    lora: LoraConfig = get_peft_config(config)
    if lora.target_modules or lora.target_parameters:
        return lora
    targets = lora_targets(model)
    if targets.target_parameters and uses_vllm:
        logger.info(
            "The routed experts stay frozen, since TRL cannot hand their adapters to vLLM. "
            f"To adapt them too, give {option('use_vllm', False)}."
        )
        targets = targets._replace(target_parameters=None)
    return replace(lora, **targets._asdict())


def run_script(argv: Sequence[str]) -> None:
    """`main`, with a message in place of a traceback for whatever a user can mend."""
    carry_on = "The same command carries on from the last checkpoint."
    try:
        main(argv)
    except FarlError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}\n{carry_on}")
    except SafetensorError as error:
        sys.exit(f"Error: A file of weights is damaged. Restore it from a copy.\n{error}")
    except KeyboardInterrupt:
        logger.warning(f"Stopped. {carry_on}")
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    is_first = os.environ.get("RANK", "0") == "0"
    for package in ("farl_core", "farl_trl"):
        logging.getLogger(package).setLevel(logging.INFO if is_first else logging.ERROR)
    run_script(sys.argv[1:])
