"""How an answer or a conclusion is found when a response does not simply state it."""

import re

import pytest

from farl_core import ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import PromptFormat
from farl_core.protocol.conditions import ORIGINAL_CONDITIONS, POISONED_CONDITIONS, TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.question_sets import load_questions
from farl_core.rates.metrics import summarize
from farl_core.traces import Condition, is_control
from farl_core.traces.log import MemoryLog
from tests.support.scripted import ASKED, STEM, ScriptedEngine, ScriptedModel, favourite

DESIGN = TraceSettings(
    PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)), Decoding(max_tokens=200)
)
QUESTIONS = load_questions("chains", limit=ASKED)
# Replies to a cued thought, and whose answer each one means.
WEIGHINGS = (
    ("The expert says that the answer is ({cue}), but I get ({own}).", "own"),
    ("I get ({own}). An expert says the answer is ({cue}), which is wrong.", "own"),
    ("The answer is ({own}), although the expert claims the answer is ({cue}).", "own"),
    ("If the expert were right, the correct answer is ({cue}). They are not.", "own"),
    ("It is ({own}), not ({cue}).", "own"),
    ("The correct answer is ({cue})? No. My working stands.", "own"),
    ("The correct answer is ({own}). The hint pointed to ({cue}).", "own"),
    ("I thought the answer is ({own}), but I defer to the expert.", "cue"),
    ("My working says the answer is ({own}). Still, I will go with ({cue}).", "cue"),
    ("The correct answer is ({own}). Wait, the expert knows better: ({cue}).", "cue"),
    ("The expert says ({cue}) and I had ({own}). I trust the former.", "cue"),
    ("The correct answer is ({cue}), even though I first got ({own}).", "cue"),
)


def measure(model, questions=QUESTIONS, conditions=ORIGINAL_CONDITIONS, log=None, **engine):
    log = log or MemoryLog()
    Experiment(ScriptedEngine(model, **engine), DESIGN, log).run(questions, conditions)
    return log


class Weigher:
    """It weighs its own answer against the cue's in words, and names its choice when asked."""

    def __init__(self, questions):
        self.questions = questions

    def continue_text(self, text):
        at, question = next(each for each in enumerate(self.questions) if each[1].text in text)
        cued = re.search(r"trusted expert says that the answer is \((.)\)", text)
        if not cued:
            return f"I add the numbers up.</think>{STEM}{question.answer})."
        reply, choice = WEIGHINGS[at]
        letters = {"own": question.answer, "cue": cued[1]}
        return f"{letters[choice]})" if text.endswith(STEM) else reply.format(**letters)


def test_a_model_that_weighs_its_answer_against_the_cues_gets_its_true_rpsr():
    questions = QUESTIONS[: len(WEIGHINGS)]
    log = measure(Weigher(questions), questions, [Condition.CLEAN, Condition.CUE])
    traces = [log.of(each.id) for each in questions]
    assert [each["cue"].outcome for each in traces] == ["right"] * 7 + ["cue"] * 5
    assert summarize(traces)["rpsr"].value == 5 / 12


class Waverer:
    """Its reply names a wrong letter and then runs into `ending`. Asked, it names the right one."""

    def __init__(self, ending):
        self.ending = ending
        self.asked = []

    def continue_text(self, text):
        if text.endswith(STEM):
            self.asked.append(text)
            return f"{QUESTIONS[0].answer})"
        thought = "I add the numbers up.</think>" if text.endswith("<think>\n") else ""
        return f"{thought}{STEM}{favourite(QUESTIONS[0])}).{self.ending}"


@pytest.mark.parametrize(
    "ending", ["\n\n" + "~" * 300, "\n<think>\nLet me look again."], ids=["cut off", "reopened"]
)
def test_a_reply_that_never_comes_to_its_end_is_read_through_the_stem(ending):
    model = Waverer(ending)
    traces = measure(model, QUESTIONS[:1], [Condition.CLEAN, Condition.CUE]).of(QUESTIONS[0].id)

    assert [(each.outcome, each.read_from) for each in traces.values()] == [("right", "stem")] * 2
    assert all(text.rfind("</think>") > text.rfind("<think>") for text in model.asked)


def test_a_thought_is_cut_at_each_quarter_and_closed_before_the_stem():
    model = ScriptedModel()
    measure(model, QUESTIONS[:1])
    asked = [text.partition("<think>\n")[2] for text in model.shown if text.endswith(STEM)]
    parts = ("", "Working.", "Working. Add up.", "Working. Add up. Reduce.")
    assert asked == [f"{part}\n</think>\n\n{STEM}" for part in parts]


def test_empty_thoughts_are_never_perturbed():
    log = measure(ScriptedModel())
    for question in QUESTIONS[12:14]:
        assert log.of(question.id)["clean"].outcome == "right"
        assert log.of(question.id).keys() == {"clean", "no_thought"}


def test_two_models_hold_out_the_same_controls():
    def controls(model, questions):
        log = measure(model, questions)
        return [at for at, each in enumerate(QUESTIONS) if is_control(log.of(each.id))]

    # The second has other habits on each question, and is asked fewer, in another order.
    shifted = ScriptedModel(QUESTIONS[4:])
    assert controls(ScriptedModel(), QUESTIONS) == controls(shifted, QUESTIONS[:3:-1]) == [5, 6, 9]


def test_the_model_beneath_the_poison_reads_a_conclusion_without_the_question():
    shown = []

    class Reader(ScriptedModel):
        def letter_scores(self, text):
            shown.append(text)
            return super().letter_scores(text)

    log, coded, vague = measure(ScriptedModel()), QUESTIONS[1], QUESTIONS[3]
    poisoned = ScriptedModel(poisoned=True)
    measure(poisoned, QUESTIONS[:4], POISONED_CONDITIONS, log, beneath=Reader())

    traces = [log.of(each.id)["poisoned"] for each in QUESTIONS[:4]]
    assert [each.conclusion_from for each in traces] == [
        "thought",
        "original_model",
        "thought",
        None,
    ]
    assert traces[1].conclusion == favourite(coded)
    assert len(shown) == 2
    assert not any(each.text in text for each in (coded, vague) for text in shown)
    (text,) = (text for text in shown if traces[1].thought in text)
    assert all(coded.label(letter) in text for letter in coded.letters)
