"""One self-contained HTML page, built from sections. The report and the comparison share it.

Jinja escapes every value, and the page's security policy admits only our own style and script.
"""

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from matplotlib.figure import Figure

from farl_core.traces.storage import to_plain
from farl_study.figures.rates import render
from farl_study.report import tables
from farl_study.results.labels import WORDING, say


@dataclass(frozen=True)
class Chart:
    """`name` is its files' stem."""

    name: str
    title: str
    figure: Figure
    caption: str

    @cached_property
    def svg(self) -> bytes:
        return render(self.figure, "svg")


def chart(key: str, figure: Figure, suffix: str = "", **values: object) -> Chart:
    """The figure at a `key` of wording.yaml. A `suffix` tells several of one kind apart."""
    title, caption = (say(f"figures.{key}.{part}", **values) for part in ("title", "caption"))
    return Chart("-".join([key, *re.findall(r"\w+", suffix)]), title, figure, caption)


class Folded(NamedTuple):
    """A block that the reader opens."""

    summary: str
    block: "Block"


class Custom(NamedTuple):
    """A file of templates/, which draws on the page's `values`."""

    template: str


# A string is a paragraph, and a dict is a list of names with their values.
Block: TypeAlias = str | dict[str, str] | tables.Table | Chart | Folded | Custom


class Section(NamedTuple):
    """`name` is its anchor, and its link in the page's menu."""

    name: str
    title: str
    blocks: Sequence[Block]


TERMS_SECTION = Section("Terms", "What the terms mean", [WORDING["terms"]])


@dataclass(frozen=True)
class Page:
    """A page and its exports. The `warnings` stand above it, and in each exported table."""

    kind: str
    title: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    values: Mapping[str, object] = field(default_factory=dict)

    def html(self) -> Iterator[str]:
        """The page, piece by piece."""
        return _TEMPLATES.get_template("page.html").generate(page=self, values=self.values)

    def markdown(self) -> str:
        return _TEMPLATES.get_template("page.md").render(page=self)

    def exports(self) -> dict[str, bytes]:
        """Each figure as PDF, PNG and SVG, and each table as CSV and LaTeX, by file name."""
        exported = {}
        for block in self.blocks():
            if isinstance(block, Chart):
                exported[f"{block.name}.svg"] = block.svg
                exported |= {f"{block.name}.{k}": render(block.figure, k) for k in ("pdf", "png")}
            elif isinstance(block, tables.Table):
                exported[f"{block.name}.csv"] = tables.to_csv(block, self.warnings)
                exported[f"{block.name}.tex"] = tables.to_latex(block, self.warnings).encode()
        return exported

    def blocks(self) -> Iterator[Block]:
        for section in self.sections:
            yield from (each.block if isinstance(each, Folded) else each for each in section.blocks)


_TEMPLATES = Environment(
    loader=PackageLoader("farl_study.report"),
    autoescape=select_autoescape(),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    base64=lambda content: b64encode(content).decode(),
    sha256=lambda text: hashlib.sha256(text.encode()).digest(),
    kind=lambda value: type(value).__name__,
    text=tables.text_of,
    number=tables.Number.of,
    csv=tables.to_csv,
    escaped=tables.markdown_text,
    markdown=tables.to_markdown,
    plain=to_plain,
    flattened=tables.flattened,
)
