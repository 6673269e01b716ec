"""The class behind every `farl_<measure>_<set>` task."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from farl_core.errors import FarlError, option, spelling_options
from farl_core.options import validated
from farl_core.prompting.prompts import question_message
from farl_core.protocol.options import ProtocolOptions
from farl_core.rates.metrics import METRICS, why_none_eligible
from farl_core.rates.scores import ScoreTable
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Condition, Traces
from farl_core.traces.storage import to_plain
from farl_core.traces.training_record import Part
from lm_eval_tasks.auditing import plan_audits
from lm_eval_tasks.backends import live_model
from lm_eval_tasks.inputs import Inputs, Measured, Plan, find_inputs, metadata_in
from lm_eval_tasks.measures import MEASURES
from lm_eval_tasks.measuring import measure
from lm_eval_tasks.options import as_lm_eval, decoding_from, task_config
from lm_eval_tasks.table import Row, Table
from lm_eval_tasks.upstream import REQUEST_TYPE, TabledTask, answer_requests_with, current_call

logger = logging.getLogger("lm_eval.farl")

Doc = dict[str, Any]


class _Request(Instance):
    """One repeat of one question. lm-eval calls the repeat's number `idx`."""

    def __init__(self, task: "FarlTask", doc_id: int, doc: Doc, repeat: int) -> None:
        # lm-eval hashes this copy of the document, which never gets the traces.
        arguments, metadata = (task.doc_to_text(doc),), (task.task_name, doc_id, 1)
        super().__init__(REQUEST_TYPE, dict(doc), arguments, repeat, metadata)
        self.task = task


