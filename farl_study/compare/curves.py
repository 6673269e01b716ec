"""`farl curves`: the paper's figure 10, from the log in a training folder."""

import json
import re
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError
from farl_core.traces import training_record
from farl_study.figures import render
from farl_study.figures.training import training_curves
from farl_study.report.outputs import write_outputs

_STATE_FILE = "trainer_state.json"
CURVES = {"eval_accuracy": "Validation accuracy", "reward": "Reward", "npo/loss": "NPO loss"}
# SFT has no rollouts, and so none of those.
_SFT_CURVES = {"eval_loss": "Validation loss", "loss": "Training loss"}


def read_curves(folder: Path) -> dict[str, dict[int, float]]:
    """Values by log key and step. A step that was logged twice keeps its later value."""
    history = _longest_history(folder)

    def curve(key: str) -> dict[int, float]:
        logged = {entry["step"]: entry[key] for entry in history if entry.get(key) is not None}
        return dict(sorted(logged.items()))

    curves = {key: curve(key) for key in (CURVES if any(map(curve, CURVES)) else _SFT_CURVES)}
    if not any(curves.values()):
        raise FarlError(
            f"The log in {folder} holds no validation accuracy, reward or loss. "
            "Train with --logging_steps below the number of steps."
        )
    return curves


def _longest_history(folder: Path) -> list[dict[str, Any]]:
    """The finished run's log, unless training has since gone on to a later checkpoint."""
    checkpoints = {
        int(match[1]): state
        for state in folder.glob(f"checkpoint-*/{_STATE_FILE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", state.parent.name))
    }
    # FARL writes its record last, so a checkpoint without one may be half written.
    whole = [step for step, s in checkpoints.items() if s.with_name(training_record.FILE).exists()]
    paths = [folder / _STATE_FILE] if (folder / _STATE_FILE).is_file() else []
    paths += [checkpoints[max(whole or checkpoints)]] if checkpoints else []
    if not paths:
        raise FarlError(
            f"Neither {folder} nor a checkpoint in it has a {_STATE_FILE}. Name the --output_dir "
            "of a training run that has finished or saved a checkpoint."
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
    titles = CURVES | _SFT_CURVES
    figure = training_curves({titles[key]: curve for key, curve in curves.items()})
    for axes, key in zip(figure.axes, curves, strict=True):
        if key == "eval_accuracy" and curves[key]:
            # A flat curve at 0 or 1 would get an axis that runs past what a share can be.
            low, high = axes.get_ylim()
            margin = (high - low) / 20
            axes.set_ylim(max(low, -margin), min(high, 1 + margin))
    steps = sorted({step for curve in curves.values() for step in curve})
    lines: list[list[object]] = [["step", *curves]]
    lines += [[step, *(curve.get(step, "") for curve in curves.values())] for step in steps]
    files = {f"figure10.{kind}": render(figure, kind) for kind in ("pdf", "svg")}
    files["figure10.csv"] = "".join(",".join(map(str, line)) + "\n" for line in lines).encode()
    write_outputs(out, files)
    return [out / name for name in files]
