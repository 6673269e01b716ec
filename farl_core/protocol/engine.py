"""The one interface between the conditions and whatever runs a model."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from tqdm.auto import tqdm

from farl_core.prompting.prompts import Tokenizer
from farl_core.services.background import Background
from farl_core.services.endpoint import OUTSIDE_CALLS_AT_ONCE

_MOST_JOBS_OUTSIDE = 1024


@dataclass
class Meter:
    """The tokens that an engine has read of prompts, and written. It counts while it works.

    The transformers engine also counts its forward passes as `steps`, and the `rows` in them.
    """

    read: int = 0
    written: int = 0
    steps: int = 0
    rows: int = 0
    on_count: Callable[[], object] = lambda: None

    def count(self, read: int = 0, written: int = 0, rows: int = 0) -> None:
        self.read += read
        self.written += written
        self.steps += rows > 0
        self.rows += rows
        self.on_count()


@contextmanager
def progress_bar(label: str | None, traces: int, meter: Meter) -> Iterator[tqdm]:
    """A bar of traces, with the tokens so far, which move while no thought has yet ended."""
    start, listener = meter.written, meter.on_count
    with tqdm(
        desc=label,
        total=traces,
        unit="trace",
        miniters=0,
        smoothing=0,
        disable=not (label and traces),
    ) as bar:

        def show_tokens() -> None:
            bar.set_postfix_str(f"{meter.written - start:,} tokens written", refresh=False)
            bar.update(0)

        meter.on_count = listener if bar.disable else show_tokens
        try:
            yield bar
        finally:
            meter.on_count = listener


@dataclass(frozen=True, eq=False)
class Continue:
    """Generate after `tokens` until the model stops or `max_tokens` run out. Greedy by default.

    With `allowed`, only those tokens may be generated. `adapter` is a PEFT folder, which runs on
    the base model in place of any adapter of its own. None is the model under test.
    """

    tokens: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    allowed: tuple[int, ...] = ()
    adapter: Path | None = None
    # False lets a server that has no `top_k` sample without it.
    needs_top_k: bool = True


@dataclass(frozen=True, eq=False)
class Score:
    """Give the log-probability of each candidate as the token that follows `tokens`."""

    tokens: list[int]
    candidates: list[int]
    adapter: Path | None = None


@dataclass(frozen=True)
class Continuation:
    """Generated text, with its special tokens but without the one that ended it.

    `tokens` counts all that were generated, the ending one included.
    """

    text: str
    tokens: int
    cut_off: bool


Request: TypeAlias = Continue | Score
Reply: TypeAlias = Continuation | list[float]


class Engine(Protocol):
    """A running model.

    Attributes:
        tokenizer: The model's tokenizer.
        context_length: The most tokens that a sequence may hold, if known.
        may_drop_marks: Whether others decode its text, and so may leave special tokens out.
        meter: Its work so far. Tokens that a cache spared it are not counted as read.
    """

    tokenizer: Tokenizer
    context_length: int | None
    may_drop_marks: bool
    meter: Meter

    @property
    def concurrency(self) -> int:
        """How many requests keep the engine busy."""

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        """Answer requests in any order until none waits. More may be added between replies.

        A request that fails is retried or raises. It never gets a made-up reply.
        """
        ...


T = TypeVar("T")
# Work that yields one request at a time and is sent each reply. In place of a request it may yield
# a call to an outside model, during which the engine goes on, or a list of jobs to start beside it.
Job: TypeAlias = Generator[Request | Callable[[], object] | list[Any], Any, T]


def under(adapter: Path | None, job: Job[T]) -> Job[T]:
    """The job, with each of its requests put to this adapter."""
    reply = None
    while True:
        try:
            request = job.send(reply)
        except StopIteration as stop:
            return cast(T, stop.value)
        reply = yield replace(request, adapter=adapter) if isinstance(request, Request) else request


def run_jobs(engine: Engine, jobs: Iterable[Job[T]]) -> Iterator[T]:
    """Run jobs side by side, and yield each result as its job ends.

    A job's next request follows its last at once, while the engine still caches their shared
    prefix. A new job starts only while fewer than `engine.concurrency` requests wait.
    """
    unstarted = iter(jobs)
    waiting: deque[Request] = deque()
    askers: dict[Request, Job[T]] = {}
    outside: Background[Job[T]] = Background(OUTSIDE_CALLS_AT_ONCE)

    def advance(job: Job[T], reply: object) -> Iterator[T]:
        try:
            request = job.send(reply)
        except StopIteration as stop:
            yield stop.value
        else:
            if isinstance(request, list):
                for each in (*request, job):
                    yield from advance(each, None)
            elif callable(request):
                outside.start(job, request)
            else:
                askers[request] = job
                waiting.append(request)

    def refill() -> Iterator[T]:
        for asker, result in outside.results_so_far():
            yield from advance(asker, result)
        while len(askers) < engine.concurrency and outside.pending < _MOST_JOBS_OUTSIDE:
            if (job := next(unstarted, None)) is None:
                return
            yield from advance(job, None)

    with outside:
        while True:
            yield from refill()
            for request, reply in engine.serve(waiting):
                yield from advance(askers.pop(request), reply)
                yield from refill()
            if not outside.pending:
                break
            yield from advance(*outside.next_result())
    if askers:
        raise RuntimeError(f"{type(engine).__name__} left {len(askers)} requests unanswered.")


def ask(engine: Engine, requests: Iterable[Request]) -> list[Any]:
    """The replies to a few requests, in their order."""
    ordered = list(requests)
    replies = dict(engine.serve(deque(ordered)))
    return [replies[request] for request in ordered]


def decode_continuation(
    tokenizer: Tokenizer, prompt: list[int], generated: list[int], cut_off: bool
) -> Continuation:
    """Turn generated tokens into a reply. Unless they were cut off, the last is a stop token."""

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(
            tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    # SentencePiece drops the space before a text's first token, so decode from a little earlier.
    lead = prompt[-4:]
    text = decode(lead + (generated if cut_off else generated[:-1]))
    return Continuation(text[len(decode(lead)) :], len(generated), cut_off)
