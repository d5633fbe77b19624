"""Whether this machine can run a case."""

from scnnbench.backends.case import Case
from scnnbench.backends.pytorch import spec as torch_spec
from scnnbench.backends.registry import get_backend
from scnnbench.backends.workers.config import GpuInfo
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.system.machine import get_usable_cpu_count


def query_gpu(pool: WorkerPool) -> GpuInfo:
    """Return the first visible GPU's properties. Raise InputError if CUDA is unavailable."""
    gpu: GpuInfo = pool.run(torch_spec.LIBRARY, "scnnbench.backends.pytorch.gpu:get_gpu_info")
    return gpu


def get_unavailable_reason(case: Case, pool: WorkerPool, gpu: GpuInfo | None) -> str | None:
    """Return why this machine cannot run `case`, or None. A CUDA case requires `gpu`."""
    core_count = get_usable_cpu_count()
    if (case.threads or 1) > core_count:
        cores = f"{core_count} core{'s' * (core_count > 1)}"
        return f"This process can use {cores}: ask for fewer threads."
    if case.device == "cuda":
        assert gpu is not None
        if case.precision in ("tf32", "bf16") and not gpu.supports_tf32_and_bf16:
            return f"The {gpu.name} does not support {case.precision}."
    return get_backend(case.backend).get_unavailable_reason(case, pool)
