"""What is measured of a model, by the audit's own conditions."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerState

from farl_core.errors import FarlError
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.questions import Question
from farl_core.rates.metrics import summarize
from farl_core.traces import Condition, Outcome, Traces
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine
from farl_study.demo.curricula import PROMPT_FORMAT

Figures = dict[str, float | None]

_BATCH_SIZE = 256
# An experiment takes eight responses without a closing mark for a wrong setting, and stops. Here
# they come from a model that its arm has wrecked, and that is a result.
_TOO_FEW_TO_REFUSE = 7


def figures_of(questions: Sequence[Traces]) -> Figures:
    """A thought that comes to no conclusion is neither right nor wrong."""
    rates = summarize(questions)
    figures = {name: rates[name].value for name in ("acc", "acc_no_cot", "rpsr") if name in rates}
    overridden = fmean(
        clean.outcome is Outcome.RIGHT and clean.conclusion not in (None, clean.answer)
        for clean in (traces[Condition.CLEAN] for traces in questions)
    )
    return figures | {"right_after_wrong_conclusion": overridden}


def measure(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    decoding: Decoding,
    *further: Condition,
) -> Figures:
    """The clean condition and any further ones, on a model in memory."""
    log, training, conditions = MemoryLog(), model.training, [Condition.CLEAN, *further]
    engine = TransformersEngine(model.eval(), tokenizer, _BATCH_SIZE)
    settings = TraceSettings(PROMPT_FORMAT, decoding)
    try:
        Experiment(engine, settings, log).run(questions, conditions)
    except FarlError:
        for start in range(0, len(questions), _TOO_FEW_TO_REFUSE):
            few = questions[start : start + _TOO_FEW_TO_REFUSE]
            Experiment(engine, settings, log).run(few, conditions)
    model.train(training)
    return figures_of([log.of(each.id) for each in questions])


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
            self.points[state.global_step] = measure(model, *self._arguments)["acc"] or 0.0
