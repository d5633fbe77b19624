"""Telling pixels from standardized values, and converting each to its stored form."""

from math import isfinite

import numpy as np

from scnnbench.data.decoding.quantization import BYTE_RANGE, OVERSHOOT_TOLERANCE
from scnnbench.data.formats.arrays import (
    NamedArray,
    choose_pixel_range,
    is_lossless,
    quantize_images,
)
from scnnbench.data.storage import allocate_images, iterate_slices
from scnnbench.errors import InputError

STANDARDIZED_NOTE = "Its images are standardized floats, which are the model's input unchanged."
_MAX_STANDARDIZED_VALUE = 32  # of an array that has no clearly negative values


def convert_pixels(arrays: list[NamedArray]) -> tuple[list[np.ndarray], list[str]]:
    """Return each split's images as uint8, or all as standardized float32, and notes."""
    names = {_is_standardized(name, images): name for name, images in arrays}
    if len(names) > 1:
        raise build_mixed_scaling_error(names[True], names[False])
    if True in names:
        return [_convert_to_float32(images) for _, images in arrays], [STANDARDIZED_NOTE]
    # 8-bit splits may have been recovered from floats, so they say nothing about the range.
    pixel_range = choose_pixel_range([pair for pair in arrays if pair[1].dtype != np.uint8])
    notes = [] if pixel_range == BYTE_RANGE else [pixel_range.describe_quantization()]
    return [quantize_images(images, pixel_range) for _, images in arrays], notes


def build_mixed_scaling_error(standardized_name: str, pixel_name: str) -> InputError:
    return InputError(
        f"The images of {standardized_name} are standardized, but those of {pixel_name} are "
        "pixels from 0 to 1 or from 0 to 255. Apply the same normalization to all splits, or none."
    )


def _is_standardized(name: str, images: np.ndarray) -> bool:
    if images.dtype.kind != "f":
        return False
    low, high = float(images.min()), float(images.max())
    if not isfinite(low) or not isfinite(high):
        raise InputError(f"The images of {name} contain NaN or infinite values.")
    if low < -OVERSHOOT_TOLERANCE * high:
        return True
    is_between_scales = 1 + OVERSHOOT_TOLERANCE < high <= _MAX_STANDARDIZED_VALUE
    return is_between_scales and not is_lossless(images, BYTE_RANGE)


def _convert_to_float32(images: np.ndarray) -> np.ndarray:
    if images.dtype == np.float32 and images.flags.c_contiguous:
        return images
    converted = allocate_images(len(images), images.shape[1:], np.float32)
    for rows in iterate_slices(images):
        converted[rows] = images[rows]
    return converted
