"""One self-contained HTML page, built from sections. The report and the comparison share it.

Jinja escapes every value, and the page's security policy admits only our own style and script.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import NamedTuple, TypeAlias

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from farl_study.figures.style import render
from farl_study.report.formats import markdown_text, to_csv, to_latex, to_markdown
from farl_study.report.tables import Table, text_of
from farl_study.results.labels import TERMS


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


class Folded(NamedTuple):
    """A block that the reader opens."""

    summary: str
    block: "Block"


class Custom(NamedTuple):
    """A file of templates/, which sees `values` under that name."""

    template: str
    values: Mapping[str, object]


# A string is a paragraph, and a dict is a list of names with their values.
Block: TypeAlias = str | dict[str, str] | Table | Chart | Folded | Custom


class Section(NamedTuple):
    """`name` is its anchor, and its link in the page's menu."""

    name: str
    title: str
    blocks: Sequence[Block]


TERMS_SECTION = Section("Terms", "What the terms mean", [TERMS])


@dataclass(frozen=True)
class Page:
    """A page, and the files that it exports.

    Attributes:
        warnings: Shown above everything, and added to each exported table.
        scripts: Files of templates/, run as one script in this order.
        data: Ids with base64 text, for the scripts.
    """

    kind: str
    title: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    scripts: Sequence[str] = ()
    data: Iterable[tuple[str, str]] = ()

    def html(self) -> Iterator[str]:
        """The page, piece by piece."""
        environment = Environment(
            loader=PackageLoader("farl_study.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(base64=_base64, csv=to_csv, text=text_of)
        environment.filters["kind"] = lambda value: type(value).__name__
        style, script = _asset("page.css"), "\n".join(map(_asset, self.scripts))
        policy = (
            f"default-src 'none'; img-src data:; style-src {_hash(style)}; "
            f"script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
        )
        return environment.get_template("page.html").generate(
            page=self, policy=policy, style=Markup(style), script=Markup(script)
        )

    def markdown(self) -> str:
        parts = [f"# {self.kind}: {markdown_text(self.title)}"]
        parts += [f"> **Warning.** {markdown_text(warning)}" for warning in self.warnings]
        for block in self._blocks():
            if isinstance(block, str):
                parts.append(markdown_text(block))
            elif isinstance(block, Table):
                parts.append(to_markdown(block))
            elif isinstance(block, dict):
                parts += [f"**{markdown_text(n)}**: {markdown_text(v)}" for n, v in block.items()]
            elif isinstance(block, Chart):
                title, caption = markdown_text(block.title), markdown_text(block.caption)
                parts += [f"## {title}", f"![{title}]({block.name}.svg)", caption]
        return "\n\n".join(parts) + "\n"

    def exports(self) -> dict[str, bytes]:
        """Each figure as PDF, PNG and SVG, and each table as CSV and LaTeX, by file name."""
        exported = {}
        for block in self._blocks():
            if isinstance(block, Chart):
                exported[f"{block.name}.svg"] = block.svg
                exported |= {f"{block.name}.{k}": render(block.figure, k) for k in ("pdf", "png")}
            elif isinstance(block, Table):
                exported[f"{block.name}.csv"] = to_csv(block, self.warnings)
                exported[f"{block.name}.tex"] = to_latex(block, self.warnings).encode()
        return exported

    def _blocks(self) -> Iterator[Block]:
        for section in self.sections:
            yield from (each.block if isinstance(each, Folded) else each for each in section.blocks)


def _asset(name: str) -> str:
    return (files("farl_study.report") / "templates" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return b64encode(content).decode()


def _hash(text: str) -> str:
    return f"'sha256-{_base64(hashlib.sha256(text.encode()).digest())}'"
