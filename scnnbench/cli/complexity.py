"""The `complexity` command."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from scnnbench.analyzer.job import count_model, store_count_record
from scnnbench.cli import complexity_tables as tables
from scnnbench.cli import options
from scnnbench.cli.complexity_tables import CountedModel
from scnnbench.cli.output import print_results, print_warning
from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec
from scnnbench.tables.table import Row


def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    inputs: options.Inputs = None,
    dataset: options.DatasetOption = None,
    batch: Annotated[
        int | None,
        typer.Option(
            "--batch", metavar="N", help="Batch size. Replaces each input's first dimension."
        ),
    ] = None,
    args: options.Args = None,
    weights: options.Weights = None,
    depth: Annotated[
        int | None, typer.Option("--depth", metavar="N", help="Module tree depth to show.")
    ] = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Include per-layer rows in a comparison or in CSV.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Compare with fvcore's counts.")] = False,
    formulas: Annotated[
        Path | None,
        typer.Option(
            "--formulas",
            metavar="FILE.py",
            help="Python file that calls scnnbench.register_formula.",
        ),
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Store a record in --results.")] = False,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    format: options.Format = "table",
) -> None:
    """Count MACs, FLOPs, parameters and memory for each layer."""
    if depth is not None and depth < 1:
        raise InputError(f"--depth must be 1 or more, not {depth}.")
    specs = options.resolve_models(models, inputs, dataset, args, weights, results, batch)
    if formulas is not None:
        from scnnbench.analyzer.custom import run_formula_file

        run_formula_file(formulas)
    counted_models = [_count_and_save(model, check, results if save else None) for model in specs]
    if format in ("json", "csv"):
        for _, counts, _ in counted_models:
            for note in counts.list_notes():
                print_warning(f"{counts.model}: {note}")
        json_objects = [_to_json(counted, depth) for counted in counted_models]
        print_results(
            format, json_objects if format == "json" else _build_csv_rows(json_objects, layers), []
        )
        return
    width = shutil.get_terminal_size().columns if format == "table" else None
    output_tables = []
    for model, counts, fvcore_result in (
        counted_models if layers or depth or len(counted_models) == 1 else ()
    ):
        output_tables.append(tables.build_layer_table(model, counts, depth, width))
        output_tables += [
            tables.build_kind_table(counts, width),
            tables.build_totals_table(model, counts, fvcore_result),
        ]
    if len(counted_models) > 1:
        output_tables.append(tables.build_comparison_table(counted_models, width))
    print_results(format, [], output_tables)


def _count_and_save(model: ModelSpec, check: bool, results_directory: Path | None) -> CountedModel:
    counts, fvcore_result = count_model(model), None
    if results_directory is not None:
        from scnnbench.results.store import Store

        store = Store(results_directory)
        store.check_writable()
        print_warning(
            f"Saved {store_count_record(model, store, counts).id} in {results_directory}."
        )
    if check:
        from scnnbench.analyzer.check import check_with_fvcore

        fvcore_result = check_with_fvcore(model, counts)
    return CountedModel(model, counts, fvcore_result)


def _to_json(counted: CountedModel, depth: int | None) -> dict[str, Any]:
    _, counts, fvcore_result = counted
    return replace(counts, layers=counts.collapse_layers(depth)).to_json() | (
        {"fvcore": fvcore_result} if fvcore_result else {}
    )


def _build_csv_rows(json_objects: Sequence[Row], per_layer: bool) -> list[Row]:
    """Flatten to one row per model or layer. Lists are joined, so that `uncounted` is kept."""
    layer_rows = [
        {"model": counts["model"], **layer} for counts in json_objects for layer in counts["layers"]
    ]
    separators = {"inputs": " ", "uncounted": " ", "notes": " ", "output_shape": "x"}
    csv_rows: list[Row] = []
    for row in layer_rows if per_layer else json_objects:
        joined = {
            key: separator.join(map(str, row[key] or ()))
            for key, separator in separators.items()
            if key in row
        }
        fvcore = {f"fvcore_{key}": value for key, value in row.get("fvcore", {}).items()}
        csv_rows.append({**row, **joined, **fvcore})
    return csv_rows
