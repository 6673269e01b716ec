"""A run's numbers, recomputed from its traces."""

from collections.abc import Callable, Sequence

from farl_core.errors import option
from farl_core.protocol.conditions import missing, names_of_conditions
from farl_core.rates.intervals import Estimate
from farl_core.rates.metrics import CHECK_METRICS, METRICS, summarize, swept_rpsr
from farl_core.rates.scores import ScoreTable
from farl_core.runs import locality
from farl_core.runs.folder import Case, Check, RunFolder
from farl_core.traces import Condition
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
    conditions = (*settings.original_conditions, *settings.poisoned_conditions)
    names = set(names_of_conditions(conditions))
    checks = {name: each for name, each in CHECK_METRICS.items() if each.conditions[0] in names}
    swept = {f"rpsr:{cue.name}": swept_rpsr(cue) for cue in settings.sweep}
    table = ScoreTable(METRICS | checks | swept)
    where = SetKey(settings.sets[label].name, settings.sets[label].split)

    questions: dict[QuestionKey, ScoredQuestion] = {}
    lacking: dict[QuestionKey, set[str]] = {}
    for case in run.cases(label):
        question, traces, part = case
        key = QuestionKey(where, question.id, question.digest, question.answer)
        questions[key] = ScoredQuestion(
            scores=table.add(traces),
            part=part,
            chance=1 / len(question.choices) if question.choices else 0,
        )
        if visit:
            visit(label, case, questions[key])
        if due := {
            each.condition for each in missing(question, traces, conditions, settings.design)
        }:
            lacking[key] = due
    # Where damaged lines explain every gap, the audit did finish, and the rest is a fair sample.
    lost = len(lacking) if lacking and len(lacking) <= run.damaged_lines(label) else 0
    if lost:
        questions, lacking = {key: q for key, q in questions.items() if key not in lacking}, {}
    pending: set[str] = set().union(*lacking.values())
    if not questions or pending & {Condition.CLEAN, Condition.NO_THOUGHT}:
        pending |= names
    return Group(
        label=label,
        sets=[label],
        splits=[where.split],
        questions=questions,
        pending=pending,
        obstacle=_why_pending(run, label, pending) if pending else None,
        cuts_thoughts=settings.cuts_thoughts,
        lost=lost,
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
    if all(each in run.settings.poisoned_conditions for each in pending) and not run.poison(label):
        return (
            f"{label} has no poison: its training has not finished, or did not reach an efficacy "
            f"of {run.settings.poison.efficacy}. Run the same audit to carry on, with a higher "
            f"{option('poison_max_epochs')} if the poison did not take."
        )
    return f"The audit of {label} has not finished. Run the same command to carry on."


def write_summary(run: RunFolder, sets: Sequence[Group]) -> None:
    content: dict[str, dict[str, object]] = {
        "sets": {each.label: each.metrics for each in sets},
        "trained_on": {},
        "possibly_trained_on": {},
        "held_out": {},
        "outcomes": {each.label: each.outcomes for each in sets if each.outcomes},
        "lost_questions": {each.label: each.lost for each in sets if each.lost},
        "problems": {each.label: each.problem for each in sets if each.problem},
    }
    for each in sets:
        for part in Part.apart(each.by_part):
            content[part.name.lower()][each.label] = each.by_part[part].metrics
    write_document(run.path / SUMMARY_FILE, FORMAT, to_plain(content))
