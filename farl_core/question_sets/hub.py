"""Datasets from the hub, or from the mirror that `FARL_DATA_DIR` names."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError


def load_hub_rows(hub_id: str, config: str | None, split: str) -> Iterable[dict[str, Any]]:
    """The rows of a hub dataset. A mirror is used for the datasets that it holds."""
    import datasets  # Slow to import, and `chains` does not need it.

    local = mirrored(hub_id)
    try:
        rows: Iterable[dict[str, Any]] = datasets.load_dataset(
            str(local or hub_id), config, split=split
        )
    except Exception as error:  # datasets, the hub client and httpx share no base class.
        raise FarlError(_load_failure(hub_id, split, local, error)) from error
    return rows


def mirrored(hub_id: str) -> Path | None:
    """The mirror's copy of a dataset, if it has one."""
    mirror = os.environ.get("FARL_DATA_DIR")
    if mirror and not Path(mirror).is_dir():
        raise FarlError(f"FARL_DATA_DIR is {mirror}, which is not a folder. Correct or unset it.")
    return Path(mirror, hub_id) if mirror and Path(mirror, hub_id).is_dir() else None


def _load_failure(hub_id: str, split: str, local: Path | None, error: Exception) -> str:
    if local:
        return f"Could not read split {split!r} from {local}: {error}\nCopy {hub_id} there, whole."
    access = f"accept its terms at https://huggingface.co/datasets/{hub_id} and run `hf auth login`"
    if "gated" in str(error).lower():
        return f"{hub_id} is gated: {access}."
    return (
        f"Could not load {hub_id} from the hub: {error}\n"
        f"Check the network, or set FARL_DATA_DIR to a folder that holds a copy under {hub_id}/. "
        f"If the dataset is gated, as GPQA is, {access}."
    )
