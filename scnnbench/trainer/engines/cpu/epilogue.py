"""The CPU stage for bias → ReLU → batch norm → ReLU → max-pool → dropout."""

from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from scnnbench.trainer.engines.cpu.arrays import as_array
from scnnbench.trainer.engines.cpu.kernels import epilogue as kernels
from scnnbench.trainer.engines.cpu.kernels.epilogue import (
    BIAS,
    GRAD_OFFSET,
    GRAD_SLOPE,
    MEAN,
    SCALE,
    SHIFT,
    SIGN,
)
from scnnbench.trainer.engines.cpu.kernels.vectors import select_lanes
from scnnbench.trainer.engines.fused.patterns import BatchNormParams, EpilogueSpec

_NO_NOISE = np.empty(0, np.int16)  # disables dropout in the kernels


class CpuDropoutRng:
    """Generates 16 raw random bits per value, which is much faster than generating floats."""

    def seed(self, seed: int) -> None:
        self._bit_generator = np.random.SFC64(seed)

    def generate_noise(self, count: int) -> np.ndarray:
        """Return at least `count` uniformly distributed int16 values."""
        return self._bit_generator.random_raw(-(-count // 4)).view(np.int16)


class CpuEpilogue:
    """Runs a pooling pass, if `spec` has batch norm or pooling, and then an activation pass."""

    def __init__(
        self, spec: EpilogueSpec, channel_count: int, dropout_rng: CpuDropoutRng, dtype: torch.dtype
    ) -> None:
        self._spec, self._dropout_rng, self._dtype = spec, dropout_rng, dtype
        self._lanes, self._window = select_lanes(channel_count), (0,) * spec.pool_size
        self._has_pooling_pass = spec.norm is not None or spec.pool_size > 1
        self._min_input = 0.0 if spec.relu_before_norm else -inf
        self._bounds = (0.0 if spec.relu else -inf, spec.relu_max)
        drop_threshold, keep_scale = (spec.dropout_rate - 0.5) * 2**16, 1 / (1 - spec.dropout_rate)
        self._dropout_args = drop_threshold, keep_scale
        self._params = np.zeros((GRAD_SLOPE + 1, channel_count), np.float32)
        self._params[[SIGN, SCALE]] = 1

    def forward(self, x: Tensor, training: bool) -> Tensor:
        spec, params = self._spec, self._params
        if spec.bias:
            params[BIAS if self._has_pooling_pass else SHIFT] = as_array(spec.bias.value)
        self._input = as_array(x)
        pooled = self._run_pooling_pass(training) if self._has_pooling_pass else self._input
        has_dropout = training and spec.dropout_rate > 0
        noise = self._dropout_rng.generate_noise(pooled.size) if has_dropout else _NO_NOISE
        y = torch.empty(pooled.shape, dtype=self._dtype)
        self._activation_args = pooled, params, self._bounds, noise, *self._dropout_args
        kernels.activation_forward(*self._activation_args, as_array(y), self._lanes)
        return y

    def _run_pooling_pass(self, training: bool) -> np.ndarray:
        batch_size, height, width, channel_count = self._input.shape
        norm, pool_size = self._spec.norm, self._spec.pool_size
        shape = batch_size, height // pool_size, width // pool_size, channel_count
        pooled, self._argmax_indices = as_array(torch.empty(shape)), np.empty(shape, np.int8)
        moments = np.empty((batch_size if norm and training else 0, 3, channel_count), np.float32)
        if norm:
            self._params[SIGN] = np.sign(as_array(norm.scale.value))
        kernels.pool_forward(
            self._input, self._params, self._min_input, pooled, self._argmax_indices, moments,
            self._window, self._lanes,
        )  # fmt: skip
        if norm:
            self._set_norm_params(norm, moments.astype(np.float64), training)
        return pooled

    def _set_norm_params(self, norm: BatchNormParams, moments: np.ndarray, training: bool) -> None:
        """In training, combine the per-image `moments`, and update the running statistics."""
        module = norm.module
        assert module.running_mean is not None and module.running_var is not None
        assert module.momentum is not None and module.num_batches_tracked is not None
        mean, variance = running_stats = as_array(module.running_mean), as_array(module.running_var)
        if training:
            image_area, pixel_count = prod(self._input.shape[1:3]), prod(self._input.shape[:3])
            totals, square_sums, pivots = moments.swapaxes(0, 1)
            image_means = pivots + totals / image_area
            mean = image_means.sum(0) / len(moments)
            sum_of_squares = (
                square_sums - totals**2 / image_area + image_area * (image_means - mean) ** 2
            ).sum(0)
            variance = sum_of_squares / pixel_count
            batch_stats = mean, sum_of_squares / (pixel_count - 1)
            for running_stat, batch_stat in zip(running_stats, batch_stats, strict=True):
                running_stat += module.momentum * (batch_stat - running_stat)
            module.num_batches_tracked += 1
        self._inverse_std = (variance + module.eps) ** -0.5
        self._params[MEAN] = mean
        self._params[SCALE] = as_array(norm.scale.value) * self._inverse_std
        self._params[SHIFT] = as_array(norm.shift.value)

    def backward(self, grad_output: Tensor) -> Tensor:
        spec, params = self._spec, self._params
        grad_input = grad_masked = torch.empty_like(grad_output)
        partial_sums = np.empty((len(grad_output), 2, params.shape[1]), np.float32)
        kernels.activation_backward(
            as_array(grad_output), *self._activation_args, as_array(grad_masked), partial_sums,
            self._lanes,
        )  # fmt: skip
        if spec.norm:
            total, dot_product = partial_sums.sum(0, np.float64)
            as_array(spec.norm.shift.gradient)[:] = total
            as_array(spec.norm.scale.gradient)[:] = dot_product * self._inverse_std
            coefficient = params[SCALE] / -prod(self._input.shape[:3])
            params[GRAD_OFFSET] = coefficient * total
            params[GRAD_SLOPE] = coefficient * dot_product * self._inverse_std**2
        if self._has_pooling_pass:
            grad_input = torch.empty(self._input.shape, dtype=self._dtype)
            kernels.pool_backward(
                as_array(grad_masked), self._argmax_indices, self._input, params, self._min_input,
                as_array(grad_input), partial_sums, self._window, self._lanes,
            )  # fmt: skip
        if spec.bias:
            partial_sums[:, 0].sum(0, out=as_array(spec.bias.gradient))
        return grad_input
