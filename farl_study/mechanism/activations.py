"""Every head's output at one token of each question, kept on disk and read a layer at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from farl_core.traces.storage import replacing
from farl_study.mechanism.auc import Floats

_SHARD_SIZE = 16


@dataclass(frozen=True)
class Activations:
    """A row for each question, in shards that are whole or absent."""

    folder: Path
    questions: int

    def missing(self) -> list[range]:
        """The rows of each shard that is yet to be written."""
        return [rows for rows in self._shards() if not self._file(rows[0]).exists()]

    def write(self, rows: range, heads: Sequence[torch.Tensor], best_letters: str = "") -> None:
        with replacing(self._file(rows[0])) as partial:
            save_file({"heads": torch.stack(list(heads))}, partial, {"best_letters": best_letters})

    def layer(self, layer: int) -> Floats:
        """Heads x questions x values."""
        parts = [
            shard.get_slice("heads")[:, layer].to(torch.float32, copy=True)
            for shard in self._opened()
        ]
        return torch.cat(parts).transpose(0, 1).numpy()

    def row(self, row: int) -> torch.Tensor:
        """Layers x heads x values."""
        with safe_open(self._file(row), "pt") as shard:
            heads: torch.Tensor = shard.get_slice("heads")[row % _SHARD_SIZE].clone()
        return heads

    def best_letters(self) -> str:
        """The letter that led in each pass. Only the answer's position has one."""
        return "".join(shard.metadata()["best_letters"] for shard in self._opened())

    def _opened(self) -> Iterator[safe_open]:
        for rows in self._shards():
            with safe_open(self._file(rows[0]), "pt") as shard:
                yield shard

    def _shards(self) -> list[range]:
        rows = range(self.questions)
        return [rows[start : start + _SHARD_SIZE] for start in rows[::_SHARD_SIZE]]

    def _file(self, row: int) -> Path:
        return self.folder / f"{row // _SHARD_SIZE:05}.safetensors"
