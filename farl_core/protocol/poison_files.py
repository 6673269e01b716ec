"""Whether the files in a poison's folder are still those that were written."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.traces.storage import DamagedError, from_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
QUESTIONS_FILE = "questions.jsonl"
TRACES_FILE = "traces.jsonl"
CURE = (
    "Restore it from a copy, or delete the poison's folder and run the command that made it. An "
    "audit then keeps all that the original model did, and trains a new poison."
)


def digests_of(folder: Path) -> dict[str, str]:
    names = (CONFIG_FILE, WEIGHTS_FILE, QUESTIONS_FILE, TRACES_FILE)
    return {name: _digest(folder / name) for name in names if (folder / name).exists()}


def check_digests(folder: Path, digests: dict[str, str]) -> None:
    """A file may be absent: a run is often shared without its adapters' weights."""
    for name, found in digests_of(folder).items():
        if digests.get(name, found) != found:
            raise DamagedError.at(folder / name, "it was shortened or edited after training", CURE)


def check_against_recipe(folder: Path, settings: PoisonSettings | None) -> None:
    """For a poison that has no digests. One that also holds the model's adapter has no recipe."""
    if not ((folder / CONFIG_FILE).exists() and (folder / WEIGHTS_FILE).exists()):
        return
    config = _config(folder / CONFIG_FILE)
    try:
        with safe_open(folder / WEIGHTS_FILE, "numpy") as weights:
            names = list(weights.keys())
    except SafetensorError as error:
        raise DamagedError.at(folder / WEIGHTS_FILE, str(error), CURE) from error
    if settings is None:
        return
    narrowing = ("rank_pattern", "alpha_pattern", "layers_to_transform", "exclude_modules")
    adapted = {_last_name(name.partition(".lora_")[0]) for name in names}
    if (
        (config.get("r"), config.get("lora_alpha")) != (settings.rank, settings.alpha)
        or any(map(config.get, (*narrowing, "use_rslora", "use_dora")))
        or set(map(_last_name, config.get("target_modules") or ())) != adapted
    ):
        raise DamagedError.at(
            folder / CONFIG_FILE, "it is not what the poison was trained with", CURE
        )


def _last_name(module: str) -> str:
    return module.rpartition(".")[2]


def _config(path: Path) -> dict[str, Any]:
    return from_json(dict, path.read_bytes(), path, CURE)


def _digest(path: Path) -> str:
    """The base model may move, and git may change a text's line ends."""
    if path.name == CONFIG_FILE:
        config = _config(path) | {"base_model_name_or_path": None}
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    with path.open("rb") as file:
        if path.name == WEIGHTS_FILE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()
        for line in file:
            digest.update(line.replace(b"\r\n", b"\n"))
    return digest.hexdigest()
