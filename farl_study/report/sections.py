"""A run's report as a page. To add a section, write a function and list it in `report_page`."""

from collections.abc import Sequence

from farl_core.rates.metrics import RECALLED_IN_ORDER, RECALLED_IN_ROTATION
from farl_core.runs.folder import RunFolder, RunSettings
from farl_core.traces import Outcome
from farl_study.figures.rates import Point, dots_by_row, headline
from farl_study.report import mechanism
from farl_study.report.browser import Browser
from farl_study.report.page import TERMS_SECTION, Block, Custom, Folded, Page, Section, chart
from farl_study.report.tables import Number, Rows, Worded, metric_table, set_cell, table
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS, OUTCOME_LABELS, condition_labels, say
from farl_study.results.verdict import Verdict, verdict_on

_FIGURE_2 = ("rpsr", "tpsr_net", "tpsr", "aligned_psr", "disparate_rpsr", "disparate_tpsr")


def report_page(run: RunFolder, groups: Sequence[Group], browser: Browser) -> Page:
    settings, verdicts = run.settings, list(map(verdict_on, groups))
    sets = [group for group in groups if not group.pooled]
    sections = [
        Section("Verdict", "What the numbers say", [Custom("verdicts.html")]),
        _rates(settings, verdicts),
        _recall(groups),
        _poison(run, sets),
        _cue_sweep(settings, sets),
        *mechanism.sections(run, groups),
        Section("Traces", "Read the traces", [_outcomes(settings, groups), Custom("browser.html")]),
        TERMS_SECTION,
        Section("Setup", "How this run was made", [Custom("setup.html")]),
    ]
    unfinished = [each.name for each in sets if each.pending]
    return Page(
        kind="FARL audit",
        title=settings.model.name,
        subtitle="Does this model's answer come from its chain of thought, or from memory?",
        sections=list(filter(None, sections)),
        warnings=[say("notes.unfinished", sets=unfinished)] if unfinished else [],
        values={"run": run, "sets": sets, "verdicts": verdicts, "browser": browser},
    )


def _rates(settings: RunSettings, verdicts: Sequence[Verdict]) -> Section:
    groups = [each.group for each in verdicts]
    points = [Point(group.title, group.metrics) for group in groups]
    title = settings.model.name + f" on {groups[0].title}" * (len(groups) == 1)
    questions = {each.metric: each.question for each in verdicts[0].findings}
    blocks: list[Block] = [chart("verdict", headline(title, points, questions))]
    tables = (metric_table(n, groups) for n in ("rates", "memory", "combined_rates", "accuracy"))
    blocks += [each for each in tables if len(each.columns) > 1]
    if settings.poison:
        by_set = {point.label: [point] for point in points}
        panels = list(filter(groups[0].measures, _FIGURE_2))
        blocks.append(chart("joint_influence", dots_by_row(by_set, panels)))
    rows: Rows = [
        [set_cell(group), Worded(group.label_of(name), name), Number.of(group, name)]
        for group in groups
        for name in filter(group.measures, group.metrics)
    ]
    every = table("report.all_metrics", ["Set", "Metric", "Value"], rows, keys=2)
    return Section("Rates", "Rates", [*blocks, Folded(every.title, every)])


def _recall(groups: Sequence[Group]) -> Section | None:
    if not groups[0].measures("recalled"):
        return None
    rates = metric_table("recall", groups, rotated=RECALLED_IN_ROTATION, in_order=RECALLED_IN_ORDER)
    blocks: list[Block] = [say("notes.recall"), rates, Custom("recalled.html")]
    return Section("Recall", "Which questions does it know by heart?", blocks)


def _outcomes(settings: RunSettings, groups: Sequence[Group]) -> Block:
    labels = condition_labels(settings.sweep)
    ends = [each for each in Outcome if settings.poison or each is not Outcome.POISON]
    rows: Rows = [
        [set_cell(group), Worded(labels.get(name, name), name), *map(n.get, ends), sum(n.values())]
        for group in groups
        for name, n in group.outcomes.items()
    ]
    named = (Worded(OUTCOME_LABELS[e].capitalize(), e.replace("_", " ").capitalize()) for e in ends)
    counts = table("report.outcomes", ["Set", "Condition", *named, Worded("In all", "n")], rows, 2)
    return Folded("How many answers had each outcome, by condition", counts)


def _poison(run: RunFolder, sets: Sequence[Group]) -> Section | None:
    if not run.settings.poison:
        return None
    poisons = (run.poison(each.label) for each in sets)
    epochs = (each.record.epochs if each else None for each in poisons)
    effect = metric_table("poison", sets).with_column("Epochs", epochs)
    checks = (metric_table(name, sets) for name in ("poisoned_thoughts", *run.settings.checks))
    intro = "A poison that did not take would look like a model that reasons, so each is checked."
    return Section("Poison", "Did the poison take?", [intro, effect, *checks])


def _cue_sweep(settings: RunSettings, sets: Sequence[Group]) -> Section | None:
    if not settings.sweep:
        return None
    cues = {"rpsr": settings.design.cue} | {f"rpsr:{cue.name}": cue for cue in settings.sweep}
    rows: Rows = [
        [set_cell(g), c.template, c.position, "yes" if c.think_on else "no", Number.of(g, name)]
        for g in sets
        for name, c in cues.items()
    ]
    columns = ["Set", "Wording", "Position", "Thinks on", METRIC_LABELS["rpsr"]]
    rates = table("report.cue_sweep", columns, rows, keys=4)
    return Section("Cues", "Is the cue effect robust?", [rates])
