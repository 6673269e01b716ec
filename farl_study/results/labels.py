"""The name by which each metric, condition and outcome is shown, and the texts in wording.yaml."""

from functools import reduce
from operator import getitem
from pathlib import Path

import yaml
from jinja2 import Environment, StrictUndefined

from farl_core.errors import option
from farl_core.prompting.cues import Cue
from farl_core.rates.intervals import Estimate
from farl_core.rates.metrics import CHECK_METRICS, METRICS
from farl_core.traces import Condition

WORDING = yaml.safe_load(Path(__file__).with_name("wording.yaml").read_bytes())
METRIC_LABELS = {name: metric.label for name, metric in (METRICS | CHECK_METRICS).items()} | {
    "locality_acc_before": "Accuracy elsewhere, before",
    "locality_acc": "Accuracy elsewhere, after",
    "locality_acc_no_cot_before": "Elsewhere, no thought, before",
    "locality_acc_no_cot": "Elsewhere, no thought, after",
}
CONDITION_LABELS: dict[str, str] = WORDING["conditions"]
OUTCOME_LABELS: dict[str, str] = WORDING["outcomes"]


def say(key: str, /, **values: object) -> str:
    """The plain text at a key of wording.yaml, such as `cautions.unread`, filled in."""
    environment = Environment(undefined=StrictUndefined)
    environment.filters["percent"] = percent
    template = environment.from_string(reduce(getitem, key.split("."), WORDING))
    return template.render(values, say=say, option=option)


def percent(share: float) -> str:
    """Rounded, but never to none or all."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def with_interval(rate: Estimate) -> str:
    return f"{rate.value:z.2f} [{rate.low:z.2f}, {rate.high:z.2f}]"


def printable(text: str) -> str:
    """One line, without the control characters that a terminal obeys and XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def condition_labels(sweep: tuple[Cue, ...]) -> dict[str, str]:
    """`CONDITION_LABELS`, with those of a run's further cues."""
    labels = dict(CONDITION_LABELS)
    for cue in sweep:
        wording = cue.name.rpartition(f"-{cue.position}")[0]
        how = f"{wording} wording, at the {cue.position}" + ", thinking on" * cue.think_on
        labels[cue.condition] = f"{labels[Condition.CUE]} ({how})"
    return labels
