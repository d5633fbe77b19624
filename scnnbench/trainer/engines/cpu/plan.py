"""Translation of a layer list into CPU stages."""

from collections import deque

from scnnbench.models.layers.types import Conv, Dense, ResolvedLayer
from scnnbench.trainer.engines.cpu.convolutions import build_conv_stage
from scnnbench.trainer.engines.cpu.dense import CpuDense
from scnnbench.trainer.engines.cpu.epilogue import CpuDropoutRng, CpuEpilogue
from scnnbench.trainer.engines.cpu.sparse_conv import (
    ConvReluAvgPool,
    SparseConv,
    supports_sparse_backward,
)
from scnnbench.trainer.engines.cpu.sparsity import SparsityPolicy
from scnnbench.trainer.engines.cpu.weights import CpuWeights
from scnnbench.trainer.engines.fused.aten_stages import build_fallback_stage
from scnnbench.trainer.engines.fused.patterns import EpilogueSpec, pop_block
from scnnbench.trainer.engines.fused.stage import Stage


def plan_cpu_stages(
    layers: list[ResolvedLayer],
    weights: CpuWeights,
    dropout_rng: CpuDropoutRng,
    sparsity: SparsityPolicy,
) -> tuple[list[Stage], int]:
    """Return the stages for `layers`, and the index of the first stage that has parameters.

    The order in which parameters are registered in `weights` is part of the checkpoint format.
    """
    stages: list[Stage] = []
    queue, first_trainable_index = deque(layers), None
    while queue:
        block, block_index = pop_block(queue, weights), len(stages)
        resolved, layer, epilogue = block.resolved, block.resolved.layer, block.epilogue
        is_first_trainable = first_trainable_index is None and block.has_parameters
        if isinstance(layer, Conv):
            conv_stage = build_conv_stage(resolved, layer, weights, is_first_trainable)
            if layer.bias:
                epilogue.bias = weights.register_parameter(f"{resolved.name}.bias")
            can_be_sparse = (
                not is_first_trainable
                and not epilogue.norm  # batch norm makes the gradient dense
                and supports_sparse_backward(conv_stage, resolved, layer)
            )
            if can_be_sparse and _is_relu_then_avg_pool(epilogue, queue):
                sparse_conv = SparseConv(conv_stage, resolved, layer, sparsity)
                stages.append(ConvReluAvgPool(sparse_conv, epilogue.bias))
                queue.popleft()
                epilogue = EpilogueSpec()
            elif can_be_sparse and epilogue.pool_size > 1:
                stages.append(SparseConv(conv_stage, resolved, layer, sparsity))
            else:
                stages.append(conv_stage)
        elif isinstance(layer, Dense):
            has_sparse_gradient = epilogue.relu and epilogue.dropout_rate > 0 and not epilogue.norm
            stages.append(
                CpuDense(resolved, layer, block.input_shape, weights, sparsity, has_sparse_gradient)
            )
        if not epilogue.is_identity:
            stages.append(
                CpuEpilogue(epilogue, resolved.output_shape[0], dropout_rng, weights.dtype)
            )
        if block.needs_fallback:
            stages.append(build_fallback_stage(resolved, weights.module))
        if is_first_trainable:
            first_trainable_index = block_index
    return stages, first_trainable_index or 0


def _is_relu_then_avg_pool(epilogue: EpilogueSpec, queue: deque[ResolvedLayer]) -> bool:
    is_relu_only = epilogue == EpilogueSpec(epilogue.bias, relu=True)
    return is_relu_only and len(queue) > 0 and queue[0].layer.type == "global_avg_pool"
