"""The Python API for loading records as DataFrames and writing a report."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from scnnbench.errors import InputError
from scnnbench.report.record_set import NO_RECORDS_HINT, RecordSet, load_record_set
from scnnbench.system.files import StrPath
from scnnbench.tables.table import to_csv

if TYPE_CHECKING:
    from pandas import DataFrame

    from scnnbench.report.document import Page

ErrorCallback = Callable[[str], None]


def load_results(folder: StrPath = "results") -> "DataFrame":
    """Load the stored records as one DataFrame. A corrupt record is skipped with a warning.

    Args:
        folder: The results directory.

    Returns:
        One row per record, oldest first, with the scalar keys of its command's JSON output.

    Raises:
        InputError: If `folder` does not exist.

    Example:
        >>> import scnnbench
        >>> frame = scnnbench.load_results("reports/results")
        >>> sorted(set(frame["kind"]))
        ['count', 'profile', 'train']
    """
    from pandas import DataFrame

    rows = _load_records(folder).list_summary_rows()
    return DataFrame(rows) if rows else DataFrame(columns=["id", "kind", "created", "model"])


def load_tables(folder: StrPath = "results") -> dict[str, "DataFrame"]:
    """Build every table of the full report in memory. A corrupt record is skipped with a warning.

    Args:
        folder: The results directory.

    Returns:
        A DataFrame for each table, keyed by the stem of its CSV file.

    Raises:
        InputError: If `folder` does not exist.

    Example:
        >>> import scnnbench
        >>> counts = scnnbench.load_tables("reports/results")["counts"]
        >>> int(counts.set_index("model").loc["lenet5", "params"])
        61706
    """
    from pandas import DataFrame

    from scnnbench.report.catalog import Catalog
    from scnnbench.report.document import collect_tables
    from scnnbench.report.pages.index import build_pages

    record_set = _load_records(folder)
    pages = build_pages(Catalog(record_set, full=True)) if record_set.records else []
    return {block.name: DataFrame(block.table.rows) for block in collect_tables(pages)}


def write_report(
    results: StrPath = "results",
    out: StrPath = "report",
    *,
    full: bool = False,
    pdf: bool = False,
    on_damaged: ErrorCallback | None = None,
) -> Path:
    """Write Markdown pages, figures, and CSV and LaTeX tables from the stored records.

    Args:
        results: The results directory.
        out: The output directory. Files that an earlier report did not write are preserved.
        full: Remove the limits on the number of figures and per-model tables.
        pdf: Also write each figure as a PDF.
        on_damaged: Called with the error message of each corrupt record, which is skipped.
            Default: `warnings.warn`.

    Returns:
        The path of the index page.

    Raises:
        InputError: If `results` has no readable record, or the report would overwrite a user's
            file in `out`.

    Example:
        >>> import scnnbench
        >>> scnnbench.write_report("reports/results", "report").name
        'README.md'
    """
    pages = write_pages(results, out, full=full, pdf=pdf, on_damaged=on_damaged)
    return Path(out).expanduser() / pages[0].file


def write_pages(
    results: StrPath, out: StrPath, *, full: bool, pdf: bool, on_damaged: ErrorCallback | None
) -> list["Page"]:
    """Write the report as `write_report` does, and return its pages, starting with the index."""
    record_set = _load_records(results, on_damaged)
    if not record_set.records:
        raise InputError(f"There is no readable record in {results}. {NO_RECORDS_HINT}")
    from scnnbench.report.catalog import Catalog
    from scnnbench.report.output_directory import OutputDirectory
    from scnnbench.report.pages.index import build_pages
    from scnnbench.report.rendering import render_pages

    output_directory = OutputDirectory(Path(out).expanduser())
    pages = build_pages(Catalog(record_set, full), output_directory.choose_index_name())
    files = render_pages(pages, pdf)
    files["tables/records.csv"] = to_csv(record_set.list_summary_rows()).encode()
    output_directory.replace_files(files)
    return pages


def _load_records(directory: StrPath, on_error: ErrorCallback | None = None) -> RecordSet:
    record_set = load_record_set(Path(directory).expanduser())
    for message in record_set.errors:
        (on_error or warnings.warn)(message)
    return record_set
