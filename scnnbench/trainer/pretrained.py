"""What pretrained weights record about their inputs and classes. Must not import torch."""

from collections.abc import Sequence
from dataclasses import replace

from scnnbench.models.hub.resolve import describe_hub_model
from scnnbench.models.inputs import InputSpec
from scnnbench.models.preprocessing import get_model_preprocessing
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stored_preprocessing import read_weights_fields
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.training import Scaling


def get_pretrained_preprocessing(
    model: ModelSpec, image_shape: Sequence[int] | None = None
) -> Preprocessing | None:
    """Return the preprocessing that a model's starting weights were trained with, if it is known.

    Args:
        model: Any trainable model. Its `inputs` are ignored.
        image_shape: The shape whose height and width replace those of the weights' training.

    Returns:
        The preprocessing. Its channel count is always that of the weights.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> get_pretrained_preprocessing(resolve_model("lenet5")) is None
        True
    """
    if not model.is_pretrained:
        return None
    if model.has_hub_weights and describe_hub_model(model).unsupported_reason:
        return None
    inputs = (InputSpec((1, *image_shape)),) if image_shape else ()
    # Only a run needs the results directory, and its weights are in a subdirectory of that.
    results = model.weights.parent.parent if model.weights else "."
    return get_model_preprocessing(replace(model, inputs=inputs), results)


def get_pretrained_scaling(model: ModelSpec, image_shape: Sequence[int]) -> Scaling | None:
    """Return the normalization of the starting weights, or the one that a live module declares."""
    if preprocessing := get_pretrained_preprocessing(model, image_shape):
        return Scaling(mean=preprocessing.mean, std=preprocessing.std)
    config = getattr(model.live, "pretrained_cfg", None)  # timm's convention
    if model.weights is not None or not isinstance(config, dict):
        return None
    mean, std = config.get("mean") or [], config.get("std") or []
    # The values describe the architecture's default input, whatever `in_chans` was.
    return Scaling(mean=mean, std=std) if len(mean) == len(std) == image_shape[0] else None


def get_pretrained_classes(model: ModelSpec) -> list[str] | None:
    """Return the class of each output of the starting weights, or None if they are unknown."""
    if preprocessing := get_pretrained_preprocessing(model, model.inputs[0].shape[1:]):
        return preprocessing.classes
    return read_weights_fields(model.weights).get("classes") if model.weights else None
