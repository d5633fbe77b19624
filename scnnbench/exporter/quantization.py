"""Worker-side static int8 quantization of an fp32 ONNX file."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from scnnbench.backends.onnxruntime.model import create_session, run_session
from scnnbench.backends.output_check import compute_output_error
from scnnbench.backends.workers.config import (
    ImageFile,
    ModelPayload,
    QuantizationResult,
    ReferenceFile,
    get_batch_size,
)
from scnnbench.errors import InputError, JobError
from scnnbench.exporter.conversion import has_dynamic_batch, list_runtime_inputs
from scnnbench.models.onnx.file import read_structure

CALIBRATION_BATCH_SIZE = 16
RANDOM_INPUT_COUNT = 32
CHECKED_INPUT_COUNT = 256
# Above this output error, percentile calibration is tried too. It is several times slower.
MIN_MAX_ERROR_LIMIT = 0.05


@dataclass(frozen=True)
class _CalibrationBatches:
    description: str
    count: int
    load_batch: Callable[[int], list[np.ndarray]]
    is_real: bool = True


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(
        self, input_names: list[str], batches: _CalibrationBatches, indices: range
    ) -> None:
        self._input_names, self._batches, self._indices = input_names, batches, indices
        self.set_range(0, len(indices))

    def __len__(self) -> int:
        return len(self._indices)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._remaining_batches = map(
            self._batches.load_batch, self._indices[start_index:end_index]
        )

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._remaining_batches, None)
        return dict(zip(self._input_names, batch, strict=True)) if batch else None


def quantize_model(
    source_path: Path,
    target_path: Path,
    payload: ModelPayload,
    reference: ReferenceFile,
    calibration: Path | ImageFile | None,
    thread_count: int,
) -> QuantizationResult:
    """Write `source_path` to `target_path` in QDQ form, with the calibration method that has the
    lower output error on the calibration inputs. Test images do not affect that choice."""
    # Temporary files are then removed with the scratch directory, even after SIGKILL.
    tempfile.tempdir = str(target_path.parent)
    prepared_path = target_path.with_suffix(".prepared.onnx")
    # The symbolic pass would import torch, and ONNX's own infers the shapes that are needed.
    quantization.quant_pre_process(source_path, prepared_path, skip_symbolic_shape=True)
    model = read_structure(prepared_path)
    input_names = [value.name for value in list_runtime_inputs(model.graph)]
    example = reference.load().inputs
    batches = _select_batches(payload, example, calibration, has_dynamic_batch(model.graph))
    indices = range(batches.count)
    # Evenly spaced, since a calibration file may be sorted by class.
    input_count = batches.count * get_batch_size(batches.load_batch(0))
    checked_indices = indices[:: max(1, input_count // CHECKED_INPUT_COUNT)]

    def run_batches(path: Path, indices: Iterable[int]) -> list[np.ndarray]:
        session = create_session(path, thread_count)
        return [
            array for index in indices for array in run_session(session, batches.load_batch(index))
        ]

    expected = run_batches(source_path, checked_indices)
    if any(np.isnan(array).any() for array in expected):
        raise InputError(
            f"The fp32 output contains NaN on {batches.description}, so int8 cannot be calibrated "
            "on them. Pass valid inputs to `export` with --calibration FILE.npy."
        )
    is_deterministic = all(
        map(np.allclose, expected, run_batches(source_path, checked_indices[:1]))
    )

    def quantize_with_method(method: str, indices: range, path: Path) -> QuantizationResult:
        _quantize_static(
            prepared_path, path, model, _CalibrationReader(input_names, batches, indices), method
        )
        error = None
        if is_deterministic and expected:
            error = _compute_pooled_error(
                run_batches(path, checked_indices), expected, len(checked_indices)
            )
        return QuantizationResult(batches.description, method, error)

    min_max = quantize_with_method("MinMax", indices, target_path)
    if not batches.is_real or min_max.error is None or min_max.error <= MIN_MAX_ERROR_LIMIT:
        return min_max
    percentile_path = target_path.with_suffix(".percentile.onnx")
    percentile = quantize_with_method("Percentile", checked_indices, percentile_path)
    if percentile.error is None or not percentile.error < min_max.error:
        return min_max
    percentile_path.replace(target_path)
    return percentile


def _compute_pooled_error(
    actual: list[np.ndarray], expected: list[np.ndarray], batch_count: int
) -> float:
    """Each list has every output of the first batch, then of the second, and so on."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    output_count = len(expected) // batch_count
    actual, expected = (
        [np.concatenate(arrays[index::output_count], axis=None) for index in range(output_count)]
        for arrays in (actual, expected)
    )
    return compute_output_error(actual, expected)


