"""The record of one timed case. docs/timing.md describes how each value is measured."""

from typing import Any, Literal

from scnnbench.results.records import DatasetInfo, Record
from scnnbench.system.schema import Energy, FrozenModel

MIN_BOUND_FRACTION = 0.5  # a roofline term is the bound if it is at least this much of the time


class PhaseTimes(FrozenModel):
    """Median times of a training step's phases, from the same calls as `median_ms`."""

    forward_ms: float  # includes the loss
    backward_ms: float
    optimizer_ms: float


class SetupTimes(FrozenModel):
    """One-time costs, which the samples exclude."""

    export_ms: float | None = None  # to ONNX, including quantization
    compile_ms: float | None = None  # torch.compile, graph capture, or ONNX Runtime's session
    first_call_ms: float
    warmup_ms: float
    settled: bool  # whether call times stabilized before the warm-up limit


class OutputCheck(FrozenModel):
    """The error of the case's output, relative to the norm of the reference output."""

    reference: str  # "torch fp32", or "onnx unoptimised" for an ONNX file
    error: float
    tolerance: float | None  # None for int8 with labelled data, where accuracy is the criterion


class Accuracy(FrozenModel):
    """The test accuracy of the timed model."""

    dataset: DatasetInfo
    test_accuracy: float  # 0 to 1, on the whole test split, on this backend and precision


class Conditions(FrozenModel):
    """The runtime configuration and system load during the measurement."""

    provider: str  # "aten", "inductor", "cuda-graph", or ONNX Runtime's execution provider
    device_name: str
    cores: list[int] = []  # the workers' CPU affinity
    allocator: Literal["held", "system"]
    flags: dict[str, Any] = {}  # precision flags, and the backend's own settings
    cores_taken: float  # mean number of cores that used by other processes
    turns_set_aside: int = 0  # sample blocks discarded because of CPU contention
    disturbed: bool = False  # too few blocks were uncontended, so the samples include contention
    can_detect_contention: bool | None = None  # if False, the two fields above are uninformative
    stored_precision: str | None = None  # of the weights, or the precision that was requested
    compute_precisions: list[str] = []  # of the convolutions and matmuls that ran


class Roofline(FrozenModel):
    """The case's position in the roofline model."""

    flops: int  # of one call: forward, and for training backward too
    bytes_moved: int
    achieved_flops_per_s: float
    peak_flops_per_s: float  # measured at this device, precision and thread count
    bandwidth_bytes_per_s: float
    floor_ms: float  # the larger of flops / peak and bytes / bandwidth
    share: float  # floor_ms / median_ms
    bound: Literal["compute", "memory", "overhead"] | None  # None: no term dominates the time

    @property
    def attained_bound(self) -> str | None:
        """`bound`, or None if `share` is too low: version 0.2.1 stored it unconditionally."""
        return None if self.bound != "overhead" and self.share < MIN_BOUND_FRACTION else self.bound


class LayerTime(FrozenModel):
    """The median time of one layer."""

    name: str  # layers that a backend fused are joined by "+"
    kind: str  # "conv", "dense", "pool", "norm", "activation" or "other"
    median_ms: float
    conv_macs: int | None = None  # None where no counted layer matches
    macs: int | None = None


class Comparison(FrozenModel):
    """The ratio of this case's time to the baseline's, from paired rounds."""

    baseline_id: str
    ratio: float
    ratio_low: float
    ratio_high: float
    verdict: Literal["faster", "slower", "same", "unclear"]


class ProfileRecord(Record):
    """The result of timing one case."""

    kind: Literal["profile"] = "profile"
    group: str  # shared by cases that were interleaved in the same rounds
    backend: str
    device: str
    mode: str
    batch: int
    threads: int
    precision: str
    median_ms: float
    ci_low_ms: float  # 95%
    ci_high_ms: float
    p99_ms: float | None  # None with too few samples
    images_per_s: float
    peak_memory_bytes: int | None
    samples_ms: list[list[list[float]]]  # [process][round][call]
    stopped_by: Literal["precision", "budget"]
    sampling_s: float = 0  # total time of its sample blocks, including discarded ones
    setup: SetupTimes
    conditions: Conditions
    check: OutputCheck | None = None  # None where the output cannot be compared; `notes` says why
    phases: PhaseTimes | None = None
    accuracy: Accuracy | None = None
    energy: Energy | None = None
    roofline: Roofline | None = None
    layers: list[LayerTime] = []
    comparison: Comparison | None = None
    notes: list[str] = []

    @property
    def sample_count(self) -> int:
        return sum(len(calls) for rounds in self.samples_ms for calls in rounds)

    @property
    def layers_share(self) -> float | None:
        """The sum of the layer times divided by `median_ms`."""
        if not self.layers:
            return None
        return sum(layer.median_ms for layer in self.layers) / self.median_ms

    def get_invalid_reason(self) -> str | None:
        if self.batch <= 0:
            return f"batch={self.batch} must be positive"
        if not 0 < self.ci_low_ms <= self.ci_high_ms:
            return "ci_low_ms must be positive and at most ci_high_ms"
        if min(self.median_ms, self.images_per_s) <= 0:
            return "median_ms and images_per_s must be positive"
        if any(layer.median_ms < 0 for layer in self.layers):
            return "a layer's median_ms is negative"
        if self.accuracy and not 0 <= self.accuracy.test_accuracy <= 1:
            return "test_accuracy must be between 0 and 1"
        return None

    def to_summary(self) -> dict[str, Any]:
        """Return the object that `profile --format json` prints."""

        def get_fields(source: FrozenModel | None, *names: str) -> dict[str, Any]:
            return {name: getattr(source, name, None) for name in names}

        return {
            "model": self.model.name,
            **get_fields(self, "backend", "device", "mode", "batch", "threads", "precision"),
            **get_fields(self, "median_ms", "ci_low_ms", "ci_high_ms", "p99_ms", "images_per_s"),
            "peak_memory_bytes": self.peak_memory_bytes,
            "samples": self.sample_count,
            "processes": len(self.samples_ms),
            "stopped_by": self.stopped_by,
            **get_fields(self.phases, "forward_ms", "backward_ms", "optimizer_ms"),
            **get_fields(self.setup, "export_ms", "compile_ms", "first_call_ms"),
            "output_error": self.check and self.check.error,
            **get_fields(self.accuracy, "test_accuracy"),
            **get_fields(self.energy, "joules_per_image"),
            **get_fields(self.roofline, "achieved_flops_per_s", "peak_flops_per_s"),
            "bound": self.roofline and self.roofline.attained_bound,
            "roofline_share": self.roofline and self.roofline.share,
            **get_fields(
                self.conditions, "provider", "device_name", "allocator", "flags", "cores_taken"
            ),
            **get_fields(self.conditions, "disturbed", "can_detect_contention"),
            **get_fields(self.conditions, "stored_precision", "compute_precisions"),
            "layers": [layer.model_dump() for layer in self.layers],
            "layers_share": self.layers_share,
            "notes": self.notes,
            "id": self.id,
        }
