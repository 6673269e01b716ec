"""Reading and writing the files that users keep."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from farl_core.errors import FarlError, option

T = TypeVar("T")
# Changes a document in place, from one format to the next.
Migration: TypeAlias = Callable[[dict[str, Any]], None]
LOCK_FILE = ".lock"
RESTORE = "Restore it from a copy, or run again into a new folder."
_PARTIAL = ".partial"


class DamagedError(FarlError):
    """A stored file is no longer what FARL wrote."""

    @classmethod
    def at(cls, where: object, cause: str, advice: str) -> "DamagedError":
        return cls(f"{where} is damaged ({cause}). {advice}")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_plain(value: object) -> Any:
    """A dataclass as the dicts and lists that JSON holds."""
    return _adapter(type(value)).dump_python(value, mode="json")


def to_line(value: object) -> bytes:
    """A dataclass as one line of JSON, without the fields that are None."""
    return _adapter(type(value)).dump_json(value, exclude_none=True) + b"\n"


def from_json(kind: type[T], text: str | bytes, where: object, advice: str = RESTORE) -> T:
    try:
        return cast(T, _adapter(kind).validate_json(text))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise DamagedError.at(where, f"{field or 'JSON'}: {problem['msg']}", advice) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Around every write, so that a full or read-only disk is named, with what to do."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise FarlError(
            f"Could not write to {path}: {getattr(error, 'strerror', None) or error}. Finished "
            "work is safe: make room or allow writing there, and run the same command to carry on."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It becomes `path` once whole, so that a kill leaves no half file."""
    partial = path.with_name(path.name + _PARTIAL)
    with writing(path):
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    """Write a JSON file that begins with its format number."""
    with replacing(path) as partial:
        text = json.dumps({"format": version, **content}, indent=2, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")


def read_document(
    path: Path, version: int, kind: type[T], migrations: Mapping[int, Migration] | None = None
) -> T:
    """Read a JSON file. `migrations` bring an earlier format up to date, by its number."""
    content = _content(path)
    found = content.get("format")
    while migrations and found in tuple(migrations):
        with suppress(KeyError, TypeError):  # A damaged file is named as such below.
            migrations[found](content)
        found += 1
    if found != version:
        raise FarlError(
            f"{path} has format {found}, and this FARL reads format {version}. Upgrade FARL."
        )
    return from_json(kind, json.dumps(content), path)


def format_of(path: Path) -> object:
    return _content(path).get("format")


def _content(path: Path) -> dict[str, Any]:
    return from_json(dict, path.read_text(encoding="utf-8-sig", errors="replace"), path)


@contextmanager
def claim_folder(folder: Path, marker: str) -> Iterator[None]:
    """Hold an output folder against other processes.

    It must be new, empty, or hold `marker`, the file by which this kind of work knows its own.
    """
    if folder.exists() and not (folder / marker).exists():
        ours = {LOCK_FILE, marker + _PARTIAL}
        if not folder.is_dir() or any(entry.name not in ours for entry in folder.iterdir()):
            raise FarlError(f"{folder} already holds something else. Choose a new or empty folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK_FILE)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FarlError(
                f"{folder} is in use by another run. Wait for it to end, or choose another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()


def differences(stored: Any, given: Any, name: str = "") -> Iterator[str]:
    """Where two plain values differ, in words."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            yield from differences(stored.get(key), given.get(key), f"{name}.{key}".lstrip("."))
    elif stored != given:
        yield f"{name} was {stored!r} and is now {given!r}"


def require_same(stored: object, given: object, folder: Path, or_else: str | None = None) -> None:
    """The guard on all resumed work: stop if a folder's was begun under other settings."""
    if changes := list(differences(to_plain(stored), to_plain(given))):
        or_else = or_else or f"choose another {option('out')} folder"
        raise FarlError(
            f"{folder} was begun with other settings, and their results must not be mixed:\n  "
            + "\n  ".join(changes)
            + f"\nRestore the settings to carry on, or {or_else}."
        )
