"""Collecting the samples of a stream in arrays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.data.decoding.images import choose_default_size
from scnnbench.data.decoding.quantization import OVERSHOOT_TOLERANCE, UNIT_RANGE
from scnnbench.data.decoding.resizing import check_channel_count, convert_to_image, resize_image
from scnnbench.data.geometry import Geometry
from scnnbench.data.python.metadata import has_resizing_transform
from scnnbench.data.python.streams import Sample, SampleStream
from scnnbench.data.python.survey import Survey, compute_sample_digest, recover_pixels
from scnnbench.data.storage import allocate_images
from scnnbench.errors import InputError


@dataclass(frozen=True)
class CollectedSplit:
    name: str  # for error messages
    images: np.ndarray  # N×C×H×W, in any dtype and range
    labels: np.ndarray  # in any form that `decode_labels` accepts
    geometry: Geometry | None  # the conversion that remains to be applied
    notes: list[str] = field(default_factory=list)


def choose_default_geometry(surveys: list[Survey]) -> Geometry | None:
    """Return a common shape for 8-bit images. The result is None if the images are not 8-bit."""
    summaries = [summary for survey in surveys for summary in survey.summaries]
    if not summaries or not all(summary.is_8_bit for summary in summaries):
        return None
    sizes = [(summary.shape[1], summary.shape[2]) for summary in summaries]
    size = sizes[0] if len(set(sizes)) == 1 else choose_default_size(sizes)
    return Geometry((max(summary.shape[0] for summary in summaries), *size))


def collect_samples(
    stream: SampleStream,
    indices: Sequence[int] | None,
    survey: Survey,
    geometry: Geometry | None,
    default_geometry: Geometry | None,
    progress: LoadProgressCallback,
) -> CollectedSplit:
    """Read the surveyed samples. 8-bit images are converted as they are read."""
    shapes, notes = {summary.shape for summary in survey.summaries}, []
    has_final_size = geometry and {shape[1:] for shape in shapes} == {geometry.shape[1:]}
    if geometry and geometry.resize and has_final_size and has_resizing_transform(stream.dataset):
        geometry = Geometry(geometry.shape)
        notes.append("Its transform gives the model's input size, so it was not resized again.")
    is_8_bit = all(summary.is_8_bit for summary in survey.summaries)
    target = (geometry or default_geometry) if is_8_bit else None
    if target:
        check_channel_count(target)
    images, labels, resized_count = None, {}, 0
    for row, (image, label) in _iterate_rows(stream, indices, survey, progress):
        if target:
            pixels = _quantize_image(stream.name, image)
            if geometry is None and len(pixels) > target.shape[0]:
                raise InputError(
                    f"Most images of {stream.name} are grayscale, but sample {row} has color. "
                    "Pass image_shape to choose the channel count."
                )
            resized_count += not target.is_identity((target.shape[0], *pixels.shape[1:]))
            is_unchanged = target.is_identity(pixels.shape)
            image = pixels if is_unchanged else resize_image(convert_to_image(pixels), target)
        elif image.dtype.kind == "f":
            image = image.astype(np.float32, copy=False)
        if images is None:
            images = allocate_images(survey.sample_count, image.shape, image.dtype)
        if (image.shape, image.dtype) != (images.shape[1:], images.dtype):
            raise InputError(
                f"{stream.name} has {images.dtype} images of shape {images.shape[1:]} and "
                f"{image.dtype} images of shape {image.shape}. Only 8-bit images are resized "
                "individually: give these one size and dtype in the dataset's transform."
            )
        images[row], labels[row] = image, label
    assert images is not None
    if len({(label.shape, label.dtype.kind in "US") for label in labels.values()}) > 1:
        raise InputError(
            f"The labels of {stream.name} differ in type or shape. Give one class each."
        )
    if target and resized_count:
        notes.append(
            f"{resized_count:,} of the {len(images):,} images of {stream.name} were "
            f"{target.describe_resizing()}."
        )
    label_array = np.array([labels[row] for row in range(len(images))])
    return CollectedSplit(stream.name, images, label_array, None if target else geometry, notes)


def _iterate_rows(
    stream: SampleStream,
    indices: Sequence[int] | None,
    survey: Survey,
    progress: LoadProgressCallback,
) -> Iterator[tuple[int, Sample]]:
    """Yield each sample with its row. A shuffled stream takes the order of the survey."""
    rows_by_digest = defaultdict(list)
    for row, summary in enumerate(survey.summaries if indices is None else []):
        rows_by_digest[summary.digest].append(row)
    message = (
        f"{stream.name} did not give the expected {survey.sample_count:,} samples: they differ "
        "between passes, or its collate_fn adds or drops samples. Pass a deterministic dataset."
    )
    count = 0
    for count, sample in enumerate(stream.iterate_samples(indices), 1):
        rows = rows_by_digest[compute_sample_digest(sample)] if indices is None else [count - 1]
        if not rows or count > survey.sample_count:
            raise InputError(message)
        yield rows.pop(0), sample
        if count % 64 == 0 or count == survey.sample_count:
            progress("Reading samples", count, survey.sample_count)
    if count != survey.sample_count:
        raise InputError(message)


def _quantize_image(name: str, image: np.ndarray) -> np.ndarray:
    if (pixels := recover_pixels(image)) is not None:
        return pixels
    low, high = float(image.min()), float(image.max())
    if len(image) in (1, 3) and UNIT_RANGE.contains(low, high, OVERSHOOT_TOLERANCE):
        return UNIT_RANGE.quantize(image.astype(np.float32))
    raise InputError(
        f"Most images of {name} are 8-bit grayscale or RGB, but one has {len(image)} channel(s) "
        f"with values from {low:.4g} to {high:.4g}. Give all images one format."
    )
