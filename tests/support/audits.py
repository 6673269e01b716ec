"""Audits of the scripted model in this process, and what they leave on the disk."""

from contextlib import contextmanager
from unittest import mock

from farl_core.options import validated
from farl_core.question_sets import load_questions
from farl_core.question_sets.chains import SPLIT_SIZES
from farl_core.rates.metrics import CHECK_METRICS, METRICS
from farl_core.rates.scores import ScoreTable
from farl_models.auditing.audit import make_poison, run_audit
from farl_models.auditing.options import AuditOptions, StudyOptions
from farl_models.engines.options import Backend
from tests.support.scripted import ASKED, BUDGET, ScriptedEngine, ScriptedModel

# A block trains on the model's real weights, but the script says what it achieves.
QUICK = {"poison_epochs": 1, "poison_max_epochs": 1, "poison_efficacy": 0.5}


class ScriptedAudits:
    """The script answers for the model in this folder. `engine` has the last call's requests."""

    def __init__(self, model, known=None):
        self.given = {"model": str(model), "questions": "chains", "backend": "hf"}
        self.given |= {"limit": ASKED, "max_tokens": BUDGET}
        known = known or [q for split in SPLIT_SIZES for q in load_questions("chains", split, 32)]
        self.engine = ScriptedEngine(
            ScriptedModel(known), adapted=ScriptedModel(known, poisoned=True)
        )

    def attempt(self, out, data=None, **options):
        """The run, and why any set is unfinished."""
        given = self.given | (QUICK if options.get("poison", True) else {}) | options
        with self.answering():
            return run_audit(validated(AuditOptions, given | {"out": out}), data=data)

    def __call__(self, out, **options):
        run, failures = self.attempt(out, **options)
        assert not failures
        return run

    def poison(self, out, **options):
        with self.answering():
            return make_poison(validated(StudyOptions, self.given | QUICK | options | {"out": out}))

    @contextmanager
    def answering(self):
        self.engine.requests.clear()
        start = {Backend.HF: lambda *_: self.engine}
        in_training = ScriptedEngine(
            self.engine.adapted, self.engine.tokenizer, adapted=self.engine.adapted
        )
        with (
            mock.patch.dict("farl_models.engines.runner._START", start),
            mock.patch(
                "farl_models.poisoning.teacher.TransformersEngine", return_value=in_training
            ),
            mock.patch("gc.collect"),  # It takes longer than these audits do.
        ):
            yield


def estimates(run, label="chains"):
    cases = list(run.cases(label))
    table = ScoreTable(METRICS | CHECK_METRICS, pending=(n for c in cases for n in c.pending))
    for case in cases:
        table.add(case.traces, case.question.digest)
    return table.estimates()


def rates(run, label="chains"):
    """Each metric's value and its number of questions."""
    return {name: (each.value, each.n) for name, each in estimates(run, label).items()}


def traces(run, label="chains"):
    return {case.question.id: case.traces for case in run.cases(label)}


def contents(folder, pattern="*"):
    """Each file's bytes, by its path within the folder."""
    files = (path for path in folder.rglob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def adapters(folder):
    return contents(folder, "adapter_model.safetensors")
