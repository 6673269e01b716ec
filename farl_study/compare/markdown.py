"""The comparison as Markdown. Whatever a label holds, it stays text."""

import re
from collections.abc import Sequence

from farl_study.report.page import Chart, Facts, Page
from farl_study.report.tables import Cell, Table, Worded, text_of


def page_markdown(page: Page) -> str:
    parts = [f"# {page.kind}: {_escaped(page.title)}\n"]
    parts += [f"> **Warning.** {_escaped(warning)}\n" for warning in page.warnings]
    for block in page.blocks():
        if isinstance(block, str):
            parts.append(f"{_escaped(block)}\n")
        elif isinstance(block, Table):
            parts.append(to_markdown(block))
        elif isinstance(block, Facts):
            pairs = (map(_escaped, (name, str(value))) for name, value in block.values.items())
            parts.append("".join(f"- **{name}**: {value}\n" for name, value in pairs))
        elif isinstance(block, Chart):
            title, caption = _escaped(block.title), _escaped(block.caption)
            parts.append(f"## {title}\n\n![{title}]({block.name}.svg)\n\n{caption}\n")
    return "\n".join(parts)


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        texts = (_escaped(str(c)) if isinstance(c, str | Worded) else text_of(c) for c in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|" + " --- |" * table.keys + " ---: |" * (len(table.columns) - table.keys)
    grid = "\n".join([line(table.columns), rule, *map(line, table.rows)])
    paragraphs = [_escaped(text) for text in (table.caption, *table.notes) if text]
    return "\n\n".join([f"## {_escaped(table.title)}", grid, *paragraphs]) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", " ".join(text.split()))
