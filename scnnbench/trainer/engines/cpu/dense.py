"""The CPU stage for a dense layer."""

from math import prod

import torch
from torch import Tensor

from scnnbench.models.layers.types import Dense, ResolvedLayer, Shape
from scnnbench.trainer.engines.cpu.arrays import as_array
from scnnbench.trainer.engines.cpu.kernels import sparse
from scnnbench.trainer.engines.cpu.kernels.update import UPDATE_LANES
from scnnbench.trainer.engines.cpu.sparsity import SparsityPolicy, estimate_density
from scnnbench.trainer.engines.cpu.weights import CpuWeights


class CpuDense:
    """A dense layer with its bias.

    `input_shape` is the input's shape before flattening. If `has_sparse_gradient`, which holds
    when ReLU and dropout follow, the backward pass is sparse and also updates the weights.
    """

    def __init__(
        self, resolved: ResolvedLayer, dense: Dense, input_shape: Shape, weights: CpuWeights,
        sparsity: SparsityPolicy, has_sparse_gradient: bool,
    ) -> None:  # fmt: skip
        self._weights, self._sparsity, self._unit_count = (
            weights,
            sparsity,
            resolved.output_shape[0],
        )
        is_aligned = prod(input_shape) % len(UPDATE_LANES) == 0
        self._updates_in_backward = has_sparse_gradient and is_aligned
        self._weight = weights.register_dense_weight(
            f"{resolved.name}.weight", input_shape, self._updates_in_backward
        )
        self._matrix = self._weight.operand.view(self._unit_count, -1)
        self._bias = weights.register_parameter(f"{resolved.name}.bias") if dense.bias else None
        panel_count = self._unit_count // len(sparse.UNIT_LANES)
        thread_count = torch.get_num_threads()
        self._has_sparse_forward = (
            weights.dtype == torch.float32 and panel_count >= 2 * thread_count
        )
        # The sparse kernel's MAC throughput relative to ATen's, which scales worse with threads.
        self._relative_throughput = 0.75 if thread_count == 1 else 0.9

    def forward(self, x: Tensor, training: bool) -> Tensor:
        self._input_shape, self._input = x.shape, x.view(len(x), -1).to(self._matrix.dtype)
        bias = self._bias.operand if self._bias else None
        # The sparse kernel's weight transpose costs as much as 16 dense rows, so lower the
        # break-even density by 16 / batch_size.
        if self._has_sparse_forward and self._sparsity.should_use_sparse_kernel(
            estimate_density(self._input), self._relative_throughput - 16 / len(x)
        ):
            y = torch.empty(len(x), self._unit_count)
            sparse.dense_forward(as_array(self._input), as_array(self._matrix), as_array(y))
            y = y if bias is None else y.add_(bias)
        else:
            y = torch.nn.functional.linear(self._input, self._matrix, bias)
        return y.view(len(x), 1, 1, -1)

    def backward(self, grad_output: Tensor) -> Tensor:
        grad_output = grad_output.view(-1, self._unit_count)
        if self._bias:
            torch.sum(grad_output, 0, dtype=torch.float32, out=self._bias.gradient)
        if not self._updates_in_backward:
            self._weight.gradient.view(self._unit_count, -1).copy_(grad_output.T @ self._input)
            return (grad_output @ self._matrix).view(self._input_shape)
        grad_input = torch.empty_like(self._input)
        sparse.dense_backward(
            as_array(grad_output.float()),
            as_array(self._input),
            as_array(grad_input),
            *self._weights.state_arrays,
            self._weight.offset,
            self._weights.get_hyperparameters(self._weight.rate_scale),
        )
        return grad_input.view(self._input_shape)
