"""One analysis of one set on the disk: RUN/<set>/<analysis>/.

settings.json says what made it. records.jsonl and *.safetensors grow as the work goes on, and
result.json is written at its end.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from farl_core.errors import FarlError
from farl_core.traces.storage import (
    differences,
    from_json,
    read_document,
    to_line,
    to_plain,
    write_document,
)
from farl_study.results.run_folder import RunFolder

T = TypeVar("T")
FORMAT = 1


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def of(cls, run: RunFolder, label: str, analysis: str) -> "Store":
        return cls(run.set_folder(label) / analysis)

    def begin(self, settings: dict[str, Any], replace: bool = False) -> "Store":
        """Start, or carry on under the same settings. `replace` discards work made under others."""
        if changes := self.changes(settings):
            if not replace:
                raise FarlError(
                    f"{self.folder} was made with other settings, and they must not be mixed:\n  "
                    + "\n  ".join(changes)
                    + "\nRestore them, move that folder away to keep it, or discard it with "
                    "--replace."
                )
            self.discard()
        if not self._settings_file.exists():
            if any(path.stem != self._settings_file.name for path in self.folder.glob("*")):
                raise FarlError(
                    f"{self.folder} has no settings.json to say what it holds. Move it away."
                )
            self.folder.mkdir(parents=True, exist_ok=True)
            write_document(self._settings_file, FORMAT, {"settings": settings})
        if self._log.exists():
            with self._log.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
        return self

    def changes(self, settings: dict[str, Any]) -> list[str]:
        if not self._settings_file.exists():
            return []
        return list(differences(self.settings(), to_plain(settings)))

    def settings(self) -> dict[str, Any]:
        stored: dict[str, Any] = read_document(self._settings_file, FORMAT, dict)["settings"]
        return stored

    def discard(self) -> None:
        """The settings go last, so that a kill cannot leave data that new ones would adopt."""
        for path in sorted(self.folder.iterdir(), key=lambda path: path == self._settings_file):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def add(self, record: object) -> None:
        with self._log.open("ab") as file:
            file.write(to_line(record))

    def records(self, kind: type[T]) -> list[T]:
        """A last line without its newline is what a kill left, and is passed over."""
        if not self._log.exists():
            return []
        with self._log.open("rb") as file:
            return [
                from_json(kind, line, f"Line {number} of {self._log}")
                for number, line in enumerate(file, start=1)
                if line.endswith(b"\n") and line.strip()
            ]

    def finish(self, result: T) -> T:
        content = {"settings": self.settings(), **to_plain(result)}
        write_document(self.folder / "result.json", FORMAT, content)
        return result

    def result(self, kind: type[T]) -> T | None:
        path = self.folder / "result.json"
        return read_document(path, FORMAT, kind) if path.exists() else None

    @property
    def _settings_file(self) -> Path:
        return self.folder / "settings.json"

    @property
    def _log(self) -> Path:
        return self.folder / "records.jsonl"
