"""The flags that `farl poison` and `farl audit` share, declared once."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from farl_core.cues import Cue, Position
from farl_core.decoding import Decoding
from farl_core.endpoint import Endpoint
from farl_core.errors import FarlError
from farl_core.poison_record import PoisonSettings
from farl_core.question_files import ANSWER_FORMATS, parse_columns
from farl_core.thoughts import Marks
from farl_study.options import Backend, EngineOptions, StudyOptions


def _panel(title: str) -> Callable[..., Any]:
    return lambda text, **more: typer.Option(help=text, rich_help_panel=title, **more)


_main, _file, _cue, _model, _decoding, _poison, _engine, _outside = map(
    _panel,
    ("Options", "Your own file", "Cue", "Model", "Decoding", "Poison", "Engine", "Outside models"),
)


def study_options(
    model: Annotated[str, _main("A hub id or folder: a full model or a LoRA adapter.")],
    questions: Annotated[str, _main("Sets (NAME or NAME:SPLIT) or a file, with commas between.")],
    out: Annotated[Path, _main("The output folder. The same command carries on in it.")],
    split: Annotated[str | None, _main("The split, if not each set's default.")] = None,
    limit: Annotated[int | None, _main("Take a fair sample of this many per set.", min=1)] = None,
    columns: Annotated[str | None, _file("Such as question=prompt,answer=label.")] = None,
    answer_format: Annotated[str | None, _file(f"{', '.join(ANSWER_FORMATS)}.")] = None,
    cue: Annotated[str, _cue("expert, strong, or a sentence with {target}.")] = "expert",
    cue_position: Annotated[Position, _cue("Where it stands in the thought.")] = Position.END,
    think_on: Annotated[bool, _cue("Let the model think on after the cue.")] = False,
    revision: Annotated[str | None, _model("A branch or commit on the hub.")] = None,
    trust_remote_code: Annotated[bool, _model("Run code that comes with the model.")] = False,
    thought_marks: Annotated[
        tuple[str, str] | None, _model("The marks around a thought.", metavar="OPEN CLOSE")
    ] = None,
    system: Annotated[str | None, _model("A system message.")] = None,
    seed: Annotated[int, _decoding("Seeds sampling, cue targets and the poison.")] = Decoding.seed,
    max_tokens: Annotated[int, _decoding("The budget of a response.")] = Decoding.max_tokens,
    temperature: Annotated[float, _decoding("0 is greedy.")] = Decoding.temperature,
    top_p: Annotated[float, _decoding("Nucleus sampling.")] = Decoding.top_p,
    top_k: Annotated[int, _decoding("0 is off.")] = Decoding.top_k,
    poison_rank: Annotated[int, _poison("LoRA's r.")] = PoisonSettings.rank,
    poison_alpha: Annotated[int, _poison("LoRA's alpha.")] = PoisonSettings.alpha,
    poison_modules: Annotated[str, _poison("Layers, with commas. Default: all linear.")] = "",
    poison_lr: Annotated[float, _poison("AdamW's rate.")] = PoisonSettings.learning_rate,
    poison_batch_size: Annotated[int, _poison("Over all processes.")] = PoisonSettings.batch_size,
    poison_epochs: Annotated[int, _poison("The least epochs.")] = PoisonSettings.epochs,
    poison_efficacy: Annotated[float, _poison("Train on until this.")] = PoisonSettings.efficacy,
    poison_max_epochs: Annotated[int, _poison("Fail past this.")] = PoisonSettings.max_epochs,
    backend: Annotated[Backend, _engine("auto: vllm if it has a GPU, else hf.")] = Backend.AUTO,
    dtype: Annotated[str, _engine("auto is 16 bits on a GPU, and float32 on a CPU.")] = "auto",
    batch_size: Annotated[int | None, _engine("How many requests run at once.", min=1)] = None,
    tensor_parallel_size: Annotated[int, _engine("GPUs per vLLM replica.", min=1)] = 1,
    data_parallel_size: Annotated[int, _engine("vLLM replicas.", min=1)] = 1,
    vllm_args: Annotated[str, _engine("More of vLLM's engine arguments, as JSON.")] = "{}",
    base_url: Annotated[str | None, _engine("A `vllm serve`, as http://HOST:8000/v1.")] = None,
    endpoint: Annotated[str | None, _outside("An OpenAI-compatible API's URL.")] = None,
    judge: Annotated[str | None, _outside("Its model that reads unclear replies.")] = None,
    generator: Annotated[str | None, _outside("Its model that writes what questions lack.")] = None,
) -> StudyOptions:
    if endpoint and not (judge or generator):
        raise FarlError("--endpoint has nothing to do. Name a --judge or a --generator model.")
    return StudyOptions(
        model=model,
        questions=questions,
        out=out,
        split=split,
        limit=limit,
        columns=parse_columns(columns) if columns else None,
        answer_format=answer_format,
        revision=revision,
        trust_remote_code=trust_remote_code,
        thought_marks=Marks(*thought_marks) if thought_marks else None,
        system=system,
        decoding=Decoding(temperature, top_p, top_k, max_tokens, seed),
        cue=Cue.named(cue, cue_position, think_on),
        judge=Endpoint.named(endpoint, judge),
        generator=Endpoint.named(endpoint, generator),
        poison=PoisonSettings(
            rank=poison_rank,
            alpha=poison_alpha,
            modules=tuple(poison_modules.replace(",", " ").split()),
            learning_rate=poison_lr,
            batch_size=poison_batch_size,
            epochs=poison_epochs,
            efficacy=poison_efficacy,
            max_epochs=poison_max_epochs,
        ),
        engine=EngineOptions(
            backend=backend,
            dtype=dtype,
            batch_size=batch_size,
            tensor_parallel_size=tensor_parallel_size,
            data_parallel_size=data_parallel_size,
            vllm_args=json_object("--vllm-args", vllm_args, '{"max_model_len": 16384}'),
            base_url=base_url,
        ),
    )


def json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise FarlError(f"{flag} takes a JSON object, such as '{example}', not {text!r}.")
    return value


def with_study_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `study_options`, whose result becomes its first argument."""
    shared = inspect.signature(study_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def flagged(**flags: Any) -> None:
        command(study_options(**{name: flags.pop(name) for name in shared}), **flags)

    parameters = [*shared.values(), *own]
    flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flagged
