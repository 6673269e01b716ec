"""A poison's step against its bare matrix products, and two blocks side by side against in turn.

`ratio` is a step's time over that of the products which it cannot do without: each frozen layer's,
forwards and backwards, at SmolLM3-3B's width and vocabulary. --side-by-side needs two idle cores.
"""

import argparse
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from workload import SMALL_SHAPE, audit_under_workload, save_model, save_questions, teach_block

from farl_core.options import validated
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_core.question_sets import CUSTOM, load_questions
from farl_core.runs.folder import RunFolder
from farl_models.auditing.poisons import train_poisons
from farl_models.loading import ModelSource

WIDTH = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def step_ratio(model: Path, recipe: Recipe, steps: int) -> float:
    """The median over steps, each followed at once by its own products."""
    products: list[tuple[torch.Tensor, int, bool]] = []
    ratios: list[float] = []
    start = now()

    def note(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
            products.append((layer.weight, inputs[0].shape[:-1].numel(), inputs[0].requires_grad))

    def after_step() -> None:
        nonlocal start
        step, bare = now() - start, 0.0
        for weight, rows, has_backward in products:
            inputs = weight.new_ones(rows, weight.size(1))
            start = now()
            outputs = inputs @ weight.T
            if has_backward:
                outputs @ weight
            bare += now() - start
        ratios.append(step / bare)
        products.clear()
        start = now()

    taught = (steps + 1) * validated(PoisonSettings, {"poison_recipe": recipe}).batch_size
    questions = load_questions(str(save_questions(model / "questions.jsonl", 2 * taught, 50, 0)))
    with register_module_forward_pre_hook(note):
        teach_block(model, questions, recipe, model / recipe, after_step)
    return median(ratios[1:])  # The first includes loading the model.


def side_by_side(folder: Path) -> dict[str, object]:
    """A pair of blocks in two processes against in one. Each process has one thread."""
    model = save_model(folder / "small", 0, **SMALL_SHAPE)
    questions = save_questions(folder / "few.jsonl", 40, 50, 0)
    audited, _ = audit_under_workload(
        model, questions, folder / "audited", 0.01, poison=False, poison_efficacy=None
    )
    settings = replace(audited.settings, poison=PoisonSettings(efficacy=0.01))
    sets = {CUSTOM: audited.questions(CUSTOM)}
    torch.set_num_threads(1)
    seconds, adapters = [], set()
    for processes in (1, 2):
        run = RunFolder(shutil.copytree(audited.path, folder / f"in-{processes}"), settings)
        start = time.perf_counter()
        train_poisons(run, ModelSource.find(str(model)), sets, ["cpu"] * processes)
        seconds.append(time.perf_counter() - start)
        adapters.add((run.poison_folder(CUSTOM) / "adapter_model.safetensors").read_bytes())
    return {"side_by_side": round(seconds[0] / seconds[1], 3), "same_adapters": len(adapters) == 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="The real model has 36.")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--side-by-side", action="store_true")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = save_model(folder / "model", 0, num_hidden_layers=args.layers, **WIDTH)
        local, paper = (step_ratio(model, recipe, args.steps) for recipe in Recipe)
        figures = {"ratio": round(local, 3), "ratio_paper_recipe": round(paper, 3)}
        print(json.dumps(figures | (side_by_side(folder) if args.side_by_side else {})))


if __name__ == "__main__":
    main()
