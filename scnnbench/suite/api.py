"""`scnnbench.run`, and the steps that it shares with the command line."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from scnnbench.backends.option_lists import parse_list
from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.errors import InputError
from scnnbench.results.store import Store
from scnnbench.suite.config import find_suite
from scnnbench.suite.entries import DatasetResolver
from scnnbench.suite.executors.base import Executor
from scnnbench.suite.executors.local import LocalExecutor
from scnnbench.suite.plan import Plan
from scnnbench.suite.planner import build_plan
from scnnbench.suite.runner import PlanCallback, run_plan
from scnnbench.suite.selection import Selection, apply_selection
from scnnbench.system.files import StrPath
from scnnbench.system.machine import require_posix

if TYPE_CHECKING:
    from pandas import DataFrame


def run(
    suite: str | None = None,
    *,
    config: StrPath | None = None,
    results: StrPath = "results",
    out: StrPath | None = "report",
    cluster: str | None = None,
    data_dir: StrPath | Iterable[StrPath] = (),
    model: str | Iterable[str] = (),
    dataset: str | Iterable[str] = (),
    recipe: str | Iterable[str] = (),
    seed: int | Iterable[int] = (),
    jobs: str | Iterable[str] = (),
    min_seeds: int = 1,
    device: str | None = None,
    retime: bool = False,
    dry_run: bool = False,
) -> "DataFrame":
    """Run the jobs of a suite that have no record yet, and write the report.

    Args:
        suite: A suite of the config file, or "quick", "paper" or "deep". Default: the file's
            only suite, or else "quick".
        config: The config file. Default: bench.toml, if it exists.
        results: The results directory.
        out: The report's output directory. None writes no report.
        cluster: The address of a Dask scheduler. Default: run on this machine.
        data_dir: Additional directories to search for the built-in datasets.
        model: Run only the jobs of these models.
        dataset: Run only the jobs of these datasets.
        recipe: Run only the jobs of these recipes.
        seed: Run only the jobs of these seeds.
        jobs: Run only these kinds of job: "count", "train", "evaluate" or "profile".
        min_seeds: Add seeds until each training configuration has this many.
        device: "cpu" or "cuda", which overrides the suite's devices.
        retime: Whether to repeat timings that have a record.
        dry_run: Whether to list the jobs without running them.

    Returns:
        A row for each job, with the keys of `scnnbench run --format json`. A failed job issues
        a warning, and its `status` is "failed". `attrs["notes"]` has the planner's notes, and
        `attrs["report"]` the path of the report's index page, if one was written.

    Example:
        >>> import scnnbench
        >>> scnnbench.run("quick", model="scnnb", jobs="count", out=None)["model"].tolist()
        ['scnnb']
    """
    from pandas import DataFrame

    selection = Selection(
        models=parse_list(model),
        datasets=parse_list(dataset),
        recipes=parse_list(recipe),
        seeds=parse_list(seed),
        jobs=parse_list(jobs),
        min_seeds=min_seeds,
        device=device,
        retime=retime,
    )
    plan = plan_suite_run(
        suite,
        None if config is None else Path(config),
        selection,
        Path(results),
        list(map(Path, parse_list(data_dir))),
        on_cluster=cluster is not None,
        dry_run=dry_run,
    )
    if not dry_run:
        execute_plan(plan, cluster, lambda running_batches, finished_entries: None)
    for entry in plan.jobs:
        if entry.outcome.status == "failed":
            warnings.warn(f"Failed: {entry.label}: {entry.outcome.cause}", stacklevel=2)
    frame = DataFrame(plan.to_rows())
    frame.attrs["notes"] = plan.notes
    if out is not None and plan.records and not dry_run:
        from scnnbench.report.api import write_report

        frame.attrs["report"] = str(write_report(plan.store.directory, Path(out)))
    return frame


def execute_plan(plan: Plan, cluster_address: str | None, on_progress: PlanCallback) -> None:
    """Run the plan's pending jobs on the Dask cluster, or on this machine if there is none."""
    plan.store.check_writable()
    with closing(_create_executor(plan, cluster_address)) as executor:
        run_plan(plan, executor, on_progress)


def _create_executor(plan: Plan, cluster_address: str | None) -> Executor:
    if cluster_address is None:
        return LocalExecutor()
    try:
        from scnnbench.suite.executors.dask import DaskExecutor
    except ModuleNotFoundError:
        raise InputError("--cluster requires Dask: pip install distributed") from None
    timings = (record for record in plan.records.values() if record.kind == "profile")
    return DaskExecutor(cluster_address, Counter(record.machine.id for record in timings))


def plan_suite_run(
    suite_name: str | None,
    config_path: Path | None,
    selection: Selection,
    results_directory: Path,
    data_directories: Sequence[Path],
    on_cluster: bool,
    dry_run: bool,
    on_progress: LoadProgressCallback | None = None,
) -> Plan:
    """Find a suite, apply `selection`, load its datasets and return its plan.

    With `dry_run`, no dataset is downloaded. `on_progress` reports the loading of datasets.
    """
    if not dry_run:
        require_posix("run")
    suite, config_file = find_suite(suite_name, config_path)
    suite = apply_selection(suite, selection)
    for directory in data_directories:
        if not directory.expanduser().exists():
            raise InputError(f"The data directory {directory} does not exist.")
    if (selection.device or "").lower() == "cuda" and not (on_cluster or dry_run):
        from scnnbench.system.torch_settings import select_device

        select_device("cuda")  # fail before any download if CUDA is unavailable
    dataset_resolver = DatasetResolver(config_file, data_directories, not dry_run, on_progress)
    store = Store(results_directory)
    plan = build_plan(suite, config_file, store, dataset_resolver, selection, not on_cluster)
    if suite_name is None and config_file.suites and suite.name not in config_file.suites:
        names = ", ".join(config_file.suites)
        plan.notes.append(f"To run a suite from {config_file.path}, pass its name: {names}.")
    return plan
