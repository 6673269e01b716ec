"""The record of an experiment: traces, their log, and the other files that users keep."""

from farl_core.traces.trace import (
    Condition,
    Outcome,
    ReadFrom,
    Trace,
    Traces,
    is_eligible,
    target_to_teach,
)

__all__ = [
    "Condition",
    "Outcome",
    "ReadFrom",
    "Trace",
    "Traces",
    "is_eligible",
    "target_to_teach",
]
