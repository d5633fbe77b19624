"""Converting decoded images to a geometry."""

from dataclasses import replace

import numpy as np
from PIL import Image

from scnnbench.data.dataset import RawDataset, Split, slice_splits
from scnnbench.data.decoding.transparency import (
    WHITE,
    choose_background,
    composite_image,
    describe_background,
)
from scnnbench.data.geometry import Geometry
from scnnbench.data.parallel import list_chunks, map_in_threads
from scnnbench.data.storage import allocate_images
from scnnbench.errors import InputError


def resize_image(image: Image.Image, geometry: Geometry) -> np.ndarray:
    """Return the C×H×W pixels that torchvision's Resize and CenterCrop give for `image`."""
    channel_count, height, width = geometry.shape
    # A grayscale image is resized as one channel, which is then repeated.
    if image.mode != (mode := "L" if channel_count == 1 or image.mode == "L" else "RGB"):
        image = image.convert(mode)
    if image.size != (size := geometry.get_resized_size(image.height, image.width)[::-1]):
        image = image.resize(size, Image.Resampling[geometry.interpolation.upper()])
    if image.size != (width, height):
        left = _get_crop_offset(image.width - width, geometry.crop_rounding)
        top = _get_crop_offset(image.height - height, geometry.crop_rounding)
        image = image.crop((left, top, left + width, top + height))  # pads with black
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1).transpose(2, 0, 1)
    return pixels if len(pixels) == channel_count else np.broadcast_to(pixels, geometry.shape)


def _get_crop_offset(margin: int, rounding: str) -> int:
    if rounding == "down":
        return margin // 2
    return round(margin / 2) if margin >= 0 else -(-margin // 2)


def check_channel_count(geometry: Geometry) -> None:
    """Raise InputError unless images can be converted to the geometry's channel count."""
    if geometry.shape[0] not in (1, 3):
        raise InputError(
            f"Images can be converted to 1 or 3 channels, not to {geometry.shape[0]}. Pass arrays "
            f"of shape {'×'.join(map(str, geometry.shape))}."
        )


def is_conversion_needed(split: Split, geometry: Geometry) -> bool:
    """Test whether `geometry` changes the images. Standardized images are never changed."""
    shape = split.images.shape[1:]
    if split.is_standardized and shape != geometry.shape:
        raise InputError(
            f"The images are standardized, so they are used as the model's input, but they are "
            f"{'×'.join(map(str, shape))} and the input is {'×'.join(map(str, geometry.shape))}. "
            "Resize them, or pass pixels from 0 to 255 or from 0 to 1."
        )
    return not split.is_standardized and not geometry.is_identity(shape)


def reshape_images(
    raw_dataset: RawDataset, geometry: Geometry, prefer_disk: bool = False
) -> RawDataset:
    """Convert decoded images in the same way as image files."""
    first_split = next(iter(raw_dataset.splits.values()))
    if not is_conversion_needed(first_split, geometry):
        return raw_dataset
    check_channel_count(geometry)
    original_shape = first_split.images.shape[1:]
    if original_shape[0] not in (1, 3, 4):
        raise InputError(
            f"Images of {original_shape[0]} channels cannot be converted to another shape."
        )
    labels = {name: split.labels for name, split in raw_dataset.splits.items()}
    image_count = sum(map(len, labels.values()))
    pixels = allocate_images(image_count, geometry.shape, prefer_disk=prefer_disk)
    hidden_images = {
        level: f"{name} image {index}"
        for name, split in raw_dataset.splits.items()
        if original_shape[0] == 4
        for index, array in enumerate(split.images)
        for level in composite_image(convert_to_image(array), WHITE)[1]
    }
    background, splits = choose_background(hidden_images), slice_splits(pixels, labels)

    def convert_chunk(chunk: tuple[np.ndarray, np.ndarray]) -> None:
        for array, target in zip(*chunk, strict=True):
            image, _ = composite_image(convert_to_image(array), background)
            target[:] = resize_image(image, geometry)

    chunks = [
        (split.images[rows], splits[name].images[rows])
        for name, split in raw_dataset.splits.items()
        for rows in list_chunks(len(split.labels), 256)
    ]
    # Pillow releases the GIL while it resizes, which is a gain only on large images.
    is_large = max(first_split.images[0].size, pixels[0].size) > 3 * 64 * 64
    list((map_in_threads if is_large else map)(convert_chunk, chunks))
    note = f"Its images were converted from {'×'.join(map(str, original_shape))}"
    note += "." if geometry.resize is None else f": {geometry.describe_resizing()}."
    notes = [*raw_dataset.notes, note, *describe_background(background)]
    return replace(raw_dataset, splits=splits, notes=notes, builtin_name=None)


def convert_to_image(array: np.ndarray) -> Image.Image:
    """Return C×H×W uint8 pixels as a Pillow image."""
    return Image.fromarray(array[0] if len(array) == 1 else array.transpose(1, 2, 0))
