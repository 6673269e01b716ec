"""Measuring the policy on held-out questions while it trains."""

from statistics import fmean

from accelerate.utils import gather_object

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.options import ProtocolOptions
from farl_core.questions import Question
from farl_trl.attribution import AttributionCallback
from farl_trl.prefill import prompt_column
from farl_trl.question_rows import holds_questions, question_of
from farl_trl.rollouts import REWARDS, batch_figures, read_rollout
from farl_trl.upstream import HookedGRPOTrainer


def validate(
    trainer: HookedGRPOTrainer, prompter: Prompter, questions: list[Question]
) -> dict[str, float]:
    """The figures of training, on rollouts that are not trained on."""
    trainer.model.eval()
    asked = [each for each in questions for _ in range(trainer.num_generations_eval)]
    # Every process must generate as many, so the last ones wrap round and the surplus is cut.
    size = -(-len(asked) // trainer.accelerator.num_processes)
    first = size * trainer.accelerator.process_index
    own = [asked[index % len(asked)] for index in range(first, first + size)]
    sampled = zip(own, *trainer.sample(prompt_column(own, prompter)), strict=True)
    read = [read_rollout(*each, prompter, trainer.eos_token_ids) for each in sampled]
    rollouts = gather_object(read)[: len(asked)]
    rewards = REWARDS[trainer.args.reward](rollouts)
    figures = batch_figures(rollouts) | {
        "reward": fmean(each for each in rewards if each is not None),
        "mean_length": fmean(rollout.tokens for rollout in rollouts),
    }
    return figures | (_attribution(trainer, questions).measure() if trainer.args.eval_rpsr else {})


def check_rpsr(trainer: HookedGRPOTrainer) -> None:
    if not trainer.args.eval_rpsr:
        return
    if not holds_questions(trainer.eval_dataset):
        raise FarlError("eval_rpsr needs validation questions: a question_dataset to evaluate.")
    _attribution(trainer, list(map(question_of, trainer.eval_dataset)))  # It checks the set-up.


def _attribution(trainer: HookedGRPOTrainer, questions: list[Question]) -> AttributionCallback:
    args = trainer.args
    budget = args.max_completion_length or ProtocolOptions.max_tokens
    return AttributionCallback(
        trainer, questions, args.per_device_eval_batch_size, max_tokens=budget, seed=args.seed
    )
