"""The input normalization of a run."""

import numpy as np

from scnnbench.data.dataset import Split
from scnnbench.data.preprocessing import fit_scaling, get_pixel_transform
from scnnbench.models.preprocessing import resolve_preprocessing
from scnnbench.models.spec import ModelSpec
from scnnbench.results.training import Scaling
from scnnbench.trainer.pretrained import get_pretrained_scaling
from scnnbench.trainer.recipes import Recipe

_SAMPLE_SIZE = 16
_PIXEL_TOLERANCE = 0.01


def resolve_scaling(model: ModelSpec, recipe: Recipe, split: Split) -> Scaling | None:
    """Determine how pixels map to the model's inputs.

    Args:
        model: The model, at the dataset's image shape.
        recipe: The source of `mean` and `std`, which override its `scaling`.
        split: The training images.

    Returns:
        The normalization. For standardized images it is the one that the caller has applied, or
        None if that is unknown.

    Raises:
        InputError: `mean` or `std` is invalid for the model.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> split = Split(np.zeros((1, 1, 28, 28), np.uint8), np.zeros(1, int))
        >>> resolve_scaling(resolve_model("lenet5"), Recipe(mean=0.5, std=2), split).std
        [2.0]
    """
    is_explicit = recipe.mean is not None or recipe.std is not None
    if not is_explicit and recipe.scaling != "model":
        return None if split.is_standardized else fit_scaling(split.images, recipe.scaling)
    defaults = dict(get_pretrained_scaling(model, split.images.shape[1:]) or {})
    # This validates and broadcasts the values. The spec has no weights whose own could conflict.
    preprocessing = resolve_preprocessing(
        ModelSpec(model.name, "live", model.inputs),
        results=".",
        mean=recipe.mean or defaults.get("mean"),
        std=recipe.std or defaults.get("std"),
    )
    scaling = Scaling(mean=preprocessing.mean, std=preprocessing.std)
    if split.is_standardized and not is_explicit and not _is_scaled_with(split.images, scaling):
        return None
    return scaling


def _is_scaled_with(images: np.ndarray, scaling: Scaling) -> bool:
    """Return whether inverting `scaling` gives 8-bit pixels, for a sample of `images`."""
    factor, offset = get_pixel_transform(scaling)
    pixels = (images[:: max(1, len(images) // _SAMPLE_SIZE)] - offset) / factor
    return bool(np.abs(pixels - pixels.round().clip(0, 255)).max() < _PIXEL_TOLERANCE)
