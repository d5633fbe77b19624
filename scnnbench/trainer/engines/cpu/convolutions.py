"""The CPU convolution stages, and the choice among them. The epilogue adds the bias."""

from math import gcd, prod

import numpy as np
import torch
from torch import Tensor

from scnnbench.models.layers.types import Conv, ResolvedLayer
from scnnbench.trainer.engines.cpu.arrays import as_array
from scnnbench.trainer.engines.cpu.kernels import direct_conv, winograd
from scnnbench.trainer.engines.cpu.kernels.vectors import select_lanes
from scnnbench.trainer.engines.cpu.weights import CpuWeights
from scnnbench.trainer.engines.fused.aten_stages import AtenConv, pad_nhwc


def build_conv_stage(
    resolved: ResolvedLayer, conv: Conv, weights: CpuWeights, is_first_trainable: bool
) -> "ConvStage":
    """Return the fastest stage for `conv`. The first trainable layer needs no input gradient."""
    channel_count, (filter_count, height, width) = resolved.input_shape[0], resolved.output_shape
    if is_first_trainable and conv.groups == 1 and channel_count <= 4:
        # The direct kernels work in blocks of 3 taps and 4 pixels.
        if channel_count * prod(conv.kernel) >= 3 and height * width >= 4:
            return CpuDirectConv(resolved, conv, weights)
    elif (
        weights.dtype == torch.float32  # in bf16, the transforms cost more than they save
        and (conv.kernel, conv.stride, conv.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and gcd(channel_count, filter_count) % 8 == 0
        and min(channel_count, filter_count) >= 16
        # With partial tiles counted, the number of multiplications must at least halve.
        and 9 * height * width >= 2 * 36 * _count_tiles(height) * _count_tiles(width)
    ):
        return WinogradConv(resolved, weights)
    return AtenConv(resolved, conv, weights, is_first_trainable)


def _count_tiles(dim_size: int) -> int:
    return -(-dim_size // 4)


def compute_offsets(resolved: ResolvedLayer, conv: Conv) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each output pixel's window in a padded, flattened HWC image, and the
    offset of each filter tap within a window."""
    channel_count = resolved.input_shape[0]
    row_stride = (resolved.input_shape[2] + resolved.pads[1] + resolved.pads[3]) * channel_count

    def ravel_offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        # Unsigned, so that numba omits its negative-index check.
        return np.tensordot(strides, np.indices(shape), 1).ravel().astype(np.uint32)

    (stride_y, stride_x), (dilation_y, dilation_x) = conv.stride, conv.dilation
    window_strides = stride_y * row_stride, stride_x * channel_count
    tap_strides = dilation_y * row_stride, dilation_x * channel_count, 1
    return (
        ravel_offsets(resolved.output_shape[1:], window_strides),
        ravel_offsets((*conv.kernel, channel_count), tap_strides),
    )


class CpuDirectConv:
    """A first convolution with few input channels. It computes no input gradient."""

    def __init__(self, resolved: ResolvedLayer, conv: Conv, weights: CpuWeights) -> None:
        self.weight = weights.register_parameter(f"{resolved.name}.weight", (2, 3, 1, 0))
        self._pads, self._dtype = resolved.pads, weights.dtype
        filter_count, height, width = resolved.output_shape
        self._output_shape, self._lanes = (height, width, filter_count), select_lanes(filter_count)
        self._offsets = compute_offsets(resolved, conv)

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input = as_array(pad_nhwc(x.float(), self._pads).view(len(x), -1))
        y = torch.empty(len(x), *self._output_shape, dtype=self._dtype)
        weight = as_array(self.weight.value)
        direct_conv.conv_forward(self._input, *self._offsets, weight, as_array(y), self._lanes)
        return y

    def backward(self, grad_output: Tensor) -> Tensor:
        partial_sums = torch.empty(len(grad_output), *self.weight.value.shape)
        direct_conv.compute_weight_gradient(
            self._input, *self._offsets, as_array(grad_output), as_array(partial_sums), self._lanes
        )
        torch.sum(partial_sums, 0, out=self.weight.gradient)
        return grad_output


class WinogradConv:
    """A 3×3 convolution of stride 1 in fp32, as Winograd transforms around batched matmuls."""

    # 36×9: maps a flattened filter g to the flattened G g Gᵀ.
    _FILTER_TRANSFORM = torch.from_numpy(np.kron(winograd.G_MATRIX, winograd.G_MATRIX)).float()

    def __init__(self, resolved: ResolvedLayer, weights: CpuWeights) -> None:
        self.weight = weights.register_parameter(f"{resolved.name}.weight", (2, 3, 1, 0))
        self._channel_count = resolved.input_shape[0]
        self._filter_count, height, width = resolved.output_shape
        self._leading_pads, self._output_size = resolved.pads[:2], (height, width)
        self._tile_grid = _count_tiles(height), _count_tiles(width)
        self._lanes = select_lanes(gcd(self._channel_count, self._filter_count, 16))

    def _allocate_planes(self, batch_size: int, channel_count: int) -> Tensor:
        # An odd tile count avoids a power-of-two stride, which maps all planes to one cache set.
        planes = torch.empty(36, batch_size * prod(self._tile_grid) | 1, channel_count)
        planes[:, -1] = 0  # if the last tile is padding, it must not contribute to the matmuls
        return planes

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input_shape = x.shape
        filters = self._FILTER_TRANSFORM @ self.weight.value.view(9, -1)
        self._filter_planes = filters.view(36, self._channel_count, self._filter_count)
        self._input_planes = self._allocate_planes(len(x), self._channel_count)
        winograd.transform_input(
            as_array(x), *self._leading_pads, *self._tile_grid, as_array(self._input_planes),
            self._lanes,
        )  # fmt: skip
        output_planes = torch.bmm(self._input_planes, self._filter_planes)
        y = torch.empty(len(x), *self._output_size, self._filter_count)
        winograd.transform_output(
            as_array(output_planes), *self._tile_grid, as_array(y), self._lanes
        )
        return y

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_planes = self._allocate_planes(len(grad_output), self._filter_count)
        winograd.transform_output_backward(
            as_array(grad_output), *self._tile_grid, as_array(grad_planes), self._lanes
        )
        grad_filters = torch.bmm(self._input_planes.mT, grad_planes).view(36, -1)
        torch.mm(self._FILTER_TRANSFORM.T, grad_filters, out=self.weight.gradient.view(9, -1))
        grad_input_planes = torch.bmm(grad_planes, self._filter_planes.mT, out=self._input_planes)
        grad_input = torch.empty(self._input_shape)
        winograd.transform_input_backward(
            as_array(grad_input_planes), *self._leading_pads, *self._tile_grid,
            as_array(grad_input), self._lanes,
        )  # fmt: skip
        return grad_input


ConvStage = CpuDirectConv | WinogradConv | AtenConv
