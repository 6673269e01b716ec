"""`farl compare`: several audits as the paper's Table 1 and figures 3, 4 and 7."""

from collections.abc import Sequence
from pathlib import Path

from farl_study.compare.comparison import Comparison
from farl_study.compare.runs import ComparedRun
from farl_study.compare.sections import comparison_page
from farl_study.report.outputs import check_is_folder, write_outputs
from farl_study.report.page import Chart, Facts, Page
from farl_study.report.tables import Table, markdown_text, to_markdown

PAGE_FILE = "comparison.html"


def write_comparison(
    runs: Sequence[ComparedRun], out: Path, *, allow_different_settings: bool = False
) -> Page:
    """Compare the runs, with the first as the baseline, and write every format into `out`."""
    check_is_folder(out)
    page = comparison_page(Comparison(runs, allow_different_settings))
    texts = {PAGE_FILE: "".join(page.html()), "comparison.md": _markdown(page)}
    write_outputs(out, {name: text.encode() for name, text in texts.items()} | page.exports())
    return page


def _markdown(page: Page) -> str:
    parts = [f"# {page.kind}: {markdown_text(page.title)}\n"]
    parts += [f"> **Warning.** {markdown_text(warning)}\n" for warning in page.warnings]
    for block in page.blocks():
        if isinstance(block, str):
            parts.append(f"{markdown_text(block)}\n")
        elif isinstance(block, Table):
            parts.append(to_markdown(block))
        elif isinstance(block, Facts):
            pairs = (map(markdown_text, (name, str(value))) for name, value in block.values.items())
            parts.append("".join(f"- **{name}**: {value}\n" for name, value in pairs))
        elif isinstance(block, Chart):
            title, caption = markdown_text(block.title), markdown_text(block.caption)
            parts.append(f"## {title}\n\n![{title}]({block.name}.svg)\n\n{caption}\n")
    return "\n".join(parts)
