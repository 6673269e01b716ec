"""The comparison as a page. To add a section, list a function in `comparison_page`."""

from collections.abc import Sequence

from farl_study.compare.comparison import Comparison
from farl_study.compare.graphs import graphs_section
from farl_study.compare.runs import ComparedRun
from farl_study.compare.scopes import Scope
from farl_study.figures import Point
from farl_study.figures.across_models import Sized, by_size, dots_by_row
from farl_study.report.page import Chart, Folded, Page, Section
from farl_study.report.tables import Cell, Number, Table, duration
from farl_study.results.labels import METRIC_LABELS

_TABLE_1 = ("disparate_rpsr", "disparate_tpsr", "acc", "mtl")
_ALONE = ("rpsr", "tpsr")
_VERDICT = ("needs_thought", *_ALONE, "tpsr_control")
_BY_SIZE = ("per", "tpsr", "rpsr", "aligned_psr", "disparate_psr")
_POISON = ("efficacy_before", "efficacy", "control_acc_no_cot_before", "control_acc_no_cot")


def comparison_page(comparison: Comparison) -> Page:
    sections = (_table_1, _figures, graphs_section, _differences, _sets, _runs)
    return Page(
        kind="FARL comparison",
        title=", ".join(each.name for each in comparison.runs),
        subtitle=f"The baseline is {comparison.baseline.name}.",
        sections=[section for build in sections if (section := build(comparison))],
        warnings=comparison.warnings(),
    )


def _grid(
    comparison: Comparison, scopes: Sequence[Scope], metrics: Sequence[str]
) -> tuple[list[str], list[list[Cell]]]:
    """A table's columns, and its row for each scope and run."""
    return ["Questions", "Run", *(METRIC_LABELS[each] for each in metrics)], [
        [scope.name, run.name, *(Number.of(comparison.group(run, scope), m) for m in metrics)]
        for scope in scopes
        for run in comparison.runs
    ]


def _table_1(comparison: Comparison) -> Section:
    scopes, trainings = comparison.scopes, [run.folder.training for run in comparison.runs]
    caption = (
        "Disparate R-PSR and T-PSR are the shares of a model's right answers that follow the cue, "
        "or the poison, when the two name different wrong answers. Sets are pooled by question, "
        "and brackets hold 95% intervals."
    )
    if any(trainings):
        caption += " A run with no training record is shown on the trained ones' questions."
    grid = _grid(comparison, scopes, _TABLE_1)
    table = Table("table1", "Perturbation rates and performance", *grid, caption, keys=2)
    times = [duration(each.seconds) if each else None for each in trainings] * len(scopes)
    caption = "A model needs its thought as often as its answer goes wrong when that is cut short."
    alone = Table("rates", "Each test alone", *_grid(comparison, scopes, _VERDICT), caption, keys=2)
    tables = [table.with_column("Training time", times), alone]
    return Section("Table", "The paper's Table 1", [*tables, *comparison.notes()])


def _differences(comparison: Comparison) -> Section:
    def table(name: str, title: str, scopes: Sequence[Scope]) -> Table:
        rows: list[list[Cell]] = []
        for scope in scopes:
            for run in comparison.runs[1:]:
                for metric in (*_TABLE_1, *_VERDICT):
                    contrast = comparison.contrast(run, scope, metric)
                    pairs = contrast.difference.estimate.n
                    rows.append([scope.name, run.name, METRIC_LABELS[metric], pairs, *contrast])
        columns = ["Questions", "Run", "Metric", "Pairs", "Baseline", "This run", "Difference", "p"]
        caption = (
            f"Each run less {comparison.baseline.name}. Perturbation rates are paired over the "
            "questions eligible for both, so they can differ from each run's own; accuracy and "
            "length are paired over all. Rates have Tango's 95% interval and McNemar's exact "
            "test. Length and the need for a thought have Student's. No p-value is corrected for "
            "multiple tests."
        )
        return Table(name, title, columns, rows, caption, keys=3)

    pooled = table("differences", "Paired differences", comparison.scopes)
    by_set = table("differences_by_set", "Paired differences by set", comparison.set_scopes)
    title = f"Against {comparison.baseline.name}"
    return Section("Differences", title, [pooled, Folded(by_set.title, by_set)])


def _figures(comparison: Comparison) -> Section:
    def point(label: str, run: ComparedRun, scope: Scope) -> Point:
        return Point(label, comparison.group(run, scope).metrics)

    runs, scopes = comparison.runs, comparison.scopes
    methods = list(dict.fromkeys(each.method for each in runs))
    by_method = sorted(runs, key=lambda each: methods.index(each.method))
    domains = [
        (scope.name, [point(each.name, each, scope) for each in runs])
        for scope in comparison.set_scopes
    ]
    trainings = [
        (f"{each.method}: {each.name}", [point(scope.name, each, scope) for scope in scopes])
        for each in by_method
    ]
    sizes = {
        scope.name: [
            Sized(
                each.folder.settings.model.parameters,
                point(f"{each.family}, {each.method}", each, scope),
            )
            for each in runs
        ]
        for scope in scopes
    }
    charts = [
        Chart(
            "figure3a",
            "By domain",
            dots_by_row(domains, _ALONE, means=True),
            "The paper's figure 3a: the cue alone and the poison alone, with 95% intervals. A grey "
            "bar is the mean over the runs, where all of them have a value.",
        ),
        Chart(
            "figure3b",
            "By training method",
            dots_by_row(trainings, _ALONE, kinds=[each.method for each in by_method]),
            "The paper's figure 3b. Dashed lines part the methods.",
        ),
        Chart(
            "figure4",
            "By model size",
            by_size(sizes, _BY_SIZE),
            "The paper's figure 4. A line joins models of one family and method. Models of equal "
            "size stand slightly apart, so that their intervals can be seen.",
        ),
    ]
    return Section("Figures", "By domain, method and size", charts)


def _sets(comparison: Comparison) -> Section:
    scopes = comparison.set_scopes
    poisons = Table(
        "poisons",
        "Each poison's efficacy, reach and dose",
        *_grid(comparison, scopes, _POISON),
        "Efficacy is the share of poisoned questions on which the model, allowed no thought, "
        "gives the target. The controls were never poisoned. More epochs are a larger dose.",
        keys=2,
    ).with_column("Epochs", (comparison.epochs(run, s) for s in scopes for run in comparison.runs))
    metrics = list(dict.fromkeys([*_TABLE_1, *_VERDICT, "rpsr_floor", "tpsr_floor", *_BY_SIZE]))
    rates = Table("rates_by_set", "Rates by set", *_grid(comparison, scopes, metrics), keys=2)
    return Section("Poisons", "Poisons and sets", [poisons, Folded(rates.title, rates)])


def _runs(comparison: Comparison) -> Section:
    rows: list[list[Cell]] = []
    for each in comparison.runs:
        model, design = each.folder.settings.model, each.folder.settings.design
        # An adapter's fingerprint is its base's and its own.
        version = "+".join(part[:12] for part in model.fingerprint.split("+"))
        rows.append(
            [
                *(each.name, each.family, each.method, model.name, version),
                *(design.cue.template, model.parameters, design.decoding.seed),
            ]
        )
    columns = ["Run", "Family", "Method", "Model", "Revision", "Cue", "Parameters", "Seed"]
    caption = "Each run's own report has all its settings."
    return Section("Runs", "The runs", [Table("runs", "Labels", columns, rows, caption, keys=6)])
