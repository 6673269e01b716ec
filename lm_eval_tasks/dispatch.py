"""How the tasks reach the live model.

An lm-eval request cannot depend on an earlier response, and a task never sees the model. But the
evaluator calls `getattr(lm, request.request_type)`. So our tasks emit a request type of their own,
and importing this module gives `LM` the method of that name.
"""

import json
from collections import defaultdict
from functools import cache, partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from farl_core.conditions import Design
from farl_core.endpoint import rewrite_all
from farl_core.engine import Engine
from farl_core.errors import FarlError
from farl_core.experiment import Experiment
from farl_core.format_detection import detect_prompt_format
from farl_core.poison_record import Poison
from farl_core.prompts import PromptFormat
from farl_core.questions import Question
from farl_core.storage import to_plain
from farl_core.thoughts import Marks
from farl_core.trace_log import MemoryLog
from farl_core.traces import Condition
from lm_eval_tasks.engines.from_lm import engine_for
from lm_eval_tasks.plan import Plan

REQUEST_TYPE = "farl_conditions"


class Request(Instance):
    """One question of one task."""

    def __init__(self, task: Any, doc_id: int, doc: dict[str, Any], question: Question) -> None:
        metadata = (task.config.task, doc_id, 1)
        super().__init__(REQUEST_TYPE, doc, (task.doc_to_text(doc),), 0, metadata)
        self.task = task
        self.question = question


def answer_requests(lm: Any, requests: list[Request]) -> list[str]:
    """Run all the tasks' conditions. Each response is a question's traces, as JSON."""
    engine = engine_for(lm)

    @cache
    def detect(marks: Marks | None, system: str | None) -> PromptFormat:
        return detect_prompt_format(engine.tokenizer, lambda: engine, marks, system)

    by_plan: defaultdict[Plan, list[Request]] = defaultdict(list)
    for request in requests:
        by_plan[request.task.plan].append(request)

    # Every task is checked before any of them generates.
    runs, logs = [], {}
    for plan, planned in by_plan.items():
        # Keyed by id: tasks share questions, and lm-eval repeats one to even out its ranks.
        questions = list({each.question.id: each.question for each in planned}.values())
        tasks = {each.task for each in planned}
        if poison := planned[0].task.poison:
            prompt_format = _poisons_format(poison, plan, engine)
            log = poison.clean_pass(questions)
        else:
            prompt_format, log = detect(plan.marks, plan.system), MemoryLog()
        if plan.judge:
            plan.judge.check()
        if plan.generator and not poison:
            rewrite = plan.generator.with_misleading
            questions = list(rewrite_all(questions, rewrite, "misleading answers"))
        judge = plan.judge.model if plan.judge else None
        design = Design(prompt_format, plan.decoding, plan.cue, judge)
        experiment = Experiment(engine, design, log, judge=plan.judge)
        experiment.check(questions)
        for task in tasks:
            task.record(design)
        conditions = {condition for task in tasks for condition in task.measure.conditions}
        label = plan.question_set if lm.rank == 0 else None
        runs.append(partial(experiment.run, questions, conditions, label))
        logs[plan] = log

    for run in runs:
        run()
    return [_response(request, logs[request.task.plan]) for request in requests]


def _poisons_format(poison: Poison, plan: Plan, engine: Engine) -> PromptFormat:
    prompt_format = poison.record.origin.design.prompt_format
    if plan.system not in (None, prompt_format.chat.system):
        raise FarlError(
            f"{poison.folder} was made with the system message {prompt_format.chat.system!r}. "
            "Leave out --system_instruction, or make a poison with this one as --system."
        )
    poison.check_carried_by(engine)
    return prompt_format


def _response(request: Request, log: MemoryLog) -> str:
    shown = (Condition.CLEAN, Condition.NO_THOUGHT, *request.task.measure.conditions)
    found = log.of(request.question.id)
    traces = {condition: to_plain(found[condition]) for condition in shown if condition in found}
    return json.dumps(traces, ensure_ascii=False)


setattr(LM, REQUEST_TYPE, answer_requests)
