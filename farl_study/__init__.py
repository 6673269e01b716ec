"""The `farl` command and the Python API."""

from farl_study.api import audit, open_run
from farl_study.results.run import Run

__all__ = ["Run", "audit", "open_run"]
