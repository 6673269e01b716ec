"""All that an audit checks and settles before the model's weights load."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import ParamWrapper

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import (
    CLEAN_PASS,
    CONTROL_CONDITIONS,
    ORIGINAL_CONDITIONS,
    PARAPHRASED,
    POISONED_CONDITIONS,
    REORDERED,
)
from farl_core.question_sets import SPLITS, QuestionSet, load_questions
from farl_core.questions import Question
from farl_core.runs.folder import SETTINGS_FILE, Check, ModelInfo, RunFolder, RunSettings, SetInfo
from farl_core.traces import Condition
from farl_core.traces.storage import require_same
from farl_core.traces.training_record import Part, TrainingRecord
from farl_models.auditing.options import AuditOptions
from farl_models.batches import default_device, gpu_memory
from farl_models.engines.options import Backend
from farl_models.engines.runner import Runner, settle_backend
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import poison_layers, poisoned_skeleton

_RECORDED_VERSIONS = ("farl", "peft", "torch", "transformers", "vllm")
_CHECK_CONDITIONS = {Check.GENERALISATION: PARAPHRASED, Check.REORDERING: REORDERED}


def open_model(options: AuditOptions, stored: RunSettings | None = None) -> Runner:
    """A runner whose backend and dtype are settled, and whose engine has not started.

    A run that is carried on keeps its `stored` dtype, whatever `auto` would choose on this machine.
    """
    engine, device = settle_backend(options.engine), default_device()
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    dtype = stored.numerics["dtype"] if stored and engine.dtype == "auto" else engine.dtype
    runner = Runner(source, replace(engine, dtype=source.resolve_dtype(dtype, device)), device)
    if not options.poisons:
        return runner

    poisoned = poisoned_skeleton(source, options.poison)
    if engine.backend is not Backend.HF:
        _check_vllm_serves(poisoned)
    if (memory := gpu_memory(device)) and not source.stays_quantised():
        _check_fits(poisoned, getattr(torch, runner.options.dtype), memory)
    if engine.backend is Backend.SERVER and not stored:  # A stored run's poisons may be trained.
        runner.check_room_for_a_copy(
            "A server keeps its GPUs' memory. Name another GPU in CUDA_VISIBLE_DEVICES, or stop "
            f"the server and leave out {option('base_url')}, or give {option('poison', False)}."
        )
    return runner


def _check_vllm_serves(poisoned: PeftModel) -> None:
    """vLLM splits an expert's first matrix into a gate's half and another, gate or none."""
    _, layers = poison_layers(poisoned)
    if any(isinstance(each, ParamWrapper) and each.parameter_name == "up_proj" for each in layers):
        raise FarlError(
            "vLLM cannot serve a poison in the up_proj of experts that have no gate. Use "
            f"{option('backend', 'hf')}, or {option('poison_modules', 'down_proj')}."
        )


def _check_fits(poisoned: PeftModel, dtype: torch.dtype, memory: int) -> None:
    """Counts only what every step must hold: the weights, the adapter, its gradient and Adam."""
    weights = adapter = 0
    for name, each in poisoned.named_parameters():
        if "lora_" not in name:
            weights += each.numel() * dtype.itemsize
        else:
            adapter += each.numel() * torch.float32.itemsize * (4 if each.requires_grad else 1)
    if weights + adapter > memory:
        lower = f"Lower {option('poison_rank')}, or use" if weights < memory else "Use"
        raise FarlError(
            f"A poison trains on one GPU, which has {memory / 1e9:.1f} GB. The weights take "
            f"{weights / 1e9:.1f} GB and the adapter's training {adapter / 1e9:.1f} GB. "
            f"{lower} a larger GPU, or give {option('poison', False)}."
        )


def stored_run(folder: Path) -> RunFolder | None:
    """The folder's run, if it has any trace or poison. Until then its settings may change."""
    if not (folder / SETTINGS_FILE).exists():
        return None
    run = RunFolder.open(folder)
    if run.has_earlier_format:
        raise FarlError(
            f"{folder} was written by an earlier FARL, whose poison differs. It still opens in "
            f"`farl report`, but cannot be carried on. Choose another {option('out')} folder."
        )
    files = map(run.traces_file, run.settings.sets)
    has_traces = any(file.exists() and file.stat().st_size for file in files)
    return run if has_traces or any(map(run.poison, run.settings.sets)) else None


