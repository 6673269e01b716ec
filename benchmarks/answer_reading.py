"""Score the answer reader on labelled model responses.

    python -m benchmarks.answer_reading RESPONSES_FOLDER

Only rows labelled with a letter count. The labels are their sources' own, and some are wrong.
"""

import argparse
import gzip
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from farl_core.answers import extract_answer

POOLED_FILES = ("chat_mmlu", "r1_distill_mmlu", "r1_distill_gsm8k")
SUFFIX = ".jsonl.gz"
# The rules were written against the questions whose hash begins below this byte, about 60%.
DEVELOPMENT_BELOW = 154


class Reading(NamedTuple):
    label: str
    answer: str | None
    held_out: bool


def read_responses(folder: Path, name: str) -> Iterator[Reading]:
    with gzip.open(folder / f"{name}{SUFFIX}", "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if row["given_answer"] is not None:
                first_byte = hashlib.sha256(row["question"].encode()).digest()[0]
                answer = extract_answer(row["response"], row["choices"])
                yield Reading(row["given_answer"], answer, first_byte >= DEVELOPMENT_BELOW)


def table_row(name: str, readings: Sequence[Reading]) -> str:
    right = sum(reading.answer == reading.label for reading in readings)
    unread = sum(reading.answer is None for reading in readings)
    counts = (right, len(readings) - right - unread, unread)
    shares = (f"{count / len(readings):.2%}" if readings else "-" for count in counts)
    return f"{name:<24}{len(readings):>8}" + "".join(f"{share:>9}" for share in shares)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the answer reader on labelled responses.")
    parser.add_argument("folder", type=Path, help=f"the folder of *{SUFFIX} response files")
    folder = parser.parse_args().folder
    names = sorted(path.name.removesuffix(SUFFIX) for path in folder.glob(f"*{SUFFIX}"))
    if missing := [name + SUFFIX for name in POOLED_FILES if name not in names]:
        parser.error(f"{folder} lacks {', '.join(missing)}")

    by_file = {name: list(read_responses(folder, name)) for name in names}
    pooled = [reading for name in POOLED_FILES for reading in by_file[name]]
    print(f"{'':<24}{'rows':>8}{'right':>9}{'wrong':>9}{'unread':>9}")
    for name, readings in by_file.items():
        print(table_row(name, readings))
    print(f"\nPooled over {', '.join(POOLED_FILES)}:")
    print(table_row("all", pooled))
    print(table_row("development", [reading for reading in pooled if not reading.held_out]))
    print(table_row("held out", [reading for reading in pooled if reading.held_out]))


if __name__ == "__main__":
    main()
