"""The format-neutral document model: pages and their blocks. All strings are unescaped text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from scnnbench.results.records import Record
from scnnbench.tables.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Link:
    text: str
    target: str


Paragraph = str | tuple[str | Link, ...]


@dataclass(frozen=True)
class BulletList:
    items: Sequence[Paragraph]


@dataclass(frozen=True)
class TableBlock:
    name: str  # the stem of its CSV and LaTeX files
    table: Table
    records: Sequence[Record]  # the records that it was computed from


@dataclass(frozen=True)
class PlotBlock:
    name: str  # the stem of its image files
    caption: str
    draw: Callable[["Figure"], None]
    kind: str = ""  # by which `scnnbench.plots` selects it
    title: str = ""  # its subject and conditions, for a figure that is shown without the caption


Block = Paragraph | Heading | BulletList | TableBlock | PlotBlock


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    summary: str
    blocks: Sequence[Block]
    findings: Sequence[str] = field(default_factory=list)  # sentences for the index page
    is_featured: bool = False  # listed first on the index page

    @property
    def file(self) -> str:
        return f"{self.name}.md"


def collect_tables(pages: Sequence[Page]) -> list[TableBlock]:
    """Return the tables of `pages`. A table that is on several pages is returned once."""
    blocks = (block for page in pages for block in page.blocks)
    return list({block.name: block for block in blocks if isinstance(block, TableBlock)}.values())


def collect_plots(pages: Sequence[Page]) -> list[PlotBlock]:
    """Return the plots of `pages`. A plot that is on several pages is returned once."""
    blocks = (block for page in pages for block in page.blocks)
    return list({block.name: block for block in blocks if isinstance(block, PlotBlock)}.values())
