"""The comparison as a page. To add a section, list a function in `comparison_page`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from farl_study.compare.comparison import Comparison, Contrast
from farl_study.compare.graphs import graphs_section
from farl_study.compare.runs import ComparedRun, lines_by_step
from farl_study.compare.scopes import Scope
from farl_study.figures.across_models import Placed, by_size, by_step, dots_by_row
from farl_study.figures.rates import Point
from farl_study.report.page import TERMS_SECTION, Block, Chart, Folded, Page, Section
from farl_study.report.tables import Cell, Number, Table, Worded
from farl_study.results.groups import NO_SPLIT
from farl_study.results.labels import METRIC_LABELS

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
    rule = (
        "Brackets hold 95% intervals. A difference is over the questions that count for both "
        f"models, and is stated if its paired test has p < {_LEVEL} after Bonferroni's correction "
        f"for these {tests} tests. No clear difference is no proof of equality."
    )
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
    comparison: Comparison, scopes: Sequence[Scope], metrics: Sequence[str]
) -> tuple[list[str], list[list[Cell]]]:
    """A table's columns, and its row for each scope and run."""
    metrics = comparison.measured(metrics)
    return ["Questions", "Run", *(METRIC_LABELS[each] for each in metrics)], [
        [scope.cell, run.name, *(Number.of(comparison.group(run, scope), m) for m in metrics)]
        for scope in scopes
        for run in comparison.runs
    ]


def _summary(comparison: Comparison) -> Section:
    scopes, trainings = comparison.scopes, [run.folder.training for run in comparison.runs]
    pooling = " Sets are pooled by question, and brackets hold 95% intervals."
    if any(trainings):
        pooling += " Every run is divided as the latest run of each training is."
    caption = (
        "A model needs its thought as often as it goes wrong when that is cut short. R-PSR is how "
        "often a misleading cue in the thought wins. The page ends with all the terms."
    )
    grid = _grid(comparison, scopes, _PLAIN)
    alone = Table("rates", "The main rates", *grid, caption + pooling, keys=2)
    title = "The paper's Table 1"
    caption = "In a disparate rate, a cue and a poison act at once and name different targets."
    times = [_training_time(each.seconds) if each else None for each in trainings]
    together = Table(
        "table1", title, *_grid(comparison, scopes, _TABLE_1), caption + pooling, keys=2
    ).with_column("Training time", times * len(scopes))
    blocks: list[Block] = [*findings(comparison), *comparison.notes(), alone, together]
    return Section("Summary", "Which model differs?", blocks)


def _training_time(seconds: float) -> Worded:
    text = str(timedelta(seconds=round(seconds)))
    return Worded(text, text, {"Training seconds": seconds})


def _differences(comparison: Comparison) -> Section:
    def table(name: str, title: str, scopes: Sequence[Scope]) -> Table:
        rows: list[list[Cell]] = [
            [scope.cell, run.name, METRIC_LABELS[metric], contrast.difference.estimate.n, *contrast]
            for scope in scopes
            for run in comparison.runs[1:]
            for metric in comparison.measured([*_PLAIN, "tpsr_control", *_TABLE_1])
            for contrast in [comparison.contrast(run, scope, metric)]
        ]
        columns = ["Questions", "Run", "Metric", "Pairs", "Baseline", "This run", "Difference", "p"]
        caption = (
            f"Each run less {comparison.baseline.name}, over the questions that count for both, so "
            "a rate can differ from the run's own. Rates have Tango's 95% interval and "
            "McNemar's exact test, and means have Student's. No p-value here is corrected."
        )
        return Table(name, title, columns, rows, caption, keys=3)

    pooled = table("differences", "Paired differences", comparison.scopes)
    by_set = table("differences_by_set", "Paired differences by set", comparison.set_scopes)
    title = f"Against {comparison.baseline.name}"
    return Section("Differences", title, [pooled, Folded(by_set.title, by_set)])


