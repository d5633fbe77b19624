"""Stages that run PyTorch's own operators, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from scnnbench.models.layers.types import Conv, Flatten, ResolvedLayer
from scnnbench.trainer.engines.fused.stage import Stage
from scnnbench.trainer.engines.fused.weights import FlatWeights


class AutogradStage:
    """The fallback for a parameter-free layer that has no fused kernel."""

    def __init__(self, layer: Callable[[Tensor], Tensor]) -> None:
        self._layer = layer

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input = x.detach().requires_grad_(training)
        self._output = self._layer(self._input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self._output.detach().contiguous()

    def backward(self, grad_output: Tensor) -> Tensor:
        return torch.autograd.grad(self._output, self._input, grad_output)[0].contiguous()


class GlobalAvgPoolStage:
    """Global average pooling. Autograd would return an NCHW gradient, which is slow to convert."""

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input_shape = x.shape
        return x.mean((1, 2), keepdim=True)

    def backward(self, grad_output: Tensor) -> Tensor:
        _, height, width, _ = self._input_shape
        return (grad_output / (height * width)).expand(self._input_shape).contiguous()


def build_fallback_stage(resolved: ResolvedLayer, module: nn.Module) -> Stage:
    """Return the stage for a layer of `module` that matches no fusion pattern."""
    if resolved.layer.type == "global_avg_pool":
        return GlobalAvgPoolStage()
    if isinstance(resolved.layer, Flatten):
        return AutogradStage(lambda x: x.reshape(len(x), -1, 1, 1))
    return AutogradStage(module.get_submodule(resolved.name))


def pad_nhwc(x: Tensor, pads: tuple[int, int, int, int]) -> Tensor:
    """Zero-pad `x` by (top, left, bottom, right) pixels."""
    top, left, bottom, right = pads
    return functional.pad(x, (0, 0, left, right, top, bottom)) if any(pads) else x


class AtenConv:
    """A convolution in ATen (oneDNN or cuDNN). The epilogue adds the bias."""

    updates_in_backward = False

    def __init__(
        self, resolved: ResolvedLayer, conv: Conv, weights: FlatWeights, is_first_trainable: bool
    ) -> None:
        self.weight = weights.register_parameter(
            f"{resolved.name}.weight", (0, 2, 3, 1), updates_in_backward=self.updates_in_backward
        )
        top, left, bottom, right = resolved.pads
        self._extra_pads = (0, 0, bottom - top, right - left)  # ATen's padding is symmetric
        self._conv_args: tuple[Any, ...]
        self._conv_args = (conv.stride, (top, left), conv.dilation, False, (0, 0), conv.groups)
        self._needs_grad_input = not is_first_trainable

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input_shape = x.shape
        weight = self.weight.operand.permute(0, 3, 1, 2)
        self._operands = pad_nhwc(x, self._extra_pads).to(weight.dtype).permute(0, 3, 1, 2), weight
        y = torch.convolution(*self._operands, None, *self._conv_args)
        return y.permute(0, 2, 3, 1).contiguous()

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_input, grad_weight = self._compute_gradients(
            grad_output, for_input=self._needs_grad_input, for_weight=True
        )
        self.weight.gradient.copy_(grad_weight)
        return grad_input

    def _compute_gradients(
        self, grad_output: Tensor, for_input: bool, for_weight: bool
    ) -> tuple[Tensor, Tensor]:
        """Return (grad_input, grad_weight), with `grad_output` in place of one not requested."""
        output_mask = for_input, for_weight, False
        grad_input, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad_output.permute(0, 3, 1, 2), *self._operands, None, *self._conv_args, output_mask
        )
        _, height, width, _ = self._input_shape
        if for_input:
            grad_input = grad_input.permute(0, 2, 3, 1)[:, :height, :width].contiguous()
        return (
            grad_input if for_input else grad_output,
            grad_weight.permute(0, 2, 3, 1) if for_weight else grad_output,
        )
