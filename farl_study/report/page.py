"""One self-contained HTML page, built from sections. The report and the comparison share it.

Jinja escapes every value, and the page's security policy admits only our own style and script.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, TypeAlias

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from farl_study.figures import render
from farl_study.report.csv_files import to_csv
from farl_study.report.latex import to_latex
from farl_study.report.tables import Number, Table, text_of
from farl_study.results.labels import TERMS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    """`name` is its files' stem."""

    name: str
    title: str
    figure: "Figure"
    caption: str

    @cached_property
    def svg(self) -> bytes:
        return render(self.figure, "svg")

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > 7

    @property
    def pixels(self) -> list[int]:
        """Its width and height, with which the page keeps its place while it loads."""
        return [round(96 * inches) for inches in self.figure.get_size_inches()]


@dataclass(frozen=True)
class Facts:
    """Names with their values. A value keeps its line breaks."""

    values: Mapping[str, object]


@dataclass(frozen=True)
class Folded:
    """A block that the reader opens."""

    summary: str
    block: "Block"


@dataclass(frozen=True)
class Custom:
    """A file of templates/, which sees `values` under that name."""

    template: str
    values: Mapping[str, object]


# A string is a paragraph.
Block: TypeAlias = str | Table | Chart | Facts | Folded | Custom


@dataclass(frozen=True)
class Section:
    """`name` is its anchor, and its link in the page's menu."""

    name: str
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A page, and the files that it exports.

    Attributes:
        warnings: Shown above everything, and added to each CSV row.
        scripts: Files of templates/, run as one script in this order.
        data: Ids with base64 text, for the scripts. It is written as it comes.
    """

    kind: str
    title: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    scripts: Sequence[str] = ()
    data: Iterator[tuple[str, str]] = field(default_factory=lambda: iter(()))

    def html(self) -> Iterator[str]:
        """The page, piece by piece."""
        environment = Environment(
            loader=PackageLoader("farl_study.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(base64=_base64, csv=to_csv, text=text_of, kind=_kind)
        environment.tests["estimate"] = lambda cell: isinstance(cell, Number)
        style, script = _asset("page.css"), "\n".join(map(_asset, self.scripts))
        policy = (
            f"default-src 'none'; img-src data:; style-src {_hash(style)}; "
            f"script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
        )
        return environment.get_template("page.html").generate(
            page=self, policy=policy, style=Markup(style), script=Markup(script)
        )

    def blocks(self) -> Iterator[Block]:
        for section in self.sections:
            for block in section.blocks:
                yield block.block if isinstance(block, Folded) else block

    def exports(self) -> dict[str, bytes]:
        """Each figure as PDF and SVG, and each table as CSV and LaTeX, by file name."""
        exported = {}
        for block in self.blocks():
            if isinstance(block, Chart):
                exported[f"{block.name}.svg"] = block.svg
                exported[f"{block.name}.pdf"] = render(block.figure, "pdf")
            elif isinstance(block, Table):
                exported[f"{block.name}.csv"] = to_csv(block, self.warnings)
                exported[f"{block.name}.tex"] = to_latex(block, self.warnings).encode()
        return exported


def terms_section() -> Section:
    return Section("Terms", "What the terms mean", [Facts(TERMS)])


def _asset(name: str) -> str:
    return (files("farl_study.report") / "templates" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return b64encode(content).decode()


def _hash(text: str) -> str:
    return f"'sha256-{_base64(hashlib.sha256(text.encode()).digest())}'"


def _kind(block: Block) -> str:
    return type(block).__name__
