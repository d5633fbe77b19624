"""Comparison of a backend's outputs with the reference outputs."""

from collections.abc import Sequence

import numpy as np

from scnnbench.backends.workers.config import Reference
from scnnbench.errors import JobError
from scnnbench.results.timing import OutputCheck

# Relative L2 errors: well above a deep network's rounding error, and well below an incorrect graph.
TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 3e-2, "bf16": 0.15, "int8": 0.3}
TOLERANCES |= {"fp64": TOLERANCES["fp32"]}


def check_outputs(
    outputs: Sequence[np.ndarray], reference: Reference, precision: str, has_labels: bool = False
) -> OutputCheck | None:
    """Raise JobError on a mismatch. With `has_labels`, int8 may have any finite error: its
    accuracy is measured, and a large error in the logits need not change a prediction."""
    if reference.unusable_reason:
        return None
    actual_shapes = [array.shape for array in outputs]
    expected_shapes = [array.shape for array in reference.outputs]
    if actual_shapes != expected_shapes:
        raise JobError(
            f"Output mismatch: the shapes are {actual_shapes}, and {expected_shapes} in "
            f"{reference.source}."
        )
    error = compute_output_error(outputs, reference.outputs)
    if has_labels and precision == "int8" and np.isfinite(error):
        return OutputCheck(reference=reference.source, error=error, tolerance=None)
    tolerance = TOLERANCES.get(precision, TOLERANCES["int8"])  # the others have 16 bits or fewer
    if not error <= tolerance:
        finding = (
            f"has a relative error of {error:.3g}" if np.isfinite(error) else "contains NaN or inf"
        )
        raise JobError(
            f"Output mismatch: compared with {reference.source}, the output {finding}. The "
            f"tolerance for {precision} is {tolerance:g}."
        )
    return OutputCheck(reference=reference.source, error=error, tolerance=tolerance)


def compute_output_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the largest relative L2 error of the outputs."""
    pairs = list(zip(actual, expected, strict=True))
    # Rounding can change an index computed from floats, so integer outputs are only a fallback.
    float_pairs = [pair for pair in pairs if pair[1].dtype.kind in "fc"]
    return float(np.max([_compute_relative_error(*pair) for pair in float_pairs or pairs]))


def get_unusable_reason(outputs: Sequence[np.ndarray], is_random: bool) -> str | None:
    """Return why `outputs` cannot serve as a reference, or None."""
    if is_random:
        return "the model draws random numbers in eval mode"
    if not outputs:
        return "the model returns no tensor"
    if any(np.isnan(array).any() for array in outputs):
        return "the model's fp32 output contains NaN"
    return None


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    dtype = np.result_type(expected, np.float64)
    is_different = actual != expected  # excludes equal infinities, as in masked logits
    difference = actual[is_different].astype(dtype) - expected[is_different].astype(dtype)
    expected_norm = np.linalg.norm(expected[np.isfinite(expected)].astype(dtype))
    return float(np.linalg.norm(difference) / (expected_norm or 1))
