"""Converting tensors, Pillow images and labels to arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from scnnbench.data.decoding.transparency import WHITE, composite_image
from scnnbench.data.formats.arrays import to_channels_first
from scnnbench.errors import InputError

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def is_torch_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Like `isinstance`, for classes in a torch module that may not have been imported."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(
        value, tuple(getattr(module, name) for name in class_names)
    )


def is_tensor(value: object) -> bool:
    return is_torch_instance(value, "torch", "Tensor")


def convert_to_array(value: Any) -> np.ndarray:
    """Return a tensor, a sequence of tensors or any array-like value as an array."""
    if is_tensor(value):
        is_half = value.is_floating_point() and value.element_size() < 4  # numpy lacks bfloat16
        return np.asarray((value.float() if is_half else value).numpy(force=True))
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        value = list(map(convert_to_array, value))
    array = np.asarray(value)
    return np.array(array.tolist()) if array.dtype.hasobject else array  # such as pandas strings


def convert_batch(name: str, images: Any) -> np.ndarray:
    """Return an array or tensor of images as N×C×H×W, without copying it."""
    array = convert_to_array(images)
    if is_tensor(images) and array.ndim == 4 and array.size and array.dtype.kind in "buif":
        is_channels_last = array.shape[3] in (1, 3) and array.shape[1] not in (1, 3)
        return array.transpose(0, 3, 1, 2) if is_channels_last else array
    return to_channels_first(name, array)


def convert_image(name: str, image: Any) -> np.ndarray:
    """Return a Pillow image, an array or a tensor as C×H×W."""
    if isinstance(image, Image.Image):
        if image.mode != "F" and not image.mode.startswith("I"):
            image, hiding_levels = composite_image(image, WHITE)
            if WHITE in hiding_levels:
                raise InputError(
                    f"{name} is transparent, and a white background would hide its content. "
                    "Composite it in the dataset's transform."
                )
            image = image.convert("L" if image.mode in ("1", "L") else "RGB")
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if not is_tensor(image):
        image = convert_to_array(image)
    if not 1 <= image.ndim <= 3:
        raise InputError(
            f"{name} must have one image (a PIL image, or an H×W, H×W×C or C×H×W array or "
            f"tensor), not {image.dtype} of shape {tuple(image.shape)}."
        )
    return convert_batch(name, image[None])[0]


def unpack_pair(name: str, item: Any) -> tuple[Any, Any]:
    """Return the image and the label of a sample, or the images and the labels of a batch."""
    if isinstance(item, Mapping):
        image_key, label_key = (
            next((key for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if image_key and label_key:
            return item[image_key], item[label_key]
        description = f"a dict with the keys {list(item)}"
    elif isinstance(item, tuple | list):
        if len(item) == 2:
            return item[0], item[1]
        description = f"{len(item)} value(s)"
    else:
        description = f"an object of type {type(item).__name__}"
    raise InputError(
        f"{name} must give (image, label) pairs, or dicts with the keys 'image' and 'label', not "
        f"{description}."
    )
