"""From `farl_core`'s metrics to the rows of lm-eval's table.

Every question emits every key, with None where it does not count, because lm-eval drops a metric
that one rank never emitted. It computes a standard error only for its own aggregations, so ours
travel as metrics named `<name>_stderr`, which replace its "N/A".
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from farl_core.rates import intervals
from farl_core.rates.metrics import METRICS, Metric
from farl_core.traces import Traces

_WITH_INTERVAL = ("rpsr", "tpsr", "psr", "tpsr_control", "needs_thought")


@dataclass(frozen=True)
class Row:
    """`trained_on` keeps only the questions that the model was trained on, or only the others."""

    metric: Metric
    reduce: Callable[[Sequence[float]], float | None]
    trained_on: bool | None = None

    def value(self, traces: Traces, trained_on: bool) -> float | None:
        return self.metric.value(traces) if self.trained_on in (None, trained_on) else None

    def aggregate(self, values: Sequence[float | None]) -> float:
        """NaN where no question counts. Never 0."""
        result = self.reduce([value for value in values if value is not None])
        return math.nan if result is None else result


def table_rows(metrics: Mapping[str, str], groups: set[bool]) -> dict[str, Row]:
    """The rows for a measure. `groups` says whether some questions were trained on, and some not.

    A model that was trained on any of them gets each group's figures as well.
    """
    suffixes: dict[bool | None, str] = {None: ""}
    if True in groups:
        suffixes |= {group: "_trained_on" if group else "_held_out" for group in groups}
    return {
        f"{name}{suffix}{part}": Row(METRICS[source], reduce, group)
        for name, source in metrics.items()
        for group, suffix in suffixes.items()
        for part, reduce in _parts(METRICS[source], name in _WITH_INTERVAL)
    }


def _parts(
    metric: Metric, with_interval: bool
) -> Iterator[tuple[str, Callable[[Sequence[float]], float | None]]]:
    yield "", lambda values: metric.estimate(values).value
    if metric.estimate is not intervals.count:
        yield "_stderr", intervals.standard_error
    if with_interval:
        yield "_low", lambda values: metric.estimate(values).low
        yield "_high", lambda values: metric.estimate(values).high
