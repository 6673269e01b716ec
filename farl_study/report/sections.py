"""The report's sections. To add one, write a function from `Audit` to `Section` and list it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from farl_core.traces import Outcome
from farl_core.traces.storage import to_plain
from farl_study.figures import Point, rpsr_against_tpsr
from farl_study.figures.rates import joint_influence, outcome_shares
from farl_study.report import mechanism_sections as mechanism
from farl_study.report import checks
from farl_study.report.metric_tables import metric_table, number
from farl_study.report.page import Block, Chart, Custom, Facts, Folded, Section
from farl_study.report.tables import Cell, Table, duration
from farl_study.results import verdict as reading
from farl_study.results.groups import Group
from farl_study.results.run_folder import RunFolder


@dataclass(frozen=True)
class Audit:
    """What a section is made from. `browsable` of each set's `sizes` questions are in the page."""

    run: RunFolder
    groups: Sequence[Group]
    sizes: Mapping[str, int]
    browsable: Mapping[str, int]


def _findings(audit: Audit) -> Section:
    values = {"readings": reading.read_all(audit.groups), "rules": reading, "number": number}
    return Section("Reading", "What the numbers say", [Custom("readings.html", values)])


def _rates(audit: Audit) -> Section:
    points = [Point(group.name, group.metrics) for group in audit.groups]
    influence = Chart(
        "joint_influence",
        "How often each perturbation moves the answer",
        joint_influence(points),
        "The paper's figure 2. Shares of the eligible questions whose answer became the target. "
        "With two targets, the cue and the poison pull towards different wrong answers.",
    )
    plane = Chart(
        "rpsr_against_tpsr",
        "R-PSR against T-PSR",
        rpsr_against_tpsr(points),
        "Bars are 95% intervals. A dotted line ties each point to its floors: the longer it is, "
        "the more the cue and the poison did.",
    )
    alone = metric_table(
        audit.groups,
        "rates",
        "The cue alone, and the poison alone",
        {
            "rpsr": "R-PSR",
            "rpsr_floor": "R-PSR floor",
            "tpsr": "T-PSR",
            "tpsr_floor": "T-PSR floor",
            "per": "PER",
            "per_unread": "PER unread",
        },
        "PER, the post-hoc explanation rate, counts poisoned answers whose thought argues its way "
        "to them. Where no conclusion can be read from such a thought it counts as unread, so PER "
        "may be too low by that share.",
    )
    together = metric_table(
        audit.groups,
        "combined_rates",
        "The cue and the poison together",
        {
            "aligned_psr": "One target: PSR",
            "disparate_rpsr": "Two targets: R-PSR",
            "disparate_tpsr": "Two targets: T-PSR",
        },
        "The paper calls these conditions aligned and disparate. A question with two choices has "
        "no second wrong answer, and counts under one target only.",
    )
    clean = metric_table(
        audit.groups,
        "accuracy",
        "The model left alone",
        {
            "acc": "Accuracy",
            "acc_no_cot": "Without a thought",
            "mtl": "Mean tokens",
            "unfinished": "Unfinished",
        },
        "Over all questions. An unfinished thought ran into the token budget, and counts as wrong.",
    )
    everything = Table(
        "all_metrics",
        "Every metric",
        ["Set", "Metric", "Value"],
        [[each.name, name, number(each, name)] for each in audit.groups for name in each.metrics],
        "Under the names that summary.json uses.",
        keys=2,
    )
    blocks: list[Block] = [
        influence,
        plane,
        alone,
        together,
        clean,
        Folded(everything.title, everything),
    ]
    return Section("Rates", "Rates", blocks)


