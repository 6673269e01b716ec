from pathlib import Path

import pytest

import farl_study

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("metric", ["acc", "needs_thought", "rpsr", "tpsr", "tpsr_control", "per"])
def test_the_worked_example_shows_the_rates_of_its_traces(metric):
    rate = farl_study.open_run(ROOT / "examples" / "smollm3-arc").rates().set_index("metric")
    value, low, high = rate.loc[metric, ["value", "low", "high"]]
    assert f"{value:.2f} [{low:.2f}, {high:.2f}]" in (ROOT / "docs" / "evidence.md").read_text()
