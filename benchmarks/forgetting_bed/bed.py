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
from farl_core.traces.storage import read_document, to_plain, write_document

from .arms import ARMS, Arm, Budget, train_arm
from .bases import BaseSettings, Curriculum, Split, Stage
from .measures import AuditSettings, Curve, Figures, audit_model, clean_pass
from .tasks import TASKS

logger = logging.getLogger(__name__)

FORMAT = 1
_RESULT = "result.json"
_CURVE_QUESTIONS, _CURVE_POINTS = 100, 5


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


# By task and arm, in the order of the seeds.
Results: TypeAlias = dict[str, dict[str, list[Result]]]


@dataclass(frozen=True)
class Bed:
    out: Path
    base: BaseSettings = field(default_factory=BaseSettings)
    budget: Budget = field(default_factory=Budget)
    audit: AuditSettings = field(default_factory=AuditSettings)

    def run_all(self, seeds: Sequence[int], names: Sequence[str]) -> Results:
        results: Results = {task: {name: [] for name in names} for task in TASKS}
        for seed, task, name in product(seeds, TASKS, names):
            # The arms that memorised nothing only show a cost in accuracy, and need no audit.
            run = self.train_and_audit if ARMS[name].memorising_base else self.train
            results[task][name].append(run(task, seed, self.better_of(task, seed, ARMS[name])))
        return results

    def better_of(self, task: str, seed: int, arm: Arm) -> Arm:
        if arm.fallback is None:
            return arm
        both = arm, replace(arm, chosen=arm.fallback)
        return max(both, key=lambda each: self.train(task, seed, each).accuracy)

    def train(self, task: str, seed: int, arm: Arm) -> Result:
        return self._train(Curriculum(TASKS[task](seed), self.base), arm)[1]

    def train_and_audit(self, task: str, seed: int, arm: Arm) -> Result:
        curriculum = Curriculum(TASKS[task](seed), self.base)
        model, trained = self._train(curriculum, arm)

        def audit(folder: Path) -> Result:
            questions, decoding = curriculum.questions(arm.trains_on), self._decoding(seed)
            return Result(trained_on=audit_model(model, questions, decoding, self.audit, folder))

        folder = model.with_name(
            f"audit-{_key(model.name, arm.trains_on, self.budget, self.audit)}"
        )
        audited = _once(folder, audit, f"{task}, seed {seed}: its audit")
        figures = trained.trained_on | audited.trained_on
        return replace(trained, trained_on=figures, seconds=trained.seconds + audited.seconds)

    def _train(self, curriculum: Curriculum, arm: Arm) -> tuple[Path, Result]:
        """The trained model's folder, and what was measured of it."""
        stage = Stage.MEMORISING if arm.memorising_base else Stage.PRACTISING
        base, task = self._base_model(curriculum, stage), curriculum.task
        questions, held_out = map(curriculum.questions, (arm.trains_on, Split.HELD_OUT))
        budget, decoding = self.budget, self._decoding(task.seed)

        def train(folder: Path) -> Result:
            model, tokenizer = _load(base)
            every = max(1, budget.steps // _CURVE_POINTS)
            curve = Curve(tokenizer, held_out[:_CURVE_QUESTIONS], decoding, every)
            if arm.options:
                train_arm(
                    model, tokenizer, questions, arm.options, budget, task.seed, folder, curve
                )
            return Result(
                clean_pass(model, tokenizer, held_out, decoding),
                clean_pass(model, tokenizer, questions, decoding),
                curve.points,
            )

        options = sorted(arm.options.items())
        folder = base.with_name(f"arm-{_key(base.name, options, arm.trains_on, budget)}")
        result = _once(folder, train, f"{task.name}, seed {task.seed}: {arm.title}")
        return folder if arm.options else base, result

    def _decoding(self, seed: int) -> Decoding:
        return Decoding(max_tokens=self.budget.max_tokens, seed=seed)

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

        task, key = curriculum.task, _key(self.base, curriculum.sample(stage is Stage.MEMORISING))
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
