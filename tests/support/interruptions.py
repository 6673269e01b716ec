"""A set that meets a thought too long for the context, halfway through one of its stages."""

from unittest import mock

from farl_core.protocol.context import TooLong
from farl_core.protocol.experiment import Experiment


def too_long_during(stage):
    """`stage` is its progress bar's label."""
    run = Experiment.run

    def interrupted(self, questions, conditions, label=None):
        if label != stage:
            return run(self, questions, conditions, label)
        run(self, questions[: len(questions) // 2], conditions, label)
        raise TooLong("A thought was cut off.")

    return mock.patch.object(Experiment, "run", interrupted)
