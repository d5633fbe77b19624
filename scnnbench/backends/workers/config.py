"""Data exchanged with workers. Large values are passed as files in the scratch directory."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scnnbench.models.spec import ModelSpec
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.training import Scaling


@dataclass(frozen=True)
class ImageFile:
    """Images of a dataset, as a .npy file."""

    path: Path
    count: int
    preprocessing: Preprocessing
    description: str  # such as "training images of mnist"

    def load_inputs(self, indices: np.ndarray) -> np.ndarray:
        """Return images as the model's input. `indices` wrap around at the end of the array."""
        images = np.load(self.path, mmap_mode="r")
        return to_model_inputs(images[indices % self.count], self.preprocessing)


@dataclass(frozen=True)
class ModelPayload:
    """What a worker needs to build one model and its inputs at one batch size."""

    model: ModelSpec  # without its live module, which is pickled at `module_path`
    module_path: Path | None = None
    example_path: Path | None = None  # the caller's pickled (args, kwargs)
    images: ImageFile | None = None  # the input, if there is no example


@dataclass(frozen=True)
class Reference:
    """Inputs, and the outputs that every backend must reproduce for them."""

    inputs: list[np.ndarray]  # in the order of the ONNX file's inputs
    outputs: list[np.ndarray]
    source: str
    unusable_reason: str | None = None  # why outputs cannot be compared with these
    logits_index: int | None = None  # of the output that is named "logits"


@dataclass(frozen=True)
class ReferenceFile:
    path: Path
    batch_size: int

    def load(self) -> Reference:
        reference: Reference = read_pickle(self.path)
        return reference


@dataclass(frozen=True)
class QuantizationResult:
    calibration: str  # describes the calibration inputs
    method: str
    error: float | None  # relative to the fp32 file on those inputs; None if the output is random


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    source_path: Path  # the file before precision conversion; `path` if there was none
    precision: str
    static_batch_reason: str | None = None  # None if the batch dimension is dynamic
    export_ms: float | None = None
    quantization: QuantizationResult | None = None

    @property
    def has_dynamic_batch(self) -> bool:
        return self.static_batch_reason is None


@dataclass(frozen=True)
class GpuInfo:
    name: str
    uuid: str
    free_bytes: int
    supports_tf32_and_bf16: bool


@dataclass(frozen=True)
class WorkerConfig:
    """The argument of a `Runner`."""

    payload: ModelPayload
    backend: str
    device: str
    mode: str
    threads: int
    precision: str
    reference: ReferenceFile
    onnx_file: OnnxFile | None = None  # from the backend's `prepare_artifact`
    cores: tuple[int, ...] = ()
    allocator: str = "held"  # or "system", or "lean" for measuring memory
    gpu_uuid: str | None = None
    has_labels: bool = False  # whether the case's accuracy is measured


def read_pickle(path: Path) -> Any:
    """Use this only for files that the job wrote to its private scratch directory."""
    with path.open("rb") as file:
        return pickle.load(file)


def write_pickle(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def to_model_inputs(images: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Normalize uint8 pixels. Standardized floats are returned unchanged."""
    from scnnbench.data.preprocessing import scale_images

    return scale_images(images, Scaling(mean=preprocessing.mean, std=preprocessing.std))


def get_batch_size(arrays: Sequence[Any]) -> int:
    """Return the leading size of the first array or tensor that is not a scalar."""
    return next((len(array) for array in arrays if array.ndim), 1)


def resize_batch(array: Any, batch_size: int | None) -> Any:
    """Return an array or tensor truncated or tiled to `batch_size` rows."""
    if batch_size is None or not array.ndim or len(array) == batch_size:
        return array
    return array[np.arange(batch_size) % len(array)]
