"""The Triton stage for bias → ReLU → batch norm → ReLU → max-pool → dropout."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from scnnbench.models.layers.types import Shape
from scnnbench.trainer.engines.fused.patterns import EpilogueSpec
from scnnbench.trainer.engines.triton.kernels.epilogue import epilogue_backward, epilogue_forward
from scnnbench.trainer.engines.triton.weights import TritonWeights

# Enough programs to occupy a large GPU, and few enough to limit contention on their atomic adds.
_TARGET_PROGRAM_COUNT = 400
_MIN_TILE_SIZE, _MAX_TILE_SIZE = 512, 2048  # windows × channels


class TritonDropoutRng:
    """Holds the current step's seed. A dropout mask is a function of this seed, the stage's
    `seed_offset` and the element index, so the backward pass recomputes it."""

    seed: Tensor


class TritonEpilogue:
    """Launches one kernel per direction, or two if `spec` has batch norm."""

    def __init__(
        self, spec: EpilogueSpec, input_shape: Shape, weights: TritonWeights,
        dropout_rng: TritonDropoutRng, seed_offset: int,
    ) -> None:  # fmt: skip
        self._spec, self._dtype = spec, weights.dtype
        self._dropout_rng, self.seed_offset = dropout_rng, seed_offset
        channel_count, norm = input_shape[0], spec.norm
        output_size = weights.recipe.batch_size * prod(input_shape) // spec.pool_size**2
        tile_size = min(
            max(next_power_of_2(output_size // _TARGET_PROGRAM_COUNT), _MIN_TILE_SIZE),
            _MAX_TILE_SIZE,
        )
        self._block_channels = min(next_power_of_2(channel_count), 64)
        self._block_windows = tile_size // self._block_channels
        self._constexpr_args = (
            *(spec.relu_before_norm, spec.relu, spec.relu_max, spec.pool_size),
            *(channel_count, self._block_windows, self._block_channels),
        )
        parameters = spec.bias, norm and norm.scale, norm and norm.shift
        self._values = [parameter and parameter.value for parameter in parameters]
        self._gradients = [parameter and parameter.gradient for parameter in parameters]
        # The kernels' `moment_sums` and `batch_stats`.
        self._norm_buffers = [norm and weights.state.new_zeros(2, channel_count) for _ in range(2)]
        # (REDUCE, WRITE) for each launch in training.
        self._launch_flags = [(True, False), (False, True)] if norm else [(False, True)]

    def forward(self, x: Tensor, training: bool) -> Tensor:
        pool_size, norm = self._spec.pool_size, self._spec.norm
        batch_size, height, width, channel_count = x.shape
        y = x.new_empty(
            batch_size, height // pool_size, width // pool_size, channel_count, dtype=self._dtype
        )
        self._input, self._pooled, self._argmax_indices = x, x, None
        if training and pool_size > 1:
            self._pooled = x.new_empty(y.shape)
            self._argmax_indices = torch.empty_like(y, dtype=torch.int8)
        running_stats: tuple[Any, ...] = (None, None, None)
        momentum_and_eps: tuple[Any, ...] = (0.0, 0.0)
        if norm:
            module = norm.module
            running_stats = module.running_mean, module.running_var, module.num_batches_tracked
            momentum_and_eps = float(module.momentum or 0), float(module.eps)
        norm_buffers = self._norm_buffers if training else (None, None)
        for flags in self._launch_flags if training else self._launch_flags[-1:]:
            epilogue_forward[self._compute_grid()](
                x, y, self._pooled, self._argmax_indices, *self._values, *norm_buffers,
                *running_stats, *self._get_seed_args(training), *x.shape[:3], *momentum_and_eps,
                float(self._spec.dropout_rate), *flags, *self._constexpr_args,
            )  # fmt: skip
        return y

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_input = torch.empty_like(self._input, dtype=self._dtype)
        for flags in self._launch_flags:
            epilogue_backward[self._compute_grid()](
                grad_output, grad_input, self._input, self._pooled, self._argmax_indices,
                *self._values, *self._norm_buffers, *self._gradients, *self._get_seed_args(True),
                *grad_input.shape[:3], float(self._spec.dropout_rate), *flags,
                *self._constexpr_args,
            )  # fmt: skip
        return grad_input

    def _get_seed_args(self, training: bool) -> tuple[Tensor | None, int]:
        return (
            self._dropout_rng.seed if training and self._spec.dropout_rate else None,
            self.seed_offset,
        )

    def _compute_grid(self) -> tuple[int, int]:
        batch_size, height, width, channel_count = self._input.shape
        pool_size = self._spec.pool_size
        window_count = batch_size * cdiv(height, pool_size) * cdiv(width, pool_size)
        return cdiv(window_count, self._block_windows), cdiv(channel_count, self._block_channels)
