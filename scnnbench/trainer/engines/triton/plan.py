"""Translation of a layer list into Triton stages."""

from collections import deque

from scnnbench.models.layers.types import Conv, Dense, ResolvedLayer
from scnnbench.trainer.engines.fused.aten_stages import build_fallback_stage
from scnnbench.trainer.engines.fused.patterns import pop_block
from scnnbench.trainer.engines.fused.stage import Stage
from scnnbench.trainer.engines.triton.epilogue import TritonDropoutRng, TritonEpilogue
from scnnbench.trainer.engines.triton.stages import (
    SideStreamConv,
    SideStreamDense,
    TritonDirectConv,
    TritonHead,
)
from scnnbench.trainer.engines.triton.weights import TritonWeights


def plan_triton_stages(
    layers: list[ResolvedLayer], weights: TritonWeights, dropout_rng: TritonDropoutRng
) -> tuple[list[Stage], int]:
    """Return the stages for `layers`, and the index of the first stage that has parameters."""
    stages: list[Stage] = []
    queue, first_trainable_index = deque(layers), None
    while queue:
        block = pop_block(queue, weights)
        resolved, layer, epilogue = block.resolved, block.resolved.layer, block.epilogue
        is_first_trainable = first_trainable_index is None and block.has_parameters
        if is_first_trainable:
            first_trainable_index = len(stages)
        has_bias = isinstance(layer, Conv | Dense) and layer.bias
        bias = weights.register_parameter(f"{resolved.name}.bias") if has_bias else None
        if isinstance(layer, Dense):
            if not queue and epilogue.is_identity and TritonHead.supports_layer(resolved):
                stages.append(TritonHead(resolved, block.input_shape, weights, bias))
                break
            stages.append(SideStreamDense(resolved, block.input_shape, weights))
        elif isinstance(layer, Conv):
            if is_first_trainable and TritonDirectConv.supports_layer(resolved, layer):
                stages.append(TritonDirectConv(resolved, layer, weights))
            else:
                stages.append(SideStreamConv(resolved, layer, weights, is_first_trainable))
        epilogue.bias = bias
        if not epilogue.is_identity:
            shape = (
                resolved.output_shape if isinstance(layer, Conv | Dense) else resolved.input_shape
            )
            stages.append(
                TritonEpilogue(epilogue, shape, weights, dropout_rng, seed_offset=len(stages))
            )
        if block.needs_fallback:
            stages.append(build_fallback_stage(resolved, weights.module))
    return stages, first_trainable_index or 0
