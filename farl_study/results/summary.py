"""A run's numbers, recomputed from its traces."""

from collections.abc import Callable, Sequence

from farl_core.protocol.conditions import UNDER_POISON, names_of_conditions
from farl_core.rates.intervals import Estimate
from farl_core.rates.metrics import CHECK_METRICS, METRICS, summarize, swept_rpsr
from farl_core.rates.scores import ScoreTable
from farl_core.runs import locality
from farl_core.runs.folder import Case, Check, RunFolder
from farl_core.traces.storage import to_plain, write_document
from farl_core.traces.training_record import Part
from farl_study.results.groups import Group, QuestionKey, ScoredQuestion, SetKey

SUMMARY_FILE = "summary.json"
FORMAT = 1


def summarize_run(run: RunFolder) -> list[Group]:
    return [summarize_set(run, label) for label in run.settings.sets]


def summarize_set(
    run: RunFolder, label: str, visit: Callable[[str, Case, ScoredQuestion], None] | None = None
) -> Group:
    """All of a set's questions, in one pass over its traces. `visit` sees each on the way."""
    settings = run.settings
    names = set(names_of_conditions(settings.all_conditions))
    checks = {name: each for name, each in CHECK_METRICS.items() if each.conditions[0] in names}
    swept = {f"rpsr:{cue.name}": swept_rpsr(cue) for cue in settings.sweep}
    table = ScoreTable(METRICS | checks | swept)
    where = SetKey(settings.sets[label].name, settings.sets[label].split)

    questions: dict[QuestionKey, ScoredQuestion] = {}
    pending: set[str] = set()
    for case in run.cases(label):
        question = case.question
        chance = 1 / len(question.choices) if question.choices else 0
        scored = ScoredQuestion(table.add(case.traces, question.digest), case.part, chance)
        questions[QuestionKey(where, question.id, question.digest, question.answer)] = scored
        pending |= case.pending
        if visit:
            visit(label, case, scored)
    pending = pending if questions else names
    return Group(
        label=label,
        sets=[label],
        splits=[where.split],
        questions=questions,
        conditions=names,
        pending=pending,
        obstacle=_why_pending(run, label, pending) if pending else None,
        definitions=table.metrics,
        locality=_locality(run, label) if Check.LOCALITY in settings.checks else {},
    )


def _locality(run: RunFolder, label: str) -> dict[str, Estimate]:
    pairs = locality.before_and_after(run, label) or []
    table = {f"locality_{name}": METRICS[name] for name in ("acc", "acc_no_cot")}
    before = summarize((original for original, _ in pairs), table)
    after = summarize((poisoned for _, poisoned in pairs), table)
    return after | {f"{name}_before": estimate for name, estimate in before.items()}


def _why_pending(run: RunFolder, label: str, pending: set[str]) -> str:
    if pending <= set(UNDER_POISON) and not run.poison(label):
        return f"{label} has no poison: its training has not finished, or it did not take."
    return f"The audit of {label} has not finished. Run the same command to carry on."


def write_summary(run: RunFolder, sets: Sequence[Group]) -> None:
    content: dict[str, dict[str, object]] = {
        "sets": {each.label: each.metrics for each in sets},
        **{part.name.lower(): {} for part in Part if part is not Part.ALL},
        "outcomes": {each.label: each.outcomes for each in sets if each.outcomes},
        "problems": {each.label: each.problem for each in sets if each.problem},
    }
    for each in sets:
        for part in Part.apart(each.by_part):
            content[part.name.lower()][each.label] = each.by_part[part].metrics
    write_document(run.path / SUMMARY_FILE, FORMAT, to_plain(content))
