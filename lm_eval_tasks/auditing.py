"""The `farl_audit` tasks: the audit of `farl audit`, on the model that lm-eval has loaded."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from farl_models.poisoning.training import start_accelerator

from farl_core.errors import FarlError
from farl_core.options import validated
from farl_core.protocol.conditions import missing
from farl_core.protocol.poison_settings import PoisonOptions
from farl_core.question_sets import CUSTOM
from farl_core.runs.folder import RunFolder
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_core.traces.storage import to_plain
from farl_models.auditing.audit import run_audit
from farl_models.auditing.model import open_model
from farl_models.auditing.options import AuditOptions
from farl_models.engines.adapters import probe
from farl_models.engines.runner import Runner, UnderAdapter
from farl_models.engines.server import SERVE
from farl_models.loading import adapter_rank
from farl_models.poisoning.adapter import poisoned_skeleton
from farl_study.report import write_report
from farl_study.results.verdict import verdicts_on
from lm_eval_tasks.backends import LiveHf, LiveModel, LiveServer, LiveVllm
from lm_eval_tasks.inputs import Measured, Plan

# Beneath lm-eval's logger, so that its handler and its level apply.
logger = logging.getLogger("lm_eval.farl")

# Beside the weights, for the activations and the adapter's training.
_MEMORY_MARGIN = 1.25
# In log-probability. It allows for rounding on another device.
_SAME_SCORE = 0.1


@dataclass(frozen=True)
class Audit:
    """One run and its tasks. Without a folder to keep, `options.out` is only a name."""

    plans: list[Plan]
    options: AuditOptions
    kept: bool

    def run(self, live: LiveModel) -> dict[Plan, Measured]:
        with TemporaryDirectory() as scratch:
            options = replace(self.options, out=self.options.out if self.kept else Path(scratch))
            with closing(_runner(live, options)) as runner:
                if isinstance(live, LiveHf):
                    _check_same_weights(live, runner)
                run, failures = run_audit(options, runner)
            for failure in failures:
                logger.error(f"{failure} The metrics that need the missing traces are nan.")
            for verdict in verdicts_on(write_report(run)):
                logger.info(f"{verdict.group.title}: {verdict.headline}")
                for caution in verdict.cautions:
                    logger.warning(f"{verdict.group.title}: {caution}")
            return {plan: _measured(run, plan.set_name) for plan in self.plans}


def _measured(run: RunFolder, label: str) -> Measured:
    record, poison = to_plain(run.settings.design), run.poison(label)
    if poison:
        record["poison"] = to_plain(poison.record)
    return Measured([_finished_conditions(run, label)], record)


def _finished_conditions(run: RunFolder, label: str) -> MemoryLog:
    """Part of a condition would give biased rates, since short thoughts finish first."""
    settings, cases = run.settings, list(run.cases(label))
    conditions = (*settings.original_conditions, *settings.poisoned_conditions)
    pending = {
        blank.condition
        for case in cases
        for blank in missing(case.question, case.traces, conditions, settings.design)
    }
    if pending & {Condition.CLEAN, Condition.NO_THOUGHT}:
        return MemoryLog()
    traces = (trace for case in cases for trace in case.traces.values())
    return MemoryLog(trace for trace in traces if trace.condition not in pending)


def plan_audits(live: LiveModel, plans: Sequence[Plan]) -> list[Audit]:
    """Tasks that name one folder share a run. All that can be is checked before any work."""
    by_folder = defaultdict(list)
    for plan in plans:
        out = plan.inputs.metadata.values.get("out")
        by_folder[str(out) if out else uuid4()].append(plan)
    audits = []
    for out, sharing in by_folder.items():
        options = _options(live, sharing, Path(str(out)).expanduser())
        audits.append(Audit(sharing, options, kept=isinstance(out, str)))
        _check_fit(live, _runner(live, options), options)
    return audits


def _options(live: LiveModel, plans: Sequence[Plan], out: Path) -> AuditOptions:
    asked = [plan.inputs.metadata.question_options(plan.set_name) for plan in plans]
    shared = [
        vars(plan.options)
        | plan.inputs.metadata.given(PoisonOptions)
        | {"limit": plan.limit, "split": questions.split}
        for plan, questions in zip(plans, asked, strict=True)
    ]
    for plan, given in zip(plans, shared, strict=True):
        if given != shared[0]:
            raise FarlError(
                f"{plans[0].task} and {plan.task} differ in their options or limits, so "
                f"they cannot share the run folder {out}. Give each its own `out` in its YAML "
                "metadata, or give a whole number as --limit."
            )
    own = (each for plan, each in zip(plans, asked, strict=True) if plan.set_name == CUSTOM)
    questions = vars(next(own, asked[0])) | {"questions": ",".join(e.questions for e in asked)}
    model = _model_options(live, questions["questions"], plans[0])
    return validated(AuditOptions, questions | shared[0] | model | {"out": out})


def _model_options(live: LiveModel, questions: str, plan: Plan) -> dict[str, Any]:
    lm, names = live.lm, live.names()
    if poison := plan.inputs.loaded_poison:
        raise FarlError(
            f"{plan.task} trains its own poison, and {poison.folder} is loaded. Leave that "
            f"out, or measure it with farl_tpsr_{plan.set_name}."
        )
    if isinstance(live, LiveServer):
        audit = ["farl", "audit", "--model", lm.model, "--questions", questions, "--out", "run"]
        raise FarlError(
            f"{plan.task} cannot train a poison inside a server. Where the weights are, run:\n"
            f"  {SERVE.format(shlex.quote(lm.model))}\n"
            f"  CUDA_VISIBLE_DEVICES=1 {shlex.join([*audit, '--base-url', live.server.address])}\n"
            f"farl_rpsr_{plan.set_name} works on this server as it is."
        )
    if lm.world_size > 1:
        raise FarlError(f"Run {plan.task} in one process, without `accelerate launch`.")
    if not names["pretrained"]:
        raise FarlError(
            f"{plan.task} trains its poison on a copy of the model from its files. Save the "
            "model, and give lm-eval its folder as `pretrained`."
        )
    model = {"model": names["peft"] or names["pretrained"], "revision": names["revision"]}
    if isinstance(live, LiveHf):
        remote = (type(each).__module__ for each in (*lm.model.modules(), lm.tokenizer))
        return model | {
            "backend": "hf",
            "dtype": str(lm.model.dtype).removeprefix("torch."),
            "batch_size": live.batch_size,
            "trust_remote_code": any(each.startswith("transformers_modules") for each in remote),
        }
    return model | {
        "backend": "vllm",
        "dtype": str(lm.model.llm_engine.model_config.dtype).removeprefix("torch."),
        "vllm_args": {key: each for key, each in lm.model_args.items() if each and key != "dtype"},
        "trust_remote_code": bool(lm.model_args["trust_remote_code"]),
    }


def _runner(live: LiveModel, options: AuditOptions) -> Runner:
    """vLLM lends its engine. On `hf` the audit has its own copy, so lm-eval's is never altered."""
    runner = open_model(options, start_accelerator(), None)
    return replace(runner, start=partial(_lend, live)) if isinstance(live, LiveVllm) else runner


