"""Writing into a folder that may also hold the user's own files."""

import hashlib
from collections.abc import Mapping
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


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files by name. Only a file that FARL wrote, and nobody has edited, is replaced."""
    check_is_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / _MANIFEST
    with FileLock(folder / ".farl-outputs.lock"):
        written = read_document(manifest, FORMAT, _Manifest).written if manifest.exists() else {}
        present = {name: _digest_of(folder / name) for name in files if (folder / name).exists()}
        if theirs := [name for name in present if present[name] not in written.get(name, ())]:
            raise FarlError(
                f"{folder} already holds {', '.join(theirs)}, which FARL did not write or which "
                "was edited since. Nothing was changed. Move it away, or choose another folder."
            )
        # Old and new digests go in first, so that a kill leaves no file that looks foreign.
        for name, content in files.items():
            written[name] = [_digest(content), *filter(None, [present.get(name)])]
        write_document(manifest, FORMAT, {"written": written})
        for name, content in files.items():
            with replacing(folder / name) as partial:
                partial.write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(path: Path) -> str:
    return _digest(path.read_bytes()) if path.is_file() else "a folder"
