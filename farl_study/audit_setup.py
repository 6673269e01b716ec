"""Begin a run folder, or make sure that an existing one belongs to this very command."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from farl_core.engine import Engine
from farl_core.errors import FarlError
from farl_core.format_detection import detect_prompt_format
from farl_core.prompts import Prompter, PromptFormat
from farl_core.question_log import questions_digest, write_questions
from farl_core.storage import require_same
from farl_core.thoughts import Marks
from farl_core.traces import Condition
from farl_study.backends import numerics
from farl_study.options import AuditOptions
from farl_study.run_folder import SETTINGS_FILE, Check, ModelInfo, RunFolder, RunSettings, SetInfo
from farl_study.selection import Selected
from farl_torch.models import ModelSource

_RECORDED_VERSIONS = {"farl", "peft", "torch", "transformers", "vllm"}


def open_run(
    options: AuditOptions,
    source: ModelSource,
    sets: dict[str, Selected],
    engine: Callable[[], Engine],
) -> RunFolder:
    """`engine` is called only for a new run's trial generation."""
    stored = _begun_run(options.out)
    tokenizer = source.load_tokenizer()
    if stored and _agrees(stored.settings.design.prompt_format, options):
        prompt_format = stored.settings.design.prompt_format
    else:
        prompt_format = detect_prompt_format(
            tokenizer, engine, options.thought_marks, options.system
        )
    other = RunFolder.open(options.targets_from) if options.targets_from else None
    settings = RunSettings(
        model=describe_model(source),
        backend=options.engine.backend,
        numerics=numerics(options.engine),
        design=options.design(prompt_format),
        sample_prompt=Prompter(tokenizer, prompt_format).sample(),
        poison=options.poison,
        sets={
            label: SetInfo(name, split, len(questions), questions_digest(questions))
            for label, (name, split, questions) in sets.items()
        },
        precision=options.precision,
        targets_from=other.settings.model.fingerprint if other else None,
        versions=[_versions()],
        sweep=options.sweep,
        checks=options.checks,
        generator=options.generator.model if options.generator else None,
    )
    run = RunFolder(options.out, _carried_on(stored, settings) if stored else settings)
    run.save_settings()
    if training := source.training_record():
        training.save(run.path)
    for label, selected in sets.items():
        if not (stored and run.questions_file(label).exists()):
            run.set_folder(label).mkdir(exist_ok=True)
            write_questions(run.questions_file(label), selected.questions)
    return run


def check_checks(options: AuditOptions, sets: dict[str, Selected]) -> None:
    """Refuse a check of the poison that would have nothing to measure."""
    questions = [question for selected in sets.values() for question in selected.questions]
    has_paraphrases = options.generator or any(question.paraphrase for question in questions)
    for check, possible, need in (
        (
            Check.LOCALITY,
            len({selected.name for selected in sets.values()}) > 1,
            "another set to measure it on. Add one to --questions",
        ),
        (
            Check.GENERALISATION,
            has_paraphrases,
            "paraphrases. Give your file a paraphrase column, or name a --generator",
        ),
        (
            Check.REORDERING,
            any(len(question.choices) > 2 for question in questions),
            "questions with three choices or more. Leave it out",
        ),
    ):
        if check in options.checks and not possible:
            raise FarlError(f"--check {check} needs {need}.")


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


def borrowed_targets(options: AuditOptions, sets: dict[str, Selected]) -> dict[str, str]:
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
            f"{absent[0]}. Finish that audit on the same sets, or give a --limit within it."
        )
    return {each.id: target for each in questions if (target := theirs[each.id, each.digest])}


def _begun_run(folder: Path) -> RunFolder | None:
    """The folder's run, if it has any trace. One whose engine never started may change freely."""
    if not (folder / SETTINGS_FILE).exists():
        return None
    run = RunFolder.open(folder)
    files = map(run.traces_file, run.settings.sets)
    return run if any(file.exists() and file.stat().st_size for file in files) else None


def _agrees(stored: PromptFormat, options: AuditOptions) -> bool:
    marks = Marks(stored.thought.opening, stored.thought.closing)
    return options.system == stored.chat.system and options.thought_marks in (None, marks)


def _carried_on(stored: RunFolder, given: RunSettings) -> RunSettings:
    """The settings with which a run carries on. Only what no trace depends on may have changed."""
    earlier = stored.settings
    _check_poisons_remain(stored)
    has_poison = any(map(stored.poison, earlier.sets))
    poison = replace(earlier.poison, max_epochs=max(given.poison.max_epochs, earlier.poison.epochs))
    comparable = replace(
        earlier,
        # The same weights may have moved to another path.
        model=replace(given.model, fingerprint=earlier.model.fingerprint),
        poison=poison if has_poison else given.poison,
        sets=given.sets
        | {label: earlier.sets[label] for label in earlier.sets.keys() & given.sets},
        versions=given.versions,
        sweep=given.sweep,
        checks=given.checks,
        # It may join later for paraphrases, as long as it would have had nothing to write before.
        generator=earlier.generator or (None if _has_free_form(stored) else given.generator),
    )
    require_same(comparable, given, stored.path)
    if dropped := earlier.sets.keys() - given.sets:
        raise FarlError(
            f"{stored.path} also holds {', '.join(sorted(dropped))}. Sets can be added to a run "
            "but not taken out: name them all in --questions, or choose another --out folder."
        )
    newer = [versions for versions in given.versions if versions not in earlier.versions]
    return replace(
        given,
        versions=earlier.versions + newer,
        sweep=tuple(dict.fromkeys(earlier.sweep + given.sweep)),
        checks=tuple(dict.fromkeys(earlier.checks + given.checks)),
    )


def _check_poisons_remain(run: RunFolder) -> None:
    conditions = set(run.settings.poisoned_conditions)
    for label in run.settings.sets:
        if not run.poison(label) and any(conditions & set(c.traces) for c in run.cases(label)):
            raise FarlError(
                f"{run.poison_folder(label)} is gone, but traces under that poison remain, and "
                "must not be mixed with a new one's. Restore it, or choose another --out folder."
            )


def _has_free_form(run: RunFolder) -> bool:
    return any(
        case.question.is_free_form for label in run.settings.sets for case in run.cases(label)
    )


def _versions() -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in distributions() if each.name}
    return {name: installed[name] for name in sorted(_RECORDED_VERSIONS & installed.keys())}
