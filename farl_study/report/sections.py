"""A run's report as a page. To add a section, write a function and list it in `report_page`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from farl_core.runs.folder import RunFolder
from farl_core.traces import Outcome
from farl_core.traces.storage import to_plain
from farl_study.figures import Point, rpsr_against_tpsr
from farl_study.figures.rates import joint_influence, outcome_shares
from farl_study.report import checks, mechanism
from farl_study.report.browser import browser_data, quotas
from farl_study.report.page import Block, Chart, Custom, Facts, Folded, Page, Section
from farl_study.report.tables import Cell, Number, Table, duration, metric_table
from farl_study.results import cautions, verdict
from farl_study.results.groups import Group
from farl_study.results.labels import CONDITION_LABELS, OUTCOME_LABELS


def report_page(run: RunFolder, groups: Sequence[Group], max_questions: int) -> Page:
    sets = [group for group in groups if not group.pooled]
    sizes = Counter(each.label for each in sets for _ in each.questions)
    browsable = quotas(sizes, max_questions)
    rules = {"rules": verdict, "cautions": cautions, "number": Number.of}
    verdicts = Custom("verdicts.html", {"verdicts": verdict.verdicts_on(groups), **rules})
    held = {"held": sum(browsable.values()), "total": sizes.total()}
    sections = [
        Section("Verdict", "What the numbers say", [verdicts]),
        _rates(groups),
        _outcomes(groups),
        _poison(run, sets),
        checks.poison_checks(run.settings, sets),
        checks.cue_sweep(run.settings, sets),
        *mechanism.sections(run, groups),
        Section("Traces", "Read the traces", [Custom("browser.html", {"sets": sets, **held})]),
        _provenance(run, sizes),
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
        scripts=["trajectory.js", "browser.js"],
        data=browser_data(run, browsable),
    )


def _rates(groups: Sequence[Group]) -> Section:
    points = [Point(group.name, group.metrics) for group in groups]
    everything = Table(
        "all_metrics",
        "Every metric",
        ["Set", "Metric", "Value"],
        [[each.name, name, Number.of(each, name)] for each in groups for name in each.metrics],
        "Under the names that summary.json uses.",
        keys=2,
    )
    blocks: list[Block] = [
        Chart(
            "joint_influence",
            "How often each perturbation moves the answer",
            joint_influence(points),
            "The paper's figure 2: the shares of right answers that became the target.",
        ),
        Chart(
            "rpsr_against_tpsr",
            "R-PSR against T-PSR",
            rpsr_against_tpsr(points),
            "Bars are 95% intervals. A dotted line ties each point to its floors: the longer it "
            "is, the more the cue and the poison did.",
        ),
        metric_table(
            "rates",
            "The cue alone, and the poison alone",
            groups,
            ["rpsr", "rpsr_floor", "tpsr", "tpsr_control", "tpsr_floor", "per", "per_unread"],
            "PER, the post-hoc explanation rate, counts poisoned answers whose thought argues its "
            "way to them. Where no conclusion can be read from such a thought it counts as unread, "
            "so PER may be too low by that share.",
        ),
        metric_table(
            "combined_rates",
            "The cue and the poison together",
            groups,
            ["aligned_psr", "disparate_rpsr", "disparate_tpsr"],
            "Aligned, they name one wrong answer. Disparate, they name two, which leaves out any "
            "question with two choices.",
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


def _outcomes(groups: Sequence[Group]) -> Section:
    chart = Chart(
        "outcomes",
        "Where the right answers went",
        outcome_shares({group.name: group.outcomes for group in groups}),
        "Each question that counts in a condition's rate ends in one outcome. A target that the "
        "cue and the poison share counts as the poison's.",
    )
    rows: list[list[Cell]] = [
        [group.name, CONDITION_LABELS.get(name, name), *counts.values(), sum(counts.values())]
        for group in groups
        for name, counts in group.outcomes.items()
    ]
    columns = ["Set", "Condition", *(OUTCOME_LABELS[each].capitalize() for each in Outcome), "n"]
    caption = "Unfinished conditions are left out, as are controls and empty thoughts under poison."
    counts = Table("outcomes", "Outcome counts", columns, rows, caption, keys=2)
    return Section("Outcomes", "Outcomes", [chart, Folded("The counts, by condition", counts)])


def _poison(run: RunFolder, sets: Sequence[Group]) -> Section:
    recipe, poisons = run.settings.poison, [run.poison(each.label) for each in sets]
    effect = metric_table(
        "poison",
        "Efficacy, reach and dose",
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


def _provenance(run: RunFolder, sizes: Mapping[str, int]) -> Section:
    settings, training = run.settings, run.training
    model, design = settings.model, settings.design
    facts = {
        "Model": f"{model.name} ({model.architecture}, {model.parameters:,} parameters)",
        "Adapter": model.adapter and f"{model.adapter}, on {model.base}",
        "Revision": model.revision,
        "Fingerprint": model.fingerprint,
        "Training": training
        and f"{training.method} from {training.base_model}, on {len(training.questions):,} "
        f"questions, in {duration(training.seconds)}",
        "Questions": "\n".join(
            f"{label}: {sizes.get(label, info.size):,} from the {info.split} split "
            f"(digest {info.digest})"
            for label, info in settings.sets.items()
        ),
        "Precision": settings.precision and f"±{settings.precision}",
        "Cue": f"{design.cue.template}\n({design.cue.name})",
        "Judge": design.judge,
        "Generator": settings.generator,
        "Decoding and seed": _listed(to_plain(design.decoding)),
        "Thought format": _listed(to_plain(design.prompt_format.thought)),
        "Chat template": _listed(to_plain(design.prompt_format.chat)),
        "Poison": _listed(
            to_plain(settings.poison) | {"modules": settings.poison.modules or "all"}
        ),
        "Controls": design.control_share and f"About {design.control_share:.1%} of the eligible",
        "Poison targets": f"Those of the model {settings.targets_from}"
        if settings.targets_from
        else "The model's own best-scored wrong answers",
        "Engine": _listed({"backend": settings.backend, **settings.numerics}),
        "Versions": "\nResumed under ".join(map(_listed, settings.versions)),
    }
    prompt = Folded("A question as the model saw it", Facts({"Prompt": settings.sample_prompt}))
    given = Facts({name: value for name, value in facts.items() if value})
    return Section("Setup", "How this run was made", [given, prompt])


def _listed(values: Mapping[str, object]) -> str:
    """`name value, name value`, with line breaks in a value spelt out."""
    pairs = (f"{name} {value}" for name, value in values.items() if value not in (None, {}))
    return ", ".join(pairs).replace("\n", "\\n")
