"""`scnnbench run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scnnbench.cli import options
from scnnbench.cli.output import create_progress_bar, print_results, print_warning
from scnnbench.errors import JobError
from scnnbench.profiler.config import parse_integers, parse_list

Filter = list[str] | None


def _create_filter_option(description: str) -> Any:
    return typer.Option(metavar="A,B", help=f"Run only the jobs of these {description}.")


def command(
    suite: Annotated[
        str | None,
        typer.Argument(
            metavar="SUITE",
            help="A suite of bench.toml, or quick, paper or deep. "
            "Default: the file's only suite, or else quick.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Config file. Default: bench.toml.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the jobs without running them.")
    ] = False,
    model: Annotated[Filter, _create_filter_option("models")] = None,
    dataset: Annotated[Filter, _create_filter_option("datasets")] = None,
    recipe: Annotated[Filter, _create_filter_option("recipes")] = None,
    seed: Annotated[Filter, _create_filter_option("seeds")] = None,
    jobs: Annotated[Filter, _create_filter_option("kinds: count, train, evaluate, profile")] = None,
    min_seeds: Annotated[
        int,
        typer.Option(metavar="N", help="Add seeds until each training configuration has N."),
    ] = 1,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Override the suite's devices.")
    ] = None,
    retime: Annotated[
        bool, typer.Option("--retime", help="Repeat timings that have a record.")
    ] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Dask scheduler to run the jobs on.")
    ] = None,
    data_dir: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Directory with local copies of datasets. Repeatable."),
    ] = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    out: options.ReportDirectory = options.DEFAULT_REPORT_DIRECTORY,
    report: Annotated[bool, typer.Option(help="Write the report afterwards.")] = True,
    output_format: options.Format = "table",
) -> None:
    """Run the jobs of a suite that have no record yet, and write the report."""
    from scnnbench.cli.suite_output import SuiteDisplay, build_job_table, print_plan_summary
    from scnnbench.suite.api import execute_plan, plan_suite_run
    from scnnbench.suite.selection import Selection

    selection = Selection(
        models=_parse_filter(model),
        datasets=_parse_filter(dataset),
        recipes=_parse_filter(recipe),
        seeds=parse_integers(_parse_filter(seed), "--seed"),
        jobs=_parse_filter(jobs),
        min_seeds=min_seeds,
        device=device,
        retime=retime,
    )
    with create_progress_bar() as bar:
        task_id = bar.add_task("Planning", total=None, status="")

        def show_loading(label: str, completed: int, total: int) -> None:
            bar.update(task_id, description=label, completed=completed, total=total)

        on_cluster = cluster is not None
        plan = plan_suite_run(
            suite, config, selection, results, data_dir or [], on_cluster, dry_run, show_loading
        )
    print_plan_summary(plan)
    if not dry_run:
        with create_progress_bar() as bar:
            execute_plan(plan, cluster, SuiteDisplay(bar, plan).show_progress)
    rows = plan.to_rows()
    print_results(output_format, rows, [build_job_table(plan, rows)])
    if report and plan.records and not dry_run:
        from scnnbench.report.api import write_report

        print_warning(f"Report: {write_report(plan.store.directory, out)}")
    if not dry_run and (failure_count := sum(row["status"] == "failed" for row in rows)):
        raise JobError(
            f"{failure_count} of {len(rows)} jobs failed. The same command retries them."
        )


def _parse_filter(values: Filter) -> list[str]:
    """Split comma-separated names. An empty value does not filter."""
    return [name for name in parse_list(values, ",") if name.strip(", ")]
