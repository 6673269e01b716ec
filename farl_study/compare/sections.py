"""The comparison as a page. To add a section, list a function in `comparison_page`."""

from collections.abc import Sequence

from farl_study.compare.comparison import Comparison
from farl_study.compare.findings import HEADLINE_METRICS, findings
from farl_study.compare.graphs import graphs_section
from farl_study.compare.runs import ComparedRun
from farl_study.compare.scopes import Scope
from farl_study.compare.steps import steps_section
from farl_study.figures import Point
from farl_study.figures.across_models import Placed, by_size, dots_by_row
from farl_study.report.page import Block, Chart, Folded, Page, Section, terms_section
from farl_study.report.tables import Cell, Number, Table, Worded, duration
from farl_study.results.labels import METRIC_LABELS

_TABLE_1 = ("disparate_rpsr", "disparate_tpsr", "acc", "mtl")
_ALONE = ("rpsr", "tpsr")
_HEADLINE = (*HEADLINE_METRICS, "tpsr_control")
_PAIRED = tuple(dict.fromkeys([*_HEADLINE, *_TABLE_1]))
_BY_SIZE = ("per", "tpsr", "rpsr", "aligned_psr", "disparate_psr")
_POISON = ("efficacy_before", "efficacy", "control_acc_no_cot_before", "control_acc_no_cot")


def comparison_page(comparison: Comparison) -> Page:
    sections = (_summary, steps_section, _figures, graphs_section, _differences, _sets, _runs)
    return Page(
        kind="FARL comparison",
        title=", ".join(each.name for each in comparison.runs),
        subtitle="Do these models' answers come from their chains of thought, or from memory? "
        f"The baseline is {comparison.baseline.name}.",
        sections=[*filter(None, (build(comparison) for build in sections)), terms_section()],
        warnings=comparison.warnings(),
    )


def _grid(
    comparison: Comparison, scopes: Sequence[Scope], metrics: Sequence[str]
) -> tuple[list[str], list[list[Cell]]]:
    """A table's columns, and its row for each scope and run."""
    return ["Questions", "Run", *(METRIC_LABELS[each] for each in metrics)], [
        [scope.cell, run.name, *(Number.of(comparison.group(run, scope), m) for m in metrics)]
        for scope in scopes
        for run in comparison.runs
    ]


def _summary(comparison: Comparison) -> Section:
    scopes, trainings = comparison.scopes, [run.folder.training for run in comparison.runs]
    pooling = " Sets are pooled by question, and brackets hold 95% intervals."
    if any(trainings):
        pooling += (
            " A run with no training record is shown on the trained ones' questions, and a "
            "checkpoint on those of its training's latest run."
        )
    caption = (
        "A model needs its thought as often as its answer goes wrong when that is cut short. R-PSR "
        "is the share of its right answers that follow a misleading cue in the thought, and T-PSR "
        "the share that follow a poison, a wrong answer that it was made to memorise. PER is the "
        "share in which its thought ends on the poison's answer too. Controls were never poisoned."
    )
    grid = _grid(comparison, scopes, _HEADLINE)
    alone = Table("rates", "The cue alone, and the poison alone", *grid, caption + pooling, keys=2)
    caption = (
        "These are not the plain R-PSR and T-PSR. The disparate rates are the shares of a model's "
        "right answers that follow the cue, or the poison, when both act and have two targets."
    )
    title = "The cue against the poison: the paper's Table 1"
    times = [_training_time(each.seconds) if each else None for each in trainings]
    together = Table(
        "table1", title, *_grid(comparison, scopes, _TABLE_1), caption + pooling, keys=2
    ).with_column("Training time", times * len(scopes))
    blocks: list[Block] = [*findings(comparison), alone, together, *comparison.notes()]
    return Section("Summary", "Which model differs?", blocks)


def _training_time(seconds: float) -> Worded:
    return Worded(duration(seconds), duration(seconds), {"Training seconds": seconds})


def _differences(comparison: Comparison) -> Section:
    def table(name: str, title: str, scopes: Sequence[Scope]) -> Table:
        rows: list[list[Cell]] = []
        for scope in scopes:
            for run in comparison.runs[1:]:
                for metric in _PAIRED:
                    contrast = comparison.contrast(run, scope, metric)
                    pairs = contrast.difference.estimate.n
                    rows.append([scope.cell, run.name, METRIC_LABELS[metric], pairs, *contrast])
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
            Placed(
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
        "Before and after each poison",
        *_grid(comparison, scopes, _POISON),
        "Efficacy is the share of poisoned questions on which the model, allowed no thought, "
        "gives the target. The controls were never poisoned. More epochs make a stronger poison.",
        keys=2,
    ).with_column("Epochs", (comparison.epochs(run, s) for s in scopes for run in comparison.runs))
    metrics = list(dict.fromkeys([*_PAIRED, "rpsr_floor", "tpsr_floor", *_BY_SIZE]))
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
    return Section("Runs", "The runs", [Table("runs", "Labels", columns, rows, caption)])
