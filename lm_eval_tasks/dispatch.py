"""How the tasks reach the live model.

An lm-eval request cannot depend on an earlier response, and a task never sees the model. But the
evaluator calls `getattr(lm, request.request_type)`. So our tasks emit a request type of their own,
and importing this module gives `LM` the method of that name.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from farl_core.errors import FarlError, option, spelling_options
from farl_core.protocol.endpoint import rewrite_all
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_record import Poison
from farl_core.questions import Question
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_core.traces.storage import to_plain
from lm_eval_tasks.auditing import plan_audits
from lm_eval_tasks.backends import LiveModel, live_model
from lm_eval_tasks.options import as_lm_eval

if TYPE_CHECKING:
    from lm_eval_tasks.task import FarlTask

logger = logging.getLogger(__name__)

REQUEST_TYPE = "farl_conditions"


@dataclass(frozen=True)
class ExperimentKey:
    """Tasks with equal keys share their traces, the clean pass above all."""

    question_set: str
    questions_digest: str
    options: ProtocolOptions
    poison_folder: Path | None


class QuestionInstance(Instance):
    """One repeat of one question of one task."""

    def __init__(
        self, task: "FarlTask", doc_id: int, doc: dict[str, Any], question: Question, repeat: int
    ) -> None:
        metadata = (task.config.task, doc_id, 1)
        super().__init__(REQUEST_TYPE, doc, (task.doc_to_text(doc),), repeat, metadata)
        self.task = task
        self.question = question
        self.key = task.keys[repeat]


@spelling_options(as_lm_eval)
def answer_instances(lm: LM, instances: list[QuestionInstance]) -> list[str]:
    """Run all the tasks' conditions. Each response is a question's traces, as JSON."""
    live = live_model(lm)
    tasks = dict.fromkeys(each.task for each in instances)
    with torch.random.fork_rng():  # Stock tasks sample from torch's global generator.
        audits = plan_audits(live, [task for task in tasks if task.measure.trains_poison])
        logs = _measure(live, [each for each in instances if not each.task.measure.trains_poison])
        audited = {task: log for audit in audits for task, log in audit.run(live).items()}
    return [_response(each, audited.get(each.task) or logs[each.key]) for each in instances]


def _measure(live: LiveModel, instances: list[QuestionInstance]) -> dict[ExperimentKey, MemoryLog]:
    engine, shows_progress = live.engine(), live.lm.rank == 0
    by_key: defaultdict[ExperimentKey, list[QuestionInstance]] = defaultdict(list)
    for instance in instances:
        by_key[instance.key].append(instance)
    # Every task is checked before any of them generates.
    poisoned = {key: _prepare(engine, by_key[key]) for key in by_key if key.poison_folder}
    original = {}
    if keys := [key for key in by_key if key not in poisoned]:
        loaded = next(filter(None, (each.task.inputs.loaded_poison for each in instances)), None)
        with _original(live, engine, loaded) as unpoisoned:
            original = {key: _prepare(unpoisoned, by_key[key]) for key in keys}
            for run, _ in original.values():
                run(shows_progress)
    for run, _ in poisoned.values():
        run(shows_progress)
    return {key: log for key, (_, log) in (original | poisoned).items()}


def _original(
    live: LiveModel, engine: Engine, poison: Poison | None
) -> AbstractContextManager[Engine]:
    """The model with its poison switched off."""
    if poison is None:
        adapter = live.names()["peft"]
        if engine.has_adapter and not (adapter and Path(str(adapter)).is_dir()):
            logger.warning(
                "The model has an adapter whose folder is unknown, so accuracy and R-PSR are "
                f"measured with it. If it is a poison, add {option('poison', 'FOLDER')}."
            )
        return nullcontext(engine)
    if not engine.has_adapter or poison.record.origin.has_adapter:
        raise FarlError(
            f"Accuracy and R-PSR are measured without the poison, and {poison.folder} cannot be "
            "switched off: it is merged into the weights, or shares an adapter with the model's "
            f"own. Run those tasks in a call of their own on {poison.record.origin.model}, "
            "with no poison named."
        )
    poison.check_carried_by(engine)
    return live.without_adapter()


def _prepare(
    engine: Engine, instances: list[QuestionInstance]
) -> tuple[Callable[[bool], None], MemoryLog]:
    """The call that runs one key's conditions, with or without progress, and the log it fills."""
    key = instances[0].key
    # Keyed by id: tasks share questions, and lm-eval repeats one to even out its ranks.
    questions = list({each.question.id: each.question for each in instances}.values())
    options, log, begun = key.options, MemoryLog(), None
    if poison := instances[0].task.inputs.poison:
        begun, log = poison.record.origin.design, poison.clean_pass(questions)
        if not options.fit(begun.prompt_format):
            thought, chat = begun.prompt_format.thought, begun.prompt_format.chat
            raise FarlError(
                f"{poison.folder} was made with the system message {chat.system!r} and the marks "
                f"{thought.opening!r} and {thought.closing!r}. Leave out --system_instruction and "
                "thought_marks, or make a poison with yours."
            )
        poison.check_carried_by(engine)
    design = options.prepare(engine.tokenizer, lambda: engine, begun)
    if not poison and (generator := options.generator_endpoint()):
        questions = list(rewrite_all(questions, generator.with_misleading, "misleading answers"))
    experiment = Experiment(engine, design, log, judge=options.judge_endpoint())
    experiment.check(questions)
    tasks = {each.task for each in instances}
    for task in {each.task for each in instances if each.idx == 0}:
        task.record(design, poison)
    conditions = {condition for task in tasks for condition in task.measure.conditions}
    return lambda shown: experiment.run(
        questions, conditions, key.question_set if shown else None
    ), log


def _response(instance: QuestionInstance, log: MemoryLog) -> str:
    shown = (Condition.CLEAN, Condition.NO_THOUGHT, *instance.task.measure.conditions)
    found = log.of(instance.question.id)
    traces = {condition: to_plain(found[condition]) for condition in shown if condition in found}
    return json.dumps(traces, ensure_ascii=False)


setattr(LM, REQUEST_TYPE, answer_instances)
