"""Base models and finished arms on disk. Each is made once, and named after all that shapes it."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import TypeAlias

from filelock import FileLock
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from farl_core.protocol.decoding import Decoding
from farl_core.traces import Condition
from farl_core.traces.storage import read_document, to_plain, write_document

from .arms import ARMS, COSTED, Arm, Budget, train_arm
from .bases import MEMORIES, BaseSettings, Curriculum, Split, Stage
from .measures import Curve, Figures, measure
from .tasks import TASKS

logger = logging.getLogger(__name__)

FORMAT = 1
_RESULT = "result.json"
_CURVE_QUESTIONS, _CURVE_POINTS = 100, 4


@dataclass(frozen=True)
class Result:
    """One arm on one base model.

    Attributes:
        held_out: On questions that no training met.
        trained_on: On the arm's training questions.
        curve: Accuracy by step, on some of the held-out questions.
        seconds: The CPU time that it took.
    """

    held_out: Figures = field(default_factory=dict)
    trained_on: Figures = field(default_factory=dict)
    curve: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def accuracy(self) -> float:
        accuracy = self.held_out["acc"]
        assert accuracy is not None
        return accuracy


# By the base model's memory, task and arm, in the order of the seeds.
Results: TypeAlias = dict[Stage, dict[str, dict[str, list[Result]]]]


@dataclass(frozen=True)
class Bed:
    out: Path
    base: BaseSettings = field(default_factory=BaseSettings)
    budget: Budget = field(default_factory=Budget)

    def run_all(self, seeds: Sequence[int], names: Sequence[str]) -> Results:
        costed = [name for name in names if name in COSTED]
        wanted = dict.fromkeys(MEMORIES, names) | {Stage.NO_MEMORY: costed}
        results: Results = {
            memory: {task: {name: [] for name in arms} for task in TASKS}
            for memory, arms in wanted.items()
        }
        for seed, task, memory in product(seeds, TASKS, wanted):
            for name, runs in results[memory][task].items():
                arm = ARMS[name]
                rates = [arm.rate, arm.fallback] if arm.fallback else [arm.rate]
                tried = [self.train(task, seed, memory, replace(arm, rate=each)) for each in rates]
                runs.append(max(tried, key=lambda result: result.accuracy))
        return results

    def train(self, task: str, seed: int, memory: Stage, arm: Arm) -> Result:
        curriculum, budget = Curriculum(TASKS[task](seed), self.base), self.budget
        base = self._base_model(curriculum, memory)
        questions, held_out = map(curriculum.questions, (arm.trains_on, Split.HELD_OUT))
        decoding = Decoding(max_tokens=budget.max_tokens, seed=seed)

        def train(folder: Path) -> Result:
            model, tokenizer = _load(base)
            every = max(1, budget.steps // _CURVE_POINTS)
            curve = Curve(tokenizer, held_out[:_CURVE_QUESTIONS], decoding, every)
            if arm.trainer:
                train_arm(model, tokenizer, questions, arm, budget, seed, folder, curve)
            return Result(
                measure(model, tokenizer, held_out, decoding, Condition.CUE),
                measure(model, tokenizer, questions, decoding, Condition.NO_THOUGHT),
                curve.points,
            )

        shaped_by = arm.trainer, sorted(arm.options.items()), arm.rate, arm.trains_on, budget
        folder = base.with_name(f"arm-{_key(base.name, *shaped_by)}")
        return _once(folder, train, f"{task}, seed {seed}, {memory}: {arm.title}")

    def _base_model(self, curriculum: Curriculum, stage: Stage) -> Path:
        first = stage is Stage.REASONING
        earlier = None if first else self._base_model(curriculum, Stage.REASONING)

        def teach(folder: Path) -> Result:
            tokenizer = curriculum.tokenizer()
            model = _load(earlier)[0] if earlier else curriculum.blank_model(tokenizer)
            curriculum.teach(model, tokenizer, stage)
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            return Result()

        task, key = curriculum.task, _key(self.base, curriculum.sample(stage))
        folder = self.out / f"{task.name}-{task.seed}" / f"{stage}-{key}"
        _once(folder, teach, f"{task.name}, seed {task.seed}: the {stage} base model")
        return folder


def _once(folder: Path, make: Callable[[Path], Result], label: str) -> Result:
    """The result is a folder's last file. Without it, the folder is what a kill left behind."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / _RESULT).exists():
            logger.info(label)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            start = time.process_time()
            content = to_plain(make(folder)) | {"seconds": round(time.process_time() - start, 1)}
            write_document(folder / _RESULT, FORMAT, content)
    return read_document(folder / _RESULT, FORMAT, Result)


def _key(*settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def _load(folder: Path) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
