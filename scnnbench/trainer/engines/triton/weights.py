"""The flat weights on a GPU, with optimizer updates that overlap the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv

from scnnbench.trainer.engines.fused.weights import FlatParameter, FlatWeights
from scnnbench.trainer.engines.triton.kernels.update import update_weights
from scnnbench.trainer.recipes import Recipe

_BLOCK_SIZE = 1024


class TritonWeights(FlatWeights):
    """Set `learning_rate` before each backward pass, and call `finish_step` after it."""

    learning_rate: Tensor  # a device tensor, since a CUDA graph would capture a float by value

    def __init__(self, module: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        super().__init__(module, recipe, dtype)
        self._device_module = torch.get_device_module(self.state.device)
        self._side_streams = [self._device_module.Stream() for _ in range(3)]
        self._pending_updates: list[tuple[Any, Callable[[], Tensor]]] = []

    def update_on_side_stream(
        self, parameter: FlatParameter, compute_gradient: Callable[[], Tensor]
    ) -> None:
        """Compute the gradient and update `parameter`, after the current stream's queued work.

        `compute_gradient` stays referenced until `finish_step`, so that the caching allocator
        does not reuse the tensors that it reads.
        """
        stream = self._side_streams[len(self._pending_updates) % len(self._side_streams)]
        self._pending_updates.append((stream, compute_gradient))
        stream.wait_stream(self._device_module.current_stream())
        with self._device_module.stream(stream):
            self._launch_update(
                parameter.offset,
                compute_gradient().contiguous(),
                parameter.rate_scale,
                zero_grad=False,
            )

    def finish_step(self) -> None:
        """Update the parameters whose gradients the kernels accumulated, and join the streams."""
        for start, end, rate_scale in self._segments:
            self._launch_update(start, self._gradients[start:end], rate_scale, zero_grad=True)
        for stream, _ in self._pending_updates[: len(self._side_streams)]:
            self._device_module.current_stream().wait_stream(stream)
        self._pending_updates.clear()

    def _launch_update(
        self, offset: int, gradients: Tensor, rate_scale: float, zero_grad: bool
    ) -> None:
        element_count, recipe = gradients.numel(), self.recipe
        state_rows = [*self.state[:, offset:], None][:3]
        bf16_weights = self._bf16_weights[offset:] if len(self._bf16_weights) else None
        hyperparameters = (
            self.learning_rate, rate_scale, float(recipe.momentum), float(recipe.weight_decay),
        )  # fmt: skip
        update_weights[(cdiv(element_count, _BLOCK_SIZE),)](
            gradients, *state_rows, bf16_weights, element_count, *hyperparameters, zero_grad,
            _BLOCK_SIZE,
        )  # fmt: skip
