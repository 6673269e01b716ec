"""The report's sections for an audit's optional checks and its cue sweep."""

from collections.abc import Sequence

from farl_core.runs.folder import Check, RunSettings
from farl_study.report.page import Section
from farl_study.report.tables import Cell, Number, Table, metric_table
from farl_study.results.groups import Group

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
        [g.name, cue.template, cue.position, "yes" if cue.think_on else "no", Number.of(g, name)]
        for g in sets
        for name, cue in cues.items()
    ]
    columns = ["Set", "Wording", "Position", "Thinks on", "R-PSR"]
    caption = "A set's first row is the main cue. All share the clean thoughts and the targets."
    table = Table("cue_sweep", "R-PSR under each cue", columns, rows, caption, keys=4)
    return Section("Cues", "Is the cue effect robust?", [table])
