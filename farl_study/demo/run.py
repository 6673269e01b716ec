"""`farl demo`: train three models, audit each as a user would, and show them side by side."""

import logging
import multiprocessing
import signal
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

from filelock import FileLock

from farl_core.errors import FarlError, as_flag
from farl_core.traces.storage import (
    claim_folder,
    read_document,
    require_same,
    to_plain,
    write_document,
)
from farl_models.engines.options import Backend

logger = logging.getLogger(__name__)

KINDS = ("reasoner", "retriever", "memoriser")
RECORD_FILE = "demo.json"
FORMAT = 1


@dataclass(frozen=True)
class _Record:
    seed: int


def run_demo(out: Path, seed: int) -> None:
    """Run the demo in `out`, or carry it on. Models and traces that are there are kept."""
    with claim_folder(out, RECORD_FILE):
        _record_seed(out, seed)
        train_models(out / "models", seed)

        # These import torch, which a wrong --out should not have to wait for.
        from farl_study.api import audit_and_report
        from farl_study.demo.result import show_result

        groups = {}
        for kind in KINDS:
            flags = audit_flags(out / "models" / kind, out / kind, seed)
            command = " ".join(starmap(as_flag, flags.items()))
            print(f"\nAuditing the {kind}:\n  farl audit {command}", flush=True)
            _, (groups[kind],) = audit_and_report(**flags)
        show_result(groups, out)


def audit_flags(model: Path, out: Path, seed: int) -> dict[str, Any]:
    """The flags of `farl audit`. All models meet the same questions and the default poison."""
    return {
        "model": str(model),
        "out": out,
        "seed": seed,
        "questions": "chains",
        # The reasoner has seen none of this split, and the other two know it by heart.
        "split": "train",
        "limit": 100,
        "backend": Backend.HF,
        "max_tokens": 128,
    }


def train_models(folder: Path, seed: int) -> None:
    """Train the models that `folder` lacks. All start at once, so that no core waits."""
    folder.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    workers = {
        kind: spawn.Process(target=_train, args=(kind, folder / kind, seed), daemon=True)
        for kind in KINDS
        if not (folder / kind).exists()
    }
    if workers:
        logger.info("Training from scratch, for a minute or two: %s.", ", ".join(workers))
    for worker in workers.values():
        worker.start()
    for worker in workers.values():
        worker.join()
    for kind, worker in workers.items():
        if worker.exitcode:
            raise FarlError(
                f"The process that trains the {kind} ended with code {worker.exitcode}. Mend any "
                "error above, or free some memory if there is none, and run the same command again."
            )


def _train(kind: str, folder: Path, seed: int) -> None:
    # On Ctrl-C the parent ends this process, which spares the user two more tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import torch
    from transformers.utils.logging import disable_progress_bar

    from farl_study.demo.models import train_model

    torch.set_num_threads(1)
    disable_progress_bar()
    # The worker of a run that was killed outright may still be training this very model.
    with FileLock(folder.with_name(f".{kind}.lock")):
        if not folder.exists():
            train_model(kind, folder.with_suffix(".partial"), seed, progress=True).rename(folder)


def _record_seed(out: Path, seed: int) -> None:
    path, record = out / RECORD_FILE, _Record(seed)
    if path.exists():
        require_same(read_document(path, FORMAT, _Record), record, out)
    else:
        write_document(path, FORMAT, to_plain(record))
