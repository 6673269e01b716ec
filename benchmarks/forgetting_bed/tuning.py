"""Equal effort for every arm: the same learning rates, and one rule to choose among them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

from .arms import ARMS, RATES, Arm
from .bases import MEMORIES
from .bed import Bed
from .report import markdown
from .tasks import TASKS


def tune(bed: Bed, seeds: Sequence[int], names: Sequence[str]) -> str:
    """Held-out accuracy, as the mean over tasks, seeds and memories. The highest wins."""

    def score(arm: Arm) -> float:
        return fmean(bed.train(*base, arm).accuracy for base in product(TASKS, seeds, MEMORIES))

    rows = []
    for arm in (ARMS[name] for name in names if ARMS[name].trainer):
        scores = [score(replace(arm, rate=rate)) for rate in RATES]
        cells = (f"**{each:.3f}**" if each == max(scores) else f"{each:.3f}" for each in scores)
        rows.append([arm.title, *cells])
    return markdown(["Arm", *(f"Rate {rate:g}" for rate in RATES)], rows)
