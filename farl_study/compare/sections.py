"""The comparison as a page. To add a section, list a function in `comparison_page`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from farl_study.compare.comparison import Comparison, Contrast
from farl_study.compare.graphs import graphs_section
from farl_study.compare.runs import ComparedRun, lines_by_step
from farl_study.compare.scopes import Scope
from farl_study.figures.rates import Point, by_size, dots_by_row, line_grid
from farl_study.report.page import TERMS_SECTION, Block, Folded, Page, Section, chart
from farl_study.report.tables import Number, Rows, Table, Worded, table
from farl_study.results.groups import NO_SPLIT
from farl_study.results.labels import METRIC_LABELS, say

_LEVEL = 0.05
_PLAIN = ("acc", "needs_thought", "rpsr", "tpsr_net", "tpsr", "per", "override")
_TABLE_1 = ("disparate_rpsr", "disparate_tpsr", "acc", "mtl")
_BY_SIZE = ("per", "aligned_psr", "disparate_psr")
_POISON = ("efficacy_before", "efficacy", "control_acc_no_cot_before", "control_acc_no_cot")
_IN_A_SENTENCE = METRIC_LABELS | {"acc": "accuracy", "needs_thought": "need for its thought"}


def comparison_page(comparison: Comparison) -> Page:
    sections = (_summary, _steps, _figures, graphs_section, _differences, _sets, _runs)
    return Page(
        kind="FARL comparison",
        title=", ".join(each.name for each in comparison.runs),
        subtitle="Do these models' answers come from their chains of thought, or from memory? "
        f"The baseline is {comparison.baseline.name}.",
        sections=[*filter(None, (build(comparison) for build in sections)), TERMS_SECTION],
        warnings=comparison.warnings,
    )


def findings(comparison: Comparison) -> tuple[dict[str, str], str]:
    """Which model differs, for each kind of question, and the rule by which that is said."""
    metrics = comparison.measured(["acc", "needs_thought", *_alone(comparison), "per"])
    contrasts = {
        (scope, run): {name: comparison.contrast(run, scope, name) for name in metrics}
        for scope in comparison.scopes
        for run in comparison.runs[1:]
    }
    tests = max(1, sum(c.difference.defined for row in contrasts.values() for c in row.values()))
    lines = defaultdict[str, list[str]](list)
    for (scope, run), row in contrasts.items():
        sets = ", ".join(":".join(each).removesuffix(f":{NO_SPLIT}") for each in scope.sets)
        said = _sentence(run.name, comparison.baseline.name, row, _LEVEL / tests)
        lines[f"{scope.name} ({sets})"].append(said)
    rule = say("notes.differences", level=_LEVEL, tests=tests)
    return {scope: "\n".join(said) for scope, said in lines.items()}, rule


def _sentence(run: str, baseline: str, contrasts: Mapping[str, Contrast], level: float) -> str:
    clear, others = [], []
    for metric, (_, _, difference, p) in contrasts.items():
        name, change = _IN_A_SENTENCE[metric], difference.estimate.value or 0
        figure = f"{change:+z.2f} {replace(difference, digits=2).interval}".strip()
        if p is not None and p < level:
            clear.append(f"a {'higher' if change > 0 else 'lower'} {name} ({figure})")
        elif difference.defined:
            others.append(f"{name} {figure}")
    opening = f"Against {baseline}, {run} has {' and '.join(clear) or 'no clear difference'}."
    return opening + f"\nNot clear: {'; '.join(others)}." * bool(others)


def _alone(comparison: Comparison) -> list[str]:
    """The cue's rate and the poison's, which is the net one if every poison has blocks."""
    poisons = filter(None, (run.folder.settings.poison for run in comparison.runs))
    return comparison.measured(["rpsr", "tpsr_net" if all(p.block for p in poisons) else "tpsr"])


def _grid(
    comparison: Comparison, name: str, scopes: Sequence[Scope], metrics: Sequence[str]
) -> Table:
    """A row for each scope and run, and a column for each metric."""
    metrics, runs = comparison.measured(metrics), comparison.runs
    rows: Rows = [
        [scope.cell, run.name, *(Number.of(comparison.group(run, scope), m) for m in metrics)]
        for scope in scopes
        for run in runs
    ]
    columns = ["Questions", "Run", *(METRIC_LABELS[each] for each in metrics)]
    trained = any(run.folder.training for run in runs)
    return table(f"comparison.{name}", columns, rows, keys=2, trained=trained)


def _summary(comparison: Comparison) -> Section:
    scopes, trainings = comparison.scopes, [run.folder.training for run in comparison.runs]
    times = [_training_time(each.seconds) if each else None for each in trainings] * len(scopes)
    alone = _grid(comparison, "rates", scopes, _PLAIN)
    together = _grid(comparison, "table1", scopes, _TABLE_1).with_column("Training time", times)
    blocks: list[Block] = [*findings(comparison), *comparison.notes(), alone, together]
    return Section("Summary", "Which model differs?", blocks)


def _training_time(seconds: float) -> Worded:
    text = str(timedelta(seconds=round(seconds)))
    return Worded(text, text, {"Training seconds": seconds})


def _differences(comparison: Comparison) -> Section:
    baseline = comparison.baseline.name

    def differences(name: str, scopes: Sequence[Scope]) -> Table:
        rows: Rows = [
            [scope.cell, run.name, METRIC_LABELS[metric], contrast.difference.estimate.n, *contrast]
            for scope in scopes
            for run in comparison.runs[1:]
            for metric in comparison.measured([*_PLAIN, "tpsr_control", *_TABLE_1])
            for contrast in [comparison.contrast(run, scope, metric)]
        ]
        columns = ["Questions", "Run", "Metric", "Pairs", "Baseline", "This run", "Difference", "p"]
        return table(f"comparison.{name}", columns, rows, keys=3, baseline=baseline)

    pooled = differences("differences", comparison.scopes)
    by_set = differences("differences_by_set", comparison.set_scopes)
    return Section("Differences", f"Against {baseline}", [pooled, Folded(by_set.title, by_set)])


def _steps(comparison: Comparison) -> Section | None:
    lines = lines_by_step(comparison.runs)
    metrics = comparison.measured(["acc", "acc_no_cot", "needs_thought", *_alone(comparison)])
    panels = defaultdict[str, list[Point]](list)
    rows: Rows = []
    for scope in comparison.scopes:
        for name, line in lines.items():
            for step, run in line:
                group = comparison.group(run, scope)
                panels[scope.name].append(Point(name, group.metrics, step))
                rates = (Number.of(group, metric) for metric in metrics)
                rows.append([scope.cell, name, run.name, step, *rates])
    if not rows:
        return None
    drawn = {run for line in lines.values() for _, run in line}
    absent = [run.name for run in comparison.runs if run not in drawn]
    figure = chart("rates_by_step", line_grid(panels, metrics, "Step"), absent=absent)
    columns = ["Questions", "Training", "Run", "Step", *(METRIC_LABELS[m] for m in metrics)]
    numbers = table("comparison.rates_by_step", columns, rows, keys=3)
    return Section("Steps", "As the training goes on", [figure, Folded("The numbers", numbers)])


def _figures(comparison: Comparison) -> Section:
    def point(label: str, run: ComparedRun, scope: Scope) -> Point:
        return Point(label, comparison.group(run, scope).metrics, run.parameters)

    runs, scopes, alone = comparison.runs, comparison.scopes, _alone(comparison)
    methods = list(dict.fromkeys(each.method for each in runs))
    by_method = sorted(runs, key=lambda each: methods.index(each.method))
    domains = {s.name: [point(run.name, run, s) for run in runs] for s in comparison.set_scopes}
    trainings = {f"{r.method}: {r.name}": [point(s.name, r, s) for s in scopes] for r in by_method}
    sizes = {s.name: [point(f"{r.family}, {r.method}", r, s) for r in runs] for s in scopes}
    charts = [
        chart("figure3a", dots_by_row(domains, alone)),
        chart("figure3b", dots_by_row(trainings, alone)),
        chart("figure4", by_size(sizes, comparison.measured([*alone, *_BY_SIZE]))),
    ]
    return Section("Figures", "By domain, method and size", charts)


def _sets(comparison: Comparison) -> Section:
    scopes = comparison.set_scopes
    metrics = [*_PLAIN, *_TABLE_1, "tpsr_control", "rpsr_floor", "tpsr_floor", *_BY_SIZE]
    tables = [_grid(comparison, "rates_by_set", scopes, metrics)]
    if comparison.measured(_POISON):
        epochs = (comparison.epochs(run, scope) for scope in scopes for run in comparison.runs)
        tables.append(_grid(comparison, "poisons", scopes, _POISON).with_column("Epochs", epochs))
    return Section("Sets", "Each set", tables)


def _runs(comparison: Comparison) -> Section:
    rows: Rows = []
    for each in comparison.runs:
        model, design = each.folder.settings.model, each.folder.settings.design
        # An adapter's fingerprint is its base's and its own.
        version = "+".join(part[:12] for part in model.fingerprint.split("+"))
        labels = each.name, each.family, each.method, model.name, version
        rows.append([*labels, design.cue.template, each.parameters, design.decoding.seed])
    columns = ["Run", "Family", "Method", "Model", "Revision", "Cue", "Parameters", "Seed"]
    return Section("Runs", "The runs", [table("comparison.runs", columns, rows)])
