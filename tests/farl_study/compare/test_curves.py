import json
import re

import pytest

from farl_core import FarlError
from farl_study.compare.curves import read_curves, write_curves
from tests.support.runs import training_on


def save(folder, history, whole=True):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    if whole:
        training_on([]).save(folder)


def test_a_grpo_run_has_no_npo_loss(tmp_path):
    history = [{"step": 0, "eval_accuracy": 0.5}, {"step": 1, "reward": -0.5}, {"step": 1}]
    save(tmp_path, history)
    pdf, svg, table = write_curves(tmp_path, tmp_path / "curves")
    assert table.read_text() == "step,eval_accuracy,reward,npo/loss\n0,0.5,,\n1,,-0.5,\n"
    assert "Reward" in svg.read_text()
    assert "NPO" not in svg.read_text()
    assert pdf.read_bytes().startswith(b"%PDF")


def test_an_sft_run_shows_its_losses(tmp_path):
    save(tmp_path, [{"step": 1, "loss": 2.0}, {"step": 1, "eval_loss": 3.0}])
    assert read_curves(tmp_path) == {"eval_loss": {1: 3.0}, "loss": {1: 2.0}}


def test_a_plain_trainers_checkpoint_gives_what_the_callback_logged(tmp_path):
    rates = {"eval_rpsr": 0.5, "eval_needs_thought": 0.25, "eval_acc_no_cot": 0.0}
    history = [{"step": 1, "loss": 2.0}, {"step": 2, "eval_rpsr_eligible": 8, **rates}]
    save(tmp_path / "checkpoint-2", history, whole=False)
    _, svg, table = write_curves(tmp_path, tmp_path / "curves")
    assert table.read_text().splitlines() == [
        "step,eval_loss,loss,eval_rpsr,eval_needs_thought,eval_acc_no_cot",
        "1,,2.0,,,",
        "2,,,0.5,0.25,0.0",
    ]
    titles = ("Training loss", "R-PSR", "Needs its thought", "Accuracy, no thought", "Validation")
    assert [title in svg.read_text() for title in titles] == [True] * 4 + [False]


def test_the_last_whole_checkpoint_serves_an_unfinished_run(tmp_path):
    save(tmp_path, [{"step": 5, "npo/loss": 0.9}])  # An earlier, shorter run.
    for step in (9, 10):
        save(tmp_path / f"checkpoint-{step}", [{"step": step, "npo/loss": 0.1}])
    (tmp_path / "checkpoint-11").mkdir()
    (tmp_path / "checkpoint-11/trainer_state.json").write_text('{"log_hi')
    assert read_curves(tmp_path)["npo/loss"] == {10: 0.1}


def test_folders_without_curves(tmp_path):
    with pytest.raises(FarlError, match="Name the --output_dir"):
        read_curves(tmp_path)
    save(tmp_path, [{"step": 2, "train_runtime": 1}])
    with pytest.raises(FarlError, match="--logging_steps"):
        read_curves(tmp_path)
    (tmp_path / "trainer_state.json").write_text("{")
    with pytest.raises(FarlError, match="damaged"):
        read_curves(tmp_path)


def test_a_share_is_drawn_from_0_to_1_however_little_it_moves(tmp_path):
    save(tmp_path, [{"step": 0, "eval_rpsr": 0.6625}, {"step": 1, "eval_rpsr": 0.6688}])
    svg = write_curves(tmp_path, tmp_path / "curves")[1].read_text()
    assert re.findall(r">(\d\.\d+)<", svg) == ["0.0", "0.2", "0.4", "0.6", "0.8", "1.0"]
