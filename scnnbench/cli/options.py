"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from scnnbench.errors import match_choice
from scnnbench.models.inputs import parse_input
from scnnbench.models.names import qualify_names
from scnnbench.models.resolve import parse_args, resolve_model
from scnnbench.models.spec import ModelSpec

OUTPUT_FORMATS = ("table", "json", "csv", "markdown", "latex")
MODEL_HELP = (
    "A built-in name, hf:owner/name, timm:name, list.toml, file.py:Name, module:name, .pt2, .onnx "
    "or a run's id."
)
DEFAULT_RESULTS_DIRECTORY = Path("results")
DEFAULT_REPORT_DIRECTORY = Path("report")

Format = Annotated[
    str,
    typer.Option(
        "--format",
        metavar="|".join(OUTPUT_FORMATS),
        callback=lambda value: match_choice(value, OUTPUT_FORMATS, "format"),
        help="Output format.",
    ),
]
Results = Annotated[
    Path, typer.Option("--results", metavar="DIR", help="Directory of the stored records.")
]
ReportDirectory = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="Output directory of the report.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SHAPE",
        help="Input shape: [name=]1x3x224x224[:dtype], or name= for a scalar. Repeatable.",
    ),
]
Args = Annotated[
    list[str] | None,
    typer.Option(
        "--arg", metavar="KEY=VALUE", help="Argument of the model's class or factory. Repeatable."
    ),
]
Weights = Annotated[
    Path | None, typer.Option("--weights", metavar="FILE", help="State dict to load.")
]
DatasetOption = Annotated[
    str | None,
    typer.Option(
        "--dataset",
        metavar="NAME_OR_PATH",
        help="Dataset that gives the input shape and class count.",
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option("--data-dir", metavar="DIR", help="Directory with a local copy of the dataset."),
]
Mean = Annotated[
    str | None,
    typer.Option(
        "--mean",
        metavar="R,G,B",
        help="Mean to subtract from pixels scaled to 0..1. One value serves all channels.",
    ),
]
Std = Annotated[
    str | None,
    typer.Option("--std", metavar="R,G,B", help="Standard deviation to divide by, after --mean."),
]
Resize = Annotated[
    int | None,
    typer.Option("--resize", metavar="N", help="Length of the shorter side before the crop."),
]
Crop = Annotated[
    int | None,
    typer.Option("--crop", metavar="N", help="Height and width of the center crop."),
]
Classes = Annotated[
    Path | None,
    typer.Option(
        "--classes", metavar="FILE", help="Class names, one per line, in the order of the logits."
    ),
]


def parse_model_options(inputs: Sequence[str] | None, args: Sequence[str] | None) -> dict[str, Any]:
    """Return the values of --input and --arg as keyword arguments of `resolve_model`."""
    return {"inputs": list(map(parse_input, inputs or ())), "args": parse_args(args or ())}


def resolve_models(
    models: Sequence[str],
    inputs: Sequence[str] | None,
    dataset: str | None,
    args: Sequence[str] | None,
    weights: Path | None,
    results: Path,
    batch: int | None = None,
) -> list[ModelSpec]:
    """Resolve MODEL arguments. `dataset` sets the shape of every model, even a training run's."""
    options = parse_model_options(inputs, args)
    if dataset is not None:
        from scnnbench.data.shapes import get_dataset_shape

        options["dataset_shape"] = get_dataset_shape(dataset)
    options |= {"batch": batch, "weights": weights, "results": results}
    return qualify_names([resolve_model(model, **options) for model in models])
