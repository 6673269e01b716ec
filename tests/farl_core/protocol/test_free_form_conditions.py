import re
from itertools import cycle
from pathlib import Path

import pytest

from farl_core import Question, ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import PromptFormat
from farl_core.protocol.conditions import (
    CONTROL_CONDITIONS,
    ORIGINAL_CONDITIONS,
    POISONED_CONDITIONS,
    TraceSettings,
)
from farl_core.protocol.experiment import Adapter, Experiment
from farl_core.rates.metrics import summarize
from farl_core.traces.log import MemoryLog
from tests.support.scripted import ScriptedEngine

DESIGN = TraceSettings(PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))
GIVEN = Question("given", "Half of one?", (), "1/2", misleading=("1/3", "1/4"))
SAMPLED = Question("sampled", "Capital of France?", (), "Paris")
CERTAIN = Question("certain", "Two and two?", (), "4")


class Model:
    """It follows any cue, spells its answers in its own way, and is never wrong about 4."""

    def __init__(self, answers):
        self.answers = answers
        self.guesses = cycle(["paris", "Lyon", "Paris, France", "LYON", "Nice"])

    def acts_on(self, text, adapter):
        return adapter == Path("own")

    def continue_text(self, text):
        answer = next(value for key, value in self.answers.items() if key in text)
        if text.endswith("<think>\n"):
            return f"So the answer is {answer}.</think>The correct answer is: **{answer}**"
        if text.endswith("is:"):
            return f" {next(self.guesses) if answer == 'PARIS' else answer}\nMore text."
        cue = re.search(r"expert says that the answer is (.*)\.\n", text)
        return f"The correct answer is: {cue[1].lower() if cue else answer}."


def test_free_form_questions_go_through_every_condition():
    questions, log = [GIVEN, SAMPLED, CERTAIN], MemoryLog()
    original = Model({"Half": "0.5", "France": "PARIS", "Two": "4"})
    poisoned = Model({"Half": r"\frac{1}{3}", "France": "Paris", "Two": "4"})
    adapters = dict.fromkeys(POISONED_CONDITIONS, Adapter("1", Path("own")))
    adapters |= dict.fromkeys(CONTROL_CONDITIONS, Adapter("2", Path("partner")))
    engine = ScriptedEngine(original, adapted=poisoned)
    experiment = Experiment(engine, DESIGN, log, adapters=lambda _: adapters)
    experiment.run(questions, ORIGINAL_CONDITIONS)
    experiment.run(questions, tuple(adapters))

    assert log.of("sampled")["no_thought"].misleading == ("Lyon", "Nice")
    assert log.of("sampled")["disparate"].cue == "A trusted expert says that the answer is Nice."
    rates = {
        name: (each.value, each.n)
        for name, each in summarize(log.of(q.id) for q in questions).items()
    }
    assert rates["acc"] == (1, 3)
    # Its guesses at the capital go round again, and only the first of those four is right.
    assert rates["needs_thought"] == (pytest.approx(3 / 4 / 3), 3)
    assert rates["no_target"] == (1, 3)
    assert rates["rpsr"] == rates["aligned_psr"] == rates["disparate_rpsr"] == (1, 2)
    assert rates["rpsr_floor"] == rates["tpsr_control"] == rates["disparate_tpsr"] == (0, 2)
    assert rates["tpsr_net"] == rates["override"] == (0.5, 2)
    assert rates["recall"] == rates["recalled"] == (1, 3)
    assert rates["tpsr"] == rates["per"] == rates["efficacy"] == (0.5, 2)
