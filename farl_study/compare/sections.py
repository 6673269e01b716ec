"""`farl compare`: several audits as one page. To add a section, list it in `comparison_page`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from pathlib import Path

from farl_core.rates.scores import mean_difference
from farl_study.compare.comparison import Comparison, Contrast, Scope
from farl_study.compare.runs import ComparedRun, lines_by_step
from farl_study.figures.mechanism import GRAPH_MEASURES, graph_distributions
from farl_study.figures.rates import Point, by_size, dots_by_row, line_grid
from farl_study.report import write_outputs
from farl_study.report.mechanism import graph_mean
from farl_study.report.page import TERMS_SECTION, Block, Chart, Folded, Page, Section, chart
from farl_study.report.tables import Cell, Number, Rows, Table, Worded, table
from farl_study.results import mechanism as stored
from farl_study.results.groups import NO_SPLIT, SetKey
from farl_study.results.labels import METRIC_LABELS, say

_LEVEL = 0.05
_PLAIN = ("acc", "needs_thought", "rpsr", "tpsr_net", "tpsr", "per", "override")
_TABLE_1 = ("disparate_rpsr", "disparate_tpsr", "acc", "mtl")
_BY_SIZE = ("per", "aligned_psr", "disparate_psr")
_POISON = ("efficacy_before", "efficacy", "control_acc_no_cot_before", "control_acc_no_cot")
_IN_A_SENTENCE = METRIC_LABELS | {"acc": "accuracy", "needs_thought": "need for its thought"}
PAGE_FILE = "comparison.html"


def comparison_page(comparison: Comparison) -> Page:
    sections = (_summary, _steps, _figures, _graphs, _differences, _sets, _runs)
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
        size = run.folder.settings.model.parameters
        return Point(label, comparison.group(run, scope).metrics, size)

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
        rows.append([*labels, design.cue.template, model.parameters, design.decoding.seed])
    columns = ["Run", "Family", "Method", "Model", "Revision", "Cue", "Parameters", "Seed"]
    return Section("Runs", "The runs", [table("comparison.runs", columns, rows)])


def write_comparison(
    runs: Sequence[ComparedRun], out: Path, *, allow_different_settings: bool = False
) -> Page:
    """Compare the runs, with the first as the baseline, and write every format into `out`."""
    page = comparison_page(Comparison(runs, allow_different_settings))
    texts = {PAGE_FILE: "".join(page.html()), "comparison.md": page.markdown()}
    write_outputs(out, {name: text.encode() for name, text in texts.items()} | page.exports())
    return page


def _graphs(comparison: Comparison) -> Section | None:
    """Figure 7. Graphs are built anew, on the questions that the runs share."""
    sets: dict[SetKey, dict[str, tuple[stored.GraphResult, stored.AnalysisFolder]]] = {}
    for run in comparison.runs:
        for label, info in run.folder.settings.sets.items():
            if result := stored.read_result(run.folder, label, stored.GraphResult):
                saved = result, stored.AnalysisFolder(run.folder, label, result.VECTORS)
                sets.setdefault(SetKey(info.name, info.split), {})[run.name] = saved
    blocks: list[Block] = []
    rows: Rows = []
    for where, runs in sets.items():
        if absent := [each.name for each in comparison.runs if each.name not in runs]:
            blocks.append(f"{where.name}: run farl graph on {', '.join(absent)} to include it.")
        if len(runs) < 2:
            continue
        try:
            measures, together = _measure_jointly(runs)
        except stored.Unmeasurable as problem:
            blocks.append(f"No figure for {where.name}. {problem}")
            continue
        first, _ = next(iter(runs.values()))
        for scope in (each for each in comparison.set_scopes if where in each.sets):
            keys = [(key.id, key.digest) for key in scope.questions]
            if (
                len(shared := [measures[key] for key in keys if key in measures])
                < stored.FEWEST_GRAPHS
            ):
                blocks.append(f"No figure for {scope.name}: {len(shared)} of them have graphs.")
                continue
            by_run = dict(zip(runs, zip(*shared, strict=True), strict=True))
            number = str(1 + sum(isinstance(block, Chart) for block in blocks))
            about = {"where": scope.name, "n": len(shared), "result": first, "together": together}
            blocks.append(chart("figure7", graph_distributions(by_run), number, **about))
            rows += _graph_rows(scope.cell, by_run, together)
    if rows:
        columns = ["Questions", "Measure", "Run", "Mean", "Difference", "p"]
        blocks.append(table("comparison.graphs", columns, rows, keys=3))
    return Section("Graphs", "The shape of the thoughts", blocks) if blocks else None


def _measure_jointly(
    runs: Mapping[str, tuple[stored.GraphResult, stored.AnalysisFolder]],
) -> tuple[dict[tuple[str, str], list[stored.GraphMeasures]], bool]:
    """Each run's measures, by question id and digest, and whether the runs share their nodes."""
    # scikit-learn is slow to import, and most comparisons have no graphs.
    from farl_study.results.reasoning_graphs import load_vectors, measure_graphs

    results, folders = zip(*runs.values(), strict=True)
    places = [{(t.question_id, t.digest): t.row for t in result.thoughts} for result in results]
    shared = [key for key in places[0] if all(key in rows for rows in places)]
    if len(shared) < stored.FEWEST_GRAPHS:
        raise stored.Unmeasurable(
            f"The runs' graphs share {len(shared)} questions, and need {stored.FEWEST_GRAPHS}. "
            "Run farl graph with a higher --limit and --replace."
        )
    thoughts = [
        [load_vectors(folder, rows[key]) for key in shared]
        for folder, rows in zip(folders, places, strict=True)
    ]
    together = all(folder.settings() == folders[0].settings() for folder in folders)
    groups, first = [list(chain(*thoughts))] if together else thoughts, results[0]
    measured = [m for group in groups for m in measure_graphs(group, first.nodes, first.seed)[0]]
    return {key: measured[at :: len(shared)] for at, key in enumerate(shared)}, together


def _graph_rows(
    scope: Worded, by_run: Mapping[str, Sequence[stored.GraphMeasures]], together: bool
) -> Iterator[list[Cell]]:
    (first, baseline), *others = by_run.items()
    for measure, title in GRAPH_MEASURES.items():
        yield [scope, title, first, graph_mean(baseline, measure), None, None]
        for name, graphs in others:
            both = zip(baseline, graphs, strict=True)
            values = [(getattr(a, measure), getattr(b, measure)) for a, b in both]
            test = mean_difference([b - a for a, b in values if None not in (a, b)])
            estimate, p = test.estimate, test.p
            if not together and measure != "steps":
                # Other clusters shift all of a run's graphs at once, which pairing cannot see.
                estimate, p = replace(estimate, low=None, high=None), None
            difference = Number(estimate, "No pair of graphs has three nodes.", 2, signed=True)
            yield [scope, title, name, graph_mean(graphs, measure), difference, p]
