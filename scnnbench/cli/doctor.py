"""`scnnbench doctor`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from scnnbench.cli import options
from scnnbench.cli.output import create_progress_bar, print_results
from scnnbench.errors import JobError
from scnnbench.tables.table import Column, Table


def command(
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="The device to check.")] = "cpu",
    format: options.Format = "table",
) -> None:
    """Check every backend, precision and training engine against the reference."""
    from scnnbench.diagnostics.checks import run_checks

    rows = []
    with create_progress_bar() as bar:
        task = bar.add_task("Checking", total=None, status="")
        for result in run_checks(device):
            rows.append(asdict(result))
            bar.update(task, status=f"{result.check}: {result.status}")
    status_counts = Counter(row["status"] for row in rows)
    statuses = ("passed", "failed", "skipped")
    summary = ", ".join(f"{status_counts[status]} {status}" for status in statuses)
    columns = [Column(key, key) for key in ("check", "status", "detail")]
    print_results(format, rows, [Table(columns, rows, notes=[summary])])
    if status_counts["failed"]:
        raise JobError(f"{status_counts['failed']} of {len(rows)} checks failed.")
