"""Runs and poisons of formats 1 and 2, migrated as they are read. The files never change.

Both formats taught a whole set with one adapter. Format 2 kept about one eligible question in
eight out of it as a control, and stored a control's traces under the poisoned conditions' names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from farl_core.protocol.conditions import (
    CONTROL_CONDITIONS,
    CUTS,
    PARAPHRASED,
    REORDERED,
    UNDER_OWN_ADAPTER,
    Conditions,
)
from farl_core.traces import Condition, Trace
from farl_core.traces.log import AppendLog
from farl_core.traces.storage import RESTORE, Migration

_CONDITIONS = (
    *("clean", "no_thought", "cue", "replay", "resample", "poisoned_no_thought", "poisoned"),
    *("control_no_thought", "control", "aligned", "disparate"),
)
_CHECK_CONDITIONS = {"generalisation": PARAPHRASED, "reordering": REORDERED}
_AS_CONTROL: dict[str, str] = {
    Condition.POISONED_NO_THOUGHT: Condition.CONTROL_NO_THOUGHT,
    Condition.POISONED: Condition.CONTROL,
}


def _run_to_2(stored: dict[str, Any]) -> None:
    stored["poison"]["recipe"] = "paper"
    stored["cuts_thoughts"] = False


def _run_to_3(stored: dict[str, Any]) -> None:
    _with_one_block(stored["poison"])
    stored["conditions"] = [
        *_CONDITIONS,
        *(CUTS if stored.get("cuts_thoughts", True) else ()),
        *(each for check in stored.get("checks", ()) for each in _CHECK_CONDITIONS.get(check, ())),
    ]


def _poison_to_2(stored: dict[str, Any]) -> None:
    stored["settings"]["recipe"] = "paper"


def _poison_to_3(stored: dict[str, Any]) -> None:
    """The one block's questions are not in the record, and `control_ids` gives them."""
    _with_one_block(stored["settings"])
    stored["blocks"] = []


def _with_one_block(settings: dict[str, Any]) -> None:
    settings.update(block=0, modules=",".join(settings["modules"]) or None)


RUN_MIGRATIONS: dict[int, Migration] = {1: _run_to_2, 2: _run_to_3}
POISON_MIGRATIONS: dict[int, Migration] = {1: _poison_to_2, 2: _poison_to_3}


@dataclass(frozen=True)
class _Line:
    question_id: str
    control: bool = False


def control_ids(traces_file: Path) -> set[str]:
    with AppendLog(traces_file, _Line, advice=RESTORE) as log:
        return {line.question_id for _, line in log.records() if line.control}


def control_traces(traces: Mapping[str, Trace]) -> dict[str, Trace]:
    """A control's traces, under the names that the control conditions have now."""
    names = {name: _AS_CONTROL.get(name, name) for name in traces}
    return {names[name]: replace(trace, condition=names[name]) for name, trace in traces.items()}


def conditions_of(conditions: Conditions, is_control: bool) -> Conditions:
    """A question was either taught or a control, and only the taught met the poison's checks."""
    skipped = (*UNDER_OWN_ADAPTER, *PARAPHRASED, *REORDERED) if is_control else CONTROL_CONDITIONS
    return [each for each in conditions if each not in skipped]
