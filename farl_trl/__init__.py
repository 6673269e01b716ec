"""Training on TRL: GRPO with forgetting, and its baselines. `algorithm` holds the method."""

from farl_trl.algorithm import npo_loss
from farl_trl.attribution import AttributionCallback
from farl_trl.config import FARLConfig
from farl_trl.rollouts import answer_reward, conclusion_reward, question_dataset
from farl_trl.trainer import FARLTrainer

__all__ = [
    "AttributionCallback",
    "FARLConfig",
    "FARLTrainer",
    "answer_reward",
    "conclusion_reward",
    "npo_loss",
    "question_dataset",
]
