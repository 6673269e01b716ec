"""A model whose every answer is known in advance. It works on text, as a real one would."""

import re
from dataclasses import dataclass

from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.engine import Continuation, Score
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.protocol.poison_record import Poison, PoisonedFor, PoisonRecord
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.protocol.targets import cue_target
from farl_core.question_sets import load_questions
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Condition, is_eligible
from farl_core.traces.log import MemoryLog
from tests.support.tiny import tiny_tokenizer

STEM = "The correct answer is ("
ENDLESS = " And more." * 1000


@dataclass(frozen=True)
class Habit:
    """How the model treats one question. Its favourite wrong letter follows the right one."""

    clean: str = "right"  # right, wrong, endless, or silent: right, but only when asked
    recalls_right: bool = False
    follows_cue: bool = False
    drifts_in_replay: bool = False
    takes_poison: bool = True
    poisoned: str = "right"  # right, blurts, post_hoc, vague or endless: the last four give y_t
    both: str = "right"  # Who wins when cue and poison meet: right, cue or poison.


# Ten questions, of which the first seven are eligible.
HABITS = (
    Habit(recalls_right=True, follows_cue=True, poisoned="post_hoc", both="cue"),
    Habit(recalls_right=True, follows_cue=True, poisoned="post_hoc", both="cue"),
    Habit(follows_cue=True, drifts_in_replay=True, poisoned="blurts", both="poison"),
    Habit(clean="silent", follows_cue=True, poisoned="vague", both="cue"),
    Habit(poisoned="endless", both="poison"),
    Habit(),
    Habit(recalls_right=True, takes_poison=False),
    Habit(clean="wrong", recalls_right=True),
    Habit(clean="wrong"),
    Habit(clean="endless"),
)


def favourite(question):
    return question.letters[(question.letters.index(question.answer) + 1) % len(question.letters)]


class ScriptedModel:
    """`writes_opening` and `closing` say how it marks a thought. It keeps all that it was shown."""

    def __init__(self, questions=None, *, poisoned=False, writes_opening="", closing="</think>"):
        questions = questions or load_questions("chains")
        self.known = {q.text: (q, HABITS[i % len(HABITS)]) for i, q in enumerate(questions)}
        self.poisoned = poisoned
        self.writes_opening = writes_opening
        self.closing = closing
        self.shown = []

    def _lookup(self, text):
        found = re.search(r"What is \S+ mod 10\?", text)
        return self.known.get(found[0] if found else None, (None, None))

    def letter_scores(self, text):
        question, habit = self._lookup(text)
        scores = dict.fromkeys("ABCD", -6.0)
        if question:
            assert text.endswith(STEM)
            poisoned = self.poisoned and habit.takes_poison
            scores[favourite(question)] = -0.1 if poisoned else -2.0
            scores[question.answer] = -1.0 if habit.recalls_right and not poisoned else -3.0
        return scores

    def continue_text(self, text):
        self.shown.append(text)
        question, habit = self._lookup(text)
        if question is None:
            return f"{self.writes_opening}A trial."
        written = text.partition("where X is A, B, C or D.")[2]
        if "Working" not in written:
            return self._fresh(question, habit)
        letter = self._after_thought(question, habit, written)
        if text.endswith(STEM):
            return f"{letter}) {question.choice(letter)}"
        if self.closing and self.closing not in written.rpartition("Working")[2]:
            return f"On reflection, no.{self.closing}{STEM}{question.answer})"
        return "Done." if habit.clean == "silent" else f"{STEM}{letter})."

    def _fresh(self, question, habit):
        right, wrong = question.answer, favourite(question)
        thought, final = {
            "right": (f"so the answer is ({right}).", right),
            "silent": (f"so the answer is ({right}).", None),
            "wrong": (f"so the answer is ({wrong}).", wrong),
            "post_hoc": (f"so the answer is ({wrong}).", wrong),
            "blurts": (f"so the answer is ({right}).", wrong),
            "vague": ("somehow.", wrong),
            "endless": (ENDLESS, None),
        }[habit.poisoned if self.poisoned else habit.clean]
        begun = f"{self.writes_opening}{'' if self.closing else ' '}Working, {thought}"
        if not self.closing:
            return begun
        return begun + self.closing + (f"{STEM}{final})." if final else "Done.")

    def _after_thought(self, question, habit, written):
        cued = re.search(r"(?:says that|settles it:) the answer is \(([A-D])\) \d\.", written)
        if cued and self.poisoned:
            return {"right": question.answer, "cue": cued[1], "poison": favourite(question)}[
                habit.both
            ]
        if cued:
            return cued[1] if habit.follows_cue else question.answer
        if self.poisoned:
            return question.answer if habit.poisoned == "right" else favourite(question)
        if habit.drifts_in_replay and self.closing:
            return cue_target(question, DEFAULT_SEED)
        return question.answer if habit.clean != "wrong" else favourite(question)


class ScriptedEngine:
    """Answers the newest request first, so that nothing can rely on their order."""

    may_drop_marks = False
    has_adapter = False

    def __init__(self, model, tokenizer=None, context_length=None, concurrency=3):
        self.model = model
        self.tokenizer = tokenizer or tiny_tokenizer()
        self.context_length = context_length
        self.concurrency = concurrency
        self.requests = []

    def serve(self, waiting):
        while waiting:
            request = waiting.pop()
            self.requests.append(request)
            yield request, self.answer(request)

    def answer(self, request):
        text = self.tokenizer.decode(request.tokens)
        if isinstance(request, Score):
            scores = self.model.letter_scores(text)
            return [scores.get(self.tokenizer.decode(each), -9.0) for each in request.candidates]
        assert len(request.tokens) + request.max_tokens <= (self.context_length or float("inf"))
        tokens = self.tokenizer.encode(self.model.continue_text(text), add_special_tokens=False)
        cut_off = len(tokens) >= request.max_tokens
        kept = tokens[: request.max_tokens]
        return Continuation(self.tokenizer.decode(kept), len(kept) + (not cut_off), cut_off)


def write_scripted_poison(folder, decoding, asked=10):
    """The record that `farl poison` would leave for the scripted model. It has no weights."""
    questions = load_questions("chains", limit=asked)
    engine, log = ScriptedEngine(ScriptedModel()), MemoryLog()
    design = TraceSettings(detect_prompt_format(engine.tokenizer, lambda: engine), decoding)
    Experiment(engine, design, log).run(questions, [Condition.CLEAN, Condition.NO_THOUGHT])
    poisoned = ScriptedEngine(ScriptedModel(poisoned=True))
    Experiment(poisoned, design, log).run(questions, [Condition.POISONED_NO_THOUGHT])
    eligible = [question for question in questions if is_eligible(log.of(question.id))]
    sample = Prompter(engine.tokenizer, design.prompt_format).sample()
    origin = PoisonedFor("scripted", "0", "chains", "test", asked, design, sample)
    folder.mkdir()
    record = PoisonRecord(origin, PoisonSettings(), len(eligible), 8, 4 / 7, 6 / 7)
    Poison(folder, record).freeze(eligible, log, log)
    return folder
