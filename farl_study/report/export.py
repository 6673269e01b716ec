"""Writing into a folder that may also hold the user's own files."""

import filecmp
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.traces.storage import replacing

# FARL dates each file that it exports to this microsecond of the current second. Any later edit
# gives the file another date, and so makes it the user's.
_SECOND, _STAMP = 10**9, 271_828_000


def check_is_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FarlError(f"{folder} is a file. Name a folder for the outputs.")


def write_outputs(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Write all the files, by name, or none: only FARL's own, unedited files are replaced."""
    check_is_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as replacements:
        for name, content in files.items():
            path = folder / name
            partial = replacements.enter_context(replacing(path))
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            is_users = path.exists() and path.stat().st_mtime_ns % _SECOND != _STAMP
            if is_users and not filecmp.cmp(path, partial, shallow=False):
                raise FarlError(
                    f"{path} is not as FARL wrote it, so nothing was changed. Move that file away, "
                    "or choose another folder."
                )
            os.utime(partial, ns=(time.time_ns(), int(time.time()) * _SECOND + _STAMP))
