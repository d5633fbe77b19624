"""Compositing transparent images on a background that keeps their content visible."""

import numpy as np
from PIL import Image

from scnnbench.errors import InputError

WHITE = 255
_BACKGROUNDS = (WHITE, 0, 128, 64, 192)  # gray levels, in order of preference
_MIN_CONTRAST = 24


def composite_image(image: Image.Image, background: int) -> tuple[Image.Image, frozenset[int]]:
    """Return an opaque image, and the background levels on which `image` would be invisible."""
    if not image.has_transparency_data:
        return image, frozenset()
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = image.getchannel("A")
    min_alpha, max_alpha = (int(value) for value in np.ravel(alpha.getextrema()))
    if min_alpha == 255:
        return image, frozenset()
    # Some writers leave an unused alpha channel at zero.
    if max_alpha == 0 and any(np.ptp(np.array(image.getextrema()), axis=1)):
        return image.convert("RGB"), frozenset()
    hiding_levels: frozenset[int] = frozenset()
    if min_alpha < max_alpha:
        foreground = alpha.point(lambda value: 255 * (2 * value > max_alpha))
        levels = np.flatnonzero(np.reshape(image.histogram(foreground), (4, 256))[:3].sum(0))
        hiding_levels = frozenset(
            level for level in _BACKGROUNDS if np.abs(levels - level).max() < _MIN_CONTRAST
        )
    canvas = Image.new("RGBA", image.size, (background, background, background, 255))
    return Image.alpha_composite(canvas, image), hiding_levels


def choose_background(hidden_images: dict[int, str]) -> int:
    """Choose one gray level for a dataset. `hidden_images` maps a level to an image it hides."""
    for level in _BACKGROUNDS:
        if level not in hidden_images:
            return level
    raise InputError(
        f"No gray background keeps all transparent images visible: white hides "
        f"{hidden_images[WHITE]} and black hides {hidden_images[0]}. Save them without alpha."
    )


def describe_background(background: int) -> list[str]:
    note = f"Transparent pixels were set to gray level {background}, since white hides content."
    return [] if background == WHITE else [note]
