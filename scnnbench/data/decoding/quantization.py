"""Mapping 16-bit and floating-point pixel values to 8 bits."""

from typing import NamedTuple

import numpy as np

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)  # what cameras and scanners store in 16-bit samples
OVERSHOOT_TOLERANCE = 0.1  # fraction of the range by which floats may exceed it, as after resizing
MIN_LEVEL_COUNT = 16


class PixelRange(NamedTuple):
    """The values that map to 0 and to 255."""

    black: float
    white: float

    def contains(self, low: float, high: float, tolerance: float = 0) -> bool:
        margin = tolerance * (self.white - self.black)
        return self.black - margin <= low <= high <= self.white + margin

    def quantize(self, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.black if self.black else values) * (255 / (self.white - self.black))
        return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)

    def describe_quantization(self) -> str:
        return f"Its pixels, from {self.black:g} to {self.white:g}, were rounded to 256 levels."


UNIT_RANGE = PixelRange(0, 1)
BYTE_RANGE = PixelRange(0, 255)
UINT16_RANGE = PixelRange(0, 2**16 - 1)


def get_sensor_range(high: float) -> PixelRange:
    """Return the range of the smallest sensor bit depth that can represent `high`."""
    return PixelRange(0, next(2**bits - 1 for bits in SENSOR_BIT_DEPTHS if high < 2**bits))


def narrow_range(nominal_range: PixelRange, low: float, high: float) -> PixelRange:
    """Return `low`..`high` if `nominal_range` would leave it fewer than MIN_LEVEL_COUNT levels."""
    level_count = 255 * (high - low) / nominal_range.white
    return PixelRange(low, high) if 0 < level_count < MIN_LEVEL_COUNT else nominal_range
