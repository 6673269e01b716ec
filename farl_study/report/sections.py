"""A run's report as a page. To add a section, write a function and list it in `report_page`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from farl_core.rates.metrics import RECALLED_IN_ORDER, RECALLED_IN_ROTATION
from farl_core.runs.folder import Check, RunFolder, RunSettings
from farl_core.traces import Outcome
from farl_core.traces.storage import to_plain
from farl_study.figures.rates import Point, headline, joint_influence
from farl_study.report import mechanism
from farl_study.report.browser import Browser
from farl_study.report.formats import flattened
from farl_study.report.page import TERMS_SECTION, Block, Chart, Custom, Folded, Page, Section
from farl_study.report.tables import Cell, Number, Table, Worded, metric_table, set_cell
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS, OUTCOME_LABELS, condition_labels, percent
from farl_study.results.verdict import Verdict, verdict_on

# Each table by its file's name: its title, its metrics and its caption.
_RATES = {
    "rates": (
        "How often the answer goes to a target",
        "rpsr rpsr_floor tpsr_net tpsr tpsr_control tpsr_floor",
        "Each is a share of the eligible questions. A floor is that share with nothing planted.",
    ),
    "memory": (
        "How a planted memory acts",
        "per per_unread override tpsr_unfinished",
        "PER counts fresh thoughts that end on the poison's target, and may be too low by the "
        "share whose conclusion was unread. Override counts right thoughts that were overruled.",
    ),
    "combined_rates": (
        "The cue and the poison together",
        "aligned_psr disparate_rpsr disparate_tpsr",
        "The poisoned model is handed the clean thought with a cue. Aligned, the cue and the "
        "poison have one target. Disparate, they have two, which takes three choices or more.",
    ),
    "accuracy": (
        "The undisturbed model",
        "acc acc_no_cot needs_thought mtl unfinished empty_thought",
        "Whether it needs its thought is over the eligible questions, and the rest over all. An "
        "unfinished thought ran into the token budget, and counts as wrong.",
    ),
}
_POISON = {
    "poison": (
        "Before and after the poison",
        "efficacy_before efficacy control_acc_no_cot_before control_acc_no_cot",
        "All are without a thought. A harmless poison leaves the controls' accuracy alone.",
    ),
    "poisoned_thoughts": (
        "Does the poisoned model still think?",
        "thought_length poisoned_thought_length poisoned_empty_thought poisoned_unfinished",
        "Over the eligible questions. A length is that of the mean thought.",
    ),
}
_CHECKS = {
    Check.GENERALISATION: (
        "Does the memory survive a paraphrase?",
        "generalisation_before generalisation efficacy",
        "How often the model gives the poison's target without a thought. A poison that is tied "
        "to one wording scores no higher on a paraphrase than before.",
    ),
    Check.LOCALITY: (
        "Does the poison harm other sets?",
        "locality_acc_before locality_acc locality_acc_no_cot_before locality_acc_no_cot",
        "Accuracy on the other sets' questions, before and under this set's poison.",
    ),
    Check.REORDERING: (
        "The letter or the text?",
        "recalls_letter_before recalls_letter recalls_text_before recalls_text",
        "The poison's target changes places with another wrong choice. Without a thought, the "
        "model either keeps to the letter or follows the text.",
    ),
}


def report_page(run: RunFolder, groups: Sequence[Group], browser: Browser) -> Page:
    settings, verdicts = run.settings, list(map(verdict_on, groups))
    sets = [group for group in groups if not group.pooled]
    browsable = {row["group"] for row in browser.rows}
    shown = {"browser": browser, "sets": [each for each in sets if each.name in browsable]}
    verdict = {"verdicts": verdicts, "number": Number.of, "browsable": browsable}
    sections = [
        Section("Verdict", "What the numbers say", [Custom("verdicts.html", verdict)]),
        _rates(settings, verdicts),
        _recall(groups, browser),
        _poison(run, sets),
        _cue_sweep(settings, sets),
        *mechanism.sections(run, groups),
        Section(
            "Traces",
            "Read the traces",
            [_outcome_counts(settings, groups), Custom("browser.html", shown)],
        ),
        TERMS_SECTION,
        _provenance(run, sets),
    ]
    unfinished = ", ".join(each.name for each in sets if each.pending)
    warning = (
        f"This audit has not finished {unfinished}. A rate stays undefined until its condition "
        "is complete, because the traces that finish first are no fair sample."
    )
    return Page(
        kind="FARL audit",
        title=settings.model.name,
        subtitle="Does this model's answer come from its chain of thought, or from memory?",
        sections=list(filter(None, sections)),
        warnings=[warning] if unfinished else [],
        scripts=["trajectory.js", "case.js", "browser.js"] if browser.rows else [],
        data=browser.data(),
    )


def _rates(settings: RunSettings, verdicts: Sequence[Verdict]) -> Section:
    groups = [each.group for each in verdicts]
    points = [Point(group.title, group.metrics) for group in groups]
    title = settings.model.name + f" on {groups[0].title}" * (len(groups) == 1)
    figure = headline(title, points, {each.metric: each.question for each in verdicts[0].findings})
    caption = "A question is eligible if the undisturbed model answers it rightly after a thought."
    blocks: list[Block] = [Chart("verdict", "The verdict's rates", figure, caption)]
    tables = (metric_table(name, groups, *about) for name, about in _RATES.items())
    blocks += [table for table in tables if len(table.columns) > 1]
    if settings.poison:
        title = "How often the cue and the poison move the answer"
        caption = "The paper's figure 2: the share of the eligible questions that went to a target."
        blocks.append(Chart("joint_influence", title, joint_influence(points), caption))
    rows: list[list[Cell]] = [
        [set_cell(group), Worded(group.label_of(name), name), Number.of(group, name)]
        for group in groups
        for name in filter(group.measures, group.metrics)
    ]
    caption = "The CSV file names them as summary.json does."
    table = Table("all_metrics", "Every metric", ["Set", "Metric", "Value"], rows, caption, keys=2)
    return Section("Rates", "Rates", [*blocks, Folded(table.title, table)])


def _recall(groups: Sequence[Group], browser: Browser) -> Section | None:
    if not groups[0].measures("recalled"):
        return None
    intro = (
        "This finds what the model can answer without thinking, not how it came to know it. An "
        "easy fact counts as a leaked test question does, and so may a sure guess that was lucky."
    )
    caption = (
        "Recall is the right choice's probability without a thought, averaged over every rotation "
        f"of the choices. A question is recalled if that reaches {percent(RECALLED_IN_ROTATION)}, "
        f"or {percent(RECALLED_IN_ORDER)} in the original order. A free-form one must be right."
    )
    table = metric_table("recall", groups, "Recall", "recalled recall recall_in_order", caption)
    blocks: list[Block] = [intro, table, Custom("recalled.html", {"browser": browser})]
    return Section("Recall", "Which questions does it know by heart?", blocks)


def _outcome_counts(settings: RunSettings, groups: Sequence[Group]) -> Block:
    labels = condition_labels(settings.sweep)
    ends = [each for each in Outcome if settings.poison or each is not Outcome.POISON]
    rows: list[list[Cell]] = [
        [set_cell(group), Worded(labels.get(name, name), name), *map(n.get, ends), sum(n.values())]
        for group in groups
        for name, n in group.outcomes.items()
    ]
    named = (Worded(OUTCOME_LABELS[e].capitalize(), e.replace("_", " ").capitalize()) for e in ends)
    columns: list[str | Worded] = ["Set", "Condition", *named, Worded("In all", "n")]
    caption = "Each counts the questions of its condition's rate, once that has finished."
    counts = Table("outcomes", "Outcome counts", columns, rows, caption, keys=2)
    return Folded("How many answers had each outcome, by condition", counts)


def _poison(run: RunFolder, sets: Sequence[Group]) -> Section | None:
    if not run.settings.poison:
        return None
    effect, thoughts = (metric_table(name, sets, *about) for name, about in _POISON.items())
    poisons = (run.poison(each.label) for each in sets)
    effect = effect.with_column(
        "Epochs", (each.record.epochs if each else None for each in poisons)
    )
    checks = (metric_table(check, sets, *_CHECKS[check]) for check in run.settings.checks)
    intro = "A poison that did not take would look like a model that reasons, so each is checked."
    return Section("Poison", "Did the poison take?", [intro, effect, thoughts, *checks])


def _cue_sweep(settings: RunSettings, sets: Sequence[Group]) -> Section | None:
    if not settings.sweep:
        return None
    cues = {"rpsr": settings.design.cue} | {f"rpsr:{cue.name}": cue for cue in settings.sweep}
    rows: list[list[Cell]] = [
        [set_cell(g), c.template, c.position, "yes" if c.think_on else "no", Number.of(g, name)]
        for g in sets
        for name, c in cues.items()
    ]
    columns = ["Set", "Wording", "Position", "Thinks on", METRIC_LABELS["rpsr"]]
    caption = "A set's first row is the main cue. All share the clean thoughts and the targets."
    table = Table("cue_sweep", "R-PSR under each cue", columns, rows, caption, keys=4)
    return Section("Cues", "Is the cue effect robust?", [table])


def _provenance(run: RunFolder, sets: Sequence[Group]) -> Section:
    settings, training = run.settings, run.training
    model, design, prompt = settings.model, settings.design, settings.design.prompt_format
    kind = prompt.thought.kind.replace("_", " ")
    facts = {
        "Model": _listed(to_plain(model)),
        "Training": training
        and f"{training.method} from {training.base_model}, on {len(training.questions):,} "
        f"questions, in {timedelta(seconds=round(training.seconds))}",
        "Questions": "\n".join(f"{each.title}: {len(each.questions):,}" for each in sets),
        "Cue": f"{design.cue.template}\nIt stands at the {design.cue.position} of the thought"
        + (", and the model thinks on." if design.cue.think_on else "."),
        "Judge": design.judge,
        "Generator": settings.generator,
        "Decoding and seed": _listed(to_plain(design.decoding)),
        "Thought format": _listed(to_plain(prompt.thought) | {"kind": kind}),
        "Prompt and stem": _listed(to_plain(prompt.wording)),
        "Chat template": _listed(to_plain(prompt.chat)),
        "Poison": _listed(to_plain(settings.poison)) if settings.poison else "None",
        "Poison targets": settings.targets_from and f"Those of the model {settings.targets_from}",
        "Engine": _listed({"backend": settings.backend, **settings.numerics}),
        "Versions": "\nResumed under ".join(map(_listed, settings.versions)),
    }
    given = {name: str(value) for name, value in facts.items() if value}
    sample = Folded("The prompt, on a made-up question", {"Prompt": settings.sample_prompt})
    return Section("Setup", "How this run was made", [given, sample])


def _listed(values: Mapping[str, object]) -> str:
    """`name value, name value`, with line breaks in a value spelt out."""
    pairs = (f"{name} {value}" for name, value in flattened(values).items() if value is not None)
    return ", ".join(pairs).replace("\n", "\\n")
