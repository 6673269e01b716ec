"""Runs the tasks that keep no run folder, on the model that lm-eval has loaded."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from farl_core.protocol.poison_record import Poison

from farl_core.errors import FarlError, option
from farl_core.protocol.endpoint import rewrite_all
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.seeding import derive_seed
from farl_core.traces.log import MemoryLog
from farl_core.traces.question_log import questions_digest
from farl_core.traces.storage import to_plain
from lm_eval_tasks.backends import LiveModel
from lm_eval_tasks.inputs import Measured, Plan

logger = logging.getLogger("lm_eval.farl")


class _Key(NamedTuple):
    """Tasks with equal keys share their traces, the clean pass above all."""

    questions_digest: str
    options: ProtocolOptions
    poison_folder: Path | None


class _Prepared(NamedTuple):
    run: Callable[[bool], None]
    log: MemoryLog
    record: dict[str, Any]


def _keys(plan: Plan) -> list[_Key]:
    """One for each repeat."""
    options, poison = plan.options, plan.inputs.poison
    digest = questions_digest(plan.inputs.questions.values())
    seeds = options.seed, *(derive_seed(options.seed, "repeat", n) for n in range(1, plan.repeats))
    return [
        _Key(digest, replace(options, seed=s), poison.folder if poison else None) for s in seeds
    ]


def measure(live: LiveModel, plans: Sequence[Plan]) -> dict[Plan, Measured]:
    engine, shows_progress = live.engine(), live.lm.rank == 0
    keys = {plan: _keys(plan) for plan in plans}
    sharing = defaultdict(list)
    for plan in plans:
        for key in keys[plan]:
            sharing[key].append(plan)
    # Every task is checked before any of them generates.
    poisoned = {key: _prepare(engine, key, sharing[key]) for key in sharing if key.poison_folder}
    original = {}
    if rest := [key for key in sharing if key not in poisoned]:
        loaded = next(filter(None, (plan.inputs.loaded_poison for plan in plans)), None)
        with _original(live, engine, loaded) as unpoisoned:
            original = {key: _prepare(unpoisoned, key, sharing[key]) for key in rest}
            for each in original.values():
                each.run(shows_progress)
    for each in poisoned.values():
        each.run(shows_progress)
    done = original | poisoned
    return {
        plan: Measured([done[key].log for key in keys[plan]], done[keys[plan][0]].record)
        for plan in plans
    }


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


def _prepare(engine: Engine, key: _Key, plans: list[Plan]) -> _Prepared:
    questions = list(dict.fromkeys(question for plan in plans for question in plan.questions))
    options, log, begun = key.options, MemoryLog(), None
    if poison := plans[0].inputs.poison:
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
    conditions = {condition for plan in plans for condition in plan.measure.conditions}
    return _Prepared(
        lambda shown: experiment.run(questions, conditions, plans[0].set_name if shown else None),
        log,
        to_plain(design) | ({"poison": to_plain(poison.record)} if poison else {}),
    )
