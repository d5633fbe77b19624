"""`scnnbench.export`."""

import os
import warnings
from pathlib import Path
from typing import Any

from scnnbench.backends.durations import DEFAULT_TIMEOUT_S
from scnnbench.backends.model_resolution import resolve_with_inputs
from scnnbench.backends.preprocessing_options import (
    ChannelValues,
    ClassNames,
    PreprocessingOptions,
    normalize_dataset,
)
from scnnbench.errors import InputError
from scnnbench.exporter.job import export_model
from scnnbench.results.store import Store
from scnnbench.system.files import StrPath
from scnnbench.system.machine import require_posix


def export(
    model: Any,
    output: StrPath,
    inputs: Any = None,
    *,
    precision: str = "fp32",
    calibration: Any = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    dataset: Any = None,
    data_dir: StrPath | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassNames | None = None,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
) -> dict[str, Any]:
    """Write a model as an ONNX file whose output is checked against the model's.

    Args:
        model: A built-in name, a training run's id, a model file or an `nn.Module`.
        output: The path of the .onnx file to write.
        inputs: A shape, a tensor, or a tuple or dict of them.
        precision: "fp32" or "int8".
        calibration: For int8, an array or a .npy file of preprocessed model inputs.
        timeout_s: The time limit of each worker call, in seconds.
        dataset: The dataset for int8 calibration and the test accuracy, in any form that
            `evaluate` accepts. For a model whose preprocessing is unknown, it gives only the
            input shape and class count.
        data_dir: The directory that contains the built-in datasets.
        mean: The mean of each channel, or one for all, for pixels scaled to 0..1.
        std: Like `mean`.
        resize: The length of an image's shorter side before the crop.
        crop: The height and width of the center crop.
        classes: The class names in the order of the logits, or a file with them.
        args: Keyword arguments of the model's constructor.
        weights: A file of weights to load into the model.
        results: The results directory in which a training run's id is looked up.

    Returns:
        The object that `scnnbench export --format json` prints. Each of its `notes` is also
        issued as a warning.

    Example:
        >>> import scnnbench
        >>> scnnbench.export("scnnb", "scnnb.onnx")["precision"]
        'fp32'
    """
    require_posix("export")
    if not isinstance(output, str | os.PathLike):
        raise InputError(
            "`output` must be a path, as in export(model, 'model.onnx', (1, 3, 224, 224))."
        )
    preprocessing = PreprocessingOptions.from_options(locals())
    (spec,), example = resolve_with_inputs(
        [model], inputs, dataset, preprocessing, args=args, weights=weights, results=results
    )
    summary = export_model(
        spec,
        Path(output).expanduser(),
        precision,
        Store(results),
        example=example,
        dataset=normalize_dataset(dataset),
        preprocessing=preprocessing,
        data_dir=None if data_dir is None else Path(data_dir).expanduser(),
        calibration=calibration,
        timeout_s=timeout_s,
    )
    for note in summary["notes"]:
        warnings.warn(note, stacklevel=2)
    return summary
