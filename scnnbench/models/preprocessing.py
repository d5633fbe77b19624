"""A model's own preprocessing, and the options that override it."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.models.class_names import read_class_names
from scnnbench.models.layers.types import format_shape
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stored_preprocessing import (
    PreprocessingFields,
    get_run_fields,
    read_onnx_fields,
    read_weights_fields,
)
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.store import Store
from scnnbench.system.files import StrPath

ChannelValues = str | float | Iterable[float]
_PartialShape = tuple[int | None, ...]  # channels, height and width; None if unknown


def get_model_preprocessing(model: ModelSpec, results: StrPath) -> Preprocessing | None:
    """Return the preprocessing that a model's weights were trained with.

    Args:
        model: Any model. If its input has another height and width than in training, the result
            has that size, and `resize` is scaled in proportion.
        results: The directory of the model's run.

    Returns:
        The preprocessing of a run, a hub model, or a weights or ONNX file that scnnbench wrote.
        None for any other model, and if neither the file nor the model has an input shape.

    Raises:
        InputError: `Preprocessing` cannot express a hub model's transform.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> get_model_preprocessing(resolve_model("lenet5"), "results") is None
        True
    """
    fields = _read_fields(model, Path(results), is_overridden=False)
    if "mean" not in fields:
        return None
    shape = _merge_shapes(
        (len(fields["mean"]), None, None), _get_input_shape(model), fields.get("image_shape")
    )
    return None if None in shape else Preprocessing(**_replace_shape(fields, shape))


def resolve_preprocessing(
    model: ModelSpec,
    results: StrPath,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | str | None = None,
    crop: int | str | None = None,
    classes: StrPath | Iterable[str] | None = None,
    image_shape: Sequence[int] | None = None,
) -> Preprocessing:
    """Apply the user's options to a model's own preprocessing.

    Args:
        model: Any model.
        results: The directory of the model's run.
        mean: One value, or one per channel, for pixels scaled to 0..1.
        std: Like `mean`.
        resize: The length of the image's shorter side before the crop.
        crop: The height and width of the input, which may differ from `model.inputs`. Without
            `resize`, the model's ratio of the two is kept, or else `resize` equals `crop`.
        classes: The names in the order of the logits, or a file with them.
        image_shape: The channels, height and width, where the model and `crop` give none.

    Returns:
        The preprocessing.

    Raises:
        InputError: An option is invalid, or the mean, the std or the input shape is unknown.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> resolve_preprocessing(resolve_model("lenet5"), "results", mean="0.5", std=0.25).std
        [0.25]
    """
    has_normalization = mean is not None and std is not None
    fields = _read_fields(model, Path(results), has_normalization and resize is not None)
    if "mean" not in fields and not has_normalization:
        raise InputError(
            f"The input normalization of {model.name} is unknown. Pass the --mean and --std that "
            "it was trained with, for pixels scaled to 0..1. For ImageNet's, pass --mean "
            "0.485,0.456,0.406 --std 0.229,0.224,0.225; for none, --mean 0 --std 1."
        )
    means = fields["mean"] if mean is None else _parse_channel_values(mean, "--mean")
    stds = fields["std"] if std is None else _parse_channel_values(std, "--std")
    if min(stds) <= 0:
        raise InputError(f"--std must be greater than 0, not {min(stds):g}.")
    if mean is not None and max(map(abs, means)) > 1:
        raise InputError(
            f"--mean applies to pixels scaled to 0..1, so {max(means, key=abs):g} is out of range. "
            "Divide --mean and --std by 255."
        )
    crop_size = None if crop is None else _parse_length(crop, "--crop")
    value_count = max(len(means), len(stds))
    shape = _merge_shapes(
        (None, crop_size, crop_size),
        _get_input_shape(model),
        fields.get("image_shape"),
        (value_count if value_count > 1 or "mean" in fields else None, None, None),
        image_shape,
    )
    if shape[0] is None or None in shape:
        raise InputError(f"{model.name} needs an input shape, as in --input 1x3x224x224.")
    if not has_normalization and len(fields["mean"]) != shape[0]:
        raise InputError(
            f"{model.name} was trained on {len(fields['mean'])} channel(s), but its input has "
            f"{shape[0]}. Correct --input."
        )
    fields = _replace_shape(fields, shape) | {
        "mean": _broadcast_channels(means, shape[0], "--mean"),
        "std": _broadcast_channels(stds, shape[0], "--std"),
    }
    if resize is not None:
        fields["resize"] = _parse_length(resize, "--resize")
        _check_resize(fields["resize"], fields["image_shape"], has_crop=crop is not None)
    elif fields.get("resize") is None:
        fields["resize"] = crop_size
    if classes is not None:
        names = read_class_names(classes)
        if fields.get("classes") and len(names) != len(fields["classes"]):
            raise InputError(
                f"--classes has {len(names)} names, but {model.name} has "
                f"{len(fields['classes'])} outputs. List every class, in the order of the logits."
            )
        fields["classes"] = names
    return Preprocessing(**fields)


def _read_fields(model: ModelSpec, results: Path, is_overridden: bool) -> PreprocessingFields:
    if model.run_id is not None and (results / f"{model.run_id}.json").is_file():
        return get_run_fields(Store(results).load_training_run(model.run_id))
    if model.weights is not None:
        return read_weights_fields(model.weights)
    if model.kind == "onnx" and model.path is not None:
        return read_onnx_fields(model.path)
    if model.has_hub_weights:
        from scnnbench.models.hub.resolve import describe_hub_model

        description = describe_hub_model(model)
        if description.unsupported_reason and not is_overridden:
            raise InputError(
                f"scnnbench cannot reproduce the preprocessing of {model.name}: "
                f"{description.unsupported_reason}. To use another, pass --mean, --std and "
                "--resize."
            )
        return description.preprocessing
    return {}


def _get_input_shape(model: ModelSpec) -> _PartialShape | None:
    """Return the shape of one image, from `model.inputs` or the declaration in its file."""
    shapes: list[_PartialShape] = [input_spec.shape for input_spec in model.inputs]
    if not shapes and model.kind == "onnx" and model.path is not None:
        from scnnbench.models.onnx.file import read_input_shapes

        shapes = read_input_shapes(model.path)
    elif not shapes and model.kind == "pt2":  # only torch can read the program
        from scnnbench.models.pytorch.programs import read_input_shapes as read_program_shapes

        shapes = read_program_shapes(model)
    if not shapes:
        return None
    if len(shapes) > 1 or len(shapes[0]) != 4:
        description = ", ".join("×".join(str(size or "any") for size in shape) for shape in shapes)
        raise InputError(
            f"{model.name} must take one input of batch×channels×height×width, not {description}."
        )
    _, channels, _, width = shapes[0]
    if width in (1, 3) and channels not in (1, 3):
        raise InputError(
            f"The input of {model.name} has its channels last. Export the model with an input of "
            "batch×channels×height×width."
        )
    return shapes[0][1:]


def _merge_shapes(*shapes: Sequence[int | None] | None) -> _PartialShape:
    """Take each dimension from the first shape that has it."""
    sizes_by_dimension = zip(*filter(None, shapes), strict=True)
    return tuple(next(filter(None, sizes), None) for sizes in sizes_by_dimension)


def _replace_shape(fields: PreprocessingFields, shape: Any) -> PreprocessingFields:
    """Set `image_shape`, and keep the fraction of the image that the crop covers."""
    fields = dict(fields)
    resize, crop_fraction = fields.get("resize"), fields.pop("crop_fraction", None)
    if resize is not None and crop_fraction is not None:
        resize = math.floor(max(shape[1:]) / crop_fraction)
    elif resize is not None:
        resize = resize * max(shape[1:]) // max(fields["image_shape"][1:])
    return fields | {"image_shape": shape, "resize": resize}


def _parse_channel_values(value: Any, option: str) -> list[float]:
    import numpy as np

    try:
        parts = re.sub(r"[,()\[\]]", " ", value).split() if isinstance(value, str) else value
        values = [float(part) for part in np.asarray(parts).ravel()]
    except (TypeError, ValueError):
        values = []
    if not values or not all(map(math.isfinite, values)):
        raise InputError(f"{option} takes one number, or one per channel as R,G,B, not '{value}'.")
    return values


def _broadcast_channels(values: list[float], channel_count: int, option: str) -> list[float]:
    if len(values) not in (1, channel_count):
        raise InputError(
            f"{option} has {len(values)} values, but the input has {channel_count} channel(s)."
        )
    return values * (channel_count // len(values))


def _parse_length(value: int | str, option: str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{option} takes a number of pixels of 1 or more, not '{value}'.")
    return int(text)


def _check_resize(resize: int, image_shape: tuple[int, ...], has_crop: bool) -> None:
    crop = image_shape[1:]
    if resize < min(crop):
        raise InputError(
            f"--resize {resize} is smaller than the crop of {format_shape(crop)}. Increase it, or "
            "pass a smaller --crop."
        )
    if not has_crop and resize > 2 * max(crop):
        raise InputError(
            f"After --resize {resize}, a crop to the input size of {format_shape(crop)} would "
            "discard most of each image. Pass the input size as --crop."
        )