def _quantize_static(
    source_path: Path,
    target_path: Path,
    model: onnx.ModelProto,
    reader: _CalibrationReader,
    method: str,
) -> None:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    # A grouped ConvTranspose's weight has no axis of output channels, so it gets a single scale.
    initializers = {tensor.name for tensor in model.graph.initializer}
    per_tensor_weights = {
        node.input[1]: [{"quant_type": quantization.QuantType.QInt8}]
        for node in model.graph.node
        if node.op_type == "ConvTranspose" and node.input[1] in initializers
        if any(field.name == "group" and field.i > 1 for field in node.attribute)
    }
    try:
        quantization.quantize_static(
            source_path,
            target_path,
            reader,
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=opset >= 13,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            # Full-range weights overflow on x86 without VNNI, and the file may be run anywhere.
            reduce_range=True,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options={
                "TensorQuantOverrides": per_tensor_weights,
                # Otherwise the histogram calibrator keeps every activation of every batch.
                "CalibStridedMinMax": 1 if method == "Percentile" else None,
            },
        )
    except (ValueError, RuntimeError, AssertionError) as error:
        raise JobError(
            f"ONNX Runtime cannot quantize this model ({str(error).strip():.300}). "
            "Use --precision fp32."
        ) from error


def _select_batches(
    payload: ModelPayload,
    example: list[np.ndarray],
    calibration: Path | ImageFile | None,
    is_dynamic: bool,
) -> _CalibrationBatches:
    batch_size = CALIBRATION_BATCH_SIZE if is_dynamic else get_batch_size(example)

    def split_into_batches(
        description: str, count: int, load_rows: Callable[[Any], np.ndarray]
    ) -> _CalibrationBatches:
        def load_batch(index: int) -> list[np.ndarray]:
            return [load_rows(np.arange(index * batch_size, (index + 1) * batch_size) % count)]

        return _CalibrationBatches(f"{count:,} {description}", -(-count // batch_size), load_batch)

    if isinstance(calibration, Path):
        images = _read_calibration_file(calibration, example)
        return split_into_batches(
            "given inputs", len(images), lambda rows: images[rows].astype("f")
        )
    if calibration is not None:
        return split_into_batches(
            calibration.description, calibration.count, calibration.load_inputs
        )
    if payload.example_path is not None:
        return _CalibrationBatches("the example input", 1, lambda index: example)

    def generate_batch(index: int) -> list[np.ndarray]:
        generator = np.random.default_rng(1 + index)
        return [
            generator.standard_normal(array.shape, np.float32) if array.dtype.kind == "f" else array
            for array in example
        ]

    count = max(1, RANDOM_INPUT_COUNT // get_batch_size(example))
    return _CalibrationBatches("random inputs", count, generate_batch, is_real=False)


def _read_calibration_file(path: Path, example: list[np.ndarray]) -> np.ndarray:
    if len(example) != 1:
        raise InputError(f"--calibration requires a model with one input, not {len(example)}.")
    try:
        images = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError):
        raise InputError(f"{path} is not a .npy array. Write it with numpy.save.") from None
    if images.shape[1:] != example[0].shape[1:] or images.dtype.kind != "f" or not len(images):
        expected_shape = "×".join(["N", *map(str, example[0].shape[1:])])
        raise InputError(
            f"--calibration requires preprocessed floats of shape {expected_shape}, "
            f"not {images.dtype} of shape {'×'.join(map(str, images.shape))}."
        )
    return images
