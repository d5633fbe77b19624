"""`scnnbench profile`."""

from typing import Annotated

import typer

from scnnbench.backends.failures import raise_if_all_cases_invalid
from scnnbench.cli import options, timing_options
from scnnbench.cli.output import print_results, print_warning
from scnnbench.cli.timing_tables import build_profile_tables, collect_notes
from scnnbench.profiler.cases import PAPER_MODELS, TimingConfig
from scnnbench.profiler.config import ProfileConfig


def command(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help=f"{options.MODEL_HELP} Default: the papers' models."
        ),
    ] = None,
    device: timing_options.Device = ProfileConfig.device,
    backend: timing_options.Backends = None,
    mode: timing_options.Modes = None,
    batch: timing_options.BatchSizes = None,
    threads: timing_options.ThreadCounts = None,
    precision: timing_options.Precisions = None,
    layers: timing_options.Layers = TimingConfig.layers,
    budget_s: timing_options.Budget = TimingConfig.budget_s,
    target: timing_options.Target = timing_options.DEFAULT_TARGET,
    allocator: timing_options.Allocator = TimingConfig.allocator,
    timeout_s: timing_options.Timeout = TimingConfig.timeout_s,
    inputs: options.Inputs = None,
    dataset: timing_options.EvaluationDataset = None,
    data_dir: options.DataDir = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    classes: options.Classes = None,
    args: options.Args = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    output_format: options.Format = "table",
) -> None:
    """Measure inference or training-step latency for every combination of the options."""
    from scnnbench.system.machine import require_posix

    require_posix("profile")
    from scnnbench.profiler.measure import measure_cases
    from scnnbench.results.store import Store
    from scnnbench.results.timing import ProfileRecord

    config = timing_options.build_profile_config(context.params)
    specs = timing_options.resolve_models(
        models or PAPER_MODELS, inputs, dataset, config.preprocessing, args, weights, results
    )
    cases, unsupported_messages = config.plan_cases(specs)
    for message in unsupported_messages:
        print_warning(message)
    with timing_options.show_timing_progress() as on_progress:
        case_results = measure_cases(
            cases, Store(results), config.timing, data_dir=config.data_dir, on_progress=on_progress
        )
    raise_if_all_cases_invalid(case_results)
    rows = [result.to_summary() for result in case_results if isinstance(result, ProfileRecord)]
    print_results(output_format, rows, build_profile_tables(rows) if rows else [])
    for note in collect_notes(rows):
        print_warning(note)
    if timing_options.report_failures(case_results):
        raise typer.Exit(1)
