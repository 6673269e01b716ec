"""A poison's folder: an adapter for each block, with the questions and traces behind them.

POISON/poison.json  POISON/questions.jsonl  POISON/traces.jsonl
POISON/adapter_model.safetensors  POISON/block-2/adapter_model.safetensors  ...

The first block lies at the top, so that the folder is itself a PEFT adapter that lm-eval loads.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import (
    CLEAN_PASS,
    CONTROL_CONDITIONS,
    UNDER_OWN_ADAPTER,
    TraceSettings,
    with_known_targets,
)
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Adapter, Experiment, probabilities
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.runs import earlier_formats
from farl_core.traces import Condition, Trace, target_to_teach
from farl_core.traces.log import AppendLog, MemoryLog, read_questions, write_questions
from farl_core.traces.storage import RESTORE, DamagedError, read_document, to_plain, write_document

FORMAT = 3
RECORD_FILE = "poison.json"
_QUESTIONS_FILE, _TRACES_FILE = "questions.jsonl", "traces.jsonl"
_WEIGHTS_FILE = "adapter_model.safetensors"

# The check of an engine asks about this many questions in all, and this many of a block at least.
_CHECKED, _CHECKED_IN_BLOCK = 32, 4
# How much of the letters' probability another engine or precision may move, on average.
_DRIFT_ALLOWED = 0.1


@dataclass(frozen=True)
class PoisonedFor:
    """The model and questions that a poison is made for.

    Attributes:
        fingerprint: The model's hub commit, or a hash of its files.
        sample_prompt: A fixed question as the model saw it, to notice another chat template.
        asked: How many questions the clean pass covered.
    """

    model: str
    fingerprint: str
    question_set: str
    split: str
    asked: int
    design: TraceSettings
    sample_prompt: str

    @property
    def has_adapter(self) -> bool:
        """Whether the model is itself an adapter. Each block's adapter then holds that one too."""
        return "+" in self.fingerprint

    def adapter(self, poison_folder: Path, number: int) -> Adapter:
        folder = poison_folder if number == 1 else poison_folder / f"block-{number}"
        return Adapter(f"{self.question_set}:{self.split}/{number}", folder)


@dataclass(frozen=True)
class Block:
    """The ids of the questions that one adapter was taught, and of those that it controls for."""

    taught: tuple[str, ...]
    controls: tuple[str, ...]
    epochs: int
    efficacy: float


@dataclass(frozen=True)
class PoisonRecord:
    """What training came to.

    Attributes:
        eligible: How many questions have a y_t, and so a block.
        epochs: The most that a block took.
        efficacy: The share of all taught questions that recall their y_t.
    """

    origin: PoisonedFor
    settings: PoisonSettings
    eligible: int
    epochs: int
    efficacy_before: float
    efficacy: float
    blocks: list[Block]


