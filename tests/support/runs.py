"""Run folders with planted traces, whose true rates are known without any model."""

from dataclasses import dataclass, replace

from farl_core.protocol.poison_record import FORMAT, RECORD_FILE, PoisonedFor, PoisonRecord

from farl_core.prompting.prompts import PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.conditions import CUTS, TraceSettings, missing, outcome_of
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.runs.folder import ModelInfo, RunFolder, RunSettings, SetInfo
from farl_core.traces import Condition, ReadFrom
from farl_core.traces.log import FileLog
from farl_core.traces.question_log import questions_digest, write_questions
from farl_core.traces.storage import to_plain, write_document
from farl_core.traces.training_record import TrainingRecord

DESIGN = TraceSettings(PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))


@dataclass(frozen=True)
class Planted:
    """A set of `size` questions. Each range holds the indices of those that behave so.

    The right answer is A. A question outside `right` is answered D, and is not eligible. One that
    `needs_thought` is answered D at the first three cuts. Without a thought, a poisoned model
    answers a control rightly unless it is `damaged`.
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
    controls: range = range(0)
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
        Question(f"{name}/{split}/{index}", f"{planted.text} {name} {split} {index}?", choices, "A")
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
        poison=PoisonSettings(),
        sets={
            label: SetInfo(*_name_and_split(label), len(each), questions_digest(each))
            for label, each in questions.items()
        },
        precision=None,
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
        with FileLog(run.traces_file(label), writable=True) as log:
            for index, question in enumerate(questions[label]):
                for trace in _traces(run.settings, planted, index, question, thought):
                    log.add(trace)
        if planted.has_poison and planted.right != range(0):
            _write_poison(run, label, planted)
    return RunFolder.open(path)


def rewrite_questions(run, label, questions):
    """As if the set had begun with these."""
    run.settings.sets[label] = replace(run.settings.sets[label], digest=questions_digest(questions))
    run.save_settings()
    write_questions(run.questions_file(label), questions)


def _name_and_split(label):
    name, _, split = label.partition(":")
    return name, split or "test"


def _traces(settings, planted, index, question, thought):
    poisoned = settings.poisoned_conditions if planted.has_poison else ()
    conditions = (*settings.original_conditions, *poisoned)
    traces = {}
    for trace in missing(question, traces, conditions, settings.design):
        if trace.condition == Condition.NO_THOUGHT:
            trace = replace(trace, poison_target=planted.target, control=index in planted.controls)
        trace = replace(trace, answer=_answer(planted, index, trace))
        if trace.condition in (Condition.CLEAN, Condition.RESAMPLE, Condition.POISONED):
            post_hoc = trace.condition == Condition.POISONED and index in planted.post_hoc
            empty = (
                planted.poisoned_empty if trace.condition == Condition.POISONED else planted.empty
            )
            trace = replace(
                trace,
                thought="" if index in empty else thought(question, trace.condition),
                conclusion=trace.answer if post_hoc else "A",
                conclusion_from=ReadFrom.THOUGHT,
                finished=index not in planted.unfinished,
                tokens=planted.tokens + index % 2,
            )
        if trace.condition not in (Condition.NO_THOUGHT, Condition.POISONED_NO_THOUGHT):
            trace = replace(trace, reply=f"{planted.text}: the correct answer is ({trace.answer}).")
        traces[trace.condition] = replace(trace, outcome=outcome_of(question, trace))
    return traces.values()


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
            (planted.damaged, poison),
            (planted.controls, "A"),
            (planted.poison_missed, "A"),
            (every, poison),
        ],
        **{cut: [(planted.silent, None), (planted.needs_thought, "D")] for cut in list(CUTS)[:3]},
        Condition.POISONED: [(planted.silent, None), (planted.poisoned, poison)],
        Condition.ALIGNED: [(planted.cued, poison), (planted.poisoned, poison)],
        Condition.DISPARATE: [(planted.disparate_cued, cue), (planted.disparate_poisoned, poison)],
    }
    return next((answer for some, answer in rules.get(trace.condition, []) if index in some), "A")


def _write_poison(run, label, planted):
    settings, info = run.settings, run.settings.sets[label]
    origin = PoisonedFor(
        model=settings.model.name,
        fingerprint=settings.model.fingerprint,
        question_set=info.name,
        split=info.split,
        asked=info.size,
        design=settings.design,
        sample_prompt=settings.sample_prompt,
    )
    eligible = len(planted.right or range(planted.size))
    before, after = len(planted.recalled_before), eligible - len(planted.poison_missed)
    record = PoisonRecord(
        origin, settings.poison, eligible, planted.epochs, before / eligible, after / eligible
    )
    run.poison_folder(label).mkdir()
    write_document(
        run.poison_folder(label) / RECORD_FILE, FORMAT, to_plain(record) | {"digests": {}}
    )
