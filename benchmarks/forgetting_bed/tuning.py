"""Equal effort for every arm: four candidates, and one rule to choose among them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

from .arms import ARMS, Arm
from .bed import Bed
from .report import markdown
from .tasks import TASKS


def tune(bed: Bed, seeds: Sequence[int], names: Sequence[str]) -> str:
    """A table of held-out accuracy, as the mean over both tasks and the seeds. The highest wins."""

    def score(arm: Arm) -> float:
        return fmean(bed.train(task, seed, arm).accuracy for task, seed in product(TASKS, seeds))

    rows = []
    for arm in (ARMS[name] for name in names if len(ARMS[name].candidates) > 1):
        scores = [score(replace(arm, chosen=index)) for index in range(len(arm.candidates))]
        for candidate, accuracy in zip(arm.candidates, scores, strict=True):
            options = " ".join(f"--{name} {value}" for name, value in candidate.items())
            best = "best" if accuracy == max(scores) else ""
            rows.append([arm.title, f"`{options}`", f"{accuracy:.3f}", best])
    return markdown(["arm", "candidate", "held-out accuracy", ""], rows)
