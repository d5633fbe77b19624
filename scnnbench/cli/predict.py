"""`scnnbench predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from scnnbench.cli import options, timing_options
from scnnbench.cli.output import print_results, print_warning
from scnnbench.evaluator.config import DEFAULT_TOP_COUNT, EvaluationConfig
from scnnbench.tables.columns import NumberColumn, TextColumn, drop_empty_columns
from scnnbench.tables.table import Row, Table


def command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    images: Annotated[
        list[Path],
        typer.Argument(
            metavar="IMAGE_OR_DIRECTORY...", help="Directories are searched recursively."
        ),
    ],
    top: Annotated[
        int, typer.Option("--top", metavar="N", help="Number of classes to list for each image.")
    ] = DEFAULT_TOP_COUNT,
    device: timing_options.Device = EvaluationConfig.device,
    backend: Annotated[
        str | None,
        typer.Option("--backend", metavar="NAME", help="Default: torch, or onnx for .onnx."),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    classes: options.Classes = None,
    batch: timing_options.BatchSize = None,
    threads: timing_options.ThreadCount = None,
    timeout_s: timing_options.Timeout = EvaluationConfig.timeout_s,
    inputs: options.Inputs = None,
    args: options.Args = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    output_format: options.Format = "table",
) -> None:
    """Classify image files with a trained model."""
    from scnnbench.system.machine import require_posix

    require_posix("predict")
    from scnnbench.evaluator.prediction import predict_files
    from scnnbench.results.store import Store

    config = EvaluationConfig.from_options(context.params)
    (spec,) = timing_options.resolve_models(
        [model], inputs, None, config.preprocessing, args, weights, results, is_scored=True
    )
    with timing_options.show_image_progress() as on_progress:
        predictions = predict_files(
            spec, images, top, Store(results), config, on_progress=on_progress
        )
    print_results(output_format, predictions.rows, [_build_table(predictions.rows)])
    for note in predictions.notes:
        print_warning(note)


def _build_table(rows: Sequence[Row]) -> Table:
    def format_other_classes(row: Row) -> str:
        # An ImageNet label lists all of its synonyms.
        return "; ".join(
            f"{entry['label'].partition(', ')[0]} {entry['probability']:.1%}"
            for entry in row["top"][1:]
        )

    columns = [
        TextColumn("path"),
        TextColumn("label"),
        NumberColumn("probability", "probability", "{:.1%}".format),
        TextColumn("others", "next classes"),
    ]
    rows = [{**row, "others": format_other_classes(row)} for row in rows]
    return Table(drop_empty_columns(columns, rows), rows)
