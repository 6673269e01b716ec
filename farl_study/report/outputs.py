"""Writing into a folder that may also hold the user's own files."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from farl_core.errors import FarlError
from farl_core.traces.storage import read_document, replacing, write_document

_MANIFEST = ".farl-outputs.json"
FORMAT = 1


@dataclass(frozen=True)
class _Manifest:
    """By file name, the digests of what FARL may have left there."""

    written: dict[str, list[str]]


def check_is_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FarlError(f"{folder} is a file. Name a folder for the outputs.")


def write_outputs(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Write the files by name. Only a file that FARL wrote, and nobody has edited, is replaced."""
    check_is_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / _MANIFEST
    with FileLock(folder / ".farl-outputs.lock"), ExitStack() as replaced:
        written = read_document(manifest, FORMAT, _Manifest).written if manifest.exists() else {}
        present = {name: _digest_of(folder / name) for name in files if (folder / name).exists()}
        if theirs := [name for name in present if present[name] not in written.get(name, ())]:
            raise FarlError(
                f"{folder} already holds {', '.join(theirs)}, which FARL did not write or which "
                "was edited since. Nothing was changed. Move it away, or choose another folder."
            )
        for name, content in files.items():
            partial = replaced.enter_context(replacing(folder / name))
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            written[name] = [_digest_of(partial), *filter(None, [present.get(name)])]
        # Old and new digests go in first, so that a kill leaves no file that looks foreign.
        write_document(manifest, FORMAT, {"written": written})


def _digest_of(path: Path) -> str:
    if not path.is_file():
        return "a folder"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
