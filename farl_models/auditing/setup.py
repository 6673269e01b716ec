"""Begin a run folder: its settings and its questions."""

from importlib.metadata import distributions

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.question_sets import SPLITS, QuestionSet, load_questions
from farl_core.runs.folder import (
    Check,
    ModelInfo,
    RunFolder,
    RunSettings,
    SetInfo,
)
from farl_core.traces import Condition
from farl_core.traces.question_log import questions_digest, write_questions
from farl_core.traces.training_record import Part, TrainingRecord
from farl_models.auditing.options import AuditOptions
from farl_models.auditing.resuming import begun_run, carry_on
from farl_models.engines.runner import Runner
from farl_models.loading import ModelSource

_RECORDED_VERSIONS = {"farl", "peft", "torch", "transformers", "vllm"}


def begin_run(options: AuditOptions, runner: Runner, sets: dict[str, QuestionSet]) -> RunFolder:
    """Write the settings and the questions. The engine starts only to see how a model thinks."""
    stored, source = begun_run(options.out), runner.source
    begun = stored.settings if stored else None
    tokenizer = source.load_tokenizer()
    design = options.prepare(tokenizer, runner.original, begun.design if begun else None)
    other = RunFolder.open(options.targets_from) if options.targets_from else None
    settings = RunSettings(
        model=describe_model(source),
        backend=runner.options.backend,
        numerics=runner.numerics(),
        design=design,
        sample_prompt=Prompter(tokenizer, design.prompt_format).sample(),
        poison=options.poison_settings(begun.poison.recipe if begun else None),
        sets={
            label: SetInfo(name, split, len(questions), questions_digest(questions))
            for label, (name, split, questions, _) in sets.items()
        },
        precision=options.precision,
        targets_from=other.settings.model.fingerprint if other else None,
        versions=[_versions()],
        sweep=design.cue.variants(options.sweep or (), options.sweep_cue or ()),
        checks=tuple(dict.fromkeys(options.check or ())),
        generator=options.generator,
        gated=tuple(label for label, each in sets.items() if each.gated),
    )
    run = RunFolder(options.out, carry_on(stored, settings, sets) if stored else settings)
    run.save_settings()
    if training := source.training_record():
        training.save(run.path)
    for label, selected in sets.items():
        if not (stored and run.questions_file(label).exists()):
            run.set_folder(label).mkdir(exist_ok=True)
            write_questions(run.questions_file(label), selected.questions)
    return run


def held_out_sets(
    asked: dict[str, QuestionSet], training: TrainingRecord
) -> dict[str, QuestionSet]:
    """The validation split of each set that the model was trained on, for held-out figures."""
    split = "validation"
    trained = {
        each.name
        for each in asked.values()
        if Part.TRAINED_ON in map(training.part_of, each.questions)
    }
    present = {each.name for each in asked.values() if each.split == split}
    return {
        f"{name}:{split}": QuestionSet(name, split, load_questions(name, split))
        for name in sorted(trained - present)
        if split in SPLITS.get(name, ())
    }


def limited(sets: dict[str, QuestionSet], limit: int | None) -> dict[str, QuestionSet]:
    return {label: each._replace(questions=each.questions[:limit]) for label, each in sets.items()}


def refuse_idle_checks(options: AuditOptions, sets: dict[str, QuestionSet]) -> None:
    """Refuse a check of the poison that would have nothing to measure."""
    questions = [question for selected in sets.values() for question in selected.questions]
    has_paraphrases = options.generator or any(question.paraphrase for question in questions)
    for check, possible, need in (
        (
            Check.LOCALITY,
            len({selected.name for selected in sets.values()}) > 1,
            f"another set to measure it on. Add one to {option('questions')}",
        ),
        (
            Check.GENERALISATION,
            has_paraphrases,
            f"paraphrases. Give your file a paraphrase column, or name a {option('generator')}",
        ),
        (
            Check.REORDERING,
            any(len(question.choices) > 2 for question in questions),
            "questions with three choices or more. Leave it out",
        ),
    ):
        if check in (options.check or ()) and not possible:
            raise FarlError(f"{option('check', check.value)} needs {need}.")


def describe_model(source: ModelSource) -> ModelInfo:
    skeleton = source.skeleton()
    return ModelInfo(
        name=source.name,
        base=source.base,
        revision=source.revision,
        adapter=str(source.adapter) if source.adapter else None,
        fingerprint=source.fingerprint(),
        architecture=skeleton.config.model_type,
        parameters=skeleton.num_parameters(),
    )


def borrowed_targets(options: AuditOptions, sets: dict[str, QuestionSet]) -> dict[str, str]:
    """y_t by question id, from the run that `--targets-from` names."""
    if options.targets_from is None:
        return {}
    other = RunFolder.open(options.targets_from)
    theirs = {
        (question.id, question.digest): traces[Condition.NO_THOUGHT].poison_target
        for label in other.settings.sets
        for question, traces, _ in other.cases(label)
        if Condition.NO_THOUGHT in traces
    }
    questions = [question for selected in sets.values() for question in selected.questions]
    if absent := [each.id for each in questions if (each.id, each.digest) not in theirs]:
        raise FarlError(
            f"{other.path} has no target for {len(absent)} of these questions, such as "
            f"{absent[0]}. Finish that audit on the same sets, or give a "
            f"{option('limit')} within it."
        )
    return {each.id: target for each in questions if (target := theirs[each.id, each.digest])}


def _versions() -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in distributions() if each.name}
    return {name: installed[name] for name in sorted(_RECORDED_VERSIONS & installed.keys())}
