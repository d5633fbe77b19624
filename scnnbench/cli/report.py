"""`scnnbench report`."""

from typing import Annotated

import typer

from scnnbench.cli import options
from scnnbench.cli.output import print_results, print_warning
from scnnbench.tables.table import Column, Table


def command(
    output_directory: options.ReportDirectory = options.DEFAULT_REPORT_DIRECTORY,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    full: Annotated[
        bool, typer.Option("--full", help="Do not limit the number of plots and per-model tables.")
    ] = False,
    pdf: Annotated[bool, typer.Option("--pdf", help="Also write each plot as a PDF.")] = False,
    output_format: options.Format = "table",
) -> None:
    """Write Markdown pages, plots, and CSV and LaTeX tables from the stored records."""
    from scnnbench.report.api import write_pages

    pages = write_pages(results, output_directory, full=full, pdf=pdf, on_damaged=print_warning)
    rows = [
        {
            "title": page.title,
            "path": str(output_directory / page.file),
            "findings": list(page.findings),
        }
        for page in pages
    ]
    findings = [{"page": page.file, "finding": text} for page in pages for text in page.findings]
    columns = [Column("page", "page"), Column("finding", "finding")]
    print_results(output_format, rows, [Table(columns, findings)])
    print_warning(f"Wrote {output_directory / pages[0].file}")
