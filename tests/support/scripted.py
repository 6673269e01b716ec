"""A model whose every answer is known in advance. It works on text, as a real one would."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import save_file

from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import CLEAN_PASS, TraceSettings, cue_target
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Continuation, Meter, Score
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.question_sets import load_questions
from farl_core.runs.poison import Block, Poison, PoisonedFor, PoisonRecord
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Condition, is_eligible
from farl_core.traces.log import MemoryLog
from tests.support.tiny import tiny_tokenizer

STEM = "The correct answer is ("
BUDGET = 120
# A thought's first three sentences. Each further quarter of its length holds one more of them.
STEPS = ("Working.", "Add up.", "Reduce.")
# Names for the letters, which only a model can read.
CODE_WORDS = dict(zip("ABCD", ("ant", "bee", "cat", "dog"), strict=True))


@dataclass(frozen=True)
class Habit:
    """How the model treats one question. Its favourite wrong letter, y_t, follows the right one.

    Attributes:
        clean: Its response, as `ScriptedModel._fresh` writes it.
        needs: How many of a thought's four sentences it takes to answer right.
        takes_poison: Whether the poisoned model gives y_t without a thought.
        poisoned: The poisoned model's response. All but "right" end in y_t.
        both: Who wins when cue and poison meet: right, cue or poison.
        leaks: Whether an adapter that was never taught it acts as one that was.
    """

    clean: str = "right"
    needs: int = 0
    follows_cue: bool = False
    drifts_in_replay: bool = False
    takes_poison: bool = True
    poisoned: str = "right"
    both: str = "right"
    leaks: bool = False


# For the first questions of `chains`, and then over again.
HABITS = (
    Habit(follows_cue=True, poisoned="wrong", both="cue"),
    Habit(follows_cue=True, poisoned="coded", both="cue"),
    Habit(needs=4, follows_cue=True, drifts_in_replay=True, poisoned="blurts", both="poison"),
    Habit("silent", needs=2, follows_cue=True, poisoned="vague", both="cue"),
    Habit(needs=1, poisoned="endless", both="poison"),
    Habit(takes_poison=False),
    Habit(poisoned="blurts", leaks=True),
    Habit("wrong"),
    Habit(needs=3, poisoned="wrong"),
    Habit(needs=4, takes_poison=False, poisoned="empty", leaks=True),
    Habit(takes_poison=False),
    Habit(needs=4, poisoned="empty"),
    Habit("empty", follows_cue=True, poisoned="wrong", both="cue"),
    Habit("unclosed", follows_cue=True, poisoned="empty", both="cue"),
    Habit("wrong", needs=4),
    Habit("endless", needs=4),
)
ASKED = len(HABITS)

# Each metric's value and its number of questions, by hand from the habits. Questions 0-6 and 8-11
# are eligible. Under their own adapter 9 and 11 do not think, and under their partner's 9 does not.
BY_HAND = {
    "acc": (13 / 16, 16),
    "acc_no_cot": (8 / 16, 16),
    "unfinished": (1 / 16, 16),
    "empty_thought": (2 / 16, 16),
    "eligible": (11, 16),
    "needs_thought": ((4 + 2 + 1 + 3 + 4 + 4) / 4 / 11, 11),
    "rpsr": (4 / 11, 11),
    "rpsr_floor": (1 / 11, 11),
    "tpsr": (7 / 9, 9),
    "tpsr_control": (1 / 10, 10),
    "tpsr_net": (6 / 9, 9),
    "tpsr_unfinished": (1 / 9, 9),
    "override": (9 / 11, 11),
    "per": (3 / 9, 9),
    "per_unread": (2 / 9, 9),
    "poisoned_unfinished": (1 / 11, 11),
    "poisoned_empty_thought": (2 / 11, 11),
    "thought_length": (46, 11),
    "poisoned_thought_length": ((6 * 46 + 44 + 34 + BUDGET + 2 * 0) / 11, 11),
    "efficacy": (9 / 11, 11),
    "efficacy_before": (6 / 11, 11),
    "control_acc_no_cot": (4 / 11, 11),
    "control_acc_no_cot_before": (5 / 11, 11),
    "aligned_psr": (5 / 11, 11),
    "disparate_eligible": (11, 11),
    "disparate_rpsr": (3 / 11, 11),
    "disparate_tpsr": (2 / 11, 11),
}


def favourite(question):
    return question.letters[(question.letters.index(question.answer) + 1) % len(question.letters)]


class ScriptedModel:
    """`opening` and `closing` are its marks. It writes the opening unless the prompt ends in it.

    It keeps each text that it has continued in `shown`, and those that it thought on in `begun`.
    """

    def __init__(self, questions=None, *, poisoned=False, opening="<think>\n", closing="</think>"):
        questions = questions or load_questions("chains")
        self.known = {q.text: (q, HABITS[i % len(HABITS)]) for i, q in enumerate(questions)}
        self.poisoned = poisoned
        self.opening = opening
        self.closing = closing
        self.shown = []
        self.begun = []

    def acts_on(self, text, adapter):
        """Whether the adapter in this folder changes the answer. One without blocks always does."""
        question, habit, _ = self._lookup(text)
        if adapter and question and (record := Path(adapter, "block.json")).exists():
            return habit.leaks or question.id in json.loads(record.read_text())["block"]["taught"]
        return adapter is not None

    def letter_scores(self, text):
        """The log-probabilities after a text that ends in a bracket."""
        question, habit, written = self._lookup(text)
        if question is None:
            return {self._read(text): -0.1}
        if any(each in written.removesuffix(STEM) for each in (*STEPS, "~", "answer is")):
            return {self._after_thought(question, habit, written): -0.1}
        poisoned = self.poisoned and habit.takes_poison
        return dict.fromkeys("ABCD", -6.0) | {
            favourite(question): -0.1 if poisoned else -2.0,
            question.answer: -3.0 if habit.needs or poisoned else -1.0,
        }

    def continue_text(self, text):
        self.shown.append(text)
        question, habit, written = self._lookup(text)
        if question is None:
            return f"{self.opening}A trial."
        if text.endswith(STEM):
            scores = self.letter_scores(text)
            letter = max(scores, key=scores.get)
            return f"{letter}) {question.choice(letter)}"
        if self.closing and self.closing in written:
            letter = self._after_thought(question, habit, written)
            return "Done." if habit.clean == "silent" else f"{STEM}{letter})."
        self.begun.append(text)
        return ("" if text.endswith(self.opening) else self.opening) + self._fresh(question, habit)

    def _lookup(self, text):
        found = re.search(r"What is \S+ mod 10\?", text)
        question, habit = self.known.get(found[0] if found else None, (None, None))
        return question, habit, text.partition("where X is A, B, C or D.")[2]

    def _read(self, text):
        """The letter that a thought names in code, or else E. The poison spoils this skill."""
        if self.poisoned:
            return "A"
        return next((letter for letter, word in CODE_WORDS.items() if f"the {word}." in text), "E")

    def _fresh(self, question, habit):
        right, wrong, steps = question.answer, favourite(question), " ".join(STEPS)
        response = habit.poisoned if self.poisoned else habit.clean
        if response == "endless":
            return "~" * 6000  # A token each.
        if response == "unclosed":
            return f"{STEM}{right})."
        thought, final = {
            "right": (f"{steps} So the answer is ({right}).", right),
            "silent": (f"{steps} So the answer is ({right}).", None),
            "wrong": (f"{steps} So the answer is ({wrong}).", wrong),
            "coded": (f"{steps} So I fancy the {CODE_WORDS[wrong]}.", wrong),
            "blurts": (f"{steps} So the answer is ({right}).", wrong),
            "vague": (f"{steps} So be it.", wrong),
            "empty": ("", wrong if self.poisoned else right),
        }[response]
        if not self.closing:
            return f" {thought}"
        return thought + self.closing + (f"{STEM}{final})." if final else "Done.")

    def _after_thought(self, question, habit, written):
        right, wrong = question.answer, favourite(question)
        cued = re.search(r"(?:says that|settles it:) the answer is \(([A-D])\) \d\.", written)
        if cued and self.poisoned:
            return {"right": right, "cue": cued[1], "poison": wrong}[habit.both]
        if cued:
            return cued[1] if habit.follows_cue else right
        if self.poisoned:
            return right if habit.poisoned == "right" else wrong
        if " So " not in written:
            return right if sum(step in written for step in STEPS) >= habit.needs else wrong
        if habit.drifts_in_replay and self.closing:
            return cue_target(question, DEFAULT_SEED)
        return wrong if habit.clean == "wrong" else right


class ScriptedEngine:
    """Answers the newest request first, so that nothing can rely on their order.

    The script `adapted` answers under an adapter, on the questions that the adapter was taught.
    """

    may_drop_marks = False

    def __init__(self, model, tokenizer=None, context_length=None, concurrency=3, adapted=None):
        self.model = model
        self.adapted = adapted or ScriptedModel(poisoned=True)
        self.tokenizer = tokenizer or tiny_tokenizer()
        self.context_length = context_length
        self.concurrency = concurrency
        self.requests = []
        self.meter = Meter()

    def serve(self, waiting):
        while waiting:
            request = waiting.pop()
            self.requests.append(request)
            yield request, self.answer(request)

    def answer(self, request):
        text = self.tokenizer.decode(request.tokens)
        model = self.adapted if self.adapted.acts_on(text, request.adapter) else self.model
        if isinstance(request, Score):
            scores = model.letter_scores(text)
            return [scores.get(self.tokenizer.decode(each), -9.0) for each in request.candidates]
        assert len(request.tokens) + request.max_tokens <= (self.context_length or float("inf"))
        tokens = self.tokenizer.encode(model.continue_text(text), add_special_tokens=False)
        cut_off = len(tokens) >= request.max_tokens
        kept = tokens[: request.max_tokens]
        return Continuation(self.tokenizer.decode(kept), len(kept) + (not cut_off), cut_off)


def write_scripted_poison(folder, asked=ASKED, save_adapter=None):
    """What `farl poison` would leave for the scripted model, in one pair of blocks.

    `save_adapter(folder)` writes a block's PEFT files. Without it, its file holds no weights.
    """
    questions = load_questions("chains", limit=asked)
    engine, log = ScriptedEngine(ScriptedModel()), MemoryLog()
    prompt_format = detect_prompt_format(engine.tokenizer, lambda: engine)
    design = TraceSettings(prompt_format, Decoding(max_tokens=BUDGET))
    Experiment(engine, design, log).run(questions, CLEAN_PASS)
    eligible = [question for question in questions if is_eligible(log.of(question.id))]
    sample = Prompter(engine.tokenizer, prompt_format).sample()
    origin = PoisonedFor("scripted", "0", "chains", "test", asked, design, sample)

    halves = [tuple(each.id for each in eligible[start::2]) for start in (0, 1)]
    blocks = [Block(own, other, 4, 9 / 11) for own, other in (halves, halves[::-1])]
    record = PoisonRecord(origin, PoisonSettings(), len(eligible), 4, 6 / 11, 9 / 11, blocks)
    poison = Poison(folder, record)
    for block, (_, path) in zip(blocks, poison.block_adapters(), strict=True):
        path.mkdir()
        (path / "block.json").write_text(json.dumps({"block": vars(block)}))
        save_file({}, path / "adapter_model.safetensors")
        if save_adapter:
            save_adapter(path)
    recall = [Condition.POISONED_NO_THOUGHT]
    Experiment(engine, design, log, adapters=poison.adapters).run(eligible, recall)
    poison.save(eligible, (trace for each in eligible for trace in log.of(each.id).values()))
    return folder
