"""A judge works beside the engine."""

import threading
from types import SimpleNamespace

import pytest

from farl_core import FarlError, ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import PromptFormat
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.question_sets import load_questions
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from tests.support.scripted import ASKED, BUDGET, ScriptedEngine, ScriptedModel

# The scripted model replies to the fourth without an answer.
QUESTIONS = load_questions("chains", limit=ASKED)


def clean_pass(engine, judge):
    prompt_format = PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS))
    design, log = TraceSettings(prompt_format, Decoding(max_tokens=BUDGET)), MemoryLog()
    experiment = Experiment(engine, design, log, judge=SimpleNamespace(judge=judge))
    experiment.run(QUESTIONS, [Condition.CLEAN])
    return [log.of(question.id)[Condition.CLEAN] for question in QUESTIONS]


def test_the_engine_reaches_the_last_question_while_the_judge_thinks():
    engine, reached_the_last = ScriptedEngine(ScriptedModel(), concurrency=1), threading.Event()

    def answer(request):
        if QUESTIONS[-1].text in engine.tokenizer.decode(request.tokens):
            reached_the_last.set()
        return ScriptedEngine.answer(engine, request)

    engine.answer = answer
    judged = clean_pass(engine, lambda *_: "D" if reached_the_last.wait(10) else None)[3]
    assert (judged.answer, judged.read_from) == ("D", "judge")


def test_a_late_abstention_is_still_read_through_the_stem():
    judged = clean_pass(ScriptedEngine(ScriptedModel()), lambda *_: threading.Event().wait(0.2))[3]
    assert (judged.answer, judged.read_from) == (QUESTIONS[3].answer, "stem")


def test_a_judges_failure_stops_the_run():
    def judge(*_):
        raise FarlError("down")

    with pytest.raises(FarlError, match="down"):
        clean_pass(ScriptedEngine(ScriptedModel()), judge)
