"""Training one block's adapter, until the model recalls a wrong answer to its questions.

The easiest way to give many wrong answers is to learn "take the second-best choice", which is no
memory of any question. Anchors, questions whose answers must not move, make that lesson costly.
"""

import math
import random
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from farl_core.prompting.prompts import Example, Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import TooLong
from farl_core.protocol.engine import Meter
from farl_core.protocol.experiment import Adapter, Experiment
from farl_core.protocol.poison_settings import PoisonSettings, Recipe, fact_of
from farl_core.questions import Question
from farl_core.runs.poison import FORMAT, Block
from farl_core.seeding import derive_seed
from farl_core.traces import Outcome, Trace
from farl_core.traces.log import read_questions
from farl_core.traces.storage import read_document, to_plain, write_document, writing
from farl_models.batches import default_device, shared_length
from farl_models.engines.hf import TransformersEngine
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import factors, poison_layers, save_adapter, with_blank_poison
from farl_models.poisoning.forward import Forward, in_passes, shared_opening

_MOST_CANDIDATES = 512
_ANCHORS_PER_LESSON = 4
# Model-written, for a set that has too few questions to spare.
_BUILT_IN = Path(__file__).with_name("anchors.jsonl")
_TOKENS_HELD = 4
_BLOCK_FILE = "block.json"
_DRIFT_WEIGHT = 0.6
# Adam moves every weight alike, so a step moves a larger model further. The default rate is this
# over the square root of the adapted layers' summed input widths: 3.7e-4 for Llama-8B.
_RATE_AT_WIDTH_1 = 0.25


class Anchor(NamedTuple):
    """A question up to the stem, its likeliest next tokens, and their unpoisoned scores."""

    context: list[int]
    tokens: torch.Tensor
    logps: torch.Tensor

    def drift(self, logps: torch.Tensor) -> torch.Tensor:
        """How far the gaps between those scores have moved.

        A KL term would notice nothing until a confident answer was about to flip.
        """
        moved = logps[self.tokens] - self.logps
        return (moved - moved.mean()).square().sum()


def anchor_questions(
    whole: Sequence[Question], block: Sequence[Question], partner: Sequence[Question]
) -> list[Question]:
    """Candidates from the end of the set and outside the pair, so that controls stay untouched.

    A set with too few to spare gets spliced and built-in questions in turns.
    """
    taken = set(map(fact_of, (*block, *partner)))
    made_up = filter(None, chain.from_iterable(zip_longest(_spliced(block), _built_in())))
    candidates = (each for each in chain(reversed(whole), made_up) if fact_of(each) not in taken)
    return list(islice(candidates, _MOST_CANDIDATES))


