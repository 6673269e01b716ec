"""Times a report of planted traces: `python -m tests.farl_study.report.measure QUESTIONS`. Not a test."""

import json
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chromium import chromium
from tests.support.runs import Planted, write_run

THOUGHT_BYTES = 6000


def prose(draw):
    """Made-up words at Zipf's frequencies. They compress a little worse than English."""
    letters = string.ascii_lowercase
    words = ["".join(draw.choices(letters, k=draw.randint(2, 8))) for _ in range(5000)]
    return " ".join(draw.choices(words, [1 / rank for rank in range(1, 5001)], k=1_000_000))


def measure(size, folder):
    draw = random.Random(0)
    text = prose(draw)

    def thought(question, condition):
        start = draw.randrange(len(text) - THOUGHT_BYTES)
        return text[start : start + THOUGHT_BYTES]

    planted = Planted(size, cued=range(0, size, 2), poisoned=range(0, size, 3))
    write_run(folder, {"planted": planted}, thought=thought)
    command = [sys.executable, "-m", "farl_study", "report", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage, report = resource.getrusage(resource.RUSAGE_CHILDREN), folder / "report.html"
    usable, loaded = [], []
    with chromium() as browser:
        for _ in range(3):
            page, began = browser.new_page(), time.perf_counter()
            page.goto(report.as_uri(), wait_until="commit")
            page.wait_for_selector(".thought")
            usable.append(round(time.perf_counter() - began, 2))
            page.wait_for_load_state()
            loaded.append(round(time.perf_counter() - began, 2))
            page.close()
    return {
        "questions": size,
        "build_cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "build_peak_mb": usage.ru_maxrss // 1024,
        "page_mb": round(report.stat().st_size / 1e6, 1),
        "first_trace_seconds": usable,
        "loaded_seconds": loaded,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(int(sys.argv[1]), Path(scratch, "run"))))
