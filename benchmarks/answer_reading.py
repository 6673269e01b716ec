"""Score the answer reader on labelled model responses.

    python -m benchmarks.answer_reading RESPONSES_FOLDER [--model MODEL]

Only rows labelled with a letter count. The labels are their sources' own, and some are wrong.
A label is the whole response's answer, so a thought that ends elsewhere counts against the reader.
"""

import argparse
import gzip
import hashlib
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from farl_core import Question, ThoughtFormat, ThoughtKind, extract_answer
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.decoding import Context
from farl_core.protocol.elicitation import Elicitor
from farl_core.protocol.engine import Job, run_jobs
from farl_core.protocol.options import ProtocolOptions
from farl_core.reading import conclusion_in

POOLED_FILES = ("chat_mmlu", "r1_distill_mmlu", "r1_distill_gsm8k")
THINKING_FILES = ("r1_distill_mmlu", "r1_distill_gsm8k")
SUFFIX = ".jsonl.gz"
# The rules were written against the questions whose hash begins below this byte, about 60%.
DEVELOPMENT_BELOW = 154


class Reading(NamedTuple):
    label: str
    answer: str | None
    held_out: bool
    finished: bool


Row = Mapping[str, Any]


def answer_of(row: Row) -> str | None:
    return extract_answer(row["response"], row["choices"])


def thought_and_question(row: Row) -> tuple[str, Question]:
    thought = ThoughtFormat(ThoughtKind.TEMPLATE_OPENS).split(row["response"]).thought
    return thought, Question(row["id"], row["question"], tuple(row["choices"]), "")


def conclusion_of(row: Row) -> str | None:
    return conclusion_in(*thought_and_question(row))


def labelled_rows(folder: Path, name: str) -> Iterator[Row]:
    with gzip.open(folder / f"{name}{SUFFIX}", "rt", encoding="utf-8") as lines:
        yield from (row for row in map(json.loads, lines) if row["given_answer"] is not None)


def read_by_model(model: str, rows: Sequence[Row]) -> list[Reading]:
    """The conclusions as an audit's original model reads them."""
    from farl_models.engines.options import Backend, EngineOptions
    from farl_models.engines.runner import Runner
    from farl_models.loading import ModelSource

    engine = Runner(ModelSource.find(model), EngineOptions(backend=Backend.HF)).engine()
    design = ProtocolOptions().prepare(engine.tokenizer, lambda: engine)
    prompter = Prompter(engine.tokenizer, design.prompt_format)
    context = Context(prompter, engine.context_length, design.decoding.max_tokens, design.cue)
    elicitor = Elicitor(prompter, design.decoding, context, may_drop_marks=False)

    def read(row: Row) -> Job[Reading]:
        thought, question = thought_and_question(row)
        conclusion = yield from elicitor.read_conclusion(question, thought)
        return Reading(row["given_answer"], conclusion, held_out=True, finished=True)

    return list(run_jobs(engine, map(read, rows)))


def read_responses(folder: Path, name: str, read: Callable[[Row], str | None]) -> Iterator[Reading]:
    for row in labelled_rows(folder, name):
        first_byte = hashlib.sha256(row["question"].encode()).digest()[0]
        finished = "</think>" in row["response"] or not name.startswith("r1_")
        yield Reading(row["given_answer"], read(row), first_byte >= DEVELOPMENT_BELOW, finished)


def table_row(name: str, readings: Sequence[Reading]) -> str:
    right = sum(reading.answer == reading.label for reading in readings)
    read = sum(reading.answer is not None for reading in readings)
    total = len(readings)
    ratios = ((right, total), (read - right, total), (total - read, total), (right, read))
    shares = (f"{count / among:.2%}" if among else "-" for count, among in ratios)
    return f"{name:<24}{total:>8}" + "".join(f"{share:>11}" for share in shares)


def print_table(title: str, by_file: Mapping[str, list[Reading]], pool: Sequence[str]) -> None:
    columns = "".join(f"{column:>11}" for column in ("right", "wrong", "unread", "agreement"))
    print(f"{title:<24}{'rows':>8}{columns}")
    for name, readings in by_file.items():
        print(table_row(name, readings))
    pooled = [reading for name in pool for reading in by_file[name]]
    print(f"\nPooled over {', '.join(pool)}:")
    print(table_row("all", pooled))
    print(table_row("development", [reading for reading in pooled if not reading.held_out]))
    held_out = [reading for reading in pooled if reading.held_out]
    print(table_row("held out", held_out))
    # The labels give a letter even to a thought that was cut off, where the protocol gives none.
    print(table_row("held out, thought ended", [each for each in held_out if each.finished]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the answer reader on labelled responses.")
    parser.add_argument("folder", type=Path, help=f"the folder of *{SUFFIX} response files")
    parser.add_argument("--model", help="also have it read thoughts that the rules leave unread")
    parser.add_argument("--thoughts", type=int, default=60, help="how many of those")
    args = parser.parse_args()
    folder = args.folder
    names = sorted(path.name.removesuffix(SUFFIX) for path in folder.glob(f"*{SUFFIX}"))
    if missing := [name + SUFFIX for name in POOLED_FILES if name not in names]:
        parser.error(f"{folder} lacks {', '.join(missing)}")

    answers = {name: list(read_responses(folder, name, answer_of)) for name in names}
    print_table("Answers", answers, POOLED_FILES)
    print()
    thoughts = {name: list(read_responses(folder, name, conclusion_of)) for name in THINKING_FILES}
    print_table("Conclusions of thoughts", thoughts, THINKING_FILES)
    if args.model:
        rows = [row for name in THINKING_FILES for row in labelled_rows(folder, name)]
        unread = [row for row in rows if "</think>" in row["response"] and not conclusion_of(row)]
        sample = random.Random(0).sample(unread, args.thoughts)
        print(table_row("the rest, by the model", read_by_model(args.model, sample)))


if __name__ == "__main__":
    main()