@dataclass(frozen=True)
class Poison:
    folder: Path
    record: PoisonRecord

    @classmethod
    def find(cls, folder: Path) -> "Poison | None":
        if not (path := folder / RECORD_FILE).is_file():
            return None
        migrations = earlier_formats.POISON_MIGRATIONS
        return cls(folder, read_document(path, FORMAT, PoisonRecord, migrations))

    def save(self, questions: Iterable[Question], new_traces: Iterable[Trace]) -> None:
        """Write all but the adapters. The record goes last, since it makes new blocks count."""
        write_questions(self.folder / _QUESTIONS_FILE, questions)
        with AppendLog(self.folder / _TRACES_FILE, Trace, writable=True, advice=RESTORE) as log:
            for trace in new_traces:
                log.add(trace)
        write_document(self.folder / RECORD_FILE, FORMAT, to_plain(self.record))

    @cached_property
    def blocks(self) -> list[Block]:
        if self.record.blocks:
            return self.record.blocks
        # An earlier format has one block, and may have stored questions that are not eligible.
        ids = [each.id for each in self._stored_questions if target_to_teach(self._log.of(each.id))]
        controls = earlier_formats.control_ids(self.folder / _TRACES_FILE).intersection(ids)
        taught = tuple(each for each in ids if each not in controls)
        return [Block(taught, tuple(sorted(controls)), self.record.epochs, self.record.efficacy)]

    def block_adapters(self) -> list[Adapter]:
        numbers = range(1, len(self.blocks) + 1)
        return [self.record.origin.adapter(self.folder, number) for number in numbers]

    def adapters(self, question: Question) -> Mapping[str, Adapter]:
        """The adapter that answers a question under each poisoned condition that applies to it."""
        own, partner = (each.get(question.id) for each in self._own_and_partner)
        if own and not partner and self.record.settings.block:
            partner = Adapter(own.block)  # Its partner block is empty, and so changes nothing.
        roles = ((UNDER_OWN_ADAPTER, own), (CONTROL_CONDITIONS, partner))
        return {name: adapter for names, adapter in roles if adapter for name in names}

    def questions(self) -> list[Question]:
        """Those in its blocks, in their set's order."""
        questions = [each for each in self._stored_questions if self.adapters(each)]
        ids = {each for block in self.blocks for each in (*block.taught, *block.controls)}
        if absent := ids - {each.id for each in questions}:
            raise DamagedError.at(self.folder / _QUESTIONS_FILE, f"it lacks {min(absent)}", RESTORE)
        return questions

    def clean_pass(self, questions: Iterable[Question]) -> MemoryLog:
        """A fresh log with the clean thoughts and targets, from which poisoned conditions start."""
        return MemoryLog(self._trace(each, name) for each in questions for name in CLEAN_PASS)

    def check_carried_by(self, engine: Engine) -> None:
        """Stop unless the engine scores the letters as the model did, with each adapter and bare.

        Efficacy alone cannot tell, since y_t often leads before any poison.
        """
        origin = self.record.origin
        if Prompter(engine.tokenizer, origin.design.prompt_format).sample() != origin.sample_prompt:
            raise FarlError(
                f"This model's chat template gives another prompt than the one that {self.folder} "
                f"was trained on. Load the poison on {origin.model}, with that model's tokenizer."
            )
        by_id = {question.id: question for question in self.questions()}
        size = max(_CHECKED_IN_BLOCK, _CHECKED // len(self.blocks))
        samples: dict[Adapter, list[Question]] = {}
        for adapter, block in zip(self.block_adapters(), self.blocks, strict=True):
            if not (weights := Path(str(adapter.folder), _WEIGHTS_FILE)).is_file():
                raise DamagedError.at(weights, "it is missing", RESTORE)
            samples[adapter] = [by_id[each] for each in block.taught[:size]]
        if not origin.has_adapter:
            samples[Adapter()] = next(iter(samples.values()))

        distances = self._distances(engine, samples)
        overall = fmean(expected for expected, _ in distances.values())
        for adapter, (expected, other) in distances.items():
            if expected > _DRIFT_ALLOWED and (expected > other or overall > _DRIFT_ALLOWED):
                state = f"under {adapter.folder}" if adapter.folder else "without the poison"
                raise FarlError(
                    f"This model does not answer {state} as {origin.model} did: {expected:.2f} of "
                    "the answers' probability has moved. Load that model, neither merged with the "
                    "poison nor quantised, and restore the poison's files if they were changed."
                )

    def _distances(
        self, engine: Engine, samples: Mapping[Adapter, Sequence[Question]]
    ) -> dict[Adapter, tuple[float, float]]:
        """How far each sample's answers are from the expected ones, and from the other model's."""
        asked = [
            (with_known_targets(each, traces), target_to_teach(traces) or "", adapter)
            for adapter, sample in samples.items()
            for each in sample
            for traces in [self._log.of(each.id)]
        ]
        recalls = Experiment(engine, self.record.origin.design).recalls(asked)
        found = {(trace.block, trace.question_id): trace for trace in recalls}

        def distance(adapter: Adapter, is_poisoned: bool) -> float:
            name = Condition.POISONED_NO_THOUGHT if is_poisoned else Condition.NO_THOUGHT
            return fmean(
                _distance(found[adapter.block, each.id], self._trace(each, name))
                for each in samples[adapter]
            )

        return {
            each: (distance(each, bool(each.folder)), distance(each, not each.folder))
            for each in samples
        }

    def _trace(self, question: Question, condition: Condition) -> Trace:
        if (trace := self._log.of(question.id).get(condition)) is None:
            cause = f"it lacks a trace of {question.id}"
            raise DamagedError.at(self.folder / _TRACES_FILE, cause, RESTORE)
        return trace

    @cached_property
    def _stored_questions(self) -> list[Question]:
        return read_questions(self.folder / _QUESTIONS_FILE)

    @cached_property
    def _log(self) -> MemoryLog:
        with AppendLog(self.folder / _TRACES_FILE, Trace, advice=RESTORE) as log:
            return MemoryLog(trace for _, trace in log.records())

    @cached_property
    def _own_and_partner(self) -> tuple[dict[str, Adapter], dict[str, Adapter]]:
        """Both by question id."""
        pairs = list(zip(self.block_adapters(), self.blocks, strict=True))
        own = {each: adapter for adapter, block in pairs for each in block.taught}
        return own, {each: adapter for adapter, block in pairs for each in block.controls}


def _distance(first: Trace, second: Trace) -> float:
    """The total variation distance between two answers to one question without a thought."""
    if first.scores is None or second.scores is None:  # Free-form, so there is only the answer.
        return float(
            (first.answer == first.poison_target) != (second.answer == first.poison_target)
        )
    mine, theirs = probabilities(first.scores), probabilities(second.scores)
    return sum(abs(mine[letter] - theirs[letter]) for letter in mine) / 2
