"""`FARLTrainer`: it sets TRL up for `algorithm`, and gives it FARL's prompts and readings."""

import os
import shutil
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, TrainerControl, set_seed

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Example, PromptFormat
from farl_core.prompting.thoughts import Marks
from farl_core.traces.training_record import TrainingRecord
from farl_trl import reference, startup, validation, vllm_rollouts
from farl_trl.algorithm import Algorithm
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.config import FARLConfig
from farl_trl.prefill import Completion, prefill_of, prompt_column, with_prefill
from farl_trl.question_rows import DatasetRow, holds_questions, question_of
from farl_trl.restoring import own_randomness
from farl_trl.rollouts import Rollout, answer_reward, read_rollout
from farl_trl.sharding import reshard
from farl_trl.unearned import find_unearned, unearned_answer
from farl_trl.upstream import HookedGRPOTrainer


class FARLTrainer(RecordingTrainer, HookedGRPOTrainer):
    """`GRPOTrainer` that also makes each prompt's answer less likely without a thought.

    Args:
        model: A model, or its path or hub id.
        reward_funcs: As in `GRPOTrainer`. On a `question_dataset` the default is Eq. 4.
        args: The settings. By default, the paper's.
        train_dataset: A `question_dataset`; or a dataset for `GRPOTrainer` whose answers are in
            `args.answer_column`. A `forget` column, and a `forget_prefix` for the words before it,
            spell out what the forgetting step is to lower.
        prompt_format: How the model marks its thought. By default it is detected.
        thought_marks: For that detection, the marks of a model that uses unusual ones.
        system: Likewise, a system message to put before each question.
        earlier: What the model was trained on before. By default, the record in its folder.
        *more, **options: The other arguments of `GRPOTrainer`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Any = None,
        args: FARLConfig | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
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
            with vllm_rollouts.started_for(self, system):
                super().__init__(model, reward_funcs, args, train_dataset, *more, **options)
            self._algorithm = Algorithm(self, reference.Reference(self) if args.beta else None)
        finally:
            self.beta = args.beta = beta
        if args.use_vllm and args.vllm_mode == "colocate":
            # vLLM has just seeded this process with its rank, whatever the run's seed.
            set_seed(args.seed + self.accelerator.process_index // args.vllm_tensor_parallel_size)
        method = f"{args.method}+penalty" if args.unearned_penalty else args.method
        self.set_up(method, earlier, thought_marks, system, prompt_format)
        startup.check_evaluation(self.eval_dataset, args)
        validation.check_rpsr(self)
        if args.unearned_penalty:
            startup.check_blind_reading(self)
            self.add_reward(unearned_answer, args.unearned_penalty)
        if self._on_questions:
            startup.check_context(self, self.prompter, self.train_dataset, self.eval_dataset)
            prompts = prompt_column(map(question_of, self.train_dataset), self.prompter)
            self.train_dataset: Dataset = self.train_dataset.add_column("prompt", prompts)
        # After the callback that decides when to save, and before all that watch the weights.
        self.callback_handler.callbacks.insert(1, self._algorithm)

    def start_of(self, prompt: Any, ids: list[int]) -> Example:
        """The tokens of a prompt, which TRL made `ids` of, and those that open its thought."""
        if self.rollout_func:  # It tokenizes for itself.
            return Example(ids, [])
        # On a question, TRL would add a BOS where the template has none, and evaluation does not.
        return prefill_of(prompt if self._on_questions else ids, self.prompter)

    def read_batch(
        self,
        rows: list[DatasetRow],
        starts: list[Example],
        completions: list[Completion],
        ids: list[list[int]],
    ) -> tuple[list[DatasetRow], list[Completion], list[list[int]]]:
        """Keep the rollouts for `forget`, and return what reward functions are to see of them."""
        sources = [question_of(row) if self._on_questions else row for row in rows]
        reading = self.prompter, self.eos_token_ids, self.args.answer_column
        rollouts = [
            read_rollout(source, prompt + prefill, response, *reading)
            for source, (prompt, prefill), response in zip(sources, starts, ids, strict=True)
        ]
        if self.model.training:
            gathered = gather_object(rollouts)
            self._algorithm.keep_batch(gathered)
            self.note_trained(each.question for each in gathered if each.question)
        if self._on_questions:
            rows = [row | {"rollout": each} for row, each in zip(rows, rollouts, strict=True)]
        if self.args.unearned_penalty:
            found = self._unearned(rollouts)
            rows = [row | {"unearned": each} for row, each in zip(rows, found, strict=True)]
        whole = [start.answer + response for start, response in zip(starts, ids, strict=True)]
        return rows, list(map(partial(with_prefill, self.prompter), starts, completions)), whole

    def _unearned(self, rollouts: list[Rollout]) -> list[bool]:
        """In passes no larger than those of the update."""
        size, found = self.args.per_device_train_batch_size, []
        responses = [(each.question, each.response) for each in rollouts]
        with self.accelerator.autocast():
            for start in range(0, len(responses), size):
                batch = responses[start : start + size]
                found += find_unearned(self.model, self.prompter, batch, self.accelerator.device)
        reshard(self.model)
        return found

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """On questions, one rollout for each; on other data, TRL's own evaluation."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        startup.check_context(self, self.prompter, dataset)
        with own_randomness(self.accelerator.device):
            if not holds_questions(dataset):
                return dict(super().evaluate(eval_dataset, ignore_keys, metric_key_prefix))
            figures = validation.validate(self, self.prompter, list(map(question_of, dataset)))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(metrics)
        self.control: TrainerControl = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.model.training:
            logs |= {name: fmean(values) for name, values in self._algorithm.figures.items()}
            self._algorithm.figures.clear()
        super().log(logs, start_time)

    def save_extra_state(self, checkpoint: Path) -> None:
        if self._algorithm.reference:
            self._algorithm.reference.save(checkpoint)
        self._algorithm.npo.save(checkpoint)

    def complete_saved_model(self, folder: Path, is_checkpoint: bool) -> None:
        if self._algorithm.reference and self.ref_model is None:
            shutil.rmtree(folder / reference.ADAPTER)
        super().complete_saved_model(folder, is_checkpoint)
