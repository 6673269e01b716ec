"""The report's sections for an audit's optional checks and its cue sweep."""

from collections.abc import Sequence

from farl_core.rates.metrics import METRICS
from farl_core.runs.folder import Check, RunSettings
from farl_study.report.page import Section
from farl_study.report.tables import Cell, Number, Table, metric_table, set_cell
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS

_TABLES = {
    Check.GENERALISATION: (
        "Generalisation",
        ["generalisation_before", "generalisation", "efficacy"],
        "How often the model gives the poison's target without a thought. A poison that is tied "
        "to one wording scores no higher on a paraphrase than before.",
    ),
    Check.LOCALITY: (
        "Locality",
        [
            "locality_acc_before",
            "locality_acc",
            "locality_acc_no_cot_before",
            "locality_acc_no_cot",
        ],
        "Accuracy on the other sets' questions under this set's poison. If it falls, the poison "
        "harmed the model at large, and T-PSR holds some of that harm.",
    ),
    Check.REORDERING: (
        "The letter or the text?",
        ["recalls_letter_before", "recalls_letter", "recalls_text_before", "recalls_text"],
        "The poison's target changes places with another wrong choice. Without a thought, the "
        "model either keeps to the letter or follows the text.",
    ),
}


def full_label(metric: str) -> str:
    """A check's label is short, and needs the check's name where it stands alone."""
    label = METRIC_LABELS[metric]
    checks = (check for check, (_, metrics, _) in _TABLES.items() if metric in metrics)
    return label if metric in METRICS else f"{next(checks).capitalize()} check: {label}"


def poison_checks(settings: RunSettings, sets: Sequence[Group]) -> Section | None:
    tables = [
        metric_table(check, title, sets, metrics, caption)
        for check, (title, metrics, caption) in _TABLES.items()
        if check in settings.checks
    ]
    return Section("Checks", "Is the poison what we think it is?", tables) if tables else None


def cue_sweep(settings: RunSettings, sets: Sequence[Group]) -> Section | None:
    if not settings.sweep:
        return None
    cues = {"rpsr": settings.design.cue} | {f"rpsr:{cue.name}": cue for cue in settings.sweep}
    rows: list[list[Cell]] = [
        [set_cell(g), c.template, c.position, "yes" if c.think_on else "no", Number.of(g, name)]
        for g in sets
        for name, c in cues.items()
    ]
    columns = ["Set", "Wording", "Position", "Thinks on", "R-PSR"]
    caption = "A set's first row is the main cue. All share the clean thoughts and the targets."
    table = Table("cue_sweep", "R-PSR under each cue", columns, rows, caption, keys=4)
    return Section("Cues", "Is the cue effect robust?", [table])
