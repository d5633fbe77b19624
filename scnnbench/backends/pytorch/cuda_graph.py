"""The `cuda-graph` backend: the eager phases, captured once and replayed."""

from collections.abc import Callable
from typing import Any

import torch

from scnnbench.backends.pytorch.runner import EagerRunner
from scnnbench.backends.runner import measure_ms
from scnnbench.errors import JobError

WARMUP_CALL_COUNT = 3


class CudaGraphRunner(EagerRunner):
    provider = "cuda-graph"
    supports_loss_scaling = False  # GradScaler synchronizes with the host, which capture forbids

    def run_first_call(self) -> None:
        # cuDNN's algorithm search and the optimizer's state allocation must precede capture. They
        # run on the capture stream, to which autograd binds each parameter's gradient.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_CALL_COUNT):
                super().run_first_call()
        torch.cuda.reset_peak_memory_stats()
        self.runtime_info.compile_ms = measure_ms(lambda: self._capture_phases(stream))
        self._peak_bytes = torch.cuda.max_memory_allocated()
        super().run_first_call()

    def _capture_phases(self, stream: torch.cuda.Stream) -> None:
        """Capture one graph per phase, so that each can be timed. The graphs replay in capture
        order, and can therefore share a memory pool."""
        memory_pool = torch.cuda.graph_pool_handle()

        def capture_phase(phase: Callable[[], object]) -> Callable[[], Any]:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory_pool, stream):
                result = phase()

            def replay_graph() -> Any:
                graph.replay()
                return result

            return replay_graph

        try:
            self.phases = [capture_phase(phase) for phase in self.phases]
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            raise JobError(f"The model cannot be captured as a CUDA graph: {cause}") from error

    def measure_peak_memory(self) -> int | None:
        """Return the peak during capture, since a replay allocates nothing."""
        return self._peak_bytes
