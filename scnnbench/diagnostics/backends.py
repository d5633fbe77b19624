"""Runs each backend and checks its outputs against eager fp32 on the CPU."""

from dataclasses import dataclass, replace

from scnnbench.backends.availability import get_unavailable_reason
from scnnbench.backends.case import Case
from scnnbench.backends.registry import get_backend, get_unsupported_reason
from scnnbench.backends.runner import Runner
from scnnbench.backends.runner_process import start_runner
from scnnbench.backends.workers.config import GpuInfo
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.diagnostics.result import Verdict
from scnnbench.exporter.onnx_files import OnnxFileCache


@dataclass
class BackendChecker:
    pool: WorkerPool
    onnx_files: OnnxFileCache
    gpu: GpuInfo | None
    has_compiler: bool

    def check_case(self, case: Case) -> Verdict:
        if reason := self._get_skip_reason(case):
            return "skipped", reason
        config = self.onnx_files.build_worker_config(case)
        config = replace(config, gpu_uuid=self.gpu.uuid if self.gpu else None)
        with start_runner(self.pool, config) as worker:
            check = worker.call_method(Runner.validate_outputs)
            runtime_info = worker.call_method(Runner.get_runtime_info)
        assert check is not None  # the models of these checks are deterministic
        detail = f"{runtime_info.provider}: error {check.error:.1e}, tolerance {check.tolerance:g}."
        return "passed", " ".join([detail, *runtime_info.notes])

    def _get_skip_reason(self, case: Case) -> str | None:
        if reason := get_unsupported_reason(case):
            return reason
        if get_backend(case.backend).requires_compiler and not self.has_compiler:
            return "The compiler check failed."
        return get_unavailable_reason(case, self.pool, self.gpu)
