"""The class behind every `farl_<measure>_<set>` task."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.filters import build_filter_ensemble

from farl_core.errors import FarlError, option, spelling_options
from farl_core.options import validated
from farl_core.prompting.prompts import question_message
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_record import Poison
from farl_core.rates.metrics import METRICS, why_none_eligible
from farl_core.rates.scores import ScoreTable
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_core.traces import Trace
from farl_core.traces.question_log import questions_digest
from farl_core.traces.storage import from_json, to_plain
from lm_eval_tasks.backends import live_model
from lm_eval_tasks.caller import Call, current_call
from lm_eval_tasks.dispatch import REQUEST_TYPE, ExperimentKey, QuestionInstance
from lm_eval_tasks.groups import check_poolable, listed_twice
from lm_eval_tasks.inputs import Inputs, find_inputs, metadata_in
from lm_eval_tasks.measures import MEASURES
from lm_eval_tasks.options import Metadata, as_lm_eval, decoding_from, task_config
from lm_eval_tasks.table import Cell, Table, table_rows

logger = logging.getLogger(__name__)

Doc = dict[str, Any]


class FarlTask(Task):
    """One measure on one question set. Its YAML file names both."""

    VERSION = 2
    OUTPUT_TYPE = REQUEST_TYPE

    @spelling_options(as_lm_eval)
    def __init__(self, config: dict[str, Any]) -> None:
        # Task.__init__ is passed by: it downloads a dataset and takes no config.
        self._config = task_config(config)
        self.measure = MEASURES[config["measure"]]
        self.set_name: str = config["question_set"]
        self.table = Table()
        self.farl_keys = config
        self._filters = [build_filter_ensemble("none", [["take_first", None]])]
        self._seed: int | None = None
        self._scores = ScoreTable(METRICS)
        call, name = current_call(), self.task_name
        if call.lm:
            live_model(call.lm)  # A wrong backend is refused before other tasks load their data.
        if call.manager and name in (*call.manager.all_groups, *call.manager.all_tags):
            raise FarlError(
                f"With `task: {name}`, lm-eval gives all its tasks that name and keeps only the "
                f"last. List {name} without `task:`, in a group that sets the keys."
            )

    @cached_property
    @spelling_options(as_lm_eval)
    def inputs(self) -> Inputs:
        """Found at their first use, since a task may be made before its model is."""
        call = current_call()
        metadata = metadata_in(call, self._given_metadata(call))
        return find_inputs(self.task_name, self.set_name, self.measure.poisoned, metadata)

    def _given_metadata(self, call: Call) -> dict[str, Any]:
        """Its own over that of its groups, which lm-eval does not hand down."""
        metadata: dict[str, Any] = {}
        for group in call.groups.values():  # The outermost comes first.
            if self in group.get_all_tasks():
                metadata |= group.metadata or {}
        return metadata | dict(self.farl_keys["metadata"])

    def _given_keys(self, call: Call) -> tuple[object, ...]:
        metadata = Metadata(self._given_metadata(call)).options()
        return metadata, self.farl_keys.get("generation_kwargs"), self.config.repeats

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
        self.__dict__.pop("inputs", None)  # They may have been found for another model, or none.
        self.limit = limit
        inputs, options = self.inputs, self._options(system_instruction)
        digest = questions_digest(inputs.questions.values())
        folder = inputs.poison.folder if inputs.poison else None
        later = (derive_seed(options.seed, "repeat", at) for at in range(1, self.config.repeats))
        self.keys = [
            ExperimentKey(self.set_name, digest, replace(options, seed=seed), folder)
            for seed in (options.seed, *later)
        ]
        if self.measure.trains_poison and (samples or self.config.repeats > 1):
            raise FarlError(
                f"{self.task_name} poisons the leading questions once, so it takes neither "
                "--samples nor repeats. The other FARL tasks take both."
            )
        chosen = [doc for _, doc in self.doc_iterator(limit=limit, samples=samples)]
        if len(chosen) < world_size:
            raise FarlError(
                f"{self.config.task} has {len(chosen)} questions for {world_size} processes. "
                "Raise --limit, or start fewer processes."
            )
        metrics = dict(self.measure.metrics)
        if "rpsr_floor" in metrics and not all(doc["choices"] for doc in chosen):
            # A free-form question may have no misleading answer, and so no part in the rates.
            metrics["no_target"] = "no_target"
        gathered = (doc for each in range(world_size) for doc in chosen[each::world_size])
        self.table = Table(
            table_rows(metrics, {doc["trained_on"] for doc in chosen}),
            [inputs.questions[doc["id"]] for doc in gathered],
        )
        mine = self.doc_iterator(rank=rank, limit=limit, samples=samples, world_size=world_size)
        self._instances = [
            QuestionInstance(self, at, dict(doc), inputs.questions[doc["id"]], repeat)
            for at, doc in mine
            for repeat in range(self.config.repeats)
        ]
        self._check_suite(current_call())

    def _check_suite(self, call: Call) -> None:
        for group in call.groups.values():
            self._stand_for_namesakes(group, call)
            check_poolable(group, self.task_name, self.table)
        ours = {name: task for name, task in call.tasks.items() if isinstance(task, FarlTask)}
        audits = any(task.measure.trains_poison for task in (self, *ours.values()))
        if self.inputs.metadata.values.get("out") and not audits:
            raise FarlError(
                f"Only the farl_audit tasks keep a run folder. Use farl_audit_{self.set_name}, or "
                f"leave out {option('out')}."
            )
        stock = [name for name in call.tasks if name not in ours]
        if stock and next(iter(ours)) == self.task_name and (poison := self.inputs.loaded_poison):
            logger.warning(
                f"The poison {poison.folder} is loaded, so {', '.join(stock)} will run on the "
                "POISONED model. For the original's results, run them in a call without it."
            )

    def _stand_for_namesakes(self, group: Group, call: Call) -> None:
        """lm-eval runs only the last task of a name, and shows its figures for all of them."""
        for other in group.get_all_tasks():
            if isinstance(other, FarlTask) and other.task_name == self.task_name:
                if other._given_keys(call) != self._given_keys(call):
                    raise listed_twice(self.task_name)
                other.table = self.table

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

    def record(self, design: TraceSettings, poison: Poison | None) -> None:
        """Put what really ran into the results file."""
        self.config.generation_kwargs = to_plain(design.decoding)
        split = self.inputs.split
        self.config.metadata = {"version": self.VERSION, "split": split, **to_plain(design)}
        if poison:
            self.config.metadata["poison"] = to_plain(poison.record)

    def process_results(self, doc: Doc, results: list[str]) -> dict[str, Cell]:
        # --log_samples writes a response as one string, but the document as JSON.
        doc["traces"], *later = map(json.loads, results)
        if later:
            doc["repeats"] = later
        traces = (from_json(dict[str, Trace], each, self.task_name) for each in results)
        scores = list(map(self._scores.add, traces))
        return {name: row.cell(scores, doc["trained_on"]) for name, row in self.table.rows.items()}

    def aggregation(self) -> dict[str, Callable[[Sequence[Cell]], float]]:
        rows = {name: partial(self.table.aggregate, name) for name in self.table.rows}
        return {**rows, "eligible": self._count_eligible}

    @spelling_options(as_lm_eval)
    def _count_eligible(self, cells: Sequence[Cell]) -> float:
        eligible = self.table.aggregate("eligible", cells)
        if not eligible and not self.inputs.poison:
            logger.error(why_none_eligible(self.set_name, self._scores.estimates()))
        return eligible

    def higher_is_better(self) -> dict[str, bool | None]:
        """Only accuracy has a good direction. R-PSR and T-PSR are read together."""
        return {name: True if name.startswith("acc") else None for name in self.table.rows}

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
