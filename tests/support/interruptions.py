"""Work that stops halfway: at a thought too long for the context, or at a kill."""

from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

from farl_core.protocol.decoding import TooLong
from farl_core.protocol.experiment import Experiment
from farl_core.traces.log import AppendLog, FileLog


def too_long_during(stage):
    """`stage` is its progress bar's label."""
    run = Experiment.run

    def interrupted(self, questions, conditions, label=None):
        if label != stage:
            return run(self, questions, conditions, label)
        run(self, questions[: len(questions) // 2], conditions, label)
        raise TooLong("A thought was cut off.")

    return mock.patch.object(Experiment, "run", interrupted)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(traces):
    add, added = FileLog.add, count(1)

    def add_and_die(log, trace):
        add(log, trace)
        if next(added) == traces:
            raise Killed

    with mock.patch.object(FileLog, "add", add_and_die):
        yield


def killed_at_each_write(work, folder):
    """Call `work` until it ends. Each call dies just after a write at which none has died yet.

    A log is left with half a line at its end. Returns the places of the deaths.
    """
    from peft import PeftModel

    places = []

    def dying(owner, name, place_of):
        write = getattr(owner, name)

        def write_and_die(*arguments, **keywords):
            result = write(*arguments, **keywords)
            path, kind = place_of(*arguments)
            if Path(path).is_relative_to(folder):
                place = (str(Path(path).relative_to(folder)), kind)
                if place not in places:
                    places.append(place)
                    if owner is AppendLog:
                        with path.open("a") as file:
                            file.write('{"question_id": "half a li')
                    raise Killed
            return result

        return mock.patch.object(owner, name, write_and_die)

    def line(log, record):
        return log.path, "poisoned" if getattr(record, "block", None) else "line"

    with (
        dying(AppendLog, "add", line),
        dying(Path, "replace", lambda _, target: (target, "whole")),
        dying(PeftModel, "save_pretrained", lambda _, target: (target, "half-saved")),
    ):
        while True:
            with suppress(Killed):
                work()
                return places
