"""The description of how an image becomes a model's input."""

from typing import Literal

from scnnbench.system.schema import FrozenModel


class Preprocessing(FrozenModel):
    """How a model's input is computed from an image, and which class each output stands for.

    With `resize`, the image's shorter side is scaled to that length, and the center is cropped to
    `image_shape`. Without it, the image is stretched to `image_shape`. The model's input is then
    (pixel / 255 - mean) / std.
    """

    image_shape: tuple[int, int, int]  # channels, height and width of the model's input
    mean: list[float]  # per channel
    std: list[float]
    resize: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    # How a crop's offset of half a pixel is rounded: torchvision's way, or transformers'.
    crop_rounding: Literal["nearest", "down"] = "nearest"
    classes: list[str] | None = None  # in the order of the logits
