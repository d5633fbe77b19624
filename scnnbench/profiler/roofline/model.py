"""The lower bound on a case's time, from its counts and the hardware limits."""

from typing import Any

from scnnbench.analyzer.aggregation import Counts
from scnnbench.backends.registry import get_backend
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.profiler.roofline.limits import HardwareLimits
from scnnbench.results.timing import MIN_BOUND_FRACTION, Roofline

_ELEMENT_SIZE_RATIOS = {"bf16": 0.5, "fp16": 0.5, "int8": 0.25}  # relative to fp32
_FUSIBLE_KINDS = ("norm", "activation", "elementwise")
_SGD_ACCESSES_PER_PARAMETER = 5  # reads weight, gradient and momentum; writes weight and momentum


def compute_roofline(
    counts: Counts, config: WorkerConfig, median_ms: float, limits: HardwareLimits
) -> Roofline:
    flops = counts.flops
    operator_count = sum(totals.calls for totals in counts.kinds if totals.kind != "view")
    bytes_moved, resident_bytes = _estimate_forward_bytes(counts, config)
    if config.mode == "train":
        flops, operator_count = 2 * counts.train_macs, 3 * operator_count
        # The backward pass moves about twice the forward bytes, in layers that have gradients.
        training_factor = counts.train_macs / counts.macs if counts.macs else 3
        optimizer_bytes = _SGD_ACCESSES_PER_PARAMETER * 4 * counts.trainable_params
        bytes_moved = training_factor * bytes_moved + optimizer_bytes
    bandwidth = limits.get_bandwidth(min(bytes_moved, resident_bytes))
    times_ms: dict[Any, float] = {
        "compute": 1000 * flops / limits.peak_flops_per_s,
        "memory": 1000 * bytes_moved / bandwidth,
        "overhead": operator_count * limits.launch_ms,
    }
    floor_ms = max(times_ms["compute"], times_ms["memory"])
    bound = max(times_ms, key=times_ms.__getitem__)
    return Roofline(
        flops=flops,
        bytes_moved=int(bytes_moved),
        achieved_flops_per_s=1000 * flops / median_ms,
        peak_flops_per_s=limits.peak_flops_per_s,
        bandwidth_bytes_per_s=bandwidth,
        floor_ms=floor_ms,
        share=floor_ms / median_ms,
        bound=bound if times_ms[bound] >= MIN_BOUND_FRACTION * median_ms else None,
    )


def _estimate_forward_bytes(counts: Counts, config: WorkerConfig) -> tuple[float, float]:
    """Return the bytes that a forward pass moves, and the bytes that are resident at its peak."""
    is_fusing = get_backend(config.backend).fuses_operators
    excluded_kinds = ("view", *(_FUSIBLE_KINDS if is_fusing else ()))
    file = config.onnx_file
    # The counts of an unconverted ONNX file already have its element sizes.
    is_unconverted_file = (
        not config.payload.model.runs_in_torch and file and file.path == file.source_path
    )
    size_ratio = 1 if is_unconverted_file else _ELEMENT_SIZE_RATIOS.get(config.precision, 1)
    bytes_moved = size_ratio * sum(
        totals.bytes_moved for totals in counts.kinds if totals.kind not in excluded_kinds
    )
    if is_unconverted_file and config.precision == "int8":
        bytes_moved = counts.weight_bytes  # the graph's float tensors are never materialized
    return bytes_moved, size_ratio * (counts.weight_bytes + counts.peak_activation_bytes)
