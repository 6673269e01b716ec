"""The rates as a local `evaluate` metric: `evaluate.load(METRIC)`."""

from pathlib import Path

METRIC = str(Path(__file__).with_name("farl_rates.py"))
