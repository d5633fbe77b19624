"""The `onnx` backend, which runs an ONNX file in ONNX Runtime."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil

from scnnbench.backends.onnxruntime.layer_timing import TRACE_WARMUP_CALLS, extract_layer_samples
from scnnbench.backends.onnxruntime.model import (
    CPU_PROVIDER,
    build_feeds,
    create_session_options,
    run_session,
)
from scnnbench.backends.onnxruntime.precision import list_kernel_precisions
from scnnbench.backends.runner import LayerSamples, Runner, RuntimeInfo
from scnnbench.backends.warmup import CallTimes
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.errors import JobError
from scnnbench.system.energy import get_gpu_handle
from scnnbench.system.process_memory import get_resident_bytes, measure_peak_growth

CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxRunner(Runner):
    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        assert config.onnx_file is not None
        self.onnx_file = config.onnx_file
        self.is_cuda = config.device == "cuda"
        self.runtime_info.provider = CUDA_PROVIDER if self.is_cuda else CPU_PROVIDER
        if self.is_cuda:
            if hasattr(onnxruntime, "preload_dlls"):  # finds the CUDA libraries that pip installed
                onnxruntime.preload_dlls()
            # Creates the CUDA context, so that the memory baseline includes it.
            self._context_value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1), "cuda", 0)
        self._baseline_bytes = self._get_gpu_used_bytes() if self.is_cuda else get_resident_bytes()
        start = time.perf_counter()
        self.session = self._create_session(create_session_options(config.threads))
        self.runtime_info.compile_ms = 1000 * (time.perf_counter() - start)
        self.feeds = build_feeds(self.session, self.load_reference_inputs())
        self._run_inference = self._bind_inputs(self.session)
        self.run_first_call()

    def _create_session(self, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        provider: Any = self.runtime_info.provider
        if self.is_cuda:
            provider = (provider, {"use_tf32": str(int(self.config.precision == "tf32"))})
        session = onnxruntime.InferenceSession(str(self.onnx_file.path), options, [provider])
        session.disable_fallback()
        require_provider(session, self.runtime_info.provider)
        return session

    def _bind_inputs(self, session: onnxruntime.InferenceSession) -> Callable[[], object]:
        """Return a function that runs `session`. On CUDA, inputs and outputs stay on the device,
        as they do on the torch backends."""
        output_names = [output.name for output in session.get_outputs()]
        if not self.is_cuda:
            return partial(session.run, output_names, self.feeds)
        binding = session.io_binding()
        device_inputs = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
            for name, array in self.feeds.items()
        }
        for name, value in device_inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in output_names:
            binding.bind_output(name, "cuda")
        binding.synchronize_inputs()

        def run_with_binding(keep_alive: object = device_inputs) -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run_with_binding

    def time_call(self) -> CallTimes:
        start = time.perf_counter()
        self._run_inference()
        return (1000 * (time.perf_counter() - start),)

    def compute_outputs(self, images: np.ndarray | None = None) -> list[np.ndarray]:
        return run_session(self.session, list(self.feeds.values()) if images is None else [images])

    def measure_peak_memory(self) -> int | None:
        if self._baseline_bytes is None:
            return None
        if self.is_cuda:  # the arena never shrinks
            return max(0, (self._get_gpu_used_bytes() or 0) - self._baseline_bytes)
        resident_bytes, growth_bytes = get_resident_bytes(), measure_peak_growth(self.time_call)
        if resident_bytes is None or growth_bytes is None:
            return None
        directory = self.onnx_file.path.resolve().parent  # external weights are memory-mapped
        mappings = psutil.Process().memory_maps()
        mapped_bytes = sum(
            mapping.rss for mapping in mappings if Path(mapping.path).parent == directory
        )
        return max(0, resident_bytes - self._baseline_bytes) + growth_bytes + mapped_bytes

    def _get_gpu_used_bytes(self) -> int | None:
        import pynvml

        try:
            handle = get_gpu_handle(str(self.config.gpu_uuid))
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
        except pynvml.NVMLError:
            return None

    def sample_layers(self, call_count: int) -> list[LayerSamples]:
        events = self._trace_kernels(call_count)
        return extract_layer_samples(events, self.onnx_file.source_path, call_count)

    def list_compute_precisions(self) -> list[str]:
        return list_kernel_precisions(self._trace_kernels(0), self.config.precision)

    def _trace_kernels(self, call_count: int) -> list[dict[str, Any]]:
        """Return the kernel events of a separate session: profiling slows one permanently."""
        options = create_session_options(self.config.threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(self.config.reference.path.with_suffix(".trace"))
        session = self._create_session(options)
        run_inference = self._bind_inputs(session)
        for _ in range(TRACE_WARMUP_CALLS + call_count):
            run_inference()
        trace_path = Path(session.end_profiling())
        events: list[dict[str, Any]] = json.loads(trace_path.read_bytes())
        trace_path.unlink()
        return [event for event in events if event["name"].endswith("_kernel_time")]

    def get_runtime_info(self) -> RuntimeInfo:
        info = self.runtime_info
        require_provider(self.session, info.provider)
        info.flags["graph_optimization"] = "all"
        if self.is_cuda:
            options = self.session.get_provider_options()[CUDA_PROVIDER]
            kernels = [event["args"] for event in self._trace_kernels(0)]
            cpu_operators = sorted(
                {kernel["op_name"] for kernel in kernels if kernel["provider"] == CPU_PROVIDER}
            )
            info.flags |= {"use_tf32": options.get("use_tf32"), "on_cpu": cpu_operators}
            if cpu_operators:
                info.notes.append(f"These operators ran on the CPU: {', '.join(cpu_operators)}.")
        return info


def require_provider(session: onnxruntime.InferenceSession, provider: str) -> None:
    """Raise JobError on a fallback. If CUDA fails to load, ONNX Runtime only logs a warning."""
    if session.get_providers()[0] != provider:
        raise JobError(
            f"ONNX Runtime fell back from {provider} to {session.get_providers()[0]}. Check that "
            "onnxruntime-gpu matches the installed CUDA and cuDNN."
        )


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()
