"""`scnnbench compare`."""

from typing import Annotated

import typer

from scnnbench.backends.failures import raise_if_all_cases_invalid
from scnnbench.cli import options, timing_options
from scnnbench.cli.output import print_results, print_warning
from scnnbench.cli.timing_tables import build_comparison_table, build_layer_tables, collect_notes
from scnnbench.models.names import qualify_names
from scnnbench.profiler.cases import TimingConfig
from scnnbench.profiler.config import ProfileConfig
from scnnbench.tables.table import Row, format_with_interval


def command(
    context: typer.Context,
    baseline: Annotated[str, typer.Argument(metavar="A", help=f"Baseline. {options.MODEL_HELP}")],
    candidate: Annotated[str, typer.Argument(metavar="B", help="The model to compare with A.")],
    fail_if_slower: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit with status 1 if B is slower by more than this, e.g. 5%."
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
    candidate_args: Annotated[
        list[str] | None,
        typer.Option("--arg-b", metavar="KEY=VALUE", help="Like --arg, for B only."),
    ] = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    output_format: options.Format = "table",
) -> None:
    """Time two models in paired rounds, and give the latency ratio B / A with a verdict."""
    from scnnbench.system.machine import require_posix

    require_posix("compare")
    from scnnbench.profiler.api import summarize_pairs
    from scnnbench.profiler.comparison import parse_fraction
    from scnnbench.profiler.measure import measure_pairs
    from scnnbench.results.store import Store
    from scnnbench.results.timing import ProfileRecord

    max_slowdown = (
        None if fail_if_slower is None else parse_fraction(fail_if_slower, "--fail-if-slower")
    )
    config = timing_options.build_profile_config(context.params)
    merged_args = [*(args or ()), *(candidate_args or ())]
    (baseline_spec,), (candidate_spec,) = (
        timing_options.resolve_models(
            [model], inputs, dataset, config.preprocessing, model_args, weights, results
        )
        for model, model_args in ((baseline, args), (candidate, merged_args))
    )
    baseline_spec, candidate_spec = qualify_names([baseline_spec, candidate_spec])
    pairs, unsupported_messages = config.plan_pairs(baseline_spec, candidate_spec)
    for message in unsupported_messages:
        print_warning(message)
    with timing_options.show_timing_progress() as on_progress:
        pair_results = measure_pairs(
            pairs, Store(results), config.timing, data_dir=config.data_dir, on_progress=on_progress
        )
    case_results = [result for pair in pair_results for result in pair]
    raise_if_all_cases_invalid(case_results)
    rows = summarize_pairs(pair_results)
    tables = [build_comparison_table(rows, baseline, candidate)] if rows else []
    tables += build_layer_tables(
        [result.to_summary() for result in case_results if isinstance(result, ProfileRecord)]
    )
    print_results(output_format, rows, tables)
    for note in collect_notes(rows):
        print_warning(note)
    has_failures = timing_options.report_failures(case_results)
    regressions = [
        row for row in rows if max_slowdown is not None and _report_regression(row, max_slowdown)
    ]
    if has_failures or regressions:
        raise typer.Exit(1)


def _report_regression(row: Row, max_slowdown: float) -> bool:
    """Return whether the slowdown exceeds `max_slowdown`, and warn if it does or may.

    The confidence interval must also exclude a ratio of 1, so that noise cannot fail a build.
    """
    ratio = format_with_interval(row["ratio"], row["ratio_low"], row["ratio_high"])
    case = f"{row['backend']}, {row['mode']}, batch {row['batch']}"
    message, limit = f"B takes {ratio} times as long as A ({case})", f"{100 * max_slowdown:g}%"
    if row["ratio"] > 1 + max_slowdown and row["ratio_low"] > 1:
        print_warning(f"{message}, over the limit of {limit}.")
        return True
    if row["ratio_high"] > 1 + max_slowdown:
        print_warning(
            f"{message}: inconclusive, but the slowdown may exceed {limit}. Raise --budget."
        )
    return False
