"""`scnnbench.evaluate` and `scnnbench.predict`."""

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from scnnbench.backends.failures import build_result_frame
from scnnbench.backends.model_resolution import resolve_with_inputs
from scnnbench.backends.option_lists import parse_list
from scnnbench.backends.preprocessing_options import ChannelValues, ClassNames
from scnnbench.errors import InputError
from scnnbench.evaluator.config import DEFAULT_TOP_COUNT, EvaluationConfig
from scnnbench.evaluator.job import evaluate_cases
from scnnbench.evaluator.prediction import predict_files
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.store import Store
from scnnbench.system.files import StrPath
from scnnbench.system.machine import require_posix

if TYPE_CHECKING:
    from pandas import DataFrame


def evaluate(
    model: Any,
    dataset: Any = None,
    *,
    inputs: Any = None,
    device: str = EvaluationConfig.device,
    backend: str | Iterable[str] = (),
    precision: str | Iterable[str] = (),
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassNames | None = None,
    batch: int | None = None,
    threads: int | None = None,
    timeout_s: float = EvaluationConfig.timeout_s,
    data_dir: StrPath | None = None,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
) -> "DataFrame":
    """Measure accuracy for every backend and precision, and store a record for each.

    Args:
        model: A trained model in any form of MODEL, a `Run`, an `nn.Module`, or a list of these.
        dataset: A name, a path, a torch `Dataset` or `DataLoader`, a tuple `(images, labels)`,
            or a dict of these by split name. Default: a training run's own dataset.
        inputs: The input shape with its batch dimension. Default: the model's own, or `crop`, or
            that of the dataset's images.
        device: "cpu" or "cuda".
        backend: Backend names. Default: "torch", or "onnx" for an ONNX file and for int8.
        precision: "fp32" (default), "tf32", "bf16", "fp16" or "int8".
        mean: The mean of each channel, or one for all, for pixels scaled to 0..1. Required,
            unless the model has its own preprocessing or the images are standardized floats.
        std: Like `mean`.
        resize: The length of an image's shorter side before the crop.
        crop: The height and width of the center crop.
        classes: The class names in the order of the logits, or a file with them.
        batch: The number of images per call. Default: derived from the image size.
        threads: The thread count. Default: all usable cores.
        timeout_s: The time limit of each worker call, such as an export or one batch.
        data_dir: The directory that contains the built-in datasets.
        args: Keyword arguments of the model's constructor.
        weights: A file of weights to load into the model.
        results: The results directory.

    Returns:
        A row for each case, with the keys of `scnnbench evaluate --format json`. Each of their
        `notes` is also issued as a warning. A failed case issues a warning and is listed in
        `attrs["failures"]`.

    Raises:
        InputError: The weights are random, the preprocessing is unknown, the classes cannot be
            matched, or an option is invalid.
        JobError: No case succeeded.

    Example:
        >>> import scnnbench
        >>> frame = scnnbench.evaluate("hf:timm/resnet18.a1_in1k", "imagenette/")  # doctest: +SKIP
        >>> frame[["accuracy", "accuracy_low", "accuracy_high"]]  # doctest: +SKIP
    """
    require_posix("evaluate")
    config = EvaluationConfig.from_options(locals())
    models = model if isinstance(model, list | tuple) else [model]
    model_options = {"args": args, "weights": weights, "results": results}
    specs, example = resolve_with_inputs(
        models, inputs, config.dataset, config.preprocessing, True, **model_options
    )
    plan = config.plan_cases(specs, example)
    case_results = evaluate_cases(plan.cases, Store(results), config)
    rows = [result.to_summary() for result in case_results if isinstance(result, EvaluationRecord)]
    notes = dict.fromkeys(note for row in rows for note in row["notes"])
    return build_result_frame(rows, case_results, [*plan.left_out, *notes])


def predict(
    model: Any,
    images: StrPath | Iterable[StrPath],
    *,
    top: int = DEFAULT_TOP_COUNT,
    inputs: Any = None,
    device: str = EvaluationConfig.device,
    backend: str | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassNames | None = None,
    batch: int | None = None,
    threads: int | None = None,
    timeout_s: float = EvaluationConfig.timeout_s,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
) -> "DataFrame":
    """Classify image files, with the preprocessing that `evaluate` applies.

    Args:
        model: A trained model in any form of MODEL, a `Run` or an `nn.Module`.
        images: One or more image files, or directories that are searched recursively.
        top: The number of classes to list for each image.
        inputs: As for `evaluate`, like the remaining keyword arguments.

    Returns:
        A row for each image, with `path`, the most probable class's `label`, `index` and
        `probability`, and `top`, a list of dicts with those three keys.

    Raises:
        InputError: A file is not an image, the weights are random, or the preprocessing is unknown.

    Example:
        >>> import scnnbench
        >>> scnnbench.predict("model.onnx", "photos/", top=3)["label"]  # doctest: +SKIP
    """
    require_posix("predict")
    config = EvaluationConfig.from_options(locals())
    paths = parse_list(images)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"`images` takes paths, not a {type(path).__name__}.")
    model_options = {"args": args, "weights": weights, "results": results}
    (spec,), example = resolve_with_inputs(
        [model], inputs, None, config.preprocessing, True, **model_options
    )
    predictions = predict_files(spec, paths, top, Store(results), config, example)
    for note in predictions.notes:
        warnings.warn(note, stacklevel=2)
    from pandas import DataFrame

    return DataFrame(predictions.rows)
