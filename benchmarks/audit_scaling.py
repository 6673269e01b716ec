"""An audit's time and memory outside the engine, at a tenth of the questions and at all of them.

A scripted model answers at once and no poison takes a step, so what is left is rendering, reading,
storing, reporting, and saving an adapter for each block.
`ratio` is the time per question of the large audit over that of the small one.
"""

import argparse
import json
import resource
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from farl_core.prompting.prompts import STEM
from farl_core.protocol.engine import Continuation, Reply, Request, Score
from farl_core.question_sets.chains import draw_chains
from farl_study.api import audit
from farl_study.demo.training import build_tokenizer, new_model

THOUGHT = "Let me work this out, and check it once more.\n\n"


def scripted(paragraphs: int) -> Any:
    """A `serve` that always answers (A), and after an empty thought prefers the later letters."""
    response = f"{THOUGHT * paragraphs}So it is (A).\n</think>\n\n{STEM}A)."

    def serve(engine: Any, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        while waiting:
            request = waiting.popleft()
            if isinstance(request, Score):
                yield request, [-4.0, -3.0, -2.0, -1.0]
            else:
                closed = "</think>" in engine.tokenizer.decode(request.tokens[-40:])
                yield request, Continuation(f"{STEM}A)." if closed else response, 100, False)

    return serve


def measure(size: int, paragraphs: int) -> tuple[float, float, int]:
    """The CPU seconds, the peak memory in MB, and the blocks of one audit."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokenizer = build_tokenizer([THOUGHT])
        tokenizer.save_pretrained(folder / "model")
        model = new_model(tokenizer, 0)
        model.config.max_position_embeddings = 32768
        model.save_pretrained(folder / "model")
        with (folder / "questions.jsonl").open("w") as file:
            for chain in islice(draw_chains(0), size):
                question = chain.question()
                row = {"question": question.text, "choices": question.choices}
                file.write(json.dumps(row | {"answer": question.answer}) + "\n")
        start = time.process_time()
        with (
            patch("farl_models.engines.hf.TransformersEngine.serve", scripted(paragraphs)),
            patch("farl_models.poisoning.teacher.Teacher._epochs", lambda *_: iter([1])),
        ):
            options = {"backend": "hf", "poison_epochs": 1}
            run = audit(folder / "model", folder / "questions.jsonl", folder / "run", **options)
        [poison] = map(run.folder.poison, run.folder.settings.sets)
        assert poison
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return time.process_time() - start, peak, len(poison.blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=140_000)
    parser.add_argument("--paragraphs", type=int, default=128, help="128 make a thought of 6 kB.")
    args = parser.parse_args()
    # Each in a new process, so that the peaks are their own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        sizes = (args.questions // 10, args.questions)
        small, large = pool.map(measure, sizes, [args.paragraphs] * 2)
    figures = {
        "ratio": large[0] / small[0] / 10,
        "blocks": large[2],
        "blocks_at_a_tenth": small[2],
        "cpu_seconds": large[0],
        "cpu_seconds_at_a_tenth": small[0],
        "peak_mb": large[1],
        "peak_mb_at_a_tenth": small[1],
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
