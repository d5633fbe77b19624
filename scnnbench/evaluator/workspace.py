"""The worker pool and the caches of one `evaluate` or `predict` call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from scnnbench.backends.artifacts import ArtifactCache
from scnnbench.backends.availability import get_unavailable_reason, query_gpu
from scnnbench.backends.case import Case
from scnnbench.backends.registry import get_backend
from scnnbench.backends.workers.config import GpuInfo, WorkerConfig
from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.evaluator.config import EvaluationConfig
from scnnbench.exporter.onnx_files import OnnxFileCache, create_worker_pool, start_fork_servers
from scnnbench.results.store import Store
from scnnbench.system.machine import get_usable_cpu_count


@dataclass(frozen=True)
class Workspace:
    config: EvaluationConfig
    artifacts: ArtifactCache
    onnx_files: OnnxFileCache
    gpu: GpuInfo | None

    def get_unavailable_reason(self, case: Case) -> str | None:
        return get_unavailable_reason(case, self.artifacts.pool, self.gpu)

    def build_worker_config(self, case: Case, batch_size: int) -> WorkerConfig:
        """Return the config of a worker that receives batches of `batch_size` images."""
        model = case.model
        # Elsewhere, the reference and the first call need only one image.
        is_static = get_backend(case.backend).requires_static_shapes and not model.is_exported_graph
        if is_static or self.config.batch:
            case = replace(case, model=model.with_batch(batch_size))
        config = self.onnx_files.build_worker_config(case)
        return replace(config, gpu_uuid=self.gpu.uuid if self.gpu else None)


@contextmanager
def open_workspace(
    cases: Sequence[Case], config: EvaluationConfig, store: Store, on_progress: LoadProgressCallback
) -> Iterator[Workspace]:
    """Start the fork servers, whose imports then run while the caller decodes images."""
    with create_worker_pool(cases, config.timeout_s) as pool:
        start_fork_servers(pool, cases)
        core_count = get_usable_cpu_count()
        thread_count = min(config.threads or core_count, core_count)
        artifacts = ArtifactCache(pool, store, config.data_dir, thread_count, on_progress)
        gpu = query_gpu(pool) if cases[0].device == "cuda" else None
        yield Workspace(config, artifacts, OnnxFileCache(artifacts), gpu)
