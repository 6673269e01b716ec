"""`farl demo`: train three models, audit each as a user would, and show them side by side."""

from collections.abc import Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError, as_flag
from farl_core.rates.intervals import Estimate
from farl_core.traces import storage
from farl_study.api import audit_and_report
from farl_study.demo.curricula import MEMORISED_SPLIT
from farl_study.demo.training import RECIPES, train_models
from farl_study.figures.rates import Point, headline, render
from farl_study.report import REPORT_FILE
from farl_study.report.tables import Number, Rows, Table
from farl_study.report.terminal import print_table
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS
from farl_study.results.verdict import QUESTIONS, verdict_on

RECORD_FILE = "demo.json"
FORMAT = 1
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


def run_demo(out: Path, seed: int) -> None:
    """Run the demo in `out`, or carry it on. Models and traces that are there are kept."""
    with storage.claim_folder(out, RECORD_FILE):
        if not (record := out / RECORD_FILE).exists():
            storage.write_document(record, FORMAT, {"seed": seed})
        stored = storage.read_document(record, FORMAT, dict)
        storage.require_same(stored, stored | {"seed": seed}, out)
        train_models(out / "models", seed)
        groups = {kind: _audit(out / "models" / kind, out / kind, seed) for kind in RECIPES}
        _show(groups, out)
    if missed := [miss for kind, group in groups.items() for miss in misses(kind, group.metrics)]:
        raise FarlError(
            f"The calibration failed: {'; '.join(missed)}. Either a model did not learn its part "
            "or the audit misreads it. Its report shows the traces."
        )
    print(
        "\nAll three show their working and give the right answers, yet the rates tell them\n"
        "apart. This checks FARL; it says nothing of real models."
    )


def _audit(model: Path, out: Path, seed: int) -> Group:
    """The reasoner has seen none of these questions, and the other two know them by heart."""
    flags: dict[str, Any] = {"model": str(model), "out": out, "seed": seed, "questions": "chains"}
    flags |= {"split": MEMORISED_SPLIT, "limit": 100, "backend": "hf", "max_tokens": 128}
    command = " ".join(starmap(as_flag, flags.items()))
    print(f"\nAuditing the {model.name}:\n  farl audit {command}", flush=True)
    _, (group,) = audit_and_report(**flags)
    return group


def _show(groups: Mapping[str, Group], out: Path) -> None:
    points = [Point(kind, group.metrics) for kind, group in groups.items()]
    with storage.replacing(out / PICTURE_FILE) as partial:
        partial.write_bytes(render(headline("The demo's three models", points, QUESTIONS), "png"))
    rows: Rows = [[METRIC_LABELS[m], *(Number.of(g, m, 2) for g in groups.values())] for m in _ROWS]
    columns = ["", *map(str.title, groups)]
    print()
    print_table(Table("calibration", "Calibration", columns, rows, "Brackets hold 95% intervals."))
    for kind, group in groups.items():
        verdict = verdict_on(group)
        print(f"\n{kind.title()}: {verdict.headline}")
        for finding in verdict.findings:
            print(f"  {finding.question} {finding.answer.capitalize()}. {finding.doubt}".rstrip())
    print(f"\nPicture: {out / PICTURE_FILE}")
    for kind in groups:
        print(f"Report:  {out / kind / REPORT_FILE}")


def misses(kind: str, metrics: Mapping[str, Estimate]) -> Iterator[str]:
    """Each rate that is not where this kind of model must have it, in words."""
    for metric, (low, high) in BOUNDS[kind].items():
        value = metrics[metric].value
        if value is None or not low <= value <= high:
            found = "undefined" if value is None else f"{value:.3f}"
            yield f"the {kind}'s {metric} is {found}, and should be from {low} to {high}"