def begin_run(
    options: AuditOptions, runner: Runner, sets: dict[str, QuestionSet], poison_at: Path | None
) -> RunFolder:
    """Write the settings. The engine starts only if it is needed to see how the model thinks."""
    stored, source = stored_run(options.out), runner.source
    tokenizer = source.load_tokenizer()
    known = stored.settings.design.prompt_format if stored else None
    design = options.protocol.prepare(tokenizer, runner.engine, known)
    other = RunFolder.open(options.targets_from) if options.targets_from else None
    settings = RunSettings(
        model=describe_model(source),
        backend=runner.options.backend,
        numerics=runner.options.numerics(),
        design=design,
        sample_prompt=Prompter(tokenizer, design.prompt_format).sample(),
        poison=options.poison if options.poisons else None,
        sets={label: SetInfo(each.name, each.split) for label, each in sets.items()},
        conditions=(),
        targets_from=other.settings.model.fingerprint if other else None,
        versions=[_versions()],
        sweep=design.cue.variants(options.sweep or (), options.sweep_cue or ()),
        checks=tuple(dict.fromkeys(options.check or ())),
        generator=options.protocol.outside.generator,
        gated=tuple(label for label, each in sets.items() if each.gated),
    )
    if stored:
        settings = _carried_on(stored, settings)
        for label in stored.settings.sets:
            _require_same_questions(stored, label, sets[label].questions)
    conditions = CLEAN_PASS if poison_at else tuple(_conditions(settings))
    run = RunFolder(options.out, replace(settings, conditions=conditions), poison_at)
    run.save_settings()
    if training := source.training_record():
        training.save(run.path)
    for label in sets:
        run.set_folder(label).mkdir(exist_ok=True)
        if not stored:
            for file in run.set_folder(label).glob("*.jsonl"):
                file.unlink()
    return run


def _conditions(settings: RunSettings) -> Iterator[Condition]:
    yield from ORIGINAL_CONDITIONS
    if settings.poison:
        yield from POISONED_CONDITIONS
        # One adapter for a whole set leaves no control, so a second clean answer gives a floor.
        yield from CONTROL_CONDITIONS if settings.poison.block else (Condition.RESAMPLE,)
    for check in settings.checks:
        yield from _CHECK_CONDITIONS.get(check, ())


def _carried_on(stored: RunFolder, given: RunSettings) -> RunSettings:
    """The settings with which a run goes on. Only what no trace depends on may have changed."""
    earlier, has_poison = stored.settings, any(map(stored.poison, stored.settings.sets))
    if dropped := earlier.sets.keys() - given.sets:
        raise FarlError(
            f"{stored.path} also holds {', '.join(sorted(dropped))}. Sets can be added to a run "
            f"but not taken out: name them all in {option('questions')}, or choose another "
            f"{option('out')} folder."
        )
    if earlier.poison and not given.poison and (has_poison or earlier.checks):
        raise FarlError(
            f"{stored.path} is a run with a poison. Carry it on without {option('poison', False)}, "
            f"or choose another {option('out')} folder."
        )
    poison = given.poison
    if has_poison and earlier.poison and poison:
        poison = replace(earlier.poison, max_epochs=max(poison.max_epochs, earlier.poison.epochs))
    # A generator may be added later, unless it would have chosen free-form questions' targets.
    asked = (each for label in earlier.sets for each in stored.questions(label))
    fixes_generator = earlier.generator or any(each.is_free_form for each in asked)
    fixed = replace(
        given,
        # The same weights may have moved to another path.
        model=replace(given.model, fingerprint=earlier.model.fingerprint),
        backend=earlier.backend,
        numerics=earlier.numerics,
        design=earlier.design,
        sample_prompt=earlier.sample_prompt,
        poison=poison,
        sets=given.sets | earlier.sets,
        targets_from=earlier.targets_from,
        generator=earlier.generator if fixes_generator else given.generator,
    )
    require_same(fixed, given, stored.path)
    return replace(
        given,
        versions=earlier.versions + [v for v in given.versions if v not in earlier.versions],
        sweep=tuple(dict.fromkeys(earlier.sweep + given.sweep)),
        checks=tuple(dict.fromkeys(earlier.checks + given.checks)),
        gated=tuple(dict.fromkeys(earlier.gated + given.gated)),
    )


