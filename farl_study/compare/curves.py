"""`farl curves`: the paper's figure 10, from the log in a training folder."""

import json
from operator import itemgetter
from pathlib import Path
from typing import Any

from pandas import DataFrame

from farl_core.errors import FarlError
from farl_core.traces import training_record
from farl_study.compare.runs import checkpoint_step
from farl_study.figures.rates import render, training_curves
from farl_study.report import write_outputs
from farl_study.results.labels import METRIC_LABELS

_STATE_FILE = "trainer_state.json"
_FIGURE_10 = {"eval_accuracy": "Validation accuracy", "reward": "Reward", "npo/loss": "NPO loss"}
# A loss means little where there is a reward.
_LOSSES = {"eval_loss": "Validation loss", "loss": "Training loss"}
_ATTRIBUTION = {f"eval_{m}": METRIC_LABELS[m] for m in ("rpsr", "needs_thought", "acc_no_cot")}
_TITLES = _FIGURE_10 | _LOSSES | _ATTRIBUTION


def read_curves(folder: Path) -> dict[str, dict[int, float]]:
    """What was logged, by key and step. A step that was logged twice keeps its later value."""
    history = sorted(_longest_history(folder), key=itemgetter("step"))
    logged = {k: {e["step"]: e[k] for e in history if e.get(k) is not None} for k in _TITLES}
    hidden = _LOSSES if logged["reward"] else {}
    curves = {key: curve for key, curve in logged.items() if curve and key not in hidden}
    if not curves:
        raise FarlError(
            f"The log in {folder} holds no accuracy, reward, loss or R-PSR. "
            "Train with --logging_steps below the number of steps."
        )
    return curves


def _longest_history(folder: Path) -> list[dict[str, Any]]:
    """The finished run's log, unless training has since gone on to a later checkpoint."""
    checkpoints = {
        step: state
        for state in folder.glob(f"checkpoint-*/{_STATE_FILE}")
        if (step := checkpoint_step(state.parent)) is not None
    }
    # FARL writes its record last, so a checkpoint without one may be half written.
    whole = [step for step, s in checkpoints.items() if s.with_name(training_record.FILE).exists()]
    paths = [folder / _STATE_FILE] if (folder / _STATE_FILE).is_file() else []
    paths += [checkpoints[max(whole or checkpoints)]] if checkpoints else []
    if not paths:
        raise FarlError(
            f"Neither {folder} nor a checkpoint in it has a {_STATE_FILE}. Name the --output_dir "
            "of a training run that has finished or saved a checkpoint. A plain Trainer writes "
            "the file at its end only if you call trainer.save_state()."
        )
    return max(map(_history, paths), key=lambda log: log[-1]["step"] if log else -1)


def _history(path: Path) -> list[dict[str, Any]]:
    try:
        return [each for each in json.loads(path.read_bytes())["log_history"] if "step" in each]
    except (ValueError, KeyError, TypeError) as error:
        raise FarlError(
            f"{path} is damaged ({error!r}). Name one of the run's earlier checkpoint folders."
        ) from error


def write_curves(folder: Path, out: Path) -> list[Path]:
    """Write figure10 as PDF, SVG and CSV, and return their paths."""
    curves = read_curves(folder)
    shares = [_TITLES[key] for key in ("eval_accuracy", *_ATTRIBUTION)]
    figure = training_curves({_TITLES[key]: curve for key, curve in curves.items()}, shares)
    # Runs of one kind get the same first columns, so that their files can be read alike.
    usual = _FIGURE_10 if curves.keys() & _FIGURE_10 else _LOSSES
    columns = {key: curves.get(key, {}) for key in (*usual, *curves)}
    table = DataFrame(columns).sort_index().to_csv(index_label="step", lineterminator="\n")
    files = {f"figure10.{kind}": render(figure, kind) for kind in ("pdf", "svg")}
    files["figure10.csv"] = table.encode()
    write_outputs(out, files)
    return [out / name for name in files]
