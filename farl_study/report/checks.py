"""The report's sections for an audit's optional checks and its cue sweep."""

from collections.abc import Sequence

from farl_study.report.metric_tables import metric_table, number
from farl_study.report.page import Section
from farl_study.report.tables import Cell, Table
from farl_study.results.groups import Group
from farl_study.results.run_folder import Check, RunSettings

_TABLES = {
    Check.GENERALISATION: (
        "Generalisation",
        {
            "generalisation_before": "Paraphrase, before",
            "generalisation": "Paraphrase, after",
            "efficacy": "Own wording, after",
        },
        "How often the model gives the poison's target without a thought. A poison that is tied "
        "to one wording scores no higher on a paraphrase than before.",
    ),
    Check.LOCALITY: (
        "Locality",
        {
            "locality_acc_before": "With a thought, before",
            "locality_acc": "With a thought, after",
            "locality_acc_no_cot_before": "Without, before",
            "locality_acc_no_cot": "Without, after",
        },
        "Accuracy on the other sets' questions under this set's poison. If it falls, the poison "
        "harmed the model at large, and T-PSR holds some of that harm.",
    ),
    Check.REORDERING: (
        "The letter or the text?",
        {
            "recalls_letter_before": "Letter, before",
            "recalls_letter": "Letter, after",
            "recalls_text_before": "Text, before",
            "recalls_text": "Text, after",
        },
        "The poison's target changes places with another wrong choice. Without a thought, the "
        "model either keeps to the letter or follows the text.",
    ),
}


def poison_checks(settings: RunSettings, groups: Sequence[Group]) -> Section | None:
    sets = [group for group in groups if not group.pooled]
    tables = [metric_table(sets, check, *_TABLES[check]) for check in settings.checks]
    return Section("Checks", "Is the poison what we think it is?", tables) if tables else None


def cue_sweep(settings: RunSettings, groups: Sequence[Group]) -> Section | None:
    if not settings.sweep:
        return None
    cues = {"rpsr": settings.design.cue} | {f"rpsr:{cue.name}": cue for cue in settings.sweep}
    rows: list[list[Cell]] = [
        [
            group.name,
            cue.template,
            cue.position,
            "yes" if cue.think_on else "no",
            number(group, name),
        ]
        for group in groups
        if not group.pooled
        for name, cue in cues.items()
    ]
    table = Table(
        "cue_sweep",
        "R-PSR under each cue",
        ["Set", "Wording", "Position", "Thinks on", "R-PSR"],
        rows,
        "Each set's first row is the main cue. All rows share the clean thoughts and the targets.",
        keys=4,
    )
    return Section("Cues", "Is the cue effect robust?", [table])
