"""Image files with 16-bit or floating-point samples, and the range that a dataset uses."""

import sys
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from scnnbench.data.decoding.quantization import (
    MIN_LEVEL_COUNT,
    OVERSHOOT_TOLERANCE,
    SENSOR_BIT_DEPTHS,
    UINT16_RANGE,
    UNIT_RANGE,
    PixelRange,
    get_sensor_range,
    narrow_range,
)
from scnnbench.errors import InputError

_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@dataclass(frozen=True, slots=True)
class SampleStatistics:
    path: str
    is_float: bool
    low: float
    high: float
    is_upscaled: bool  # all values are 8-bit values times 257, so white is known to be 65535


@dataclass(frozen=True)
class SampleRanges:
    integer: PixelRange = UINT16_RANGE
    floating: PixelRange = UNIT_RANGE

    def describe_scaling(self) -> list[str]:
        notes = [] if self.floating == UNIT_RANGE else [self.floating.describe_quantization()]
        if self.integer != get_sensor_range(white := self.integer.white):
            notes.append(self.integer.describe_quantization())
        elif self.integer != UINT16_RANGE:
            bits = int(white).bit_length()
            notes.append(f"Its 16-bit files use {bits} bits, so {white} was taken as white.")
        return notes


def is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Test for 16-bit samples that Pillow reduces to 8 bits. `image` must not be loaded yet."""
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    if image.format == "PPM":
        return image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65535)
    if image.format == "TIFF":
        tags = image.getexif()
        is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
        if is_planar and np.max(tags.get(ExifTags.Base.BitsPerSample, 8)) > 8:
            raise ValueError("16-bit TIFF with separate color planes is not supported")
    return image.format in ("PNG", "TIFF") and _get_raw_mode(image)[:-1].endswith(";16")


def read_16_bit_color(first: ImageFile.ImageFile, second: ImageFile.ImageFile) -> np.ndarray:
    """Return the H×W×3 uint16 samples, given two unloaded instances of one image.

    Pillow keeps only the high byte of each sample. Decoding with the opposite byte order makes it
    keep the low byte.
    """
    if first.format == "PPM":
        for image in (first, second):
            image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    raw_mode = _get_raw_mode(first)
    is_gray = raw_mode == "LA;16B"  # has no little-endian unpacker; as RGBA, G is the low byte
    low_mode = "RGBA" if is_gray else raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
    second.tile = [
        tile._replace(args=(low_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else low_mode)
        for tile in second.tile
    ]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(part)) for part in (first, second))
    low_bytes = low_bytes[..., 1:2] if is_gray else low_bytes[..., :3]
    return high_bytes[..., :3].astype(np.uint16) << 8 | low_bytes


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def quantize_samples(
    samples: np.ndarray, ranges: SampleRanges, path: str
) -> tuple[Image.Image, SampleStatistics]:
    """Convert samples to an 8-bit image, and return it with their statistics."""
    is_float = samples.dtype.kind == "f"
    low, high = float(samples.min()), float(samples.max())
    nominal_range, tolerance = (UNIT_RANGE, OVERSHOOT_TOLERANCE) if is_float else (UINT16_RANGE, 0)
    if not nominal_range.contains(low, high, tolerance):
        raise ValueError(f"its pixels run from {low:g} to {high:g}, not 0 to {nominal_range.white}")
    is_upscaled = not is_float and high > 0 and not (samples % 257).any()
    image = Image.fromarray((ranges.floating if is_float else ranges.integer).quantize(samples))
    return image, SampleStatistics(path, is_float, low, high, is_upscaled)


def choose_sample_ranges(statistics: list[SampleStatistics], file_count: int) -> SampleRanges:
    """Choose one range per sample type, which preserves the images' relative brightness."""
    if not statistics:
        return SampleRanges()
    integer_files = [file for file in statistics if not file.is_float]
    low, high = min(file.low for file in statistics), max(file.high for file in statistics)
    if not integer_files:
        is_uniform = len(statistics) == file_count
        return SampleRanges(
            floating=narrow_range(UNIT_RANGE, low, high) if is_uniform else UNIT_RANGE
        )
    sensor_range = get_sensor_range(max(file.high for file in integer_files))
    _reject_mixed_sensor_depths(integer_files, sensor_range)
    if len(integer_files) < file_count:
        is_upscaled = all(file.is_upscaled or not file.high for file in integer_files)
        return SampleRanges(UINT16_RANGE if is_upscaled else sensor_range)
    is_lossless = sensor_range.white == 255 or all(file.is_upscaled for file in integer_files)
    return SampleRanges(sensor_range if is_lossless else narrow_range(sensor_range, low, high))


def _reject_mixed_sensor_depths(files: list[SampleStatistics], sensor_range: PixelRange) -> None:
    """Raise InputError if a distinct group of files would keep at most MIN_LEVEL_COUNT levels."""
    for bits in SENSOR_BIT_DEPTHS:
        if 256 * 2**bits > MIN_LEVEL_COUNT * (sensor_range.white + 1):
            return
        dark_files = [file for file in files if 0 < file.high < 2**bits and not file.is_upscaled]
        has_gap = not any(2**bits <= file.high < 2 ** (bits + 1) for file in files)
        if has_gap and len(dark_files) >= max(2, len(files) / 10):
            brightest = max(files, key=lambda file: file.high)
            raise InputError(
                f"{len(dark_files):,} 16-bit files, such as {dark_files[0].path}, stay below "
                f"{2**bits}, but {brightest.path} reaches {brightest.high:g}. They are either "
                f"{bits}-bit images or nearly black. Save all images on one scale, in 8 bits."
            )