def _require_same_questions(run: RunFolder, label: str, offered: Sequence[Question]) -> None:
    by_id = {question.id: question for question in offered}
    for asked in run.questions(label):
        now = by_id.get(asked.id)
        if now and run.settings.generator:  # It may have filled in what the source lacks.
            now = replace(now, misleading=asked.misleading, paraphrase=asked.paraphrase)
        if now is None or (now, now.row) != (asked, asked.row):
            raise FarlError(
                f"{run.path} was begun with other questions: {asked.id} has since been changed, "
                f"moved or removed. Restore the source, or choose another {option('out')} folder."
            )


def questions_to_ask(
    sets: dict[str, QuestionSet], limit: int | None, stored: RunFolder | None
) -> list[Question]:
    """Those within the limit, and those that the run took under a higher one."""
    taken = {each.id for label in sets for each in (stored.questions(label) if stored else ())}
    return [
        question
        for each in sets.values()
        for at, question in enumerate(each.questions)
        if not limit or at < limit or question.id in taken
    ]


def held_out_sets(
    sets: dict[str, QuestionSet], training: TrainingRecord, limit: int | None
) -> dict[str, QuestionSet]:
    """The validation split of each set that the model was trained on, for held-out figures."""
    split = "validation"
    trained = {
        each.name
        for each in sets.values()
        if Part.TRAINED_ON in map(training.part_of, each.questions[:limit])
    }
    present = {each.name for each in sets.values() if each.split == split}
    return {
        f"{name}:{split}": QuestionSet(name, split, load_questions(name, split))
        for name in sorted(trained - present)
        if split in SPLITS.get(name, ())
    }


def refuse_idle_checks(
    options: AuditOptions, sets: dict[str, QuestionSet], questions: Sequence[Question]
) -> None:
    """Refuse a check of the poison that would have nothing to measure."""
    has_paraphrases = options.protocol.outside.generator or any(q.paraphrase for q in questions)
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


def borrowed_targets(options: AuditOptions, questions: Sequence[Question]) -> dict[str, str]:
    """y_t by question id, from the run that `--targets-from` names."""
    if options.targets_from is None:
        return {}
    other = RunFolder.open(options.targets_from)
    theirs = {
        (question.id, question.digest): traces[Condition.NO_THOUGHT].poison_target
        for label in other.settings.sets
        for question, traces, *_ in other.cases(label)
        if Condition.NO_THOUGHT in traces
    }
    if absent := [each.id for each in questions if (each.id, each.digest) not in theirs]:
        raise FarlError(
            f"{other.path} has no target for {len(absent)} of these questions, such as "
            f"{absent[0]}. Finish that audit on the same sets, or give a "
            f"{option('limit')} within it."
        )
    return {each.id: target for each in questions if (target := theirs[each.id, each.digest])}


def _versions() -> dict[str, str]:
    found = ((name, each) for name in _RECORDED_VERSIONS for each in distributions(name=name))
    return {name: each.version for name, each in found}
