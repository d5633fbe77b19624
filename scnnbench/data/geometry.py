"""The size to which images are converted, and the method."""

from collections.abc import Sequence
from dataclasses import dataclass

from scnnbench.data.dataset import Shape
from scnnbench.errors import InputError
from scnnbench.results.preprocessing import Preprocessing


@dataclass(frozen=True)
class Geometry:
    """The fields of `Preprocessing` that determine the decoded pixels."""

    shape: Shape
    resize: int | None = None  # the shorter side before the center crop; None stretches
    interpolation: str = "bilinear"
    allows_draft: bool = True  # whether a JPEG may be decoded at a reduced scale
    crop_rounding: str = "nearest"

    def get_resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's height and width before the crop, rounded as in torchvision."""
        if self.resize is None:
            return self.shape[1], self.shape[2]
        if width <= height:
            return int(self.resize * height / width), self.resize
        return self.resize, int(self.resize * width / height)

    def is_identity(self, shape: Shape) -> bool:
        """Test whether an image of `shape` is left unchanged."""
        return shape == self.shape and self.get_resized_size(*shape[1:]) == shape[1:]

    def describe_resizing(self) -> str:
        size = f"{self.shape[1]}×{self.shape[2]}"
        if self.resize is None:
            return f"resized to {size}"
        return f"resized to a shorter side of {self.resize} and center-cropped to {size}"


def build_geometry(
    image_shape: Sequence[int] | None, preprocessing: Preprocessing | None
) -> Geometry | None:
    """Validate a loader's arguments. The result is None if the data determines the shape."""
    shape = validate_image_shape(image_shape)
    if preprocessing is None:
        return None if shape is None else Geometry(shape)
    if shape not in (None, preprocessing.image_shape):
        raise InputError(
            f"image_shape is {shape}, but preprocessing.image_shape is "
            f"{preprocessing.image_shape}. Pass only one of them."
        )
    if min(preprocessing.image_shape) < 1:
        raise InputError(f"image_shape must be positive, not {preprocessing.image_shape}.")
    if preprocessing.resize is not None and preprocessing.resize < 1:
        raise InputError(f"resize must be 1 or more, not {preprocessing.resize}.")
    return Geometry(
        preprocessing.image_shape,
        preprocessing.resize,
        preprocessing.interpolation,
        allows_draft=False,
        crop_rounding=preprocessing.crop_rounding,
    )


def validate_image_shape(shape: Sequence[int] | None) -> Shape | None:
    """Validate an `--image-shape` value.

    Args:
        shape: The channels, height and width, or None.

    Returns:
        The shape as a tuple, or None.

    Raises:
        InputError: The rank is not 3, the channel count is not 1 or 3, or a size is below 1.

    Example:
        >>> validate_image_shape([3, 64, 64])
        (3, 64, 64)
    """
    if shape is not None and (len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1):
        raise InputError(
            "An image shape is 1 or 3 channels, a height and a width, as in 3x64x64, not "
            f"{'x'.join(map(str, shape))}."
        )
    return None if shape is None else tuple(shape)
