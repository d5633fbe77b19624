"""The logits of an array of images, computed in batches by a worker."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from scnnbench.backends.registry import get_backend
from scnnbench.backends.runner import Runner, RuntimeInfo
from scnnbench.backends.runner_process import start_runner
from scnnbench.backends.workers.config import Reference, WorkerConfig, resize_batch
from scnnbench.backends.workers.pool import Worker, WorkerPool
from scnnbench.errors import InputError, JobError
from scnnbench.models.layers.types import format_shape
from scnnbench.results.preprocessing import Preprocessing

_PIXELS_PER_BATCH = 32 * 224 * 224
_MAX_BATCH_SIZE = 256


@dataclass(frozen=True)
class LogitsOutput:
    index: int  # among the model's outputs
    class_count: int


def find_logits_output(reference: Reference, classes: Sequence[str] | None) -> LogitsOutput:
    """Return the output with a score for each class. Raise InputError for any other model than a
    classifier of float images, and if `classes` does not have one name for each logit."""
    inputs = reference.inputs
    if len(inputs) != 1 or inputs[0].dtype.kind != "f":
        dtypes = ", ".join(str(array.dtype) for array in inputs)
        raise InputError(f"The model must take one floating-point input of images, not {dtypes}.")
    class_counts = {
        index: array.size // len(inputs[0])
        for index, array in enumerate(reference.outputs)
        if array.dtype.kind == "f" and _has_class_scores(array, len(inputs[0]))
    }
    if not class_counts:
        shapes = ", ".join(format_shape(array.shape) for array in reference.outputs) or "no tensor"
        raise InputError(
            f"The model must return batch×classes scores for two or more classes, not {shapes}."
        )
    if reference.logits_index in class_counts:
        class_counts = {reference.logits_index: class_counts[reference.logits_index]}
    counts_text = " and ".join(map(str, dict.fromkeys(class_counts.values())))
    if classes is None and len(set(class_counts.values())) > 1:
        raise InputError(
            f"The model has outputs with {counts_text} values per image. Pass --classes FILE with "
            "one name for each logit, which identifies the output."
        )
    for index, class_count in class_counts.items():
        if classes is None or class_count == len(classes):
            return LogitsOutput(index, class_count)
    raise InputError(
        f"The model has {counts_text} outputs, but {len(classes or ())} class names. Pass "
        "--classes FILE with one name for each output, in their order."
    )


def _has_class_scores(array: np.ndarray, batch_size: int) -> bool:
    """Accept batch×classes with any dimensions of size 1, and `squeeze()` of a batch of one."""
    if array.ndim == 1:
        return batch_size == 1 and array.size > 1
    return array.shape[:1] == (batch_size,) and sum(size > 1 for size in array.shape[1:]) == 1


def choose_batch_size(images_shape: Sequence[int]) -> int:
    """Return a batch size with bounded memory that divides N×C×H×W images about evenly."""
    image_count, _, height, width = images_shape
    limit = min(max(_PIXELS_PER_BATCH // (height * width), 1), _MAX_BATCH_SIZE)
    return math.ceil(image_count / math.ceil(image_count / limit))


@dataclass(frozen=True)
class Classifier:
    """A worker's runner, as a function from images to logits."""

    worker: Worker
    output: LogitsOutput
    batch_size: int
    is_static: bool  # whether the last batch must be padded to `batch_size`

    def iterate_logits(
        self, images: np.ndarray, preprocessing: Preprocessing
    ) -> Iterator[np.ndarray]:
        """Yield each batch's logits. `images` may be a memory map that exceeds the memory."""
        for offset in range(0, len(images), self.batch_size):
            batch = np.asarray(images[offset : offset + self.batch_size])
            padded = resize_batch(batch, self.batch_size if self.is_static else None)
            outputs = self.worker.call_method(Runner.run_images, padded, preprocessing)
            logits, class_count = outputs[self.output.index], self.output.class_count
            if logits.size != len(padded) * class_count or (
                len(padded) > 1 and not _has_class_scores(logits, len(padded))
            ):
                raise InputError(
                    f"The model returns {format_shape(logits.shape)} for {len(padded)} images, not "
                    f"{len(padded)}×{class_count}. If it takes single images, pass --batch 1."
                )
            logits = logits.reshape(len(padded), class_count)[: len(batch)]
            if not np.isfinite(logits.max(1)).all():  # -inf is a valid mask
                raise JobError("The model's output contains NaN or inf, so it predicts no class.")
            yield logits

    def get_runtime_info(self) -> RuntimeInfo:
        return self.worker.call_method(Runner.get_runtime_info)


@contextmanager
def start_classifier(
    pool: WorkerPool, config: WorkerConfig, output: LogitsOutput, batch_size: int
) -> Iterator[Classifier]:
    """Start a runner. A graph with a static batch size overrides `batch_size`."""
    model, onnx_file = config.payload.model, config.onnx_file
    is_static = not onnx_file.has_dynamic_batch if onnx_file else model.is_exported_graph
    if is_static:
        batch_size = config.reference.batch_size
    requires_resize = False
    if get_backend(config.backend).requires_static_shapes:
        is_static, requires_resize = True, batch_size != config.reference.batch_size
    if requires_resize:
        payload = replace(config.payload, model=model.with_batch(batch_size))
        config = replace(config, payload=payload)
    with start_runner(pool, config) as worker:
        if not requires_resize:  # otherwise the reference has another shape
            worker.call_method(Runner.validate_outputs)
        yield Classifier(worker, output, batch_size, is_static)
