"""Does forgetting make a model that has memorised its training answers learn to reason?

    python benchmarks/forgetting.py --seeds 21 22                      the three arms of `ratio`
    python benchmarks/forgetting.py --seeds 11 12 13 14 15 --arms all  the tables in the docs
    python benchmarks/forgetting.py --seeds 100 101 --arms all --tune  how the rates were chosen

Each seed has its own questions, flaws and base models on each of two tasks. `ratio` is the share of
the gap in held-out accuracy between GRPO and the ceiling that the conclusion reward closes, on the
task where that is smaller, when memory acts at the last letter. `ratio_bent_thought` is the same
when memory bends the thought. Finished work stays under --out, so the same command carries on.
"""

import argparse
import json
import logging
from pathlib import Path

import torch
from forgetting_bed import report
from forgetting_bed.arms import ARMS, BASELINE, BEST, CEILING, TUNING_SEEDS, Budget
from forgetting_bed.bed import Bed
from forgetting_bed.tuning import tune
from transformers.utils.logging import disable_progress_bar

from farl_core.errors import FarlError


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", required=True, help="each has base models of its own")
    add("--arms", nargs="+", choices=["all", *ARMS], default=[], help="further arms to run")
    add("--steps", type=int, default=Budget.steps, help="of every arm; default: %(default)s")
    add("--tune", action="store_true", help="try each arm's candidate rates instead")
    add("--out", type=Path, default=Path("runs/forgetting"), help="default: %(default)s")
    given = parser.parse_args(words)
    if len(set(given.seeds)) < len(given.seeds):
        parser.error("--seeds names a seed twice, which would narrow the intervals for nothing.")
    if not all(0 <= seed < 2**32 for seed in given.seeds):
        parser.error(f"--seeds must be from 0 to {2**32 - 1}.")
    if given.steps < 1:
        parser.error("--steps must be 1 or more.")
    if given.out.is_file():
        parser.error(f"--out {given.out} is a file. Name a folder.")
    wanted = {BASELINE, BEST, CEILING, *given.arms}
    given.arms = [name for name in ARMS if name in wanted or "all" in wanted]
    return given


def main() -> None:
    given = parse_arguments()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logger = logging.getLogger("forgetting_bed")
    logger.setLevel(logging.INFO)
    disable_progress_bar()
    # The models are too small to gain from threads, and results would depend on their number.
    torch.set_num_threads(1)
    bed = Bed(given.out, budget=Budget(steps=given.steps))
    if given.tune:
        print(tune(bed, given.seeds, given.arms))
        return
    if tuned_on := set(given.seeds) & set(TUNING_SEEDS):
        logger.warning(f"Seed {min(tuned_on)} was used in tuning, so it flatters the arms.")
    results = bed.run_all(given.seeds, given.arms)
    print(report.tables(results))
    folder = given.out / f"steps-{given.steps}-seeds-{'-'.join(map(str, given.seeds))}"
    report.save(results, given.seeds, folder)
    print(f"\nCurves and each seed's figures: {folder}")
    print(json.dumps({"seeds": given.seeds, "steps": given.steps, **report.headline(results)}))


if __name__ == "__main__":
    try:
        main()
    except FarlError as error:
        raise SystemExit(str(error)) from None
