"""The first page, and which pages follow it."""

from scnnbench.report.catalog import Catalog, plural
from scnnbench.report.document import Block, Bullets, Heading, Link, Page, Plot
from scnnbench.report.pages.counts import counts_page
from scnnbench.report.pages.efficiency import efficiency_page
from scnnbench.report.pages.latency import latency_page
from scnnbench.report.pages.sources import sources_page
from scnnbench.report.pages.tradeoffs import tradeoffs_page
from scnnbench.report.pages.training import training_page
from scnnbench.report.reproduction.page import reproduction_page

LISTED_DAMAGE = 50
_PAGES = (counts_page, latency_page, efficiency_page, tradeoffs_page, training_page)


def build_pages(catalog: Catalog, index_name: str = "README") -> list[Page]:
    """The index first."""
    pages = [page for build in (*_PAGES, reproduction_page) if (page := build(catalog))]
    pages.sort(key=lambda page: not page.leads)
    pages.append(sources_page(catalog, pages))
    blocks: list[Block] = [Heading("Findings")]
    for page in pages:
        if page.findings:
            blocks += [(Link(page.title, page.file),), Bullets(page.findings)]
    if catalog.damaged:
        blocks += [
            Heading("Left out"),
            f"{plural(len(catalog.damaged), 'file')} in the results folder could not be used.",
            Bullets(catalog.damaged[:LISTED_DAMAGE]),
        ]
    blocks += [
        Heading("Pages"),
        Bullets([(Link(page.title, page.file), ". ", page.summary) for page in pages]),
        _origin(catalog),
    ]
    for page in pages:
        if plot := next((block for block in page.blocks if isinstance(block, Plot)), None):
            blocks += [Heading(page.title), plot, ("More: ", Link(page.title, page.file), ".")]
    return [Page(index_name, "scnnbench report", "", blocks), *pages]


def _origin(catalog: Catalog) -> str:
    first, last = (catalog.records[end].created[:10] for end in (0, -1))
    machines = plural(len(set(map(catalog.machine, catalog.records))), "machine")
    return (
        f"Made by scnnbench report from {plural(len(catalog.records), 'record')}, measured on "
        f"{machines} {f'on {first}' if first == last else f'from {first} to {last}'}. Brackets "
        "hold 95% intervals. Times from different machines are never averaged."
    )
