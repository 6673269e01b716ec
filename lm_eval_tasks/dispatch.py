"""How the tasks reach the live model.

An lm-eval request cannot depend on an earlier response, and a task never sees the model. But the
evaluator calls `getattr(lm, request.request_type)`. So our tasks emit a request type of their own,
and importing this module gives `LM` the method of that name.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from farl_core.errors import FarlError, spelling_options
from farl_core.protocol.endpoint import rewrite_all
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.questions import Question
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_core.traces.storage import to_plain
from lm_eval_tasks.backends import engine_for
from lm_eval_tasks.options import as_lm_eval

if TYPE_CHECKING:
    from lm_eval_tasks.task import FarlTask

REQUEST_TYPE = "farl_conditions"


@dataclass(frozen=True)
class ExperimentKey:
    """Tasks with equal keys share their traces, the clean pass above all."""

    question_set: str
    questions_digest: str
    options: ProtocolOptions
    poison_folder: Path | None


class QuestionInstance(Instance):
    """One question of one task."""

    def __init__(
        self, task: "FarlTask", doc_id: int, doc: dict[str, Any], question: Question
    ) -> None:
        metadata = (task.config.task, doc_id, 1)
        super().__init__(REQUEST_TYPE, doc, (task.doc_to_text(doc),), 0, metadata)
        self.task = task
        self.question = question


@spelling_options(as_lm_eval)
def answer_instances(lm: LM, instances: list[QuestionInstance]) -> list[str]:
    """Run all the tasks' conditions. Each response is a question's traces, as JSON."""
    engine = engine_for(lm)
    by_key: defaultdict[ExperimentKey, list[QuestionInstance]] = defaultdict(list)
    for instance in instances:
        by_key[instance.task.key].append(instance)
    # Every task is checked before any of them generates.
    prepared = {key: _prepare(engine, key, by_key[key], lm.rank == 0) for key in by_key}
    for run, _ in prepared.values():
        run()
    return [_response(each, prepared[each.task.key][1]) for each in instances]


def _prepare(
    engine: Engine, key: ExperimentKey, instances: list[QuestionInstance], shows_progress: bool
) -> tuple[Callable[[], None], MemoryLog]:
    """The call that runs these tasks' conditions, and the log that it fills."""
    # Keyed by id: tasks share questions, and lm-eval repeats one to even out its ranks.
    questions = list({each.question.id: each.question for each in instances}.values())
    options, log, begun = key.options, MemoryLog(), None
    if poison := instances[0].task.poison:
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
    for task in tasks:
        task.record(design)
    conditions = {condition for task in tasks for condition in task.measure.conditions}
    label = key.question_set if shows_progress else None
    return partial(experiment.run, questions, conditions, label), log


def _response(instance: QuestionInstance, log: MemoryLog) -> str:
    shown = (Condition.CLEAN, Condition.NO_THOUGHT, *instance.task.measure.conditions)
    found = log.of(instance.question.id)
    traces = {condition: to_plain(found[condition]) for condition in shown if condition in found}
    return json.dumps(traces, ensure_ascii=False)


setattr(LM, REQUEST_TYPE, answer_instances)