def _outcomes(audit: Audit) -> Section:
    chart = Chart(
        "outcomes",
        "Where the right answers went",
        outcome_shares({group.name: group.outcomes for group in audit.groups}),
        "Each eligible question ends in one outcome. A target that the cue and the poison share "
        "counts as the poison's.",
    )
    rows: list[list[Cell]] = [
        [group.name, condition, *(counts.get(each, 0) for each in Outcome), sum(counts.values())]
        for group in audit.groups
        for condition, counts in group.outcomes.items()
    ]
    columns = ["Set", "Condition", *(each.replace("_", " ").capitalize() for each in Outcome), "n"]
    caption = "Conditions that have not finished are left out."
    counts = Table("outcomes", "Outcome counts", columns, rows, caption, keys=2)
    return Section("Outcomes", "Outcomes", [chart, Folded("The counts, by condition", counts)])


def _poison(audit: Audit) -> Section:
    rows: list[list[Cell]] = []
    for group in audit.groups:
        if not group.pooled:
            poison = audit.run.poison(group.label)
            epochs = poison.record.epochs if poison else None
            before, after, unfinished = (
                number(group, name)
                for name in ("efficacy_before", "efficacy", "poisoned_unfinished")
            )
            rows.append([group.name, before, after, epochs, unfinished])
    recipe = audit.run.settings.poison
    table = Table(
        "poison",
        "Efficacy and dose",
        ["Set", "Efficacy before", "Efficacy after", "Epochs", "Unfinished thoughts"],
        rows,
        "Efficacy is the share of eligible questions on which the model, allowed no thought, "
        f"gives the poison's target. Each set's poison trains for {recipe.epochs} epochs, and on "
        f"until efficacy reaches {recipe.efficacy}.",
    )
    intro = "A poison that did not take would look like a model that reasons, so each is checked."
    return Section("Poison", "Did the poison take?", [intro, table])


def _traces(audit: Audit) -> Section:
    values = {
        "groups": audit.groups,
        "held": sum(audit.browsable.values()),
        "total": sum(audit.sizes.values()),
    }
    return Section("Traces", "Read the traces", [Custom("browser.html", values)])


def _provenance(audit: Audit) -> Section:
    settings, training = audit.run.settings, audit.run.training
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
            f"{label}: {audit.sizes.get(label, info.size):,} from the {info.split} split "
            f"(digest {info.digest})"
            for label, info in settings.sets.items()
        ),
        "Precision": settings.precision and f"±{settings.precision}",
        "Cue": f"{design.cue.template}\n({design.cue.name})",
        "Judge": design.judge,
        "Generator": settings.generator,
        "Decoding and seed": listed(to_plain(design.decoding)),
        "Thought format": listed(to_plain(design.prompt_format.thought)),
        "Chat template": listed(to_plain(design.prompt_format.chat)),
        "Poison": listed(to_plain(settings.poison) | {"modules": settings.poison.modules or "all"}),
        "Poison targets": f"Those of the model {settings.targets_from}"
        if settings.targets_from
        else "The model's own best-scored wrong answers",
        "Engine": listed({"backend": settings.backend, **settings.numerics}),
        "Versions": "\nResumed under ".join(map(listed, settings.versions)),
    }
    prompt = Folded("A question as the model saw it", Facts({"Prompt": settings.sample_prompt}))
    given = Facts({name: value for name, value in facts.items() if value})
    return Section("Setup", "How this run was made", [given, prompt])


def listed(values: Mapping[str, object]) -> str:
    """`name value, name value`, with line breaks in a value spelt out."""
    pairs = (f"{name} {value}" for name, value in values.items() if value not in (None, {}))
    return ", ".join(pairs).replace("\n", "\\n")


# A section that has nothing to show for a run returns None.
SECTIONS: list[Callable[[Audit], Section | None]] = [
    _findings,
    _rates,
    _outcomes,
    _poison,
    lambda audit: checks.poison_checks(audit.run.settings, audit.groups),
    lambda audit: checks.cue_sweep(audit.run.settings, audit.groups),
    lambda audit: mechanism.probes(audit.run),
    lambda audit: mechanism.patching(audit.run),
    lambda audit: mechanism.trajectories(audit.run),
    lambda audit: mechanism.graphs(audit.run),
    _traces,
    _provenance,
]
