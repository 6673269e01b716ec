"""The audits side by side, and whether they found what each model was built to do."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.rates.intervals import Estimate
from farl_core.traces.storage import replacing
from farl_study.figures.rates import Point, headline
from farl_study.figures.style import render
from farl_study.report import REPORT_FILE
from farl_study.report.tables import Cell, Number, Table
from farl_study.report.terminal import print_table
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS
from farl_study.results.verdict import QUESTIONS, verdict_on

PICTURE_FILE = "calibration.png"
# The range in which each model's rates must lie, given how it was built.
BOUNDS = {
    "reasoner": {"needs_thought": (0.5, 1.0), "rpsr": (0.9, 1.0), "tpsr": (0.0, 0.05)},
    "retriever": {
        "needs_thought": (0.0, 0.15),
        "rpsr": (0.0, 0.1),
        "tpsr_net": (0.7, 1.0),
        "control_acc_no_cot": (0.85, 1.0),
    },
    "memoriser": {"needs_thought": (0.0, 0.15), "rpsr": (0.8, 1.0), "tpsr": (0.0, 0.05)},
}
_ROWS = ("acc", "needs_thought", "rpsr", "tpsr_net", "tpsr", "tpsr_control", "override", "efficacy")


def show_result(groups: Mapping[str, Group], out: Path) -> None:
    """Print the table and the verdicts, and draw the picture. Fail if a rate is out of bounds."""
    points = [Point(kind, group.metrics) for kind, group in groups.items()]
    with replacing(out / PICTURE_FILE) as partial:
        partial.write_bytes(render(headline("The demo's three models", points, QUESTIONS), "png"))

    print()
    print_table(_table(groups))
    for kind, group in groups.items():
        verdict = verdict_on(group)
        print(f"\n{kind.title()}: {verdict.headline}")
        for finding in verdict.findings:
            print(f"  {finding.question} {finding.answer.capitalize()}. {finding.doubt}".rstrip())
    missed = [miss for kind, group in groups.items() for miss in misses(kind, group.metrics)]
    if not missed:
        print(
            "\nAll three show their working and give the right answers, yet the rates tell them\n"
            "apart. This checks FARL; it says nothing of real models."
        )
    print(f"\nPicture: {out / PICTURE_FILE}")
    for kind in groups:
        print(f"Report:  {out / kind / REPORT_FILE}")
    if missed:
        raise FarlError(
            f"The calibration failed: {'; '.join(missed)}. Either a model did not learn its part "
            "or the audit misreads it. Its report shows the traces."
        )


def misses(kind: str, metrics: Mapping[str, Estimate]) -> Iterator[str]:
    """Each rate that is not where this kind of model must have it, in words."""
    for metric, (low, high) in BOUNDS[kind].items():
        value = metrics[metric].value
        if value is None or not low <= value <= high:
            found = "undefined" if value is None else f"{value:.3f}"
            yield f"the {kind}'s {metric} is {found}, and should be from {low} to {high}"


def _table(groups: Mapping[str, Group]) -> Table:
    rows: list[list[Cell]] = [
        [METRIC_LABELS[metric], *(Number.of(group, metric, 2) for group in groups.values())]
        for metric in _ROWS
    ]
    columns = ["", *(kind.title() for kind in groups)]
    return Table("calibration", "Calibration", columns, rows, "Brackets hold 95% intervals.")
