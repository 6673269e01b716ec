"""Datasets from the hub, or from the mirror that `FARL_DATA_DIR` names."""

import os
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError


def load_hub_rows(hub_id: str, config: str | None, split: str) -> Any:
    """A split of a hub dataset. A mirror is used for the datasets that it holds."""
    import datasets  # Slow to import, and `chains` does not need it.

    local = mirrored(hub_id)
    try:
        return datasets.load_dataset(str(local or hub_id), config, split=split)
    except Exception as error:  # datasets, the hub client and httpx share no base class.
        cure = f"Check the network, or set FARL_DATA_DIR to a folder with a copy under {hub_id}/."
        if local:
            cure = f"Copy {hub_id} there, whole."
        elif "gated" in str(error).lower():
            page = f"https://huggingface.co/datasets/{hub_id}"
            cure = f"It is gated: accept its terms at {page} and run `hf auth login`."
        raise FarlError(f"Could not load {local or hub_id} ({split}): {error}\n{cure}") from error


def mirrored(hub_id: str) -> Path | None:
    """The mirror's copy of a dataset, if it has one."""
    mirror = os.environ.get("FARL_DATA_DIR")
    if mirror and not Path(mirror).is_dir():
        raise FarlError(f"FARL_DATA_DIR is {mirror}, which is not a folder. Correct or unset it.")
    return Path(mirror, hub_id) if mirror and Path(mirror, hub_id).is_dir() else None
