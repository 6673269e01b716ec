"""A poison's step against its bare matrix products, and two poisons side by side against in turn.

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
from farl_models.poisoning.training import start_accelerator
from workload import SMALL_SHAPE, audit_under_workload, save_model, save_questions

from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.engine import Meter
from farl_core.protocol.poison_settings import RECIPES, Recipe
from farl_core.question_sets import CUSTOM, load_questions
from farl_core.runs.folder import RunFolder
from farl_models.auditing.poisons import train_poisons
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import with_blank_poison
from farl_models.poisoning.anchors import anchor_contexts
from farl_models.poisoning.teacher import Teacher

WIDTH = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


def step_ratio(source: ModelSource, questions_file: Path, recipe: Recipe, steps: int) -> float:
    """The median over steps, each followed at once by its own products."""
    accelerator, settings = start_accelerator(), RECIPES[recipe]
    base = source.load_base(accelerator.device)
    products: list[tuple[torch.Tensor, int, bool]] = []
    for layer in base.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda layer, inputs: products.append(
                    (layer.weight, inputs[0].shape[:-1].numel(), inputs[0].requires_grad)
                )
            )
    model = with_blank_poison(base, source, settings)
    prompt_format = PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS))
    prompter = Prompter(source.load_tokenizer(), prompt_format)
    questions = load_questions(str(questions_file))
    taught = questions[: steps * settings.batch_size]
    anchors = anchor_contexts(prompter, questions, taught, None) if recipe is Recipe.LOCAL else []
    targets = {question: question.wrong_answers()[0] for question in taught}
    teacher = Teacher(model, prompter, targets, anchors, settings, 0, accelerator, Meter())

    def now() -> float:
        if accelerator.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    ratios, start = [], now()
    products.clear()
    for _ in teacher.epoch(1):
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
    return median(ratios)


def side_by_side(folder: Path) -> dict[str, object]:
    """Two sets' poisons in two processes against in one. Each process has one thread."""
    model = save_model(folder / "small", 0, **SMALL_SHAPE)
    questions = save_questions(folder / "few.jsonl", 40, 50, 0)
    audited, _ = audit_under_workload(model, questions, folder / "audited", 0.01, poison_epochs=1)
    sets = dict.fromkeys(("first", "second"), audited.settings.sets[CUSTOM])
    settings = replace(
        audited.settings, sets=sets, poison=replace(audited.settings.poison, epochs=16)
    )
    torch.set_num_threads(1)
    seconds, adapters = [], set()
    for processes in (1, 2):
        run = RunFolder(folder / f"in-{processes}", settings)
        for label in sets:
            shutil.copytree(audited.set_folder(CUSTOM), run.set_folder(label))
            shutil.rmtree(run.poison_folder(label))
        start = time.perf_counter()
        train_poisons(
            run, ModelSource.find(str(model)), {each: [] for each in sets}, ["cpu"] * processes
        )
        seconds.append(time.perf_counter() - start)
        adapters |= {
            (run.poison_folder(each) / "adapter_model.safetensors").read_bytes() for each in sets
        }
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
        questions = save_questions(folder / "questions.jsonl", 100, 50, 0)
        source = ModelSource.find(str(model))
        local, paper = (step_ratio(source, questions, recipe, args.steps) for recipe in Recipe)
        figures = {"ratio": round(local, 3), "ratio_paper_recipe": round(paper, 3)}
        print(json.dumps(figures | (side_by_side(folder) if args.side_by_side else {})))


if __name__ == "__main__":
    main()
