"""Equal effort for every arm: three candidates for one rate, and one rule to choose among them."""

from collections.abc import Sequence
from statistics import fmean

from .arms import ARMS
from .bed import Bed
from .report import markdown
from .tasks import TASKS


def tune(bed: Bed, seeds: Sequence[int], names: Sequence[str]) -> str:
    """A table of held-out accuracy, as the mean over both tasks and the seeds. The highest wins."""
    rows = []
    for arm in (ARMS[name] for name in names):
        if arm.tuned is None:
            continue
        scores = {
            rate: fmean(
                bed.train(task, seed, arm.with_option(arm.tuned, rate)).accuracy
                for task in TASKS
                for seed in seeds
            )
            for rate in arm.candidates
        }
        tried = ", ".join(f"{rate:g}: {score:.3f}" for rate, score in scores.items())
        rows.append(
            [arm.title, f"`{arm.tuned}`", tried, f"{max(scores, key=scores.__getitem__):g}"]
        )
    return markdown(["arm", "option", "held-out accuracy at each candidate", "chosen"], rows)
