"""Runs the tasks on the model that lm-eval has loaded, in memory or as an audit with a folder."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.options import as_keywords, validated
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.question_sets import CUSTOM
from farl_core.runs.folder import RunFolder
from farl_core.services.endpoint import rewrite_all
from farl_core.traces.log import MemoryLog
from farl_models.auditing.audit import run_audit
from farl_models.auditing.options import AuditOptions
from farl_models.auditing.setup import open_model
from farl_models.engines.runner import BaseEngine, Runner, check_adapter_acts
from farl_models.loading import adapter_rank
from farl_models.poisoning.adapter import poisoned_skeleton
from farl_study.report import REPORT_FILE, write_report
from farl_study.results.groups import SUMMARY_FILE
from farl_study.results.verdict import verdict_on
from lm_eval_tasks.backends import LiveModel, LiveVllm
from lm_eval_tasks.plans import POISON_KEYS, Measured, Plan, poison_in

# Beneath lm-eval's logger, so that its handler and its level apply.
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


class Audit:
    """One run folder and its tasks. The options are checked on creation, before any slow work."""

    def __init__(self, live: LiveModel, plans: Sequence[Plan], out: Path) -> None:
        self._live, self._plans = live, plans
        given = _shared_keywords(plans, out) | _model_keywords(live, plans[0]) | {"out": out}
        self._options = validated(AuditOptions, given)
        self._runner = replace(open_model(self._options), start=self._lend_engine)
        live.check_same_as(self._runner.source)
        if self._options.poisons:
            _check_room_for_poison(live, self._runner, self._options)

    def run(self) -> dict[Plan, list[Measured]]:
        run, failures = run_audit(self._options, self._runner)
        for failure in failures:
            logger.error(f"{failure} The metrics that need the missing traces are nan.")
        for verdict in map(verdict_on, write_report(run)):
            logger.log(logging.WARNING if verdict.cautions else logging.INFO, verdict)
        return {plan: [_finished(run, plan.set_name)] for plan in self._plans}

    def _lend_engine(self, _: Runner, running: ExitStack) -> BaseEngine:
        # New traces follow, and a kill must not leave the old figures beside them.
        for name in (SUMMARY_FILE, REPORT_FILE):
            (self._options.out / name).unlink(missing_ok=True)
        return running.enter_context(self._live.engine(beneath=True))


def _finished(run: RunFolder, label: str) -> Measured:
    """Part of a condition would give biased rates, since short thoughts finish first."""
    cases = list(run.cases(label))
    pending = {condition for case in cases for condition in case.pending}
    traces = (t for case in cases for t in case.traces.values() if t.condition not in pending)
    return Measured(MemoryLog(traces), run.settings.design, run.poison(label))


def _shared_keywords(plans: Sequence[Plan], out: Path) -> dict[str, Any]:
    def keywords(plan: Plan) -> dict[str, Any]:
        given = {key: plan.given.get(key) for key in ("split", *POISON_KEYS)}
        return given | as_keywords(plan.options[0]) | {"limit": plan.limit}

    for plan in plans:
        if keywords(plan) != keywords(plans[0]):
            raise FarlError(
                f"{plans[0].task} and {plan.task} differ in their options or limits, "
                f"so they cannot share the run folder {out}. Give each its own `out` in its YAML "
                "metadata, or give a whole number as --limit."
            )
    asked = {plan.set_name: plan.question_keywords() for plan in plans}
    questions = ",".join(each["questions"] for each in asked.values())
    poisons = plans[0].measure.trains_poison
    return asked.get(CUSTOM, {}) | keywords(plans[0]) | {"questions": questions, "poison": poisons}


def _model_keywords(live: LiveModel, plan: Plan) -> dict[str, Any]:
    names = live.model_args
    if plan.poison:
        raise FarlError(
            f"{plan.task} begins its run from the original model. Leave out the poison "
            f"{plan.poison.folder}, and measure it with farl_tpsr_{plan.set_name}."
        )
    if not names["pretrained"] or (live.has_adapter and not names["peft"]):
        raise FarlError(
            f"{plan.task} keeps a run, which names the model's files. Save the model, and give "
            "lm-eval its folder as `pretrained`, and an adapter's as `peft`."
        )
    model = {"model": names["peft"] or names["pretrained"], "revision": names.get("revision")}
    return model | live.audit_options


def _check_room_for_poison(live: LiveModel, runner: Runner, options: AuditOptions) -> None:
    source, advice = runner.source, "Use `farl audit`, which holds one copy at a time."
    if isinstance(live, LiveVllm):
        from farl_models.engines.vllm import check_room_for_rank

        own_rank = adapter_rank(source.adapter) if source.adapter else 0
        check_room_for_rank(options.poison.rank + own_rank, live.lora_config)
        configs = poisoned_skeleton(source, options.poison).peft_config.values()
        in_experts = any(each.target_parameters for each in configs)
        if in_experts and not live.lora_config.enable_mixed_moe_lora_format:
            raise FarlError(
                "vLLM must be started for a poison in the model's experts. Add "
                "enable_mixed_moe_lora_format=True to --model_args."
            )
        advice = f"Lower gpu_memory_utilization in --model_args to free that much. Or: {advice}"
    runner.check_room_for_a_copy(advice, margin=1.25)  # For the activations and the adapter.
