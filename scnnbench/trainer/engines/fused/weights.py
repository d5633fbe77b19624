"""All parameters and optimizer state in one flat buffer, each in the layout of its stage."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from scnnbench.trainer.recipes import Recipe

ALIGNMENT = 32  # in elements; each parameter's offset is a multiple of it


@dataclass(frozen=True)
class FlatParameter:
    """One parameter's views of the flat buffers."""

    offset: int
    axis_order: tuple[int, ...]  # the permutation from the module's layout to the stored one
    value: Tensor  # the fp32 master weights
    operand: Tensor  # `value` in the compute dtype
    gradient: Tensor
    rate_scale: float  # the factor on the learning rate


class FlatWeights:
    """The flat buffers of `module`.

    The rows of `state` hold the weights, the momentum and, for Adam, the second moment. The CPU
    engine's checkpoint stores `state` as it is, so the order of `register_parameter` calls is part
    of the checkpoint format.
    """

    def __init__(self, module: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self.module, self.recipe, self.dtype = module, recipe, dtype
        self._parameters: dict[str, FlatParameter] = {}
        size = sum(_align_size(parameter.numel()) for parameter in module.parameters())
        row_count = 3 if recipe.optimizer == "adam" else 2
        self.state = torch.zeros(row_count, size, device=next(module.parameters()).device)
        bf16_size = size if dtype == torch.bfloat16 else 0
        self._bf16_weights = self.state.new_zeros(bf16_size, dtype=torch.bfloat16)
        self._gradients = self.state.new_empty(size)  # untouched pages are never committed
        self._free_start, self._free_end = 0, size
        # (start, end, rate scale) of each contiguous range that is updated at the end of a step.
        self._segments: list[tuple[int, int, float]] = []

    def register_parameter(
        self,
        name: str,
        axis_order: tuple[int, ...] = (0,),
        shape: tuple[int, ...] | None = None,
        updates_in_backward: bool = False,
    ) -> FlatParameter:
        """Copy a parameter of the module into the buffer.

        Args:
            name: The parameter's name in the module.
            axis_order: The permutation of its axes in the buffer.
            shape: The shape to view it as before permuting. By default, its own.
            updates_in_backward: Whether its stage applies the optimizer update during the
                backward pass. If so, it is allocated from the end of the buffer, and the update
                at the end of a step skips it.

        Returns:
            The parameter's views of the buffers.
        """
        parameter = self.module.get_parameter(name).detach()
        permuted = parameter.view(shape or parameter.shape).permute(axis_order)
        size = _align_size(permuted.numel())
        rate_scale = self.recipe.get_rate_scale(parameter.shape)
        if updates_in_backward:
            offset = self._free_end = self._free_end - size
        else:
            offset, self._free_start = self._free_start, self._free_start + size
            self._gradients[offset : self._free_start] = 0
            extends_segment = self._segments and self._segments[-1][2] == rate_scale
            segment_start = self._segments.pop()[0] if extends_segment else offset
            self._segments.append((segment_start, self._free_start, rate_scale))
        value = operand = _get_view(self.state[0], offset, permuted.shape).copy_(permuted)
        if len(self._bf16_weights):
            operand = _get_view(self._bf16_weights, offset, value.shape)
        gradient = _get_view(self._gradients, offset, value.shape)
        self._parameters[name] = FlatParameter(
            offset, axis_order, value, operand, gradient, rate_scale
        )
        return self._parameters[name]

    def register_dense_weight(
        self, name: str, input_shape: tuple[int, ...], updates_in_backward: bool
    ) -> FlatParameter:
        """Register a dense weight with its columns permuted from CHW to HWC order, so that an
        input of `input_shape` needs no transpose."""
        shape = (len(self.module.get_parameter(name)), input_shape[0], -1)
        return self.register_parameter(name, (0, 2, 1), shape, updates_in_backward)

    def sync_bf16_weights(self) -> None:
        """Refresh the bf16 copy of the weights after an external write to `state`."""
        self._bf16_weights.copy_(self.state[0, : len(self._bf16_weights)])

    def get_state_view(self, name: str, row: int = 0) -> Tensor:
        """Return parameter `name`'s part of `state[row]`, in the module's axis order."""
        parameter = self._parameters[name]
        view = _get_view(self.state[row], parameter.offset, parameter.value.shape)
        return view.permute(*np.argsort(parameter.axis_order).tolist())

    def write_to_module(self) -> None:
        """Copy the current weights into the module's parameters."""
        for name, parameter in self.module.named_parameters():
            value = self.get_state_view(name)
            parameter.detach().view(value.shape).copy_(value)


def _get_view(buffer: Tensor, offset: int, shape: torch.Size) -> Tensor:
    return buffer[offset : offset + shape.numel()].view(shape)


def _align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
