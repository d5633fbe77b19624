"""Opening image files and decoding them with given settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import prod

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from scnnbench.data.decoding.bit_depth import (
    SampleRanges,
    SampleStatistics,
    is_16_bit_color,
    quantize_samples,
    read_16_bit_color,
)
from scnnbench.data.decoding.quantization import UINT16_RANGE
from scnnbench.data.decoding.resizing import resize_image
from scnnbench.data.decoding.transparency import WHITE, composite_image
from scnnbench.data.geometry import Geometry
from scnnbench.data.limits import get_data_memory_limit
from scnnbench.data.source import SourceFile

# Other formats, such as EPS, would run an external program on a file with an image suffix.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
GRAY_MODES = ("1", "L", "LA", "I", "I;16", "I;16L", "I;16B", "F")
_MAX_CONCURRENT_PIXELS = 2**25  # larger images are decoded one at a time, to bound memory
_LARGE_IMAGE_LOCK = threading.Lock()
_PIXEL_LIMIT_LOCK = threading.Lock()


class UnreadableError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    geometry: Geometry
    ranges: SampleRanges = field(default_factory=SampleRanges)
    background: int = WHITE


@dataclass
class Findings:
    """The properties of the decoded files that determine a dataset's settings and notes."""

    resized_count: int = 0
    has_color: bool = False
    statistics: list[SampleStatistics] = field(default_factory=list)
    hidden_images: dict[int, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def merge(self, other: "Findings") -> None:
        self.resized_count += other.resized_count
        self.has_color |= other.has_color
        self.statistics += other.statistics
        self.hidden_images |= other.hidden_images
        self.errors += other.errors


def decode_chunk(files: list[SourceFile], settings: Settings) -> tuple[np.ndarray, Findings]:
    """Decode `files` to N×C×H×W pixels. An unreadable file is listed in `Findings.errors`."""
    geometry, findings = settings.geometry, Findings()
    pixels = np.empty((len(files), *geometry.shape), np.uint8)
    for target, file in zip(pixels, files, strict=True):
        try:
            with open_image(file) as image:
                findings.has_color |= image.mode not in GRAY_MODES
                stored_size = image.size
                if geometry.allows_draft:
                    image.draft(None, (2 * max(geometry.shape[1:]),) * 2)
                is_reduced = image.size != stored_size
                is_large = prod(image.size) > _MAX_CONCURRENT_PIXELS
                with _LARGE_IMAGE_LOCK if is_large else nullcontext():
                    opaque_image = _load_opaque_image(image, file, settings, findings)
                    target[:] = resize_image(opaque_image, geometry)
                shape = (geometry.shape[0], opaque_image.height, opaque_image.width)
                findings.resized_count += is_reduced or not geometry.is_identity(shape)
        except UnreadableError as error:
            findings.errors.append(f"{file.path} ({error})")
    return pixels, findings


def _load_opaque_image(
    stored_image: ImageFile.ImageFile, file: SourceFile, settings: Settings, findings: Findings
) -> Image.Image:
    """Return the image upright, with 8-bit samples, composited on the background."""
    has_low_bytes, ranges = is_16_bit_color(stored_image), settings.ranges
    if get_orientation(stored_image) > 1:
        ImageOps.exif_transpose(stored_image, in_place=True)
    image: Image.Image = stored_image
    if has_low_bytes:
        with open_image(file) as first, open_image(file) as second:
            samples = read_16_bit_color(first, second)
        scaled_image, statistics = quantize_samples(samples, ranges, file.path)
        findings.statistics.append(statistics)
        if ranges.integer != UINT16_RANGE:  # over the full range, Pillow's bytes are correct
            if image.mode == "RGBA":
                scaled_image.putalpha(image.getchannel("A"))
            image = scaled_image
    elif image.mode == "F" or image.mode.startswith("I"):
        image, statistics = quantize_samples(np.asarray(image), ranges, file.path)
        findings.statistics.append(statistics)
    image, hiding_levels = composite_image(image, settings.background)
    findings.hidden_images.update(dict.fromkeys(hiding_levels, file.path))
    return image


@contextmanager
def raise_pixel_limit() -> Iterator[None]:
    """Temporarily derive Pillow's global decompression-bomb limit from the memory limit.

    By default Pillow rejects images above 179 megapixels, which phone cameras exceed. It rejects
    at twice MAX_IMAGE_PIXELS, and stores 4 bytes per pixel.
    """
    with _PIXEL_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = previous_limit and max(
            previous_limit, get_data_memory_limit() // 8
        )
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


@contextmanager
def open_image(file: SourceFile) -> Iterator[ImageFile.ImageFile]:
    try:
        with file.open() as stream:
            yield Image.open(stream, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise UnreadableError("not an image in a supported format") from None
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UnreadableError(getattr(error, "strerror", None) or error) from None


def get_orientation(image: Image.Image, headers_only: bool = False) -> int:
    """Return the EXIF orientation: 1 is upright, and 5 to 8 swap the axes.

    Pillow orients a TIFF itself. A PNG may store EXIF after its pixels, so `PngImageFile.getexif`
    decodes the image unless `headers_only` is set.
    """
    if image.format == "TIFF" or not (image.format == "PNG" or {"exif", "xmp"} & image.info.keys()):
        return 1
    exif = Image.Image.getexif(image) if headers_only and image.format == "PNG" else image.getexif()
    value = exif.get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1
