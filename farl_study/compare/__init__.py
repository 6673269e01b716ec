"""`farl compare`: several audits as the paper's Table 1 and figures 3, 4 and 7."""

from collections.abc import Sequence
from pathlib import Path

from farl_study.compare.comparison import Comparison
from farl_study.compare.runs import ComparedRun
from farl_study.compare.sections import comparison_page
from farl_study.report.export import write_outputs
from farl_study.report.page import Page

PAGE_FILE = "comparison.html"


def write_comparison(
    runs: Sequence[ComparedRun], out: Path, *, allow_different_settings: bool = False
) -> Page:
    """Compare the runs, with the first as the baseline, and write every format into `out`."""
    page = comparison_page(Comparison(runs, allow_different_settings))
    texts = {PAGE_FILE: "".join(page.html()), "comparison.md": page.markdown()}
    write_outputs(out, {name: text.encode() for name, text in texts.items()} | page.exports())
    return page
