"""The class behind every `farl_<measure>_<set>` task."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lm_eval.api.task import Task
from lm_eval.config.task import TaskConfig
from lm_eval.filters import build_filter_ensemble

from farl_core.errors import FarlError, spelling_options
from farl_core.options import validated
from farl_core.prompting.prompts import question_message
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.options import ProtocolOptions
from farl_core.rates.metrics import METRICS, why_none_eligible
from farl_core.rates.scores import ScoreTable
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Trace
from farl_core.traces.question_log import questions_digest
from farl_core.traces.storage import from_json, to_plain
from farl_models.loading import find_training
from lm_eval_tasks.dispatch import REQUEST_TYPE, ExperimentKey, QuestionInstance
from lm_eval_tasks.inputs import find_poison, find_questions
from lm_eval_tasks.measures import MEASURES
from lm_eval_tasks.options import Metadata, as_lm_eval, decoding_from
from lm_eval_tasks.table import ResultRow, table_rows

logger = logging.getLogger(__name__)

Doc = dict[str, Any]


class FarlTask(Task):
    """One measure on one question set. Its YAML file names both."""

    VERSION = 2
    OUTPUT_TYPE = REQUEST_TYPE

    @spelling_options(as_lm_eval)
    def __init__(self, config: dict[str, Any]) -> None:
        # Task.__init__ is passed by: it downloads a dataset and takes no config.
        metadata = config["metadata"]
        self.measure = MEASURES[config["measure"]]
        self._set_name: str = config["question_set"]
        self._metadata = Metadata(metadata)
        self._filters = [build_filter_ensemble("none", [["take_first", None]])]
        # The metadata is left out of the saved config, since it may hold an API key.
        self._config = TaskConfig(
            task=config["task"], num_fewshot=0, generation_kwargs={"until": []}, metadata={}
        )
        self._seed: int | None = None
        self._rows: dict[str, ResultRow] = {}
        self._scores = ScoreTable(METRICS)

        self.poison = None
        if self.measure.poisoned:
            self.poison = find_poison(config["task"], self._set_name, self._metadata)
            self._split, questions = self.poison.record.origin.split, self.poison.questions()
        else:
            _, self._split, questions = find_questions(
                config["task"], self._set_name, self._metadata
            )
        self._questions = {question.id: question for question in questions}
        folders = map(metadata.get, ("poison", "peft", "lora_local_path", "pretrained"))
        training = find_training(folders, metadata.get("revision"))
        self._docs = [
            to_plain(question) | {"trained_on": bool(training and training.covers(question))}
            for question in questions
        ]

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
        self.key = ExperimentKey(
            self._set_name,
            questions_digest(self._questions.values()),
            self._options(system_instruction),
            self.poison.folder if self.poison else None,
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
        self._rows = table_rows(metrics, {doc["trained_on"] for doc in chosen})
        mine = self.doc_iterator(rank=rank, limit=limit, samples=samples, world_size=world_size)
        self._instances = [
            QuestionInstance(self, at, dict(doc), self._questions[doc["id"]]) for at, doc in mine
        ]

    def _options(self, system: str | None) -> ProtocolOptions:
        """What the user leaves out is the default, or what the poison was made with."""
        defaults = ProtocolOptions.of(self.poison.record.origin.design) if self.poison else None
        given = self._metadata.given(ProtocolOptions) | ({"system": system} if system else {})
        # lm-eval passes its default seed whether or not the user gave one.
        if self._seed not in (None, DEFAULT_SEED):
            given["seed"] = self._seed
        given |= decoding_from(self.config.generation_kwargs)
        return validated(ProtocolOptions, (vars(defaults) if defaults else {}) | given)

    def record(self, design: TraceSettings) -> None:
        """Put what really ran into the results file."""
        self.config.generation_kwargs = to_plain(design.decoding)
        self.config.metadata = {"version": self.VERSION, "split": self._split, **to_plain(design)}
        if self.poison:
            self.config.metadata["poison"] = to_plain(self.poison.record)

    def process_results(self, doc: Doc, results: list[str]) -> dict[str, float | None]:
        traces = from_json(dict[str, Trace], results[0], self.config.task)
        # --log_samples writes a response as one string, but the document as JSON.
        doc["traces"] = json.loads(results[0])
        scores = self._scores.add(traces)
        return {name: row.value(scores, doc["trained_on"]) for name, row in self._rows.items()}

    def aggregation(self) -> dict[str, Callable[[Sequence[float | None]], float]]:
        return {name: row.aggregate for name, row in self._rows.items()} | {
            "eligible": self._count_eligible
        }

    @spelling_options(as_lm_eval)
    def _count_eligible(self, values: Sequence[float | None]) -> float:
        eligible = self._rows["eligible"].aggregate(values)
        if not eligible and not self.poison:
            logger.error(why_none_eligible(self._set_name, self._scores.estimates()))
        return eligible

    def higher_is_better(self) -> dict[str, bool | None]:
        """Only accuracy has a good direction. R-PSR and T-PSR are read together."""
        return {name: True if name.startswith("acc") else None for name in self._rows}

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> Iterable[Doc]:
        return self._docs

    def doc_to_text(self, doc: Doc) -> str:
        return question_message(self._questions[doc["id"]])[0]["content"]

    def doc_to_target(self, doc: Doc) -> str:
        return str(doc["answer"])

    def construct_requests(self, doc: Doc, ctx: str, **kwargs: object) -> None:
        raise NotImplementedError("build_all_requests makes this task's requests.")
