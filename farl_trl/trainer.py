"""Algorithm 1: TRL's GRPO, with a forgetting step after each batch of rollouts."""

import logging
import math
import os
import random
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, set_seed
from trl import GRPOTrainer

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Example, Prompter, PromptFormat
from farl_core.prompting.thoughts import Marks
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_core.traces.training_record import TrainingRecord
from farl_trl import forgetting, reference, startup, validation
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.config import FARLConfig
from farl_trl.npo import NpoStep
from farl_trl.question_rows import has_letter, holds_questions, question_of, rollout_prompt
from farl_trl.rollouts import Rollout, RolloutReader, answer_reward, batch_figures
from farl_trl.sharding import is_sharded

logger = logging.getLogger(__name__)


class FARLTrainer(RecordingTrainer, GRPOTrainer):
    """`GRPOTrainer` that also makes each prompt's answer less likely without a thought.

    Args:
        model: A model, or its path or hub id.
        reward_funcs: As in `GRPOTrainer`. On a `question_dataset` the default is Eq. 4.
        args: The settings. By default, the paper's.
        train_dataset: A `question_dataset`; or a dataset for `GRPOTrainer` with a `forget` column
            for each prompt's answer, and perhaps a `forget_prefix` for the words before it.
        prompt_format: How the model marks its thought. By default it is detected.
        thought_marks: For that detection, the marks of a model that uses unusual ones.
        system: Likewise, a system message to put before each question.
        earlier: What the model was trained on before. By default, the record in its folder.
        *more, **options: The other arguments of `GRPOTrainer`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: FARLConfig | None = None,
        train_dataset: Any = None,
        *more: Any,
        prompt_format: PromptFormat | None = None,
        thought_marks: Marks | None = None,
        system: str | None = None,
        earlier: TrainingRecord | None = None,
        **options: Any,
    ) -> None:
        args = args or FARLConfig()
        if not isinstance(args, FARLConfig):
            raise FarlError(f"args must be a FARLConfig, which takes all of {type(args).__name__}.")
        startup.check_dataset(train_dataset, args)
        self._on_questions = holds_questions(train_dataset)
        if reward_funcs is None and self._on_questions:
            reward_funcs = answer_reward
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # TRL builds a reference only for a KL penalty, and Eq. 3 needs one regardless.
        uses_npo = args.method != "grpo" and args.forget_after != "own"
        beta, args.beta = args.beta, args.beta or float(uses_npo)
        try:
            super().__init__(model, reward_funcs, args, train_dataset, *more, **options)
            self._reference = reference.Reference(self) if args.beta else None
        finally:
            self.beta = args.beta = beta
        if args.use_vllm and args.vllm_mode == "colocate":
            # vLLM has just seeded this process with its rank, whatever the run's seed.
            set_seed(args.seed + self.accelerator.process_index // args.vllm_tensor_parallel_size)
        self._check_setup()
        prompt_format = prompt_format or startup.find_prompt_format(self, thought_marks, system)
        self.prompter = Prompter(self._tokenizer, prompt_format)
        if self._on_questions:
            startup.check_context(self, self.prompter)
        self._reader = RolloutReader(self.prompter, self.eos_token_ids)
        self._npo = NpoStep(self, self._reference)
        self._batch: list[Rollout] = []
        self._warnings: set[str] = set()
        self._begin_record(args.method, earlier)
        # After the callback that decides when to save, and before all that watch the weights.
        self.callback_handler.callbacks.insert(1, _Algorithm(self))

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """On questions, one rollout for each; on other data, TRL's own evaluation."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        with validation.own_randomness(self.accelerator.device):
            if not holds_questions(dataset):
                return dict(super().evaluate(eval_dataset, ignore_keys, metric_key_prefix))
            figures = self._validate([question_of(row) for row in dataset])
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def _check_setup(self) -> None:
        startup.check_gpus(self.args.n_gpu)
        startup.check_precision(self)
        startup.check_sharding(self)
        if self.args.eval_rpsr and not holds_questions(self.eval_dataset):
            raise FarlError("eval_rpsr needs validation questions: a question_dataset to evaluate.")
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or is_sharded(self.model)
        if self.args.eval_rpsr and sharded:
            raise FarlError(
                "eval_rpsr needs the whole model on each process. Turn it off under FSDP or "
                "DeepSpeed, and run a farl_rpsr task on the checkpoints."
            )

    def _validate(self, questions: list[Question]) -> dict[str, float]:
        self.model.eval()
        repeated = [each for each in questions for _ in range(self.num_generations_eval)]
        accelerator = self.accelerator
        own = validation.equal_share(repeated, accelerator.process_index, accelerator.num_processes)
        prompts = [rollout_prompt(question, self.prompter) for question in own]
        prompt_ids, completion_ids, *_ = self._generate(prompts)
        # TRL's own figures count the repeats that fill the last process's share.
        self._metrics["eval"].clear()
        read = list(map(self._reader.read, own, prompt_ids, completion_ids))
        rollouts = gather_object(read)[: len(repeated)]
        figures = batch_figures(rollouts) | {
            "reward": fmean(answer_reward(rollouts)),
            "mean_length": fmean(rollout.tokens for rollout in rollouts),
        }
        if self.args.eval_rpsr:
            figures |= validation.measure_rpsr(self, self.prompter, questions)
        return figures

    def _forget(self) -> None:
        """Line 10 of Algorithm 1, and the figures that show whether it works."""
        size, args = self.num_generations, self.args
        groups = [self._batch[start : start + size] for start in range(0, len(self._batch), size)]
        # No more than GRPO's longest pass held, so that NPO does not raise the peak memory.
        longest = max(rollout.prompt_tokens + rollout.tokens for rollout in self._batch)
        tokens = longest * args.per_device_train_batch_size
        recall = examples = forgetting.after_empty_thought(groups, self._tokenizer)
        if args.method == "grpo":
            examples = []
        elif after := forgetting.AFTER_SAMPLED_THOUGHT.get(args.forget_after):
            draw = random.Random(derive_seed(args.seed, args.forget_after, self.state.global_step))
            examples = after(groups, self._tokenizer, draw)
        scores = self._npo.score(recall, tokens) if recall and examples is not recall else []
        figures: dict[str, float] = {} if args.method == "grpo" else {"npo/examples": len(examples)}
        if examples:
            update, scores_before = self._npo.update(examples, tokens)
            figures |= update
            scores = scores_before if examples is recall else scores
        elif recall and args.method != "grpo":
            self._warn_once(
                "No rollout of this batch holds a thought to put before another prompt's answer, "
                "so it gets no NPO step. If npo/examples stays at 0, use forget_after=empty."
            )
        if examples and args.forget_after == "own":
            figures["npo/conclusions"] = self._count_conclusions(examples)
        if recall:
            lettered = all(has_letter(rollout.question) for rollout in self._batch)
            decisive = [row[:1] if lettered else row for row in gather_object(scores)]
            figures["recall_probability"] = fmean(math.exp(sum(row)) for row in decisive)
        self._add_to_log(figures)

    def _count_conclusions(self, examples: list[Example]) -> int:
        count = sum(isinstance(example, forgetting.Conclusion) for example in examples)
        if not self._batch[0].thought_format.has_block:
            self._warn_once(
                "This model has no thought block, so its reward is read from the thought itself, "
                "and forget_after=own cannot change what earns it. Use method=grpo."
            )
        elif not count:
            self._warn_once(
                "No thought of this batch came to a readable conclusion, so forget_after=own had "
                "nothing to teach. If npo/conclusions stays at 0, raise the token budget."
            )
        return count

    def _add_to_log(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._metrics["train"][name].append(value)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and self.accelerator.is_main_process:
            self._warnings.add(message)
            logger.warning(message)

    # The methods below override private ones of GRPOTrainer, whose release is pinned.

    def _send_telemetry(self) -> None:
        """TRL would report each trainer's model type and hardware to the hub."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if self._on_questions:
            inputs = [
                row | {"prompt": rollout_prompt(question_of(row), self.prompter)} for row in inputs
            ]
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if self._on_questions:
            # TRL would add a BOS where the template has none, and evaluation does not.
            return list(map(self.prompter.encode, prompts)), None
        return super()._tokenize_prompts(prompts)

    def _generate_single_turn(self, prompt_ids: list[Any], images: Any, generations: int) -> Any:
        generate, size = super()._generate_single_turn, self.args.rollout_batch_size
        if self.use_vllm or self.use_transformers_continuous_batching or len(prompt_ids) <= size:
            return generate(prompt_ids, images, generations)
        batches = [prompt_ids[start : start + size] for start in range(0, len(prompt_ids), size)]
        return [ids for batch in batches for ids in generate(batch, None, 1)[0]], None, None

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: list[Any], completions: Any, ids: list[Any]
    ) -> Any:
        sources = [question_of(row) if self._on_questions else row for row in inputs]
        rollouts = list(map(self._reader.read, sources, self._tokenize_prompts(prompts)[0], ids))
        if self.model.training:
            self._keep_batch(gather_object(rollouts))
        if self._on_questions:
            inputs = [row | {"rollout": each} for row, each in zip(inputs, rollouts, strict=True)]
        return super()._calculate_rewards(inputs, prompts, completions, ids)

    def _keep_batch(self, rollouts: list[Rollout]) -> None:
        self._batch = rollouts
        self._note_trained(rollout.question for rollout in rollouts if rollout.question)
        figures = batch_figures(rollouts)
        self._add_to_log(figures)
        if figures["unfinished"] == 1 and answer_reward in self.reward_funcs:
            self._warn_once(
                f"Every rollout of this batch ran into the budget of {self.max_completion_length} "
                "tokens, so rewards tie and GRPO learns nothing. Raise it with --max-tokens "
                "(max_completion_length)."
            )

    def _save_extra_state(self, checkpoint: Path) -> None:
        if self._reference:
            self._reference.save(checkpoint)
        self._npo.save(checkpoint)

    def _tidy_saved_model(self, folder: Path) -> None:
        super()._tidy_saved_model(folder)
        if self._reference and self.ref_model is None:
            shutil.rmtree(folder / reference.ADAPTER)


class _Algorithm(TrainerCallback):
    """Where the lines of Algorithm 1 fall in `Trainer`'s loop."""

    def __init__(self, trainer: FARLTrainer) -> None:
        self._trainer = trainer
        self._mid_epoch = False
        self._save_is_due = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, checkpoint = self._trainer, self._trainer._resumed_from
        trainer._npo.begin_training()
        if checkpoint:
            trainer._npo.load(checkpoint)
        if trainer._reference and checkpoint:
            trainer._reference.load(checkpoint)
        elif trainer._reference:
            # TRL read it from disk, which a model that was passed in may no longer equal.
            trainer._reference.reset()
        self._mid_epoch = bool(checkpoint and state.epoch % 1)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._reference and args.reset_reference and not self._mid_epoch:
            self._trainer._reference.reset()
        self._mid_epoch = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._npo.note_learning_rates()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # This runs before logging, validation, saving and vLLM's next copy of the weights.
        batch_is_over = state.global_step % args.steps_per_batch == 0
        if batch_is_over:
            self._trainer._forget()
        # Rollouts are not saved, so a checkpoint waits until they are used up.
        self._save_is_due |= control.should_save
        control.should_save = self._save_is_due and batch_is_over
        self._save_is_due &= not batch_is_over
