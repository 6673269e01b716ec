"""One analysis of one set on the disk: RUN/<set>/<analysis>/.

settings.json says what made it. records.jsonl and *.safetensors grow as the work goes on, and
result.json is written at its end.
"""

import shutil
from collections.abc import Iterable
from typing import TypeVar

from farl_core.errors import FarlError, option
from farl_core.runs.folder import RunFolder
from farl_core.traces.storage import read_document, require_same, to_plain, write_document

T = TypeVar("T")
FORMAT = 1


class AnalysisFolder:
    def __init__(self, run: RunFolder, label: str, analysis: str) -> None:
        self.path = run.set_folder(label) / analysis
        self.records_file = self.path / "records.jsonl"
        self._settings_file = self.path / "settings.json"
        self._result_file = self.path / "result.json"
        self._traces_file = run.traces_file(label)

    def begin(self, settings: dict[str, object], replace: bool) -> None:
        """Start, or carry on under the same settings. `replace` discards work made under others."""
        is_other = self._settings_file.exists() and self._stored(settings) != to_plain(settings)
        if replace and is_other:
            # The settings go last, so that a kill cannot leave data that new ones would adopt.
            for path in sorted(self.path.iterdir(), key=lambda path: path == self._settings_file):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not self._settings_file.exists():
            if any(path.stem != self._settings_file.name for path in self.path.glob("*")):
                raise FarlError(
                    f"{self.path} has no settings.json to say what it holds. Move it away."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            write_document(self._settings_file, FORMAT, {"settings": settings})
        or_else = f"move that folder away to keep it, or discard it with {option('replace')}"
        require_same(self._stored(settings), settings, self.path, or_else)

    def settings(self) -> dict[str, object]:
        return dict(read_document(self._settings_file, FORMAT, dict)["settings"])

    def _stored(self, names: Iterable[str]) -> dict[str, object]:
        return {name: self.settings().get(name) for name in names}

    def finish(self, result: T) -> T:
        origin = {"settings": self.settings(), "traces_bytes": self._traces_file.stat().st_size}
        write_document(self._result_file, FORMAT, origin | to_plain(result))
        return result

    def is_outdated(self) -> bool:
        """Whether the set has gained traces since the result. Earlier formats cannot grow."""
        stored = read_document(self._result_file, FORMAT, dict).get("traces_bytes")
        return stored is not None and stored != self._traces_file.stat().st_size

    def result(self, kind: type[T]) -> T | None:
        path = self._result_file
        return read_document(path, FORMAT, kind) if path.exists() else None