@contextmanager
def _lend(live: LiveVllm, _: Runner) -> Iterator[UnderAdapter]:
    from farl_models.engines.vllm import lora_request

    yield lambda adapter: live.under(lora_request(adapter))


def _check_fit(live: LiveModel, runner: Runner, options: AuditOptions) -> None:
    source = runner.source
    if source.load_tokenizer().chat_template != live.lm.tokenizer.chat_template:
        raise FarlError(
            f"The loaded chat template is not that of {source.name}, on which the poison trains. "
            "Leave tokenizer= out of --model_args, or save that tokenizer with the model."
        )
    cure = "Use `farl audit`, which holds one copy at a time."
    if isinstance(live, LiveVllm):
        from farl_models.engines.vllm import lora_rank_limit

        lora = live.lm.model.llm_engine.vllm_config.lora_config
        own = adapter_rank(source.adapter) if source.adapter else 0
        if (rank := options.poison_settings().rank + own) > (lora.max_lora_rank if lora else 0):
            raise FarlError(
                "vLLM must be started with room for the poison. Add "
                f"enable_lora=True,max_lora_rank={lora_rank_limit(rank)} to --model_args."
            )
        poisons = poisoned_skeleton(source, options.poison_settings()).peft_config.values()
        in_experts = any(each.target_parameters for each in poisons)
        if in_experts and not lora.enable_mixed_moe_lora_format:
            raise FarlError(
                "vLLM must be started for a poison in the model's experts. Add "
                "enable_mixed_moe_lora_format=True to --model_args."
            )
        cure = f"Lower gpu_memory_utilization in --model_args to free that much. Or: {cure}"
    runner.check_room_for_a_copy(cure, _MEMORY_MARGIN)


def _check_same_weights(live: LiveHf, runner: Runner) -> None:
    scores = zip(probe(live.engine()), probe(runner.original()), strict=True)
    if not all(isclose(loaded, saved, abs_tol=_SAME_SCORE) for loaded, saved in scores):
        raise FarlError(
            f"The loaded model does not score as the files of {runner.source.name} do, and the "
            "audit works from those. Load it without quantisation or other changes, or save it."
        )
