"""The GPU stages for convolutions and dense layers. Only the head adds its own bias."""

from math import prod

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from scnnbench.models.layers.types import Conv, ResolvedLayer, Shape
from scnnbench.trainer.engines.fused.aten_stages import AtenConv
from scnnbench.trainer.engines.fused.weights import FlatParameter
from scnnbench.trainer.engines.triton.kernels import direct_conv
from scnnbench.trainer.engines.triton.kernels.head import head_forward_backward
from scnnbench.trainer.engines.triton.weights import TritonWeights

_DIRECT_CONV_TILE_SIZE = 2048  # pixels × taps
_DIRECT_CONV_PROGRAM_COUNT = 256  # the programs that add to each weight's gradient
_HEAD_TILE_SIZE = 8192  # classes × inputs


class SideStreamConv(AtenConv):
    """A cuDNN convolution whose weight gradient and update run on a side stream."""

    updates_in_backward = True

    def __init__(
        self, resolved: ResolvedLayer, conv: Conv, weights: TritonWeights, is_first_trainable: bool
    ) -> None:
        super().__init__(resolved, conv, weights, is_first_trainable)
        self._weights = weights

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_input = grad_output
        if self._needs_grad_input:
            grad_input = self._compute_gradients(grad_output, for_input=True, for_weight=False)[0]
        self._weights.update_on_side_stream(
            self.weight,
            lambda: self._compute_gradients(grad_output, for_input=False, for_weight=True)[1],
        )
        return grad_input


class TritonDirectConv:
    """A first convolution with few input channels, for which cuDNN would pad the channels and
    convert the layout of both input and output. It computes no input gradient."""

    @staticmethod
    def supports_layer(resolved: ResolvedLayer, conv: Conv) -> bool:
        channel_count = resolved.input_shape[0]
        return conv.groups == 1 and channel_count <= 4 and channel_count * prod(conv.kernel) <= 128

    def __init__(self, resolved: ResolvedLayer, conv: Conv, weights: TritonWeights) -> None:
        self._weight = weights.register_parameter(f"{resolved.name}.weight", (2, 3, 1, 0))
        channel_count, (filter_count, *output_size) = resolved.input_shape[0], resolved.output_shape
        block_taps = _round_to_dot_size(channel_count * prod(conv.kernel))
        block_pixels = max(32, _DIRECT_CONV_TILE_SIZE // block_taps)
        block_filters = min(64, _round_to_dot_size(filter_count))
        shape = (*resolved.input_shape[1:], channel_count, *output_size)
        window = (*conv.kernel, *conv.stride, *conv.dilation, *resolved.pads[:2])
        self._constexpr_args = shape, window, filter_count, block_pixels, block_taps, block_filters
        self._output_shape, self._block_pixels = (*output_size, filter_count), block_pixels
        self._filter_block_count = cdiv(filter_count, block_filters)
        self._blocks_per_program = cdiv(
            weights.recipe.batch_size * prod(output_size), block_pixels * _DIRECT_CONV_PROGRAM_COUNT
        )

    def forward(self, x: Tensor, training: bool) -> Tensor:
        weight = self._weight.operand
        self._input, y = x, weight.new_empty(len(x), *self._output_shape)
        pixel_count = prod(y.shape[:3])
        grid = cdiv(pixel_count, self._block_pixels), self._filter_block_count
        direct_conv.conv_forward[grid](x, weight, y, pixel_count, *self._constexpr_args)
        return y

    def backward(self, grad_output: Tensor) -> Tensor:
        pixel_count = prod(grad_output.shape[:3])
        grid = (
            cdiv(pixel_count, self._block_pixels * self._blocks_per_program),
            self._filter_block_count,
        )
        direct_conv.add_weight_gradient[grid](
            self._input, grad_output, self._weight.gradient, pixel_count, *self._constexpr_args,
            self._blocks_per_program, num_stages=2,
        )  # fmt: skip
        return grad_output


class SideStreamDense:
    """A cuBLAS dense layer whose weight gradient and update run on a side stream."""

    def __init__(self, resolved: ResolvedLayer, input_shape: Shape, weights: TritonWeights) -> None:
        self._weights = weights
        self._weight = weights.register_dense_weight(
            f"{resolved.name}.weight", input_shape, updates_in_backward=True
        )
        self._matrix = self._weight.operand.view(resolved.output_shape[0], -1)

    def _save_input(self, x: Tensor) -> Tensor:
        """Flatten and cast `x`, save it for the backward pass, and return it."""
        self._input_shape, self._input = x.shape, x.view(len(x), -1).to(self._matrix.dtype)
        return self._input

    def forward(self, x: Tensor, training: bool) -> Tensor:
        return (self._save_input(x) @ self._matrix.T).view(len(x), 1, 1, -1)

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_output = grad_output.view(len(grad_output), -1)
        grad_input = grad_output @ self._matrix
        self._update_weight(grad_output)
        return grad_input.view(self._input_shape)

    def _update_weight(self, grad_output: Tensor) -> None:
        unit_count = len(self._matrix)  # `grad_output` may have padding columns
        self._weights.update_on_side_stream(
            self._weight, lambda: (grad_output.T @ self._input)[:unit_count]
        )


class TritonHead(SideStreamDense):
    """The final dense layer and the loss, in one kernel instead of ten launch-bound ones."""

    @staticmethod
    def supports_layer(resolved: ResolvedLayer) -> bool:
        block_classes = _round_to_dot_size(resolved.output_shape[0])
        return (
            block_classes <= 128 and block_classes * resolved.input_shape[0] <= 8 * _HEAD_TILE_SIZE
        )

    def __init__(
        self, resolved: ResolvedLayer, input_shape: Shape, weights: TritonWeights,
        bias: FlatParameter | None,
    ) -> None:  # fmt: skip
        super().__init__(resolved, input_shape, weights)
        self._bias, self._block_classes = bias, _round_to_dot_size(resolved.output_shape[0])

    def forward(self, x: Tensor, training: bool) -> Tensor:
        return self._launch_kernel(self._save_input(x), None, None, None)

    def forward_backward(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradient of the loss with respect to `x`."""
        x = self._save_input(x)
        grad_logits, grad_input = x.new_empty(len(x), self._block_classes), torch.empty_like(x)
        logits = self._launch_kernel(x, labels, grad_logits, grad_input)
        self._update_weight(grad_logits)
        return logits, grad_input.view(self._input_shape)

    def _launch_kernel(
        self, x: Tensor, labels: Tensor | None, grad_logits: Tensor | None,
        grad_input: Tensor | None,
    ) -> Tensor:  # fmt: skip
        (class_count, input_count), bias = self._matrix.shape, self._bias
        logits = x.new_empty(len(x), class_count, dtype=torch.float32)
        block_inputs = min(_HEAD_TILE_SIZE // self._block_classes, next_power_of_2(input_count))
        head_forward_backward[(len(x),)](
            x, self._matrix, bias and bias.value, logits, labels, grad_logits,
            bias and bias.gradient, grad_input, len(x), float(self._weights.recipe.label_smoothing),
            input_count, class_count, self._block_classes, block_inputs, num_warps=8,
        )  # fmt: skip
        return logits


def _round_to_dot_size(size: int) -> int:
    """Round `size` up to a dimension that `tl.dot` accepts: a power of two, at least 16."""
    return max(16, next_power_of_2(size))
