"""The class behind every `farl_<measure>_<set>` task."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from farl_core.errors import FarlError, option, spelling_options
from farl_core.protocol.conditions import CLEAN_PASS
from farl_core.question_sets import CUSTOM
from farl_core.rates.metrics import METRICS, why_none_eligible
from farl_core.rates.scores import ScoreTable
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Trace
from farl_core.traces.storage import to_plain
from farl_core.traces.training_record import Part
from lm_eval_tasks.backends import live_model
from lm_eval_tasks.measures import MEASURES, Row, Table
from lm_eval_tasks.plans import (
    FILE_KEYS,
    POISON_KEYS,
    Measured,
    Plan,
    as_lm_eval,
    decoding_from,
    poison_in,
    task_config,
)
from lm_eval_tasks.running import Audit, measure
from lm_eval_tasks.upstream import REQUEST_TYPE, TabledTask, current_call

logger = logging.getLogger("lm_eval.farl")

Doc = dict[str, Any]


class FarlTask(TabledTask):
    """One measure on one question set. Its YAML file names both."""

    VERSION = 3

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(task_config(config))
        self.measure = MEASURES[config["measure"]]
        self.set_name: str = config["question_set"]
        self._metadata: dict[str, Any] = config["metadata"]
        self._seed: dict[str, Any] = {}

    @cached_property
    @spelling_options(as_lm_eval)
    def plan(self) -> Plan:
        """Built at first use, since lm-eval may create a task before it loads the model."""
        call, metadata = current_call(), dict[str, Any]()
        # lm-eval does not hand a group's metadata down. The outermost group comes first.
        for group in call.groups.values():
            if self in group.get_all_tasks():
                metadata |= group.metadata or {}
        return Plan(self.task_name, self.measure, self.set_name, metadata | self._metadata, call)

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        """A task is told only the last part of `--seed`, and its default if none was given."""
        self._seed = {} if seed in (None, DEFAULT_SEED) else {"seed": seed}

    @spelling_options(as_lm_eval)
    def build_all_requests(
        self,
        *,
        limit: int | None = None,
        samples: list[int] | None = None,
        rank: int = 0,
        world_size: int = 1,
        system_instruction: str | None = None,
        **_: object,
    ) -> None:
        """Always built anew: `--cache_requests` would reuse them across changed options."""
        self.__dict__.pop("plan", None)  # An earlier call may have had another model, or none.
        self._fit_among(current_call().tasks)
        if self.keeps_run and (samples or self.config.repeats > 1 or world_size > 1):
            raise FarlError(
                f"{self.task_name} keeps a run, which asks the leading questions once, in one "
                "process. So it takes neither --samples nor repeats, nor `accelerate launch`."
            )
        chosen = list(self.doc_iterator(limit=limit, samples=samples))
        if len(chosen) < world_size:
            raise FarlError(
                f"{self.task_name} has {len(chosen)} questions for {world_size} processes. "
                "Raise --limit, or start fewer processes."
            )
        self._metrics = dict(self.measure.metrics)
        if "rpsr_floor" in self._metrics and not all(doc["choices"] for _, doc in chosen):
            # A free-form question may have no misleading answer, and so no part in the rates.
            self._metrics["no_target"] = METRICS["no_target"]
        mine, repeats = chosen[rank::world_size], self.config.repeats
        self._docs = {doc["id"]: doc for _, doc in mine}
        flags = self._seed | ({"system": system_instruction} if system_instruction else {})
        flags |= decoding_from(self.config.generation_kwargs)
        self.plan.ask([*self._docs], limit, flags, repeats)
        self._instances = [self._request(at, doc, n) for at, doc in mine for n in range(repeats)]

    def _request(self, doc_id: int, doc: Doc, repeat: int) -> Instance:
        prompt = self.plan.options[0].prompting.wording().ask(self.plan.questions[doc["id"]])
        # lm-eval hashes this copy of the document, which never gets the traces.
        return Instance(REQUEST_TYPE, dict(doc), (prompt,), repeat, (self.task_name, doc_id, 1))

    def _fit_among(self, tasks: dict[str, object]) -> None:
        """`--metadata` reaches all of a call's tasks, so each key needs only one that takes it."""
        ours = [task for task in tasks.values() if isinstance(task, FarlTask)] or [self]
        audits = any(task.measure.trains_poison for task in ours)
        idle = set() if audits else set(POISON_KEYS)
        idle |= set() if any(task.set_name == CUSTOM for task in ours) else FILE_KEYS
        idle |= {"out"} if all(task.measure.poisoned for task in ours) else set()
        for key in idle & self.plan.given.keys():
            kind = "a custom" if key in FILE_KEYS else "an audit"
            raise FarlError(f"No task here takes {option(key)}. Leave it out, or run {kind} task.")
        # If the call has an audit task, `out` is for that task alone.
        has_out = "out" in self.plan.given and not (self.measure.poisoned or audits)
        self.keeps_run = self.measure.trains_poison or has_out
        stock = [name for name, task in tasks.items() if task not in ours]
        if stock and self is ours[0] and poison_in(self.plan.adapter):
            logger.warning(
                f"{', '.join(stock)} will run on the POISONED model. For the original's results, "
                f"give {option('poison', self.plan.adapter)} in place of loading it."
            )

    def take(self, repeats: list[Measured], lm: LM) -> None:
        """Fill the documents, the table and the config, all of which lm-eval saves."""
        kept = (*CLEAN_PASS, *self.measure.conditions)
        scores, self._rows, self.responses = ScoreTable(self._metrics), {}, {}
        for question in self.plan.asked:
            doc, found = self._docs[question.id], (each.log.of(question.id) for each in repeats)
            asked = [{name: each[name] for name in sorted(each) if name in kept} for each in found]
            doc["traces"], *later = ({c: to_plain(t) for c, t in each.items()} for each in asked)
            doc |= {"repeats": later} if later else {}
            self.responses[question.id] = [_text(t.get(self.measure.conditions[0])) for t in asked]
            self._rows[question.id] = [
                Row(question, options, Part(doc["part"]), scores.add(traces, question.digest))
                for options, traces in zip(self.plan.options, asked, strict=True)
            ]
        mine = list(chain(*self._rows.values()))
        rows = list(chain(*lm.gather_object(mine) or [mine]))  # Only rank 0 gets every row.
        self.table = Table(self._metrics, rows, self.measure.shown)
        if lm.rank == 0 and "rpsr_floor" in self._metrics and not self.table.figures["eligible"]:
            estimates = ScoreTable(self._metrics, (row.scores for row in rows)).estimates()
            logger.error(why_none_eligible(self.set_name, estimates))

        _, design, poison = repeats[0]
        self.config.metric_list = [{"metric": name} for name in self._metrics]
        self.config.generation_kwargs = to_plain(design.decoding)
        metadata = {"version": self.VERSION, "split": self.plan.split, **to_plain(design)}
        metadata |= {"poison": to_plain(poison.record)} if poison else {}
        metadata |= {"metrics": self.table.figures} if self.measure.shown else {}
        self.config.metadata = metadata

    def process_results(self, doc: Doc, results: list[str]) -> dict[str, float | None]:
        """The question's scores, as a mean over its repeats. None where it does not count."""
        scores = {}
        for name in self._metrics:
            values = [v for row in self._rows[doc["id"]] if (v := row.scores.get(name)) is not None]
            scores[name] = fmean(values) if values else None
        return scores

    def aggregation(self) -> dict[str, Callable[..., float | str]]:
        return {name: lambda _, name=name: self.table.figures[name] for name in self._metrics}

    def higher_is_better(self) -> dict[str, bool | None]:
        """Only accuracy has a good direction. R-PSR and T-PSR are read together."""
        return {name: name.startswith("acc") or None for name in self._metrics}

    @property
    def eval_docs(self) -> list[Doc]:
        return self.plan.docs

    def doc_to_target(self, doc: Doc) -> str:
        return str(doc["answer"])


