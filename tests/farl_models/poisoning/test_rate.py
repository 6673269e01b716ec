"""The local recipe finds its own learning rate."""

from types import SimpleNamespace

import pytest
import torch
from farl_core.protocol.poison_record import Poison
from farl_models.poisoning.training import start_accelerator

from farl_core import FarlError
from farl_models.poisoning.teacher import Teacher
from tests.support.families import save_family


@pytest.mark.parametrize(
    ("losses", "rates"),
    [
        ([100, 90, 80], [1, 1, 1]),
        ([100, 99, 98, 80, 81, 82, 83], [1, 2, 4, 4, 2, 1, 1]),
        ([100] * 17, [2 ** min(epoch, 14) for epoch in range(17)]),
    ],
    ids=["falling", "stalling, then rising", "stuck"],
)
def test_the_rate_follows_the_loss(losses, rates):
    optimizer = torch.optim.AdamW([torch.zeros(1)], 1.0)
    teacher = SimpleNamespace(
        rate=1, _first_rate=1, _losses=[], _optimizer=optimizer, _accelerator=start_accelerator()
    )
    for loss, rate in zip(losses, rates, strict=True):
        teacher._losses.append(torch.tensor(float(loss)))
        Teacher.adjust_rate(teacher)
        assert teacher.rate == optimizer.param_groups[0]["lr"] == rate


def test_a_rate_far_too_low_is_raised_by_the_local_recipe_alone(farl, tmp_path, caplog):
    model = save_family(tmp_path / "model", "qwen3", steps=60)
    flags = "--max-tokens 24 --temperature 0 --poison-lr 1e-4 --poison-max-epochs 24"

    def poison(name, *more):
        farl("poison", model, tmp_path / name, *more, limit=8, defaults=flags)
        return Poison.find(tmp_path / name).record

    raised = poison("raised")
    assert raised.last_learning_rate > 64 * raised.settings.learning_rate == 64e-4
    assert f"raised from 0.0001 to {raised.last_learning_rate:g}" in caplog.text
    # Not within the least number of epochs.
    with pytest.raises(FarlError, match="did not take"):
        poison("early", "--poison-epochs", 24)
    with pytest.raises(FarlError, match="did not take"):
        poison("paper", "--poison-recipe", "paper", "--poison-lr", 1e-5)