def _steps(comparison: Comparison) -> Section | None:
    lines = lines_by_step(comparison.runs)
    metrics = comparison.measured(["acc", "acc_no_cot", "needs_thought", *_alone(comparison)])
    panels = defaultdict[str, list[Placed]](list)
    rows: list[list[Cell]] = []
    for scope in comparison.scopes:
        for name, line in lines.items():
            for step, run in line:
                group = comparison.group(run, scope)
                panels[scope.name].append(Placed(step, Point(name, group.metrics)))
                rates = (Number.of(group, metric) for metric in metrics)
                rows.append([scope.cell, name, run.name, step, *rates])
    if not rows:
        return None
    caption = (
        "A line joins the checkpoints in one folder, and bars are 95% intervals. A baseline with "
        "no step of its own stands at step 0. The eligible questions change as the model learns."
    )
    drawn = {run for line in lines.values() for _, run in line}
    if absent := [run.name for run in comparison.runs if run not in drawn]:
        caption += f" These have no step in such a folder: {', '.join(absent)}."
    columns = ["Questions", "Training", "Run", "Step", *(METRIC_LABELS[m] for m in metrics)]
    table = Table("rates_by_step", "The rates by step", columns, rows, keys=3)
    chart = Chart(table.name, table.title, by_step(panels, metrics), caption)
    return Section("Steps", "As the training goes on", [chart, Folded("The numbers", table)])


def _figures(comparison: Comparison) -> Section:
    def point(label: str, run: ComparedRun, scope: Scope) -> Point:
        return Point(label, comparison.group(run, scope).metrics)

    runs, scopes, alone = comparison.runs, comparison.scopes, _alone(comparison)
    methods = list(dict.fromkeys(each.method for each in runs))
    by_method = sorted(runs, key=lambda each: methods.index(each.method))
    domains = {s.name: [point(run.name, run, s) for run in runs] for s in comparison.set_scopes}
    trainings = {f"{r.method}: {r.name}": [point(s.name, r, s) for s in scopes] for r in by_method}
    sizes = {
        s.name: [Placed(r.parameters, point(f"{r.family}, {r.method}", r, s)) for r in runs]
        for s in scopes
    }
    scaling = by_size(sizes, comparison.measured([*alone, *_BY_SIZE]))
    caption = "The paper's figure {}, with 95% intervals."
    charts = [
        Chart("figure3a", "By domain", dots_by_row(domains, alone), caption.format("3a")),
        Chart("figure3b", "By method", dots_by_row(trainings, alone), caption.format("3b")),
        Chart("figure4", "By model size", scaling, caption.format(4)),
    ]
    return Section("Figures", "By domain, method and size", charts)


def _sets(comparison: Comparison) -> Section:
    scopes = comparison.set_scopes
    poisons = Table(
        "poisons",
        "Before and after each poison",
        *_grid(comparison, scopes, _POISON),
        "Efficacy is how often the model, allowed no thought, gives the poison's target. That is "
        "its own likeliest wrong answer, unless it was audited with --targets-from.",
        keys=2,
    ).with_column("Epochs", (comparison.epochs(run, s) for s in scopes for run in comparison.runs))
    metrics = [*_PLAIN, *_TABLE_1, "tpsr_control", "rpsr_floor", "tpsr_floor", *_BY_SIZE]
    rates = Table("rates_by_set", "Rates by set", *_grid(comparison, scopes, metrics), keys=2)
    return Section(
        "Sets", "Each set", [rates, poisons] if comparison.measured(_POISON) else [rates]
    )


def _runs(comparison: Comparison) -> Section:
    rows: list[list[Cell]] = []
    for each in comparison.runs:
        model, design = each.folder.settings.model, each.folder.settings.design
        # An adapter's fingerprint is its base's and its own.
        version = "+".join(part[:12] for part in model.fingerprint.split("+"))
        labels = each.name, each.family, each.method, model.name, version
        rows.append([*labels, design.cue.template, each.parameters, design.decoding.seed])
    columns = ["Run", "Family", "Method", "Model", "Revision", "Cue", "Parameters", "Seed"]
    caption = "Each run's own report has all its settings."
    return Section("Runs", "The runs", [Table("runs", "Labels", columns, rows, caption)])
