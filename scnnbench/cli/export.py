"""`scnnbench export`."""

from pathlib import Path
from typing import Annotated

import typer

from scnnbench.backends.durations import DEFAULT_TIMEOUT_S
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.cli import options
from scnnbench.cli.evaluate import describe_resizing
from scnnbench.cli.output import print_results, print_warning
from scnnbench.cli.timing_options import EvaluationDataset, Timeout, resolve_models
from scnnbench.tables.table import Column, Row, Table

_MAX_LISTED_CLASSES = 20


def command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")
    ],
    precision: Annotated[str, typer.Option("--precision", metavar="fp32|int8")] = "fp32",
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npy", help="Preprocessed model inputs for int8 calibration."),
    ] = None,
    timeout: Timeout = DEFAULT_TIMEOUT_S,
    inputs: options.Inputs = None,
    dataset: EvaluationDataset = None,
    data_dir: options.DataDir = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    classes: options.Classes = None,
    args: options.Args = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    format: options.Format = "table",
) -> None:
    """Write an ONNX file that is checked against the model."""
    from scnnbench.system.machine import require_posix

    require_posix("export")
    from scnnbench.exporter.job import export_model
    from scnnbench.results.store import Store

    preprocessing = PreprocessingOptions.from_options(context.params)
    (spec,) = resolve_models([model], inputs, dataset, preprocessing, args, weights, results)
    summary = export_model(
        spec,
        output.expanduser(),
        precision,
        Store(results),
        dataset=dataset,
        preprocessing=preprocessing,
        data_dir=data_dir,
        calibration=calibration,
        timeout_s=timeout,
    )
    print_results(format, [summary], [_build_table(summary)])
    for note in summary["notes"]:
        print_warning(note)


def _build_table(summary: Row) -> Table:
    def format_numbers(key: str) -> str:
        return ", ".join(f"{value:.6g}" for value in summary[key])

    properties = {key: ", ".join(summary[key]) for key in ("inputs", "outputs")}
    if "preprocessing" in summary:
        properties["resizing"] = describe_resizing(summary["preprocessing"])
        properties["input scaling"] = "(pixel / 255 - mean) / std, for each channel"
        properties |= {"mean": format_numbers("input_mean"), "std": format_numbers("input_std")}
    if classes := summary.get("classes"):
        names = [f"{index}: {name}" for index, name in enumerate(classes[:_MAX_LISTED_CLASSES])]
        remainder = f", … ({len(classes):,} in all)" if len(names) < len(classes) else ""
        properties["classes"] = ", ".join(names) + remainder
    if summary["calibration"]:
        properties["calibrated on"] = summary["calibration"]
    if summary["output_error"] is not None:
        properties["output error"] = f"{summary['output_error']:.1e} (relative L2)"
    if "test_accuracy" in summary:
        properties["test accuracy"] = (
            f"{summary['test_accuracy']:.2%} on {summary['test_image_count']:,} images of "
            f"{summary['test_dataset']}"
        )
        if "fp32_accuracy" in summary:
            properties["test accuracy"] += f" ({summary['fp32_accuracy']:.2%} in fp32)"
    if "trained_accuracy" in summary:
        properties["run accuracy"] = f"{summary['trained_accuracy']:.2%} on {summary['dataset']}"
    size = f"{summary['bytes'] / 2**20:,.2f} MiB"
    return Table(
        [Column("property", "property"), Column("value", "value")],
        [{"property": name, "value": value} for name, value in properties.items()],
        f"Wrote {summary['path']}: {summary['model']}, {summary['precision']}, {size}",
    )
