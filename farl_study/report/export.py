"""Writing into a folder that may also hold the user's own files."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.traces.storage import read_document, replacing, write_document

_CHECKSUMS_FILE = ".farl-outputs.json"
FORMAT = 1


def write_outputs(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Write all the files, by name, or none: only FARL's own, unedited files are replaced."""
    if folder.is_file():
        raise FarlError(f"{folder} is a file. Name a folder for the outputs.")
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / _CHECKSUMS_FILE
    ours = read_document(record, FORMAT, dict)["written"] if record.exists() else {}
    with ExitStack() as replacements:
        for name, content in files.items():
            path = folder / name
            partial = replacements.enter_context(replacing(path))
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            new = _checksum(partial)
            old = _checksum(path) if path.exists() else new
            if old not in (new, *ours.get(name, ())):
                raise FarlError(
                    f"{path} is not as FARL wrote it, so nothing was changed. Move that file away, "
                    "or choose another folder."
                )
            ours[name] = [old, new]  # A kill may leave either version.
        write_document(record, FORMAT, {"written": ours})


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
