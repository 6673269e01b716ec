"""`FARLTrainer`, which sets TRL up for `algorithm`, and the supervised baseline."""

import os
from functools import partial
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from torch.nn import Module
from transformers import PreTrainedModel, TrainerControl, set_seed

from farl_core.errors import FarlError
from farl_core.options import validated
from farl_core.prompting.prompts import Example, PromptFormat
from farl_core.protocol.options import PromptOptions
from farl_core.question_sets.rows import prompt_in
from farl_core.questions import Question
from farl_core.traces.training_record import TrainingRecord
from farl_models.batches import answer_logps
from farl_trl import startup, vllm_rollouts
from farl_trl.algorithm import Algorithm
from farl_trl.attribution import AttributionCallback, own_randomness
from farl_trl.checkpoints import RecordingTrainer, Reference
from farl_trl.config import FARLConfig
from farl_trl.rollouts import (
    REWARDS,
    Completion,
    DatasetRow,
    batch_figures,
    holds_questions,
    prefill_of,
    prompt_column,
    question_of,
    read_rollout,
    with_prefill,
)
from farl_trl.upstream import HookedGRPOTrainer

PROMPT_KEYWORDS = ("prompt", "stem", "system", "thought_marks")


class FARLTrainer(RecordingTrainer, HookedGRPOTrainer):
    """`GRPOTrainer` that also makes each prompt's answer less likely without a thought.

    Args:
        model: A model, or its path or hub id.
        reward_funcs: As in `GRPOTrainer`. Each also gets `rollout`, a list of `Rollout`s.
            Where the answers are known, the default is the one that `args.reward` names.
        args: The settings. By default, the paper's.
        train_dataset: A `question_dataset`; or a dataset for `GRPOTrainer` whose answers are in
            `args.answer_column`. A `forget` column, and a `forget_prefix` for the words before it,
            spell out what the forgetting step is to lower.
        prompt_format: How the model marks its thought. By default it is detected.
        earlier: What the model was trained on before. By default, the record in its folder.
        *more, **options: The other arguments of `GRPOTrainer`, and the audit's options for the
            prompt: `prompt`, `stem`, `system` and `thought_marks`. The chat template's
            variables are `args.chat_template_kwargs`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Any = None,
        args: FARLConfig | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        *more: Any,
        prompt_format: PromptFormat | None = None,
        earlier: TrainingRecord | None = None,
        **options: Any,
    ) -> None:
        args = args or FARLConfig()
        if not isinstance(args, FARLConfig):
            raise FarlError("args must be a FARLConfig. Pass FARLConfig.from_grpo(args).")
        startup.check_dataset(train_dataset, args)
        self._on_questions = holds_questions(train_dataset)
        given = {name: options.pop(name, None) for name in PROMPT_KEYWORDS}
        given["chat_template_kwargs"] = args.chat_template_kwargs
        prompting = validated(PromptOptions, given)
        if (prompting.prompt or prompting.system) and not self._on_questions:
            raise FarlError(
                "The dataset has prompts of its own, so `prompt` and `system` would not be "
                "applied. Write them into its prompts, or train on a question_dataset."
            )
        reward_funcs = _reward_funcs(reward_funcs, args, self._on_questions)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # TRL builds a reference only for a KL penalty, and Eq. 3 needs one regardless.
        beta, args.beta = args.beta, args.beta or float(args.method != "grpo")
        try:
            with (
                startup.loading_with(args.model_init_kwargs),
                vllm_rollouts.started_for(self, prompting),
            ):
                super().__init__(model, reward_funcs, args, train_dataset, *more, **options)
            self.reference = Reference(self) if args.beta else None
        finally:
            self.beta = args.beta = beta
        if args.use_vllm and args.vllm_mode == "colocate":
            # vLLM has just seeded this process with its rank, whatever the run's seed.
            set_seed(args.seed + self.accelerator.process_index // args.vllm_tensor_parallel_size)
        self.set_up(args.method, earlier, prompting, prompt_format)
        startup.check_evaluation(self)
        if args.eval_rpsr:
            questions = map(question_of, self.eval_dataset)
            decoding = {"max_tokens": args.max_completion_length, "seed": args.seed}
            self.add_callback(
                AttributionCallback(self, questions, args.rollout_batch_size, **decoding)
            )
        if self._on_questions:
            startup.check_context(self, self.prompter, self.train_dataset, self.eval_dataset)
            prompts = prompt_column(map(question_of, self.train_dataset), self.prompter)
            self.train_dataset: Dataset = self.train_dataset.add_column("prompt", prompts)
        self._algorithm = Algorithm(self)
        # After the callback that decides when to save, and before all that watch the weights.
        self.callback_handler.callbacks.insert(1, self._algorithm)

    def start_of(self, prompt: Any, ids: list[int]) -> Example:
        """A prompt's tokens, and those that open its thought. `ids` is TRL's tokenization."""
        if self.rollout_func:  # A rollout function tokenizes for itself.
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
        """Keep the rollouts for NPO. Returns the rows, completions and ids for reward functions."""
        sources = [question_of(row) if self._on_questions else row for row in rows]
        reading = self.prompter, self.eos_token_ids, self.args.answer_column
        rollouts = [
            read_rollout(source, prompt + prefill, response, *reading)
            for source, (prompt, prefill), response in zip(sources, starts, ids, strict=True)
        ]
        if self.model.training:
            self._algorithm.keep_batch(gather_object(rollouts))
            asked = sources if self._on_questions else list(map(prompt_in, rows))
            self.trained_on.add(gather_object(asked))
        rows = [{"rollout": each} | row for row, each in zip(rows, rollouts, strict=True)]
        whole = [start.answer + response for start, response in zip(starts, ids, strict=True)]
        return rows, list(map(partial(with_prefill, self.prompter), starts, completions)), whole

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """On questions, the figures of training. On other data, TRL's own evaluation."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        startup.check_context(self, self.prompter, dataset)
        with own_randomness(self.accelerator.device):
            if not holds_questions(dataset):
                return dict(super().evaluate(eval_dataset, ignore_keys, metric_key_prefix))
            figures = self._validate(list(map(question_of, dataset)))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(metrics)
        self.control: TrainerControl = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def _validate(self, questions: list[Question]) -> dict[str, float]:
        """The figures of training, on rollouts that are not trained on."""
        self.model.eval()
        asked = [each for each in questions for _ in range(self.num_generations_eval)]
        # Every process must generate as many, so the last ones wrap round and the surplus is cut.
        size = -(-len(asked) // self.accelerator.num_processes)
        first = size * self.accelerator.process_index
        own = [asked[index % len(asked)] for index in range(first, first + size)]
        sampled = zip(own, *self.sample(prompt_column(own, self.prompter)), strict=True)
        read = [read_rollout(*each, self.prompter, self.eos_token_ids) for each in sampled]
        rollouts = gather_object(read)[: len(asked)]
        return batch_figures(rollouts) | {
            "reward": fmean(each or 0.0 for each in REWARDS[self.args.reward](rollouts)),
            "mean_length": fmean(rollout.tokens for rollout in rollouts),
        }


def _reward_funcs(given: Any, args: FARLConfig, on_questions: bool) -> Any:
    named = REWARDS[args.reward]
    if given is None and (on_questions or args.answer_column):
        return named
    listed = given if isinstance(given, list) else [given]
    if args.reward != FARLConfig.reward and named not in listed:
        raise FarlError(
            f"reward={args.reward!r} would be left unused. Add farl_trl.{named.__name__} to "
            "reward_funcs, on a question_dataset or with an answer_column."
        )
    return given


class AnswerTrainer(RecordingTrainer):
    """SFT (appendix B.2) on a `question_dataset`. Each answer weighs the same, however long."""

    def __init__(
        self, prompting: PromptOptions, earlier: TrainingRecord | None = None, **options: Any
    ) -> None:
        super().__init__(data_collator=lambda rows: {"rows": rows}, **options)
        # The loss is a mean over one pass, which `Trainer` must divide by the accumulation.
        self.model_accepts_loss_kwargs = False
        self.set_up("sft", earlier, prompting)

    def compute_loss(self, model: Module, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        questions = [question_of(row) for row in inputs["rows"]]
        if model.training:
            self.trained_on.add(gather_object(questions))
        examples = [self.prompter.recall_example(each, each.answer) for each in questions]
        logps, mask = answer_logps(model, examples, self.accelerator.device)
        return -(torch.where(mask, logps, 0).sum(-1) / mask.sum(-1)).mean()

    @torch.no_grad()
    def prediction_step(self, model: Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        losses = [self.compute_loss(model, {"rows": [row]}) for row in inputs["rows"]]
        return torch.stack(losses).mean(), None, None
