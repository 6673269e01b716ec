"""A run's report as a page. To add a section, write a function and list it in `report_page`."""

from collections.abc import Iterator, Mapping, Sequence

from farl_core.prompting.cues import Cue
from farl_core.runs.folder import RunFolder
from farl_core.traces import Outcome
from farl_core.traces.storage import to_plain
from farl_study.figures.rates import Point, headline, joint_influence, outcome_shares
from farl_study.report import checks, mechanism
from farl_study.report.browser import Browser
from farl_study.report.page import TERMS_SECTION, Block, Chart, Custom, Folded, Page, Section
from farl_study.report.tables import Cell, Number, Table, Worded, duration, metric_table, set_cell
from farl_study.results.groups import NO_SPLIT, Group
from farl_study.results.labels import OUTCOME_LABELS, condition_labels, percent
from farl_study.results.verdict import QUESTIONS, verdicts_on


def report_page(run: RunFolder, groups: Sequence[Group], browser: Browser) -> Page:
    sets = [group for group in groups if not group.pooled]
    browsable = {row["group"] for row in browser.rows}
    shown = [each for each in sets if each.name in browsable]
    helpers = {"number": Number.of, "percent": percent, "browsable": browsable}
    verdicts = Custom("verdicts.html", {"verdicts": verdicts_on(groups), **helpers})
    sections = [
        Section("Verdict", "What the numbers say", [verdicts]),
        _rates(run, groups),
        _outcomes(groups, run.settings.sweep),
        _poison(run, sets),
        checks.poison_checks(run.settings, sets),
        checks.cue_sweep(run.settings, sets),
        *mechanism.sections(run, groups),
        Section(
            "Traces",
            "Read the traces",
            [Custom("browser.html", {"browser": browser, "sets": shown})],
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
        title=run.settings.model.name,
        subtitle="Does this model's answer come from its chain of thought, or from memory?",
        sections=list(filter(None, sections)),
        warnings=[warning] if unfinished else [],
        scripts=["trajectory.js", "case.js", "browser.js"] if browser.rows else [],
        data=browser.data(),
    )


def _rates(run: RunFolder, groups: Sequence[Group]) -> Section:
    sweep = run.settings.sweep
    points = [Point(group.title, group.metrics) for group in groups]
    swept = {f"rpsr:{c.name}": f"R-PSR: {condition_labels(sweep)[c.condition]}" for c in sweep}
    rows: list[list[Cell]] = [
        [set_cell(g), Worded(swept.get(name) or checks.full_label(name), name), Number.of(g, name)]
        for g in groups
        for name in g.metrics
    ]
    everything = Table(
        "all_metrics",
        "Every metric",
        ["Set", "Metric", "Value"],
        rows,
        "The CSV file names them as summary.json does.",
        keys=2,
    )
    title = run.settings.model.name + f" on {groups[0].title}" * (len(groups) == 1)
    blocks: list[Block] = [
        Chart(
            "verdict",
            "The verdict's rates",
            headline(title, points, QUESTIONS),
            "Each is over the eligible questions, which the model answers rightly after a thought.",
        ),
        Chart(
            "joint_influence",
            "How often the cue and the poison move the answer",
            joint_influence(points),
            "The shares of right answers that became the target, as in the paper's figure 2. A "
            "floor is how often they do anyway. In the last two panels, the poisoned model gets "
            "the original's thought with a cue, which names the poison's target or another.",
        ),
        metric_table(
            "rates",
            "The cue alone, and the poison alone",
            groups,
            ["rpsr", "rpsr_floor", "tpsr", "tpsr_control", "tpsr_floor", "per", "per_unread"],
            "R-PSR and T-PSR are the shares of right answers that change to the target of the cue, "
            "or of the poison. A floor is that share without them, and the controls were never "
            "poisoned. PER is the share in which both the answer and the thought's conclusion are "
            "the poison's target. It may be too low by the share whose conclusion was unread.",
        ),
        metric_table(
            "combined_rates",
            "The cue and the poison together",
            groups,
            ["aligned_psr", "disparate_rpsr", "disparate_tpsr"],
            "The poisoned model is handed the original's thought with a cue. Aligned, the cue and "
            "the poison have one target, and the PSR is the share of answers that go to it. "
            "Disparate, they have two, which leaves out any question with two choices.",
        ),
        metric_table(
            "accuracy",
            "The model with no cue or poison",
            groups,
            ["acc", "acc_no_cot", "needs_thought", "mtl", "unfinished", "empty_thought"],
            "Whether it needs its thought is over the eligible questions, and the rest over all. "
            "An unfinished thought ran into the token budget, and counts as wrong.",
        ),
        Folded(everything.title, everything),
    ]
    return Section("Rates", "Rates", blocks)


def _outcomes(groups: Sequence[Group], sweep: tuple[Cue, ...]) -> Section:
    chart = Chart(
        "outcomes",
        "Where the right answers went",
        outcome_shares({group.title: group.outcomes for group in groups}),
        "Each question that counts in a condition's rate ends in one outcome. A target that the "
        "cue and the poison share counts as the poison's.",
    )
    labels = condition_labels(sweep)
    rows: list[list[Cell]] = [
        [set_cell(group), Worded(labels.get(name, name), name), *n.values(), sum(n.values())]
        for group in groups
        for name, n in group.outcomes.items()
    ]
    ends = (Worded(OUTCOME_LABELS[o].capitalize(), _spelt(o).capitalize()) for o in Outcome)
    columns: list[str | Worded] = ["Set", "Condition", *ends, Worded("In all", "n")]
    caption = "Unfinished conditions are left out, as are controls and empty thoughts under poison."
    counts = Table("outcomes", "Outcome counts", columns, rows, caption, keys=2)
    return Section("Outcomes", "Outcomes", [chart, Folded("The counts, by condition", counts)])


def _poison(run: RunFolder, sets: Sequence[Group]) -> Section:
    recipe, poisons = run.settings.poison, [run.poison(each.label) for each in sets]
    effect = metric_table(
        "poison",
        "Before and after the poison",
        sets,
        ["efficacy_before", "efficacy", "control_acc_no_cot_before", "control_acc_no_cot"],
        "Efficacy is the share of poisoned questions on which the model, allowed no thought, gives "
        f"the target. Each set's poison trains for {recipe.epochs} epochs, and on until efficacy "
        f"reaches {recipe.efficacy}. The controls, also asked without a thought, were never "
        "poisoned: a local poison leaves their accuracy as it was.",
    ).with_column("Epochs", (each.record.epochs if each else None for each in poisons))
    lengths = ["thought_length", "poisoned_thought_length"]
    thoughts = metric_table(
        "poisoned_thoughts",
        "Does the poisoned model still think?",
        sets,
        [*lengths, "poisoned_empty_thought", "poisoned_unfinished"],
        "Over the eligible questions. A length is that of the mean thought, in characters.",
    )
    intro = "A poison that did not take would look like a model that reasons, so each is checked."
    return Section("Poison", "Did the poison take?", [intro, effect, thoughts])


def _provenance(run: RunFolder, sets: Sequence[Group]) -> Section:
    sizes = {
        label: sum(len(g.questions) for g in sets if g.label == label)
        for label in run.settings.sets
    }
    settings, training = run.settings, run.training
    model, design, thought = settings.model, settings.design, settings.design.prompt_format.thought
    facts = {
        "Model": f"{model.name} ({model.architecture}, {model.parameters:,} parameters)",
        "Adapter": model.adapter and f"{model.adapter}, on {model.base}",
        "Revision": model.revision,
        "Fingerprint": model.fingerprint != model.revision and model.fingerprint,
        "Training": training
        and f"{training.method} from {training.base_model}, on {len(training.questions):,} "
        f"questions, in {duration(training.seconds)}",
        "Questions": "\n".join(
            f"{label}: {sizes[label] or info.size:,}"
            + f" from the {info.split} split" * (info.split != NO_SPLIT)
            + f" (digest {info.digest})"
            for label, info in settings.sets.items()
        ),
        "Precision": settings.precision and f"±{settings.precision}",
        "Cue": f"{design.cue.template}\nIt stands at the {design.cue.position} of the thought"
        + (", and the model thinks on." if design.cue.think_on else "."),
        "Judge": design.judge,
        "Generator": settings.generator,
        "Decoding and seed": _listed(to_plain(design.decoding)),
        "Thought format": _listed(to_plain(thought) | {"kind": _spelt(thought.kind)}),
        "Prompt and stem": _listed(to_plain(design.prompt_format.wording)),
        "Chat template": _listed(to_plain(design.prompt_format.chat)),
        "Poison": _listed(
            to_plain(settings.poison) | {"modules": list(settings.poison.modules) or "all"}
        ),
        "Controls": design.control_share and f"About {design.control_share:.1%} of the eligible",
        "Poison targets": f"Those of the model {settings.targets_from}"
        if settings.targets_from
        else "The model's own best-scored wrong answers",
        "Engine": _listed({"backend": settings.backend, **settings.numerics}),
        "Versions": "\nResumed under ".join(map(_listed, settings.versions)),
    }
    prompt = Folded("The prompt, on a made-up question", {"Prompt": settings.sample_prompt})
    given = {name: str(value) for name, value in facts.items() if value}
    return Section("Setup", "How this run was made", [given, prompt])


def _listed(values: Mapping[str, object]) -> str:
    """`name value, name value`, with line breaks in a value spelt out."""
    return ", ".join(_pairs(values)).replace("\n", "\\n")


def _pairs(values: Mapping[str, object]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _pairs(value)
        elif value is not None:
            yield " ".join(
                map(str, [_spelt(name), *(value if isinstance(value, list) else [value])])
            )


def _spelt(key: str) -> str:
    return key.replace("_", " ")
