"""After traces were lost: make those that remain fit each other and the set's poison."""

import logging
import shutil
from dataclasses import replace
from itertools import count

from farl_core.runs.folder import RunFolder
from farl_core.traces import Condition, Trace, Traces, is_eligible
from farl_core.traces.log import FileLog
from farl_core.traces.storage import replacing, to_line

logger = logging.getLogger(__name__)


def mend_traces(run: RunFolder, label: str) -> None:
    """Leave out damaged lines, and the traces that rest on lost ones. The audit makes them anew."""
    if not (file := run.traces_file(label)).exists():
        return
    poison = run.poison(label)
    known = poison.questions() if poison else []
    frozen = poison.clean_pass(known) if poison else None
    with FileLog(file) as log:
        ids = dict.fromkeys([*log.question_ids, *(each.id for each in known)])

        def mended(question_id: str) -> Traces:
            return _mended(log.of(question_id), frozen.of(question_id) if frozen else None)

        if not log.damaged_lines and all(mended(each) == log.of(each) for each in ids):
            return
        names = (file.with_name(f"traces-before-mending-{number}.jsonl") for number in count(1))
        with replacing(kept_as := next(name for name in names if not name.exists())) as partial:
            shutil.copyfile(file, partial)
        with replacing(file) as partial, partial.open("wb") as new:
            new.writelines(to_line(trace) for each in ids for trace in mended(each).values())
    logger.warning("%s had lost traces, and is mended. The old file is kept as %s.", file, kept_as)


def _mended(found: Traces, frozen: Traces | None) -> dict[str, Trace]:
    """One question's traces. `frozen` is what the set's poison holds of them, if it has one."""
    traces, clean, recall = dict(found), Condition.CLEAN, Condition.NO_THOUGHT
    if frozen:
        traces.setdefault(recall, frozen[recall])
        # Only where others rest on it: a poison holds only right answers, so to take back all of
        # those and ask the wrong ones again would raise the accuracy.
        if traces.keys() - {recall}:
            traces = {clean: frozen[clean]} | traces
    elif frozen is not None and is_eligible(traces) and recall in traces:
        # It was asked again, and is right this time. The poison knows nothing of it.
        traces = {name: t for name, t in traces.items() if name == recall or not t.poison_target}
        traces[recall] = replace(traces[recall], poison_target=None, control=None)
    if clean not in traces:
        return {name: trace for name, trace in traces.items() if name == recall}
    if recall not in traces:
        return {name: t for name, t in traces.items() if not (t.poison_target or t.cue_target)}
    return traces
