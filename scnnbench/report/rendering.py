"""Conversion of pages to Markdown, CSV, LaTeX and image files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from scnnbench.report.document import (
    BulletList,
    Heading,
    Link,
    Page,
    Paragraph,
    PlotBlock,
    TableBlock,
    collect_plots,
    collect_tables,
)
from scnnbench.report.plots.canvas import render_figure
from scnnbench.tables.table import escape_markdown, to_csv, to_latex, to_markdown

MAX_MARKDOWN_ROWS = 300  # code hosts do not render a page larger than about 500 kB


def render_pages(pages: Sequence[Page], pdf: bool) -> dict[str, bytes]:
    """Return each file's content by relative path. `pages[0]` is the index, and stays first."""
    texts = {page.file: "\n".join(_render_page(page, pages[0])) for page in pages}
    for block in collect_tables(pages):
        texts[f"tables/{block.name}.csv"] = to_csv(block.table.rows)
        texts[f"tables/{block.name}.tex"] = to_latex(block.table)
    files = {path: text.encode() for path, text in texts.items()}
    for plot in collect_plots(pages):
        for extension, content in render_figure(plot.draw, pdf).items():
            files[f"figures/{plot.name}.{extension}"] = content
    return files


def _render_page(page: Page, index_page: Page) -> Iterator[str]:
    yield f"# {escape_markdown(page.title)}\n"
    if page is not index_page:
        index_link = Link("Back to the findings", index_page.file)
        yield f"{_render_paragraph((page.summary, ' ', index_link, '.'))}\n"
    for block in page.blocks:
        if isinstance(block, Heading):
            yield f"{'#' * block.level} {escape_markdown(block.text)}\n"
        elif isinstance(block, BulletList):
            yield "".join(f"- {_render_paragraph(item)}\n" for item in block.items)
        elif isinstance(block, PlotBlock):
            caption = escape_markdown(block.caption)
            yield f"![{block.name}](figures/{block.name}.png)\n\n{caption}\n"
        elif isinstance(block, TableBlock):
            yield from _render_table(block)
        else:
            yield f"{_render_paragraph(block)}\n"


def _render_table(block: TableBlock) -> Iterator[str]:
    table = block.table
    if (row_count := len(table.rows)) > MAX_MARKDOWN_ROWS:
        note = f"The first {MAX_MARKDOWN_ROWS} of {row_count:,} rows. The CSV file has all rows."
        table = replace(table, rows=table.rows[:MAX_MARKDOWN_ROWS], notes=[note, *table.notes])
    yield to_markdown(table)
    links = [f"[CSV](tables/{block.name}.csv)", f"[LaTeX](tables/{block.name}.tex)"]
    if block.records:
        links.append(f"[machines, versions and commands](sources.md#{block.name})")
    yield " · ".join(links) + "\n"


def _render_paragraph(paragraph: Paragraph) -> str:
    return "".join(
        f"[{escape_markdown(span.text)}]({span.target})"
        if isinstance(span, Link)
        else escape_markdown(span)
        for span in ((paragraph,) if isinstance(paragraph, str) else paragraph)
    ).lstrip()
