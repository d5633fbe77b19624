"""Decoding a dataset's image files to one size and channel count."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from math import prod

import numpy as np

from scnnbench.data.dataset import LoadProgressCallback, RawDataset, Shape, slice_splits
from scnnbench.data.decoding.bit_depth import choose_sample_ranges
from scnnbench.data.decoding.image_file import (
    GRAY_MODES,
    Findings,
    Settings,
    UnreadableError,
    decode_chunk,
    get_orientation,
    open_image,
    raise_pixel_limit,
)
from scnnbench.data.decoding.resizing import check_channel_count
from scnnbench.data.decoding.transparency import choose_background, describe_background
from scnnbench.data.decoding.workers import start_workers
from scnnbench.data.formats.layout import Layout
from scnnbench.data.geometry import Geometry
from scnnbench.data.parallel import list_chunks, map_in_threads
from scnnbench.data.source import SourceFile
from scnnbench.data.storage import allocate_images
from scnnbench.errors import InputError
from scnnbench.system.machine import get_usable_cpu_count

MAX_DEFAULT_SIZE = 224  # limits the default height and width
SHAPE_SAMPLE_SIZE = 500  # image headers that determine the default shape
_FILES_PER_WORKER = 2048  # decoding as many tiny images takes about as long as starting a process


def decode_images(
    layout: Layout,
    geometry: Geometry | None,
    progress: LoadProgressCallback,
    prefer_disk: bool = False,
) -> RawDataset:
    """Decode the layout's files to `geometry`, or to a shape chosen from their headers."""
    files = [file for pairs in layout.splits.values() for file, _ in pairs]
    pixels, notes = decode_files(files, geometry, progress, prefer_disk)
    labels = {
        name: np.array([label for _, label in pairs], np.int64)
        for name, pairs in layout.splits.items()
    }
    return RawDataset(slice_splits(pixels, labels), layout.classes, [*layout.notes, *notes])


def decode_files(
    files: list[SourceFile],
    geometry: Geometry | None,
    progress: LoadProgressCallback,
    prefer_disk: bool = False,
) -> tuple[np.ndarray, list[str]]:
    """Return the pixels of `files`, and notes on how they were converted."""
    with raise_pixel_limit():
        settings = Settings(geometry or Geometry(_choose_shape(files)))
        check_channel_count(settings.geometry)
        # The ranges depend only on the files, and the background only on the ranges, so this
        # ends after at most three passes. Opaque 8-bit files need one.
        while True:
            shape = settings.geometry.shape
            pixels = allocate_images(len(files), shape, prefer_disk=prefer_disk)
            findings = _decode_into(pixels, files, settings, progress)
            if findings.has_color and geometry is None:
                shape = (3, *shape[1:])
            required_settings = Settings(
                replace(settings.geometry, shape=shape),
                choose_sample_ranges(findings.statistics, len(files)),
                choose_background(findings.hidden_images),
            )
            if required_settings == settings:
                break
            settings = required_settings
            del pixels  # frees them before the next pass allocates its own
    notes = []
    if findings.resized_count:
        notes.append(
            f"{findings.resized_count:,} of its {len(files):,} images were "
            f"{settings.geometry.describe_resizing()}."
        )
    notes += settings.ranges.describe_scaling() + describe_background(settings.background)
    return pixels, notes


def _decode_into(
    pixels: np.ndarray, files: list[SourceFile], settings: Settings, progress: LoadProgressCallback
) -> Findings:
    def decode_rows(rows: slice) -> Findings:
        pixels[rows], chunk_findings = decode(files[rows], settings)
        return chunk_findings

    findings, chunks = Findings(), list_chunks(len(files), 32)
    stored_pixel_count = _read_typical_pixel_count(files)
    worker_count = min(get_usable_cpu_count(), len(files) // _FILES_PER_WORKER)
    # Pillow releases the GIL while it decodes and resizes, which is a gain only on large images.
    is_large = stored_pixel_count > 128 * 128 or prod(pixels.shape[2:]) > 64 * 64
    # On large images, a thread for each core is faster than a few processes.
    min_worker_count = max(2, get_usable_cpu_count() // 2) if is_large else 2
    use_workers = worker_count >= min_worker_count and stored_pixel_count < 2**20
    map_function = map_in_threads if use_workers or is_large else map
    progress("Decoding images", 0, len(files))
    with start_workers(worker_count) if use_workers else nullcontext(decode_chunk) as decode:
        for rows, chunk_findings in zip(chunks, map_function(decode_rows, chunks), strict=True):
            findings.merge(chunk_findings)
            progress("Decoding images", rows.stop, len(files))
    if errors := findings.errors:
        remainder = f" and {len(errors) - 10:,} more" if len(errors) > 10 else ""
        raise InputError(
            f"Cannot read {', '.join(errors[:10])}{remainder}. Replace or remove each."
        )
    return findings


def _choose_shape(files: list[SourceFile]) -> Shape:
    sizes, channel_count = [], 1
    for file in files[:: max(1, len(files) // SHAPE_SAMPLE_SIZE)]:
        # Decoding reports all unreadable files together.
        with suppress(UnreadableError), open_image(file) as image:
            is_transposed = get_orientation(image, headers_only=prod(image.size) > 2**18) > 4
            sizes.append(image.size if is_transposed else image.size[::-1])
            channel_count = channel_count if image.mode in GRAY_MODES else 3
    return channel_count, *choose_default_size(sizes)


def choose_default_size(sizes: list[tuple[int, int]]) -> tuple[int, ...]:
    """Return the median height and width, scaled down to at most MAX_DEFAULT_SIZE."""
    size = sorted(sizes, key=lambda size: (prod(size), size))[len(sizes) // 2] if sizes else (1, 1)
    scale = min(1, MAX_DEFAULT_SIZE / max(size))
    return tuple(max(1, round(length * scale)) for length in size)


def _read_typical_pixel_count(files: list[SourceFile]) -> int:
    with suppress(UnreadableError, IndexError), open_image(files[len(files) // 2]) as image:
        return prod(image.size)
    return 0