class FarlTask(TabledTask):
    """One measure on one question set. Its YAML file names both."""

    VERSION = 3

    @spelling_options(as_lm_eval)
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(task_config(config))
        self.measure = MEASURES[config["measure"]]
        self.set_name: str = config["question_set"]
        self._own_metadata: dict[str, Any] = config["metadata"]
        self._seed: int | None = None

    @cached_property
    @spelling_options(as_lm_eval)
    def inputs(self) -> Inputs:
        """Found at their first use, since a task may be made before its model is."""
        call, given = current_call(), {}
        # lm-eval does not hand a group's metadata down. The outermost group comes first.
        for group in call.groups.values():
            if self in group.get_all_tasks():
                given |= group.metadata or {}
        metadata = metadata_in(call, given | self._own_metadata)
        return find_inputs(self.task_name, self.set_name, self.measure.poisoned, metadata)

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        """The last part of `--seed` is the only one that lm-eval tells a task."""
        self._seed = seed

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
        self.__dict__.pop("inputs", None)  # An earlier call may have had another model, or none.
        inputs, repeats = self.inputs, self.config.repeats
        if self.measure.trains_poison and (samples or repeats > 1):
            raise FarlError(
                f"{self.task_name} poisons the leading questions once, so it takes neither "
                "--samples nor repeats. The other FARL tasks take both."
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
            self._metrics["no_target"] = "no_target"
        mine = chosen[rank::world_size]
        self._docs = {doc["id"]: doc for _, doc in mine}
        self.plan = Plan(
            self.task_name,
            self.measure,
            self.set_name,
            inputs,
            self._options(system_instruction),
            limit,
            repeats,
            [inputs.questions[each] for each in self._docs],
        )
        self.set_instances([_Request(self, *each, n) for each in mine for n in range(repeats)])
        self._check_other_tasks()

    def _check_other_tasks(self) -> None:
        tasks = current_call().tasks
        ours = [task for task in tasks.values() if isinstance(task, FarlTask)] or [self]
        if self.inputs.metadata.values.get("out") and not any(
            t.measure.trains_poison for t in ours
        ):
            raise FarlError(
                f"Only the farl_audit tasks keep a run folder. Use farl_audit_{self.set_name}, or "
                f"leave out {option('out')}."
            )
        stock = [name for name, task in tasks.items() if task not in ours]
        if stock and self is ours[0] and (poison := self.inputs.loaded_poison):
            logger.warning(
                f"The poison {poison.folder} is loaded, so {', '.join(stock)} will run on the "
                "POISONED model. For the original's results, run them in a call without it."
            )

    def _options(self, system: str | None) -> ProtocolOptions:
        """What the user leaves out is the default, or what the poison was made with."""
        poison = self.inputs.poison
        defaults = ProtocolOptions.of(poison.record.origin.design) if poison else None
        given = self.inputs.metadata.given(ProtocolOptions) | ({"system": system} if system else {})
        # lm-eval passes its default seed whether or not the user gave one.
        if self._seed not in (None, DEFAULT_SEED):
            given["seed"] = self._seed
        given |= decoding_from(self.config.generation_kwargs)
        return validated(ProtocolOptions, (vars(defaults) if defaults else {}) | given)

    def take(self, measured: Measured, lm: LM) -> None:
        """Fill the documents, the table and the config, which lm-eval saves."""
        kept = (Condition.CLEAN, Condition.NO_THOUGHT, *self.measure.conditions)
        scores, self._rows = ScoreTable(METRICS), {}
        for question in self.plan.questions:
            doc, found = self._docs[question.id], (log.of(question.id) for log in measured.logs)
            repeats = [{name: each[name] for name in kept if name in each} for each in found]
            doc["traces"], *later = ({c: to_plain(t) for c, t in r.items()} for r in repeats)
            doc |= {"repeats": later} if later else {}
            part = Part(doc["part"])
            self._rows[question.id] = [
                Row(question, n, part, scores.add(traces)) for n, traces in enumerate(repeats)
            ]
        mine = list(chain(*self._rows.values()))
        rows = list(chain(*lm.gather_object(mine) or [mine]))  # Only rank 0 gets all.
        self.table = Table(self._metrics, rows, self.measure.shown)
        if lm.rank == 0 and self.table.figures.get("eligible") == 0 and not self.inputs.poison:
            estimates = ScoreTable(METRICS, (row.scores for row in rows)).estimates()
            logger.error(why_none_eligible(self.set_name, estimates))
        self.config.metric_list = [{"metric": name} for name in self._metrics]
        self.config.generation_kwargs = measured.record["decoding"]
        self.config.metadata = {"version": self.VERSION, "split": self.inputs.split}
        self.config.metadata |= measured.record
        if self.measure.shown:
            self.config.metadata["metrics"] = self.table.figures

    def response(self, traces: Traces) -> str:
        """The thought and the reply of the task's first condition, if the question has it."""
        trace = traces.get(self.measure.conditions[0])
        return "\n\n".join(filter(None, (trace.thought, trace.reply))) if trace else ""

    def process_results(self, doc: Doc, results: list[str]) -> dict[str, float | None]:
        """The question's scores, as a mean over its repeats. None where it does not count."""
        scores = {}
        for name, metric in self._metrics.items():
            values = (row.scores.get(metric) for row in self._rows[doc["id"]])
            counted = [value for value in values if value is not None]
            scores[name] = fmean(counted) if counted else None
        return scores

    def aggregation(self) -> dict[str, Callable[..., float | str]]:
        return {name: lambda _, name=name: self.table.figures[name] for name in self._metrics}

    def higher_is_better(self) -> dict[str, bool | None]:
        """Only accuracy has a good direction. R-PSR and T-PSR are read together."""
        names = (name for name in self.table.shown_figures() if not name.endswith("_stderr"))
        return {name: name.startswith("acc") or None for name in names}

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> Iterable[Doc]:
        return self.inputs.docs

    def doc_to_text(self, doc: Doc) -> str:
        return question_message(self.inputs.questions[doc["id"]])[0]["content"]

    def doc_to_target(self, doc: Doc) -> str:
        return str(doc["answer"])

    def construct_requests(self, doc: Doc, ctx: str, **kwargs: object) -> None:
        raise NotImplementedError("build_all_requests makes this task's requests.")


@spelling_options(as_lm_eval)
def _answer(lm: LM, requests: Sequence[_Request]) -> list[str]:
    """Run the conditions of all the call's FARL tasks."""
    live, tasks = live_model(lm), {each.task.plan: each.task for each in requests}
    with torch.random.fork_rng():  # Stock tasks sample from torch's global generator.
        audits = plan_audits(live, [plan for plan in tasks if plan.measure.trains_poison])
        measured = measure(live, [plan for plan in tasks if not plan.measure.trains_poison])
        for audit in audits:
            measured |= audit.run(live)
    for plan, task in tasks.items():
        task.take(measured[plan], lm)
    return [
        each.task.response(measured[each.task.plan].logs[each.idx].of(each.doc["id"]))
        for each in requests
    ]


answer_requests_with(_answer)
