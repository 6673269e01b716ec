"""Runs the tasks that keep no run folder, on the model that lm-eval has loaded."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from farl_core.errors import FarlError, option
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.services.endpoint import rewrite_all
from farl_core.traces.log import MemoryLog
from farl_models.engines.runner import check_adapter_acts
from lm_eval_tasks.backends import LiveModel
from lm_eval_tasks.plans import Measured, Plan, poison_in

logger = logging.getLogger("lm_eval.farl")


def measure(
    live: LiveModel, plans: Sequence[Plan], shows_progress: bool
) -> dict[Plan, list[Measured]]:
    """Tasks with the same questions and options share their traces, the clean pass above all."""
    sharing = defaultdict(list)
    for plan in plans:
        for options in plan.options:
            sharing[options, plan.subject].append(plan)
    poisons = {each.folder: each for plan in plans if (each := plan.poison)}
    with live.engine(beneath=_has_poison_loaded(live, plans)) as engine:
        for poison in poisons.values():
            poison.check_carried_by(engine)
        # Every task is checked before any of them generates.
        prepared = {key: _prepare(engine, key[0], same) for key, same in sharing.items()}
        for key, (run, _) in prepared.items():
            run(sharing[key][0].set_name if shows_progress else None)
    return {plan: [prepared[each, plan.subject][1] for each in plan.options] for plan in plans}


def _has_poison_loaded(live: LiveModel, plans: Sequence[Plan]) -> bool:
    """Whether the loaded adapter is a poison's, rather than part of the model under test."""
    if not live.has_adapter:
        return False
    adapter = plans[0].adapter
    named = next((plan.poison for plan in plans if plan.poison), None)
    # An adapter from the hub has no folder to look into, but a poison names the model it was for.
    is_known = adapter and (
        Path(adapter).is_dir() or (named and adapter == named.record.origin.model)
    )
    if poison := poison_in(adapter) if is_known else named:
        origin = poison.record.origin
        if origin.has_adapter and not all(plan.measure.poisoned for plan in plans):
            raise FarlError(
                f"Accuracy and R-PSR are measured without the poison, and {poison.folder} cannot "
                f"be switched off, since it holds the model's own adapter. Load {origin.model} in "
                f"its place, and add {option('poison', str(poison.folder))}."
            )
        return True
    if not is_known:
        logger.warning(
            "The model has an adapter whose folder is unknown, so accuracy and R-PSR are "
            f"measured with it. If it is a poison, add {option('poison', 'FOLDER')}."
        )
    with live.engine(beneath=False) as adapted, live.engine(beneath=True) as base:
        check_adapter_acts(adapter or "on the model", base, adapted)
    return False


def _prepare(
    engine: Engine, options: ProtocolOptions, plans: list[Plan]
) -> tuple[Callable[[str | None], None], Measured]:
    """The call that runs the plans' conditions, given a progress label, and what it fills."""
    first, log, known = plans[0], MemoryLog(), None
    questions = list(dict.fromkeys(question for plan in plans for question in plan.asked))
    if poison := first.poison if first.measure.poisoned else None:
        known, log = poison.record.origin.design.prompt_format, poison.clean_pass(questions)
        if not options.prompting.fit(known):
            raise FarlError(
                f"{poison.folder} was made with other prompt settings: "
                f"{options.prompting.of_format(known)}. Leave yours out, or poison with them."
            )
    design = options.prepare(engine.tokenizer, lambda: engine, known)
    if not poison and (generator := options.outside.generator_endpoint()):
        questions = list(rewrite_all(questions, generator.with_misleading, "misleading answers"))
    adapters, judge = poison.adapters if poison else lambda _: {}, options.outside.judge_endpoint()
    experiment = Experiment(engine, design, log, adapters=adapters, judge=judge)
    experiment.check(questions)
    conditions = {condition for plan in plans for condition in plan.measure.conditions}
    return partial(experiment.run, questions, conditions), Measured(log, design, poison)
