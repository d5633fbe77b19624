"""Convolutions with a sparse output gradient: before max-pooling, or ReLU and average pooling."""

from math import gcd, prod

import numpy as np
import torch
from torch import Tensor

from scnnbench.models.layers.types import Conv, ResolvedLayer
from scnnbench.trainer.engines.cpu.arrays import as_array
from scnnbench.trainer.engines.cpu.convolutions import ConvStage, WinogradConv, compute_offsets
from scnnbench.trainer.engines.cpu.kernels import epilogue, sparse
from scnnbench.trainer.engines.cpu.kernels.vectors import select_lanes
from scnnbench.trainer.engines.cpu.sparsity import SparsityPolicy, estimate_density
from scnnbench.trainer.engines.fused.aten_stages import AtenConv, pad_nhwc
from scnnbench.trainer.engines.fused.weights import FlatParameter


def supports_sparse_backward(stage: ConvStage, resolved: ResolvedLayer, conv: Conv) -> bool:
    """Return whether the sparse kernel can be faster than the backward pass of `stage`."""
    run_length = _count_contiguous_taps(resolved, conv)
    is_single_vector = isinstance(stage, AtenConv) and run_length in range(16, 32)
    return (
        stage.weight.operand.dtype == torch.float32  # a bf16 GEMM costs less than CSR conversion
        and conv.groups == 1
        and (is_single_vector or run_length % 16 == 0)  # other vector widths compile to slow code
        and prod(resolved.output_shape[1:]) >= 36  # amortizes loading each weight once per image
    )


def _count_contiguous_taps(resolved: ResolvedLayer, conv: Conv) -> int:
    """Return how many consecutive filter taps read adjacent input elements."""
    return resolved.input_shape[0] * (conv.kernel[1] if conv.dilation[1] == 1 else 1)


class SparseConv:
    """Wraps a convolution stage, and replaces its backward pass when the gradient is sparse."""

    def __init__(
        self, stage: ConvStage, resolved: ResolvedLayer, conv: Conv, sparsity: SparsityPolicy
    ) -> None:
        self._stage, self._pads, self._sparsity = stage, resolved.pads, sparsity
        # Fitted to timings of 16 to 512 channels. More channels amortize Winograd's transforms.
        winograd_break_even = min(0.2, 0.09 + 4 / resolved.input_shape[0])
        self._break_even_density = winograd_break_even if isinstance(stage, WinogradConv) else 0.3
        ohwi_order = [stage.weight.axis_order.index(axis) for axis in (0, 2, 3, 1)]
        self._weight = stage.weight.value.permute(ohwi_order)
        self._grad_weight = stage.weight.gradient.permute(ohwi_order)
        run_length = _count_contiguous_taps(resolved, conv)
        self._lanes = (0,) * (run_length if run_length < 32 else gcd(run_length, 32))
        window_offsets, tap_offsets = compute_offsets(resolved, conv)
        self._offsets = window_offsets, tap_offsets[:: len(self._lanes)].copy()

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input = x
        return self._stage.forward(x, training)

    def backward(self, grad_output: Tensor, scales: Tensor | None = None) -> Tensor:
        """If `scales` is given, multiply `grad_output` by `scales[image, filter]` first."""
        density = estimate_density(grad_output) * (
            1 if scales is None else estimate_density(scales)
        )
        if not self._sparsity.should_use_sparse_kernel(density, self._break_even_density):
            grad_scaled = grad_output if scales is None else grad_output * scales[:, None, None]
            return self._stage.backward(grad_scaled)
        batch_size, filter_count = len(grad_output), len(self._weight)
        scales = torch.ones(batch_size, filter_count) if scales is None else scales
        padded = pad_nhwc(self._input, self._pads)
        grad_padded = torch.empty_like(padded)
        partial_sums = torch.zeros(min(batch_size, torch.get_num_threads()), *self._weight.shape)
        sparse.conv_backward(
            as_array(grad_output.view(batch_size, -1, filter_count)),
            as_array(scales),
            as_array(padded.view(batch_size, -1)),
            *self._offsets,
            as_array(self._weight.contiguous()),
            as_array(grad_padded.view(batch_size, -1)),
            as_array(partial_sums),
            self._lanes,
        )
        self._grad_weight.copy_(partial_sums.sum(0))
        (top, left), (height, width) = self._pads[:2], self._input.shape[1:3]
        return grad_padded[:, top : top + height, left : left + width].contiguous()


class ConvReluAvgPool:
    """Convolution → ReLU → global average pool.

    All active pixels of a feature map have the same gradient, so the backward pass needs only an
    int8 ReLU mask and one scale per map.
    """

    def __init__(self, conv: SparseConv, bias: FlatParameter | None) -> None:
        self._conv, self._bias = conv, bias

    def forward(self, x: Tensor, training: bool) -> Tensor:
        y = self._conv.forward(x, training)
        batch_size, height, width, filter_count = y.shape
        bias = as_array(self._bias.value) if self._bias else np.zeros(filter_count, np.float32)
        self._relu_mask = torch.empty_like(y, dtype=torch.int8)
        sums = torch.empty(batch_size, 2, filter_count)
        epilogue.sum_relu(
            as_array(y), bias, as_array(self._relu_mask), as_array(sums), select_lanes(filter_count)
        )
        self._pixel_count, self._active_counts = height * width, sums[:, 1]
        return (sums[:, 0] / self._pixel_count).view(batch_size, 1, 1, filter_count)

    def backward(self, grad_output: Tensor) -> Tensor:
        scales = grad_output.view(len(grad_output), -1) / self._pixel_count
        if self._bias:
            torch.sum(scales * self._active_counts, 0, out=self._bias.gradient)
        return self._conv.backward(self._relu_mask, scales)
