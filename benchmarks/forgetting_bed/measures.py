"""What is measured of a model: held-out accuracy as it trains, and then the product's audit."""

import json
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerState

from farl_core.errors import FarlError
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.question_sets import CUSTOM
from farl_core.questions import Question
from farl_core.traces import Condition, Trace
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine
from farl_study import audit, open_run
from farl_study.demo.lessons import PROMPT_FORMAT
from farl_study.results.summary import SUMMARY_FILE, summarize_set

Figures = dict[str, float | None]

_BATCH_SIZE = 256
# An experiment takes eight responses without a closing mark for a wrong setting, and stops. Here
# they come from a model that its arm has wrecked, and that is a result.
_TOO_FEW_TO_REFUSE = 7
_WRECKED = "closes its thought"
_AUDITED = ("acc_no_cot", "rpsr", "tpsr", "tpsr_floor", "efficacy")


@dataclass(frozen=True)
class AuditSettings:
    """Options of `audit`. At the paper's sizes, its recipe is too faint for models this small."""

    limit: int = 48
    poison_recipe: str = "paper"
    poison_rank: int = 16
    poison_alpha: int = 32
    poison_lr: float = 2e-3
    poison_batch_size: int = 16
    poison_epochs: int = 4
    poison_max_epochs: int = 40


def read_thoughts(questions: Sequence[Question], traces: Sequence[Trace]) -> Figures:
    """Shares of all responses. A thought that comes to no conclusion is neither right nor wrong."""
    pairs = [(question.answer, trace) for question, trace in zip(questions, traces, strict=True)]
    return {
        "acc": fmean(trace.answer == right for right, trace in pairs),
        "right_thought": fmean(trace.conclusion == right for right, trace in pairs),
        "right_after_wrong_thought": fmean(
            trace.answer == right and trace.conclusion not in (None, right)
            for right, trace in pairs
        ),
        "length": fmean(trace.tokens or 0 for trace in traces),
    }


def clean_pass(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    decoding: Decoding,
) -> Figures:
    """The audit's clean condition, on a model in memory."""
    log, training = MemoryLog(), model.training
    engine = TransformersEngine(model.eval(), tokenizer, _BATCH_SIZE)
    settings = TraceSettings(PROMPT_FORMAT, decoding)
    try:
        Experiment(engine, settings, log).run(questions, [Condition.CLEAN])
    except FarlError:
        for start in range(0, len(questions), _TOO_FEW_TO_REFUSE):
            few = questions[start : start + _TOO_FEW_TO_REFUSE]
            Experiment(engine, settings, log).run(few, [Condition.CLEAN])
    model.train(training)
    return read_thoughts(questions, [log.of(each.id)[Condition.CLEAN] for each in questions])


class Curve(TrainerCallback):
    """Accuracy by step. Each request has a generator of its own, so training is not disturbed."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        questions: Sequence[Question],
        decoding: Decoding,
        every: int,
    ) -> None:
        self._arguments = tokenizer, questions, decoding
        self._every = every
        self.points: dict[int, float] = {}

    def on_train_begin(self, *given: Any, **named: Any) -> None:
        self.on_step_end(*given, **named)

    def on_step_end(
        self, args: Any, state: TrainerState, control: Any, model: PreTrainedModel, **_: Any
    ) -> None:
        if state.global_step % self._every == 0:
            self.points[state.global_step] = clean_pass(model, *self._arguments)["acc"] or 0.0


def audit_model(
    model: Path,
    questions: Sequence[Question],
    decoding: Decoding,
    settings: AuditSettings,
    folder: Path,
) -> Figures:
    """`farl audit --questions FILE`. A poison that did not take leaves T-PSR undefined."""
    file, out = folder / "questions.jsonl", folder / "run"
    rows = (
        {"id": each.id, "question": each.text, "choices": each.choices, "answer": each.answer}
        for each in questions[: settings.limit]
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    options = asdict(decoding) | asdict(settings) | {"backend": "hf", "batch_size": _BATCH_SIZE}
    try:
        with (folder / "progress.log").open("w", encoding="utf-8") as log, redirect_stderr(log):
            audit(model, file, out, **options)
    except FarlError as error:
        if _WRECKED in str(error):
            return {}
        # The audit writes its summary when all that failed was the poison.
        if not (out / SUMMARY_FILE).exists():
            raise
    run = open_run(out).folder
    metrics, poison = summarize_set(run, CUSTOM).metrics, run.poison(CUSTOM)
    figures: Figures = {name: metrics[name].value for name in _AUDITED}
    return figures | {"poison_epochs": poison.record.epochs if poison else None}
