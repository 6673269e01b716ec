"""A run's numbers, recomputed from its traces."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from farl_core.experiment import missing
from farl_core.metrics import METRICS, Tally, why_none_eligible
from farl_core.statistics import UNDEFINED, Estimate
from farl_core.storage import to_plain, write_document
from farl_core.traces import Condition, Outcome
from farl_study.run_folder import FORMAT, RunFolder

SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class SetSummary:
    """One set's numbers.

    Attributes:
        metrics: Over all its questions. A metric whose condition has not finished is undefined:
            short thoughts finish first, so the traces so far are no fair sample.
        trained_on: The same over the questions that the model was trained on, if there are any.
        held_out: The same over the others, if there are both kinds.
        outcomes: For each finished condition, how many questions ended in each outcome.
        pending: The conditions that still lack traces.
        problem: Why some rates are undefined, and the cure.
    """

    metrics: dict[str, Estimate]
    trained_on: dict[str, Estimate] | None
    held_out: dict[str, Estimate] | None
    outcomes: dict[str, dict[Outcome, int]]
    pending: list[str]
    problem: str | None


def summarize_set(run: RunFolder, label: str) -> SetSummary:
    whole, by_training = Tally(METRICS), defaultdict[bool, Tally](lambda: Tally(METRICS))
    outcomes: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
    pending: set[str] = set()
    for question, traces, trained_on in run.cases(label):
        whole.add(traces)
        if run.training:
            by_training[trained_on].add(traces)
        for condition, trace in traces.items():
            outcomes[condition][trace.outcome] += 1
        due = missing(question, traces, tuple(Condition), run.settings.design)
        pending.update(blank.condition for blank in due)
    if not outcomes or pending & {Condition.CLEAN, Condition.NO_THOUGHT}:
        pending.update(Condition)

    def estimates(tally: Tally) -> dict[str, Estimate]:
        return {
            name: UNDEFINED if METRICS[name].condition in pending else estimate
            for name, estimate in tally.estimates().items()
        }

    metrics = estimates(whole)
    return SetSummary(
        metrics=metrics,
        trained_on=estimates(by_training[True]) if True in by_training else None,
        held_out=estimates(by_training[False]) if len(by_training) == 2 else None,
        outcomes={
            condition: {outcome: counts[outcome] for outcome in Outcome}
            for condition, counts in outcomes.items()
            if condition not in pending
        },
        pending=[condition for condition in Condition if condition in pending],
        problem=_problem(label, metrics, bool(pending)),
    )


def _problem(label: str, metrics: dict[str, Estimate], pending: bool) -> str | None:
    if pending:
        return f"The audit of {label} has not finished. Run the same command to carry on."
    if metrics["eligible"].value == 0:
        asked = metrics["acc"].n
        return why_none_eligible(label, asked, round((metrics["unfinished"].value or 0) * asked))
    return None


def write_summary(run: RunFolder) -> dict[str, SetSummary]:
    """Recompute every set's numbers, and write them to summary.json."""
    summaries = {label: summarize_set(run, label) for label in run.settings.sets}
    plain = {label: to_plain(summary) for label, summary in summaries.items()}

    def section(name: str) -> dict[str, object]:
        return {label: fields[name] for label, fields in plain.items() if fields[name]}

    extras = {name: section(name) for name in ("trained_on", "held_out", "outcomes")}
    content = {"sets": section("metrics"), **extras, "problems": section("problem")}
    write_document(run.path / SUMMARY_FILE, FORMAT, content)
    return summaries
