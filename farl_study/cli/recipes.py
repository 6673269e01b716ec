"""`farl recipes`: the files that training's commands name, for users who have no clone."""

import shutil
from pathlib import Path

from farl_core.errors import FarlError

_FOLDERS = ("recipes", "accelerate_configs")


def recipes() -> None:
    """Write training's recipes/ and accelerate_configs/ into the current folder."""
    package = Path(__file__).parents[2] / "farl_trl"
    # A wheel holds them in the package, and a clone beside it.
    home = package if (package / _FOLDERS[0]).is_dir() else package.parent
    files = [file.relative_to(home) for name in _FOLDERS for file in (home / name).glob("*.yaml")]
    if not files:
        raise FarlError(f"{package} was installed without its recipes. Install FARL again.")
    for file in sorted(files):
        if file.exists():
            print(f"Kept the existing {file}")
        else:
            file.parent.mkdir(exist_ok=True)
            shutil.copyfile(home / file, file)
            print(f"Wrote {file}")