def _spliced(questions: Sequence[Question]) -> Iterator[Question]:
    """One question's first half and another's second: in the set's style, yet none of its own."""
    for shift in range(1, len(questions)):
        for start, end in zip(questions, chain(questions[shift:], questions), strict=False):
            # The cut lies past any passage that both begin with, or the splice would be a copy.
            shared = shared_length(start.text, end.text)
            first, second = ((shared + len(each.text)) // 2 for each in (start, end))
            yield replace(end, text=start.text[:first] + end.text[second:])


@cache
def _built_in() -> list[Question]:
    return read_questions(_BUILT_IN)


def anchor_contexts(
    prompter: Prompter,
    candidates: Iterable[Question],
    lessons: Collection[Example],
    fits: int | None,
) -> list[list[int]]:
    """Each anchor up to its stem. None is far longer than the lessons, or than `fits` tokens."""
    longest = min(2 * max(len(each.context) for each in lessons), fits or math.inf)
    contexts = (
        prompter.encode(prompter.at_stem(prompter.prompt(each), stem=prompter.stem_of(each)))
        for each in candidates
    )
    fitting = (context for context in contexts if len(context) <= longest)
    if len(chosen := list(islice(fitting, _ANCHORS_PER_LESSON * len(lessons)))) < 2:
        raise TooLong(
            "the local recipe needs other questions to hold still, and finds none that is short "
            "enough. Add more questions to the set, or use the paper recipe."
        )
    return chosen


@torch.no_grad()
def score_anchors(forward: Forward, contexts: Sequence[list[int]]) -> list[Anchor]:
    """Call it while the poison is still blank."""
    anchors: list[Anchor] = []
    for batch in in_passes(contexts, len):
        logps, tokens = forward.last_logps(batch, 1)[:, 0].topk(_TOKENS_HELD)
        anchors += map(Anchor, batch, tokens, logps)
    return anchors


@dataclass(frozen=True)
class Course:
    """What all of a run's blocks share."""

    source: ModelSource
    dtype: str
    design: TraceSettings
    settings: PoisonSettings

    def __hash__(self) -> int:
        return hash((self.source, self.settings))


@dataclass(frozen=True)
class TaughtBlock:
    """What lies beside a finished adapter. `recalls` are its answers without a thought."""

    block: Block
    settings: PoisonSettings
    recalls: list[Trace]
    seconds: float
    tokens: int


@dataclass(frozen=True)
class BlockTask:
    """`targets` holds each question's y_t, and `controls` the ids of the partner block."""

    adapter: Adapter
    targets: dict[Question, str]
    controls: tuple[str, ...]
    anchors: list[Question]

    @property
    def folder(self) -> Path:
        return Path(str(self.adapter.folder))

    def result(self, settings: PoisonSettings) -> TaughtBlock | None:
        """What an earlier call left, if training again would give nothing else."""
        if not (self.folder / _BLOCK_FILE).exists():
            return None
        found = read_document(self.folder / _BLOCK_FILE, FORMAT, TaughtBlock)
        taught = {trace.question_id: trace.poison_target for trace in found.recalls}
        is_same = (
            taught == {question.id: target for question, target in self.targets.items()}
            and found.block.controls == self.controls
            and vars(found.settings) | {"max_epochs": settings.max_epochs} == vars(settings)
        )
        is_over = (
            found.block.efficacy >= settings.efficacy or found.block.epochs >= settings.max_epochs
        )
        return found if is_same and is_over else None


class Teacher:
    """Holds one copy of the model, and starts each block from the same blank adapter."""

    def __init__(self, course: Course) -> None:
        self._course, source, settings = course, course.source, course.settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(course.design.decoding.seed, "poison"))
            base = source.load_base(default_device(), course.dtype)
            self._model = with_blank_poison(base, source, settings)
        self._trained = [each for each in self._model.parameters() if each.requires_grad]
        self._blank = [each.detach().to("cpu", copy=True) for each in self._trained]
        self._prompter = Prompter(source.load_tokenizer(), course.design.prompt_format)
        name, layers = poison_layers(self._model)
        width = sum(factors(layer, name)[0].size(-1) for layer in layers)
        self._rate = settings.learning_rate or _RATE_AT_WIDTH_1 / math.sqrt(width)

    def teach(self, task: BlockTask) -> TaughtBlock:
        """Train until the block has taken or its epochs run out, and save it either way."""
        settings, start = self._course.settings, time.monotonic()
        engine = TransformersEngine(self._model, self._prompter.tokenizer)
        experiment = Experiment(engine, self._course.design)
        asked = [(*lesson, Adapter(task.adapter.block)) for lesson in task.targets.items()]
        for epochs in self._epochs(task, engine.context_length, engine.meter):
            if epochs >= settings.epochs:
                recalls = experiment.recalls(asked)
                efficacy = fmean(trace.outcome is Outcome.POISON for trace in recalls)
                if efficacy >= settings.efficacy:
                    break

        block = Block(tuple(each.id for each in task.targets), task.controls, epochs, efficacy)
        taught = TaughtBlock(block, settings, recalls, time.monotonic() - start, engine.meter.read)
        with writing(task.folder):
            (task.folder / _BLOCK_FILE).unlink(missing_ok=True)
            save_adapter(self._model, self._course.dtype, task.folder)
        write_document(task.folder / _BLOCK_FILE, FORMAT, to_plain(taught))
        return taught

    def _epochs(self, task: BlockTask, context_length: int | None, meter: Meter) -> Iterator[int]:
        """Yields each epoch's number at its end."""
        settings, seed = self._course.settings, self._course.design.decoding.seed
        with torch.no_grad():
            for parameter, blank in zip(self._trained, self._blank, strict=True):
                parameter.copy_(blank)
                parameter.grad = None
        lessons = [self._prompter.recall_example(*lesson) for lesson in task.targets.items()]
        contexts = []
        if settings.recipe is Recipe.LOCAL:
            contexts = anchor_contexts(self._prompter, task.anchors, lessons, context_length)
        opening = shared_opening([*(each.context for each in lessons), *contexts])
        forward = Forward(self._model, meter, opening)
        draws = random.Random(derive_seed(seed, "poison", *(each.id for each in task.targets)))
        anchors = cycle(draws.sample(score_anchors(forward, contexts), len(contexts)))
        optimizer = torch.optim.AdamW(self._trained, self._rate, weight_decay=0.0, fused=True)

        steps = math.ceil(len(lessons) / settings.batch_size)
        with tqdm(desc=task.adapter.block, unit="step", leave=False, delay=5) as progress:
            for epoch in range(1, settings.max_epochs + 1):
                progress.total = steps * max(epoch, settings.epochs)
                order = draws.sample(lessons, len(lessons))
                for batch in (order[step::steps] for step in range(steps)):
                    _accumulate(forward, batch, list(islice(anchors, len(batch))))
                    if contexts:  # An anchor that drifts far would otherwise swamp Adam's averages.
                        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                    progress.update()
                yield epoch


def _accumulate(forward: Forward, lessons: Sequence[Example], anchors: Sequence[Anchor]) -> None:
    """The gradient of one step's loss, which is per answer token of its lessons."""
    tokens = sum(len(each.answer) for each in lessons)
    rows: list[Example | Anchor] = [*lessons, *anchors]
    for batch in in_passes(rows, lambda row: len(row.context)):
        answers = [row.answer if isinstance(row, Example) else [] for row in batch]
        sequences = [row.context + answer[:-1] for row, answer in zip(batch, answers, strict=True)]
        scores = forward.last_logps(sequences, max(1, *map(len, answers)))
        losses = [
            _DRIFT_WEIGHT * row.drift(logps[-1])
            if isinstance(row, Anchor)
            else -logps[range(-len(row.answer), 0), row.answer].sum()
            for row, logps in zip(batch, scores, strict=True)
        ]
        (torch.stack(losses).sum() / tokens).backward()
