import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_part_reports_its_time_and_memory():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_smoke.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    results = json.loads(output.splitlines()[-1])
    for part in ("audit", "poison_local", "poison_paper", "farl_steps"):
        assert results[part]["seconds"] > 0
        assert results[part]["peak_gb"] > 0
