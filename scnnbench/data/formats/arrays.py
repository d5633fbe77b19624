"""Converting image and label arrays from common layouts to uint8 NCHW and class indices."""

from dataclasses import replace
from math import isqrt

import numpy as np

from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.decoding.quantization import (
    BYTE_RANGE,
    OVERSHOOT_TOLERANCE,
    UNIT_RANGE,
    PixelRange,
    get_sensor_range,
    narrow_range,
)
from scnnbench.data.storage import allocate_images, iterate_slices
from scnnbench.errors import InputError

NamedArray = tuple[str, np.ndarray]  # a name for error messages, and the array


def convert_arrays(pairs: dict[str, tuple[NamedArray, NamedArray]]) -> RawDataset:
    """Validate and convert `pairs`, which maps each split to its images and labels."""
    images = {split: to_channels_first(*pair[0]) for split, pair in pairs.items()}
    labels = {split: (pair[1][0], decode_labels(*pair[1])) for split, pair in pairs.items()}
    pixel_range = choose_pixel_range([pair[0] for pair in pairs.values()])
    pixels = {
        split: (pair[0][0], quantize_images(images[split], pixel_range))
        for split, pair in pairs.items()
    }
    raw_dataset = assemble_dataset(pixels, labels)
    notes = [] if pixel_range == BYTE_RANGE else [pixel_range.describe_quantization()]
    return replace(raw_dataset, notes=notes + raw_dataset.notes)


def assemble_dataset(
    images: dict[str, NamedArray], labels: dict[str, NamedArray], classes: list[str] | None = None
) -> RawDataset:
    """Pair each split's converted images with its decoded labels.

    The labels are indices of `classes`. Without it, the classes are the distinct labels, sorted.
    """
    for split, (images_name, split_images) in images.items():
        labels_name, split_labels = labels[split]
        if len(split_images) != len(split_labels):
            raise InputError(
                f"{images_name} has {len(split_images):,} images, but {labels_name} has "
                f"{len(split_labels):,} labels."
            )
        if split_images.shape[1:] != (train_shape := images["train"][1].shape[1:]):
            raise InputError(
                f"The images of {images_name} are {split_images.shape[1:]}, but the training "
                f"images are {train_shape}. Save them at one size."
            )
    indices = {split: values for split, (_, values) in labels.items()}
    if classes is None:
        if len({values.dtype.kind for values in indices.values()}) > 1:
            raise InputError(
                "One split's labels are names and another's are numbers. Use one type."
            )
        distinct_labels = np.unique(np.concatenate(list(indices.values())))
        classes = list(map(str, distinct_labels))
        indices = {
            split: np.searchsorted(distinct_labels, values) for split, values in indices.items()
        }
    notes = []
    if len(untrained := np.setdiff1d(np.concatenate(list(indices.values())), indices["train"])):
        notes.append(
            f"{len(untrained)} of its classes, such as {classes[untrained[0]]}, have no "
            "training image."
        )
    splits = {split: Split(images[split][1], indices[split].astype(np.int64)) for split in images}
    return RawDataset(splits, classes, notes)


def to_channels_first(name: str, images: np.ndarray) -> np.ndarray:
    shape = images.shape
    if images.dtype.kind not in "buif" or images.size == 0:
        raise InputError(f"{name} contains no images: it is {images.dtype} of shape {shape}.")
    if len(shape) == 2 and (image_size := isqrt(shape[1])) ** 2 == shape[1]:
        return images.reshape(-1, 1, image_size, image_size)
    if len(shape) == 3:
        return images[:, None]
    if len(shape) == 4:  # the smaller of axes 1 and 3 is the channel axis; a tie is NHWC
        return images.transpose(0, 3, 1, 2) if shape[3] <= shape[1] else images
    raise InputError(f"{name} has shape {shape}. Save images as N×H×W or N×H×W×C.")


def choose_pixel_range(arrays: list[NamedArray]) -> PixelRange:
    """Choose one range for all splits, so that a dark split is not scaled differently."""
    if all(images.dtype == np.uint8 for _, images in arrays):
        return BYTE_RANGE
    extrema = [
        (0.0, 255.0) if images.dtype == np.uint8 else (float(images.min()), float(images.max()))
        for _, images in arrays
    ]
    low, high = min(pair[0] for pair in extrema), max(pair[1] for pair in extrema)
    if high > 255 and all(images.dtype.str[1:] == "u2" for _, images in arrays):
        return narrow_range(get_sensor_range(high), low, high)
    names_by_range = {
        _get_nominal_range(name, images, *pair): name
        for (name, images), pair in zip(arrays, extrema, strict=True)
    }
    if len(names_by_range) > 1:
        raise InputError(
            f"The pixels of {names_by_range[UNIT_RANGE]} run to 1, but those of "
            f"{names_by_range[BYTE_RANGE]} run to 255. Save all splits on one scale."
        )
    [(nominal_range, name)] = names_by_range.items()
    pixel_range = narrow_range(nominal_range, low, high)
    if pixel_range == nominal_range or all(
        is_lossless(images, nominal_range) for _, images in arrays
    ):
        return nominal_range
    if nominal_range == BYTE_RANGE:
        raise _build_range_error(name, low, high)
    return pixel_range


def _get_nominal_range(name: str, images: np.ndarray, low: float, high: float) -> PixelRange:
    tolerance = OVERSHOOT_TOLERANCE if images.dtype.kind == "f" else 0
    if UNIT_RANGE.contains(low, high, tolerance):
        return UNIT_RANGE
    # Standardized values also lie within the tolerance of 0..255, but have a small maximum.
    if BYTE_RANGE.contains(low, high, tolerance) and low >= -tolerance * high:
        return BYTE_RANGE
    raise _build_range_error(name, low, high)


def _build_range_error(name: str, low: float, high: float) -> InputError:
    return InputError(
        f"The pixels of {name} run from {low:.4g} to {high:.4g}. Save them from 0 to 255 "
        "or from 0 to 1, not standardized: training applies its own scaling."
    )


def is_lossless(images: np.ndarray, pixel_range: PixelRange) -> bool:
    scaled = (images[rows] * (255 / pixel_range.white) for rows in iterate_slices(images))
    return all(np.allclose(values, np.rint(values), rtol=1e-3, atol=1e-6) for values in scaled)


def quantize_images(images: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    is_8_bit = images.dtype == np.uint8
    if is_8_bit and images.flags.c_contiguous:
        return images
    pixels = allocate_images(len(images), images.shape[1:])
    for rows in iterate_slices(images):
        values = images[rows]
        pixels[rows] = values if is_8_bit else pixel_range.quantize(values.astype(np.float32))
    return pixels


def decode_labels(name: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "US":
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind in "buif":
        if labels.ndim == 1 and np.isfinite(labels).all() and (labels % 1 == 0).all():
            return labels.astype(np.int64)
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
    raise InputError(
        f"{name} must give one class for each image: an integer, a name or a one-hot row."
    )
