"""The parent's side of exporting: the ONNX file of each case, written once by a worker."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scnnbench.backends.artifacts import ArtifactCache, compute_input_key, compute_model_key
from scnnbench.backends.case import Case
from scnnbench.backends.onnxruntime.spec import LIBRARY as ONNX_LIBRARY
from scnnbench.backends.pytorch.spec import LIBRARY as TORCH_LIBRARY
from scnnbench.backends.registry import get_backend, get_reference_backend, list_preload_modules
from scnnbench.backends.scoring.scores import find_scoring_task
from scnnbench.backends.workers.config import OnnxFile, WorkerConfig
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.errors import InputError


def create_worker_pool(cases: Sequence[Case], timeout_s: float) -> WorkerPool:
    """Return a pool whose fork servers preload what exporting and running `cases` needs."""
    preload_modules = list_preload_modules(cases)
    if any(get_backend(case.backend).reads_onnx for case in cases):
        preload_modules[TORCH_LIBRARY].append("scnnbench.exporter.onnx_export")
    return WorkerPool(preload_modules, timeout_s)


def start_fork_servers(pool: WorkerPool, cases: Sequence[Case]) -> None:
    """Start the fork servers of `cases` together, so that their imports run concurrently."""
    for case in cases:
        pool.start_server(get_backend(case.backend).library)
        pool.start_server(get_reference_backend(case.model).library)


class OnnxFileCache:
    """Exports and converts models. int8 is calibrated on `calibration_path` if that is given."""

    def __init__(self, artifacts: ArtifactCache, calibration_path: Path | None = None) -> None:
        self._artifacts, self._pool = artifacts, artifacts.pool
        self._calibration_path = calibration_path
        self._dynamic_exports: dict[str, OnnxFile] = {}

    def build_worker_config(self, case: Case) -> WorkerConfig:
        """Return the config of a worker for `case`, with the ONNX file that its backend reads.
        Without `case.threads`, the thread count is that of the artifact cache."""
        artifacts, prepare_artifact = self._artifacts, get_backend(case.backend).prepare_artifact
        reference, payload = artifacts.get_reference(case), artifacts.get_payload(case)
        task, _ = find_scoring_task(artifacts, case)
        onnx_file = prepare_artifact(case, self._get_file) if prepare_artifact else None
        return WorkerConfig(
            payload=payload,
            backend=case.backend,
            device=case.device,
            mode=case.mode,
            threads=case.threads or artifacts.thread_count,
            precision=onnx_file.precision if onnx_file else case.precision,
            reference=reference,
            onnx_file=onnx_file,
            has_labels=task is not None,
        )

    def _get_file(self, case: Case) -> OnnxFile:
        """Return the file at the case's precision. For fp32, return any source file unconverted."""
        source = self._get_source_file(case)
        if case.precision in ("fp32", "tf32"):
            is_fp32 = source.precision == "fp32"
            return replace(source, precision=case.precision) if is_fp32 else source
        if source.precision == case.precision:
            return source
        if source.precision != "fp32":
            raise InputError(
                f"{case.model.name} is stored in {source.precision}: convert an fp32 file."
            )
        batch_size = None if source.has_dynamic_batch else case.model.batch
        key = ("convert", source.path, case.precision, batch_size, compute_model_key(case))
        return self._artifacts.get_or_compute(key, lambda: self._convert_file(case, source))

    def _get_source_file(self, case: Case) -> OnnxFile:
        get_or_compute, path = self._artifacts.get_or_compute, case.model.path
        if not case.model.runs_in_torch and path is not None:
            return get_or_compute(path, lambda: self._inspect_file(path))
        model_key = compute_model_key(case)
        if model_key in self._dynamic_exports:
            return self._dynamic_exports[model_key]
        file = get_or_compute(("export", compute_input_key(case)), lambda: self._export_model(case))
        if file.has_dynamic_batch:
            self._dynamic_exports[model_key] = file
        return file

    def _inspect_file(self, path: Path) -> OnnxFile:
        function = "scnnbench.exporter.conversion:describe_file"
        precision, has_dynamic_batch, has_node_names = self._pool.run(ONNX_LIBRARY, function, path)
        if not has_node_names:
            source_path, path = path, self._artifacts.allocate_path(".onnx")
            function = "scnnbench.exporter.conversion:write_with_node_names"
            self._pool.run(ONNX_LIBRARY, function, source_path, path)
        reason = None if has_dynamic_batch else "the source file declares that size"
        return OnnxFile(path, path, precision, reason)

    def _export_model(self, case: Case) -> OnnxFile:
        path, payload = self._artifacts.allocate_path(".onnx"), self._artifacts.get_payload(case)
        function = "scnnbench.exporter.onnx_export:write_onnx"
        static_batch_reason, elapsed_ms = self._time_call(TORCH_LIBRARY, function, payload, path)
        return OnnxFile(path, path, "fp32", static_batch_reason, elapsed_ms)

    def _convert_file(self, case: Case, source: OnnxFile) -> OnnxFile:
        artifacts = self._artifacts
        path = artifacts.allocate_path(".onnx")
        args: list[Any] = [source.path, path]
        if case.precision == "int8":
            function = "scnnbench.exporter.quantization:quantize_model"
            args += [artifacts.get_payload(case), artifacts.get_reference(case)]
            calibration = self._calibration_path or artifacts.get_calibration_images(case)
            args += [calibration, artifacts.thread_count]
        else:
            function = "scnnbench.exporter.conversion:convert_to_fp16"
        quantization, elapsed_ms = self._time_call(ONNX_LIBRARY, function, *args)
        return replace(
            source,
            path=path,
            precision=case.precision,
            export_ms=elapsed_ms + (source.export_ms or 0),
            quantization=quantization,
        )

    def _time_call(self, library: str, function: str, *args: Any) -> tuple[Any, float]:
        """Return the result of a worker call and its duration in milliseconds."""
        self._pool.run(library, "os:getpid")  # waits for the fork server's imports
        start = time.perf_counter()
        result = self._pool.run(library, function, *args)
        return result, 1000 * (time.perf_counter() - start)