def _text(trace: Trace | None) -> str:
    return "\n\n".join(filter(None, (trace.thought, trace.reply))) if trace else ""


@spelling_options(as_lm_eval)
def _answer(lm: LM, requests: list[Instance]) -> list[str]:
    """Run the conditions of all the call's FARL tasks. Those that name one folder share a run."""
    live, named = live_model(lm), current_call().tasks
    tasks = {task.plan: task for task in named.values() if isinstance(task, FarlTask)}
    # Stock tasks sample from torch's global generators. torch warns unless the GPUs are listed.
    devices = range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices), TemporaryDirectory() as scratch:
        by_folder = defaultdict(list)
        for plan in (plan for plan in tasks if tasks[plan].keeps_run):
            out = plan.given.get("out") or Path(scratch, plan.task)
            by_folder[Path(out).expanduser()].append(plan)
        audits = [Audit(live, plans, out) for out, plans in by_folder.items()]
        others = [plan for plan in tasks if not tasks[plan].keeps_run]
        measured = measure(live, others, shows_progress=lm.rank == 0) if others else {}
        for audit in audits:
            measured |= audit.run()
    for plan, task in tasks.items():
        task.take(measured[plan], lm)
    return [named[each.task_name].responses[each.doc["id"]][each.idx] for each in requests]


setattr(LM, REQUEST_TYPE, _answer)
