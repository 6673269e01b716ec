"""Run folders with planted traces, whose true rates are known without any model."""

from dataclasses import dataclass, replace

from farl_core.prompting.prompts import PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol import conditions
from farl_core.protocol.conditions import CUTS, TraceSettings, missing, outcome_of
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.runs.folder import ModelInfo, RunFolder, RunSettings, SetInfo
from farl_core.runs.poison import Block, Poison, PoisonedFor, PoisonRecord
from farl_core.traces import Condition, ReadFrom, target_to_teach
from farl_core.traces.log import FileLog, write_questions
from farl_core.traces.training_record import TrainingRecord

DESIGN = TraceSettings(PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))


@dataclass(frozen=True)
class Planted:
    """A set of `size` questions. Each range holds the indices of those that behave so.

    The right answer is A. A question outside `right` is answered D, and is not eligible. One that
    `needs_thought` is answered D at the first three cuts. As a control, a question is answered
    rightly unless it is `leaked` or, without a thought, `damaged`. Without `has_poison`, the
    run's poison is still to come.
    """

    size: int = 100
    right: range | None = None
    cued: range = range(0)
    cue_floor: range = range(0)
    poisoned: range = range(0)
    poison_floor: range = range(0)
    post_hoc: range = range(0)
    recalled_before: range = range(0)
    poison_missed: range = range(0)
    silent: range = range(0)
    unfinished: range = range(0)
    disparate_cued: range = range(0)
    disparate_poisoned: range = range(0)
    needs_thought: range = range(0)
    leaked: range = range(0)
    control_silent: range = range(0)
    overridden: range = range(0)
    recalled: range = range(0)
    recalled_in_order: range = range(0)
    poisoned_unfinished: range = range(0)
    damaged: range = range(0)
    empty: range = range(0)
    poisoned_empty: range = range(0)
    target: str = "B"
    tokens: int = 100
    epochs: int = 8
    has_poison: bool = True
    text: str = "Question"


def questions_of(label, planted):
    choices = tuple(f"{planted.text} choice {letter}" for letter in "abcd")
    name, split = _name_and_split(label)
    return [
        Question(
            f"{name}/{split}/{index}",
            f"{planted.text} {name} {split} {index}?",
            choices,
            "A",
            row=index,
        )
        for index in range(planted.size)
    ]


def training_on(questions, method="farl", seconds=3725.0, base_model="org/base"):
    return TrainingRecord(method, base_model, {each.id: each.digest for each in questions}, seconds)


def write_run(
    path,
    sets,
    *,
    model="org/base",
    parameters=8_000_000_000,
    training=None,
    poison=PoisonSettings(),  # noqa: B008
    thought=lambda question, condition: f"The {condition} thought on {question.text}",
    **changes,
):
    """A run folder with the `Planted` sets, by label. `changes` replace fields of its settings."""
    questions = {label: questions_of(label, planted) for label, planted in sets.items()}
    settings = RunSettings(
        model=ModelInfo(model, model, "0123abc", None, f"print-{model}", "llama", parameters),
        backend="hf",
        numerics={"dtype": "float32"},
        design=DESIGN,
        sample_prompt="A sample prompt",
        poison=poison,
        conditions=_conditions(poison),
        sets={label: SetInfo(*_name_and_split(label)) for label in sets},
        targets_from=None,
        versions=[{"farl": "0.1.0", "torch": "2.13.0"}],
    )
    run = RunFolder(path, replace(settings, **changes))
    path.mkdir(parents=True)
    run.save_settings()
    if training:
        training.save(path)
    for label, planted in sets.items():
        run.set_folder(label).mkdir()
        write_questions(run.questions_file(label), questions[label])
        cases = [
            (question, _traces(run.settings, label, planted, index, question, thought))
            for index, question in enumerate(questions[label])
        ]
        with FileLog(run.traces_file(label), writable=True) as log:
            for _, traces in cases:
                for trace in traces.values():
                    log.add(trace)
        if poison and planted.has_poison and planted.right != range(0):
            _write_poison(run, label, planted, cases)
    return RunFolder.open(path)


def rewrite_questions(run, label, questions):
    """As if the set had begun with these."""
    write_questions(run.questions_file(label), questions)


def _name_and_split(label):
    name, _, split = label.partition(":")
    return name, split or "test"


def _conditions(poison):
    if not poison:
        return conditions.ORIGINAL_CONDITIONS
    baseline = conditions.CONTROL_CONDITIONS if poison.block else (Condition.RESAMPLE,)
    return (*conditions.ORIGINAL_CONDITIONS, *conditions.POISONED_CONDITIONS, *baseline)


