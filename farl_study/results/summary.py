"""A run's numbers, recomputed from its traces."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from farl_core.prompting.cues import Cue
from farl_core.protocol.conditions import missing
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.metrics import (
    CHECK_METRICS,
    METRICS,
    Metric,
    Tally,
    summarize,
    swept_rpsr,
    takes_part,
    why_none_eligible,
)
from farl_core.traces import Condition, Outcome
from farl_core.traces.storage import to_plain, write_document
from farl_study.results import locality
from farl_study.results.run_folder import Check, RunFolder

SUMMARY_FILE = "summary.json"
FORMAT = 1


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
    conditions = (*run.settings.original_conditions, *run.settings.poisoned_conditions)
    names = [each.condition if isinstance(each, Cue) else each for each in conditions]
    table = _metrics_of(run, names)
    whole, by_training = Tally(table), defaultdict[bool, Tally](lambda: Tally(table))
    outcomes: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
    pending: set[str] = set()
    for question, traces, trained_on in run.cases(label):
        whole.add(traces)
        if run.training:
            by_training[trained_on].add(traces)
        for condition, trace in traces.items():
            outcomes[condition][trace.outcome] += takes_part(condition, traces)
        due = missing(question, traces, conditions, run.settings.design)
        pending.update(blank.condition for blank in due)
    if not outcomes or pending & {Condition.CLEAN, Condition.NO_THOUGHT}:
        pending.update(names)

    elsewhere = _locality(run, label) if Check.LOCALITY in run.settings.checks else {}

    def estimates(tally: Tally) -> dict[str, Estimate]:
        return {
            name: UNDEFINED if pending & set(table[name].conditions) else estimate
            for name, estimate in tally.estimates().items()
        } | elsewhere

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
        pending=[condition for condition in names if condition in pending],
        problem=_why_pending(run, label, pending) if pending else none_eligible(label, metrics),
    )


def _metrics_of(run: RunFolder, conditions: list[str]) -> dict[str, Metric]:
    checks = {
        name: each for name, each in CHECK_METRICS.items() if each.conditions[0] in conditions
    }
    return METRICS | checks | {f"rpsr:{cue.name}": swept_rpsr(cue) for cue in run.settings.sweep}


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
            "--poison-max-epochs if the poison did not take."
        )
    return f"The audit of {label} has not finished. Run the same command to carry on."


def none_eligible(name: str, metrics: Mapping[str, Estimate]) -> str | None:
    """The cause and the cure, if these questions hold no eligible one."""
    if metrics["eligible"].value != 0:
        return None
    return why_none_eligible(name, metrics)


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
