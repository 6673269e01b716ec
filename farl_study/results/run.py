"""A run as data frames, for notebooks."""

from dataclasses import dataclass
from pathlib import Path

from farl_study.results.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    """An audit. Each call reads its traces anew."""

    folder: RunFolder

    @property
    def path(self) -> Path:
        return self.folder.path
