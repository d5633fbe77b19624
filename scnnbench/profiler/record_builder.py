"""Builds a case's `ProfileRecord` from its samples and its workers' other measurements."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from scnnbench.analyzer.aggregation import Counts
from scnnbench.analyzer.job import count_model, truncate_layers
from scnnbench.backends.artifacts import ArtifactCache, compute_model_key
from scnnbench.backends.planning import PRECISIONS
from scnnbench.backends.registry import list_backends
from scnnbench.backends.scoring.scores import compute_scores, find_scoring_task, list_chance_notes
from scnnbench.backends.workers.config import GpuInfo, WorkerConfig
from scnnbench.errors import InputError, JobError
from scnnbench.models.inputs import InputSpec
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler import statistics
from scnnbench.profiler.case_sampler import CaseSampler
from scnnbench.profiler.cases import TimingConfig, compute_case_key
from scnnbench.profiler.layer_times import summarize_layers
from scnnbench.profiler.roofline.limits import HardwareLimitsCache
from scnnbench.profiler.roofline.model import compute_roofline
from scnnbench.profiler.schedule import CaseSamples, StopReason
from scnnbench.results.counts import CountsInfo
from scnnbench.results.store import Store, build_record_header
from scnnbench.results.timing import (
    Accuracy,
    Comparison,
    Conditions,
    PhaseTimes,
    ProfileRecord,
    SetupTimes,
)
from scnnbench.system.affinity import CONTENTION_THRESHOLD_CORES
from scnnbench.system.contention import can_detect_contention


@dataclass(frozen=True)
class GroupInfo:
    """What the records of interleaved cases have in common."""

    id: str
    stop_reason: StopReason
    background_cores: float  # the mean number of cores that other processes used


@dataclass
class RecordBuilder:
    artifacts: ArtifactCache
    store: Store
    timing_config: TimingConfig
    gpu: GpuInfo | None

    def __post_init__(self) -> None:
        self._limits_cache = HardwareLimitsCache(self.artifacts.pool)

    def build_record(
        self, sampler: CaseSampler, samples: CaseSamples, group: GroupInfo
    ) -> ProfileRecord:
        case, runtime_info, samples_ms = sampler.case, sampler.runtime_info, samples.samples_ms
        config = replace(sampler.config, precision=runtime_info.precision)
        onnx_file, batch_size = config.onnx_file, config.reference.batch_size
        compute_precisions = [
            # The GPU's tf32 kernels take fp32 tensors.
            "tf32" if (config.precision, precision) == ("tf32", "fp32") else precision
            for precision in sampler.compute_precisions
        ]
        # The roofline is a lower bound on the time, so its peak is that of the narrowest type.
        narrowest_first = (name for name in reversed(PRECISIONS) if name in compute_precisions)
        peak_config = replace(config, precision=next(narrowest_first, config.precision))
        notes = list_contention_notes(samples.is_contended, group.background_cores)
        notes += self._list_case_notes(sampler)

        def compute_optional[T](description: str, compute: Callable[[], T]) -> T | None:
            """Turn an error into a note, since the timing is valid without this value."""
            try:
                return compute()
            except (InputError, JobError) as error:
                notes.append(f"Cannot compute {description}: {error}")
                return None

        median = statistics.estimate_median(samples_ms)
        counts = compute_optional(
            "the counts or the roofline", lambda: self.artifacts.get_counts(case)
        )
        roofline = None
        if counts:
            limits = compute_optional(
                "the roofline",
                lambda: self._limits_cache.get_limits(peak_config, group.background_cores),
            )
            if limits:
                roofline = compute_roofline(counts, config, median.value, limits)
            if limits and limits.is_contended:
                notes.append("The hardware limits were measured under load, and may be too low.")
            notes += counts.notes
            if operators := ", ".join(counts.uncounted):
                notes.append(f"FLOP/s is a lower bound. Not counted: {operators}.")
        layer_counts = counts
        if self.timing_config.layers and onnx_file and not case.model.is_layer_list:
            layer_counts = compute_optional("the layer counts", lambda: _count_onnx_file(config))
        flags = runtime_info.flags
        if onnx_file and (quantization := onnx_file.quantization):
            flags = flags | {"calibration": quantization.calibration}
            flags["calibration_method"] = quantization.method
        data = None if case.dataset is None else self.artifacts.find_data(case)
        data_key = data and [data.info.digest, data.preprocessing.model_dump()]
        key = compute_case_key(case, self.timing_config, data_key)
        header = build_record_header("profile", key, case.model.to_info(self.store.directory))
        return ProfileRecord(
            **header,
            group=group.id,
            stopped_by=group.stop_reason,
            counts=CountsInfo(**truncate_layers(counts).to_json()) if counts else None,
            backend=case.backend,
            device=case.device,
            mode=case.mode,
            batch=batch_size,
            threads=runtime_info.threads,
            precision=_format_precision(runtime_info.precision, compute_precisions),
            median_ms=median.value,
            ci_low_ms=median.low,
            ci_high_ms=median.high,
            p99_ms=statistics.compute_p99(samples_ms),
            images_per_s=1000 * batch_size / median.value,
            peak_memory_bytes=sampler.peak_memory_bytes,
            samples_ms=samples_ms,
            sampling_s=round(samples.sampling_s, 3),
            setup=SetupTimes(
                export_ms=onnx_file.export_ms if onnx_file else None,
                compile_ms=runtime_info.compile_ms,
                first_call_ms=runtime_info.first_call_ms,
                warmup_ms=sampler.warmup.elapsed_ms,
                settled=sampler.warmup.has_converged,
            ),
            conditions=Conditions(
                provider=runtime_info.provider,
                device_name=self.gpu.name
                if self.gpu and config.gpu_uuid
                else header["machine"].cpu,
                cores=list(config.cores),
                allocator=runtime_info.allocator,  # type: ignore[arg-type]
                flags=flags,
                cores_taken=group.background_cores,
                turns_set_aside=samples.discarded_block_count,
                disturbed=samples.is_contended,
                can_detect_contention=can_detect_contention(),
                stored_precision=runtime_info.precision,
                compute_precisions=compute_precisions,
            ),
            check=sampler.output_check,
            phases=_compute_phase_times(samples),
            accuracy=compute_optional(
                "the test accuracy", lambda: self._measure_accuracy(sampler, notes)
            ),
            energy=sampler.energy,
            roofline=roofline,
            layers=summarize_layers(sampler.layer_passes, layer_counts, onnx_file is None),
            notes=notes,
        )

    def _list_case_notes(self, sampler: CaseSampler) -> list[str]:
        case, config, runtime_info = sampler.case, sampler.config, sampler.runtime_info
        notes = list(runtime_info.notes)
        if not sampler.warmup.has_converged:
            notes.append("Call times were still decreasing when the warm-up reached its limit.")
        if runtime_info.precision != case.precision:
            notes.append(f"The model is stored in {runtime_info.precision}, and was not converted.")
        if runtime_info.allocator != config.allocator:
            notes.append("The held allocator is unavailable, so the system allocator was used.")
        if runtime_info.threads != config.threads:
            notes.append(f"The model's code set the thread count to {runtime_info.threads}.")
        if sampler.output_check is None:
            notes.append(f"The output is not checked: {config.reference.load().unusable_reason}.")
        notes += find_scoring_task(self.artifacts, case)[1]
        if config.onnx_file and (quantization := config.onnx_file.quantization):
            notes.append(f"int8 was calibrated on {quantization.calibration}.")
        if self.timing_config.layers and not sampler.times_layers:
            names = " and ".join(
                spec.name for spec in list_backends() if spec.supports_layer_timing
            )
            notes.append(f"Layers are timed only for inference on the {names} backends.")
        return notes

    def _measure_accuracy(self, sampler: CaseSampler, notes: list[str]) -> Accuracy | None:
        """Return the accuracy, and append its caveats to `notes`."""
        config, (task, _) = sampler.config, find_scoring_task(self.artifacts, sampler.case)
        if task is None or config.mode == "train":
            return None
        settings = (config.backend, config.device, config.precision, config.onnx_file)
        scores = self.artifacts.get_or_compute(
            ("accuracy", compute_model_key(sampler.case), *settings),
            lambda: compute_scores(self.artifacts.pool, config, task),
        )
        if sampler.case.model.run_id is None:
            notes += list_chance_notes(task, scores)
        return Accuracy(dataset=task.data.info, test_accuracy=scores.accuracy)


def add_comparison(record: ProfileRecord, baseline: ProfileRecord) -> ProfileRecord:
    """Return a copy of `record` with its time relative to `baseline`."""
    ratio = statistics.estimate_paired_ratio(baseline.samples_ms, record.samples_ms)
    comparison = Comparison(
        baseline_id=baseline.id,
        ratio=ratio.value,
        ratio_low=ratio.low,
        ratio_high=ratio.high,
        verdict=statistics.classify_ratio(ratio),
    )
    return record.model_copy(update={"comparison": comparison})


def list_contention_notes(is_contended: bool, background_cores: float) -> list[str]:
    load = f"Other processes used {background_cores:.1f} cores"
    if is_contended:
        return [f"{load}, and these times include run-queue delay. Repeat on an idle machine."]
    if background_cores <= CONTENTION_THRESHOLD_CORES:
        return []
    if not can_detect_contention():
        return [f"{load}. This system reports no run-queue delay, so the times may include some."]
    return [f"{load}. Sample blocks with run-queue delay were repeated."]


def _format_precision(stored_precision: str, compute_precisions: list[str]) -> str:
    """Return `stored_precision` if every kernel used it, or a label like `fp16 (run as fp32)`."""
    if set(compute_precisions) <= {stored_precision}:
        return stored_precision
    return f"{stored_precision} (run as {'+'.join(compute_precisions)})"


def _compute_phase_times(samples: CaseSamples) -> PhaseTimes | None:
    blocks = [block for blocks in samples.accepted_passes for block in blocks]
    phase_times_ms = [call_times[1:] for block in blocks for call_times in block.calls]
    if not phase_times_ms[0]:
        return None
    forward_ms, backward_ms, optimizer_ms = np.median(phase_times_ms, axis=0).tolist()
    return PhaseTimes(forward_ms=forward_ms, backward_ms=backward_ms, optimizer_ms=optimizer_ms)


def _count_onnx_file(config: WorkerConfig) -> Counts:
    """Count the exported file, since a runtime's kernels match its nodes and not the modules."""
    assert config.onnx_file is not None
    inputs = tuple(InputSpec(array.shape) for array in config.reference.load().inputs)
    name, path = config.payload.model.name, config.onnx_file.source_path
    return count_model(ModelSpec(name, "onnx", inputs, path=path))
