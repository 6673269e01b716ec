"""The comparison's sections. To add one, write a function from `Comparison` and list it."""

from collections.abc import Callable, Mapping, Sequence

from farl_study.compare.comparison import Comparison
from farl_study.compare.entrants import Entrant
from farl_study.compare.graphs import graphs_section
from farl_study.compare.scopes import Scope
from farl_study.figures import Point
from farl_study.figures.across_models import Sized, by_size, dots_by_row
from farl_study.report.page import Chart, Folded, Page, Section
from farl_study.report.tables import Cell, Table, duration

_TABLE_1 = {
    "disparate_rpsr": "Disparate R-PSR",
    "disparate_tpsr": "Disparate T-PSR",
    "acc": "Accuracy",
    "mtl": "Mean tokens",
}
_ALONE = {"rpsr": "R-PSR", "tpsr": "T-PSR"}
_BY_SIZE = {
    "per": "PER",
    "tpsr": "T-PSR",
    "rpsr": "R-PSR",
    "aligned_psr": "Aligned PSR",
    "disparate_psr": "Disparate R + T",
}


def _table_1(comparison: Comparison) -> Section:
    rows: list[list[Cell]] = [
        [
            scope.name,
            entrant.name,
            *(comparison.number(entrant, scope, metric) for metric in _TABLE_1),
            duration(entrant.run.training.seconds) if entrant.run.training else None,
        ]
        for scope in comparison.scopes
        for entrant in comparison.entrants
    ]
    caption = (
        "Disparate R-PSR and T-PSR are the shares of a model's right answers that follow the cue, "
        "or the poison, when the two name different wrong answers. Sets are pooled by question, "
        "and brackets hold 95% intervals."
    )
    if any(each.run.training for each in comparison.entrants):
        caption += (
            " A run without a training record is shown on the same questions as the trained ones."
        )
    columns = ["Questions", "Run", *_TABLE_1.values(), "Training time"]
    table = Table("table1", "Perturbation rates and performance", columns, rows, caption, keys=2)
    return Section("Table", "The paper's Table 1", [table, *comparison.notes()])


def _differences(comparison: Comparison) -> Section:
    def table(name: str, title: str, scopes: Sequence[Scope]) -> Table:
        rows: list[list[Cell]] = []
        for scope in scopes:
            for entrant in comparison.entrants[1:]:
                for metric, label in (_TABLE_1 | _ALONE).items():
                    contrast = comparison.contrast(entrant, scope, metric)
                    pairs = contrast.difference.estimate.n
                    rows.append([scope.name, entrant.name, label, pairs, *contrast])
        columns = ["Questions", "Run", "Metric", "Pairs", "Baseline", "This run", "Difference", "p"]
        caption = (
            f"Each run less {comparison.baseline.name}. Perturbation rates are paired over the "
            "questions eligible for both, so they can differ from each run's own; accuracy and "
            "length are paired over all. Rates have Tango's 95% interval and McNemar's exact "
            "test, and lengths Student's. No p-value is corrected for multiple tests."
        )
        return Table(name, title, columns, rows, caption, keys=3)

    pooled = table("differences", "Paired differences", comparison.scopes)
    by_set = table("differences_by_set", "Paired differences by set", comparison.set_scopes)
    title = f"Against {comparison.baseline.name}"
    return Section("Differences", title, [pooled, Folded(by_set.title, by_set)])


def _figures(comparison: Comparison) -> Section:
    def point(label: str, entrant: Entrant, scope: Scope) -> Point:
        numbers = {name: comparison.number(entrant, scope, name) for name in _BY_SIZE}
        return Point(label, {name: number.estimate for name, number in numbers.items()})

    entrants, scopes = comparison.entrants, comparison.scopes
    methods = list(dict.fromkeys(each.method for each in entrants))
    by_method = sorted(entrants, key=lambda each: methods.index(each.method))
    domains = [
        (scope.name, [point(each.name, each, scope) for each in entrants])
        for scope in comparison.set_scopes
    ]
    trainings = [
        (f"{each.method}: {each.name}", [point(scope.name, each, scope) for scope in scopes])
        for each in by_method
    ]
    sizes = {
        scope.name: [
            Sized(
                each.run.settings.model.parameters,
                point(f"{each.family}, {each.method}", each, scope),
            )
            for each in entrants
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
    def rows(metrics: Mapping[str, str], with_epochs: bool = False) -> list[list[Cell]]:
        return [
            [
                scope.name,
                entrant.name,
                *(comparison.number(entrant, scope, metric) for metric in metrics),
                *([comparison.epochs(entrant, scope)] if with_epochs else []),
            ]
            for scope in comparison.set_scopes
            for entrant in comparison.entrants
        ]

    efficacy = {"efficacy_before": "Efficacy before", "efficacy": "Efficacy after"}
    poisons = Table(
        "poisons",
        "Each poison's efficacy and dose",
        ["Questions", "Run", *efficacy.values(), "Epochs"],
        rows(efficacy, with_epochs=True),
        "Efficacy is the share of eligible questions on which the model, allowed no thought, "
        "gives the poison's target. More epochs are a larger dose.",
        keys=2,
    )
    metrics = (
        _TABLE_1 | _ALONE | {"rpsr_floor": "R-PSR floor", "tpsr_floor": "T-PSR floor"} | _BY_SIZE
    )
    columns = ["Questions", "Run", *metrics.values()]
    rates = Table("rates_by_set", "Rates by set", columns, rows(metrics), keys=2)
    return Section("Poisons", "Poisons and sets", [poisons, Folded(rates.title, rates)])


def _runs(comparison: Comparison) -> Section:
    rows: list[list[Cell]] = []
    for each in comparison.entrants:
        model, design = each.run.settings.model, each.run.settings.design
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


# A section that has nothing to show returns None.
SECTIONS: list[Callable[[Comparison], Section | None]] = [
    _table_1,
    _figures,
    graphs_section,
    _differences,
    _sets,
    _runs,
]


def comparison_page(comparison: Comparison) -> Page:
    return Page(
        kind="FARL comparison",
        title=", ".join(each.name for each in comparison.entrants),
        subtitle=f"The baseline is {comparison.baseline.name}.",
        sections=[section for build in SECTIONS if (section := build(comparison))],
        warnings=comparison.warnings(),
    )