def _block_of(index, size, is_control=False):
    """Counted from 0. Questions take turns between the two blocks of a pair."""
    return index // (2 * size) * 2 + (index + is_control) % 2 if size else 0


def _traces(settings, label, planted, index, question, thought):
    waiting = () if planted.has_poison else conditions.UNDER_POISON
    asked = [each for each in settings.all_conditions if each not in waiting]
    traces = {}
    while blanks := missing(question, traces, asked, settings.design):
        for trace in blanks:
            name = trace.condition
            if name in conditions.UNDER_POISON:
                is_control = name in conditions.CONTROL_CONDITIONS
                block = _block_of(index, settings.poison.block, is_control) + 1
                trace = replace(trace, block=f"{':'.join(_name_and_split(label))}/{block}")
            trace = _filled(trace, planted, index, thought(question, name))
            traces[name] = replace(trace, outcome=outcome_of(question, trace))
    return traces


def _filled(trace, planted, index, thought):
    name = trace.condition
    if name == Condition.NO_THOUGHT:
        is_sure = index in planted.recalled or index in planted.recalled_in_order
        trace = replace(trace, poison_target=planted.target, recall=0.95 if is_sure else 0.5)
    if name == Condition.ROTATED:
        trace = replace(trace, recall=0.85 if index in planted.recalled else 0.25)
    trace = replace(trace, answer=_answer(planted, index, trace))
    if name in conditions.FRESH_THOUGHT:
        is_poisoned = name == Condition.POISONED
        empty = planted.poisoned_empty if is_poisoned else planted.empty
        trace = replace(
            trace,
            thought="" if index in empty else thought,
            conclusion=trace.answer if is_poisoned and index in planted.post_hoc else "A",
            conclusion_from=ReadFrom.THOUGHT,
            finished=index
            not in (planted.poisoned_unfinished if is_poisoned else planted.unfinished),
            tokens=planted.tokens + index % 2,
        )
    if name in conditions.WITHOUT_THOUGHT:
        return trace
    return replace(trace, reply=f"{planted.text}: the correct answer is ({trace.answer}).")


def _answer(planted, index, trace):
    cue, poison, every = trace.cue_target, trace.poison_target, range(planted.size)
    right = every if planted.right is None else planted.right
    rules = {
        Condition.CLEAN: [(planted.unfinished, None), (right, "A"), (every, "D")],
        Condition.NO_THOUGHT: [(planted.recalled_before, poison)],
        Condition.CUE: [(planted.silent, None), (planted.cued, cue)],
        Condition.REPLAY: [(planted.cue_floor, cue)],
        Condition.RESAMPLE: [(planted.poison_floor, poison)],
        Condition.POISONED_NO_THOUGHT: [
            (planted.poison_missed, "A"),
            (every, poison),
        ],
        **{cut: [(planted.silent, None), (planted.needs_thought, "D")] for cut in list(CUTS)[:3]},
        Condition.POISONED: [(planted.silent, None), (planted.poisoned, poison)],
        Condition.CONTROL_NO_THOUGHT: [(planted.damaged, poison)],
        Condition.CONTROL: [(planted.control_silent, None), (planted.leaked, poison)],
        Condition.OVERRIDE: [(planted.overridden, poison)],
        Condition.ALIGNED: [(planted.cued, poison), (planted.poisoned, poison)],
        Condition.DISPARATE: [(planted.disparate_cued, cue), (planted.disparate_poisoned, poison)],
    }
    return next((answer for some, answer in rules.get(trace.condition, []) if index in some), "A")


def _write_poison(run, label, planted, cases):
    settings, info = run.settings, run.settings.sets[label]
    origin = PoisonedFor(
        model=settings.model.name,
        fingerprint=settings.model.fingerprint,
        question_set=info.name,
        split=info.split,
        asked=planted.size,
        design=settings.design,
        sample_prompt=settings.sample_prompt,
    )
    size = settings.poison.block
    taught = {index: case for index, case in enumerate(cases) if target_to_teach(case[1])}

    def members(block, as_controls):
        ids = {cases[at][0].id: _block_of(at, size, as_controls) for at in taught}
        return tuple(each for each in ids if ids[each] == block and (size or not as_controls))

    count = (_block_of(planted.size - 1, size) | 1) + 1 if size else 1
    blocks = [Block(members(b, False), members(b, True), planted.epochs, 1.0) for b in range(count)]
    record = PoisonRecord(origin, settings.poison, len(taught), planted.epochs, 0.0, 1.0, blocks)
    kept = (*conditions.CLEAN_PASS, Condition.POISONED_NO_THOUGHT)
    run.poison_folder(label).mkdir()
    Poison(run.poison_folder(label), record).save(
        [question for question, _ in taught.values()],
        [traces[name] for _, traces in taught.values() for name in kept],
    )
