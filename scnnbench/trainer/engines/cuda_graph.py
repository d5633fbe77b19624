"""Replay of an engine's steps as CUDA graphs, since a shallow network is launch-bound.

It is used for layer lists only: a user's module may have data-dependent control flow.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from scnnbench.trainer.engines.protocol import Engine, MultiStepEngine, preserve_engine_state

STEPS_PER_GRAPH = 16


@dataclass(frozen=True)
class _CapturedGraph:
    replay: Callable[[], Tensor]  # returns a logits buffer that the next replay may overwrite
    static_inputs: tuple[Tensor, Tensor, Tensor]  # images, labels and learning rates


class CudaCapturer:
    """All CUDA calls of CudaGraphEngine, so that tests can run its other code on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(priority=-1)  # higher priority than the side streams
        # Graphs can share a pool, since each one's logits are copied before the next replay.
        self._memory_pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run the block eagerly on the capture stream, then restore the random state."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.random.fork_rng([self._device]):
            yield
            torch.cuda.synchronize()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels of `function`, and return a function that replays them."""
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an earlier run's graph would invalidate this capture
        try:
            with torch.cuda.graph(graph, self._memory_pool, self._stream):
                output = function()
        finally:
            if was_gc_enabled:
                gc.enable()

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph


class CudaGraphEngine(MultiStepEngine):
    """Wraps `engine`, with one graph for each sequence of up to STEPS_PER_GRAPH batch sizes.

    `example` is a full batch of inputs, on the training device.
    """

    layout = "cuda-graph"

    def __init__(self, name: str, engine: Engine, example: Tensor) -> None:
        self.name, self._engine = name, engine
        self._capturer = CudaCapturer(example.device)
        self._graphs: dict[tuple[int, ...], _CapturedGraph] = {}
        # Compile the full batch's kernels now, so that the first epoch's time excludes that.
        images = example.clone(memory_format=torch.channels_last)
        labels = example.new_zeros(len(example), dtype=torch.int64)
        learning_rates = example.new_zeros(1, dtype=torch.float64)
        self._warm_up(partial(engine.run_steps, images, labels, [len(images)], learning_rates))

    def begin_epoch(self, seed: int) -> None:
        self._engine.begin_epoch(seed)

    def run_steps(
        self, images: Tensor, labels: Tensor, batch_sizes: list[int], learning_rates: Tensor
    ) -> Tensor:
        logits, end = [], 0
        for first_step in range(0, len(batch_sizes), STEPS_PER_GRAPH):
            graph_key = tuple(batch_sizes[first_step : first_step + STEPS_PER_GRAPH])
            start, end = end, end + sum(graph_key)
            graph_rates = learning_rates[first_step : first_step + len(graph_key)]
            inputs = images[start:end], labels[start:end], graph_rates
            if graph_key not in self._graphs:
                self._graphs[graph_key] = self._capture_graph(list(graph_key), *inputs)
            graph = self._graphs[graph_key]
            for static_input, value in zip(graph.static_inputs, inputs, strict=True):
                static_input.copy_(value)
            logits.append(graph.replay().clone())
        return torch.cat(logits)

    def _warm_up(self, run_steps: Callable[[], Tensor]) -> None:
        """Trigger kernel compilation and cuDNN's algorithm search, which a capture forbids."""
        with self._capturer.use_capture_stream(), preserve_engine_state(self._engine):
            run_steps()

    def _capture_graph(
        self, batch_sizes: list[int], images: Tensor, labels: Tensor, learning_rates: Tensor
    ) -> _CapturedGraph:
        static_inputs = (
            images.clone(memory_format=torch.channels_last),
            labels.clone(),
            learning_rates.clone(),
        )
        run_steps = partial(
            self._engine.run_steps, *static_inputs[:2], batch_sizes, static_inputs[2]
        )
        # Warm up on the same buffers: Triton and cuDNN select kernels by pointer alignment.
        self._warm_up(run_steps)
        return _CapturedGraph(self._capturer.capture(run_steps), static_inputs)

    def infer(self, images: Tensor) -> Tensor:
        return self._engine.infer(images)

    def get_module(self) -> nn.Module:
        return self._engine.get_module()

    def get_state(self) -> dict[str, Tensor]:
        return self._engine.get_state()
