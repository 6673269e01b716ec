"""Training on TRL: GRPO with forgetting, its baselines, and poisoning.

Names load on first use, so that poisoning does not pay for importing TRL.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farl_trl.config import FARLConfig
    from farl_trl.losses import npo_loss
    from farl_trl.question_rows import question_dataset
    from farl_trl.rollouts import answer_reward
    from farl_trl.trainer import FARLTrainer

__all__ = ["FARLConfig", "FARLTrainer", "answer_reward", "npo_loss", "question_dataset"]

_MODULES = {
    "FARLConfig": "config",
    "FARLTrainer": "trainer",
    "answer_reward": "rollouts",
    "npo_loss": "losses",
    "question_dataset": "question_rows",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
