"""Pattern matching that splits a layer list into blocks: a conv or dense layer and its epilogue."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from torch import nn

from scnnbench.models.layers.types import (
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Pool,
    ResolvedLayer,
    Shape,
)
from scnnbench.trainer.engines.fused.weights import FlatParameter, FlatWeights

_MAX_POOL_SIZE = 8  # an argmax index within a window must fit in an int8


@dataclass(frozen=True)
class BatchNormParams:
    """A batch norm's affine parameters, and the module that holds its running statistics."""

    scale: FlatParameter
    shift: FlatParameter
    module: nn.BatchNorm2d


@dataclass
class EpilogueSpec:
    """The sequence bias → ReLU → batch norm → ReLU → max-pool → dropout. Each is optional."""

    bias: FlatParameter | None = None
    relu_before_norm: bool = False
    norm: BatchNormParams | None = None
    relu: bool = False
    relu_max: float = inf  # 6 for ReLU6
    pool_size: int = 1
    dropout_rate: float = 0.0

    @property
    def is_identity(self) -> bool:
        return self == EpilogueSpec()


@dataclass(frozen=True)
class Block:
    """Consecutive layers that are planned together.

    Attributes:
        resolved: The first layer. A flatten that precedes a dense layer is skipped.
        input_shape: The block's input shape, before that flatten.
        epilogue: The fused layers. Its `bias` is unset: the planner decides which stage adds it.
        needs_fallback: Whether the block is a single layer that matches no pattern.
    """

    resolved: ResolvedLayer
    input_shape: Shape
    epilogue: EpilogueSpec
    needs_fallback: bool

    @property
    def has_parameters(self) -> bool:
        return self.epilogue.norm is not None or isinstance(self.resolved.layer, Conv | Dense)


def pop_block(queue: deque[ResolvedLayer], weights: FlatWeights) -> Block:
    """Remove the next block from `queue`, and register its batch norm parameters in `weights`."""
    input_shape = queue[0].input_shape
    if isinstance(queue[0].layer, Flatten) and len(queue) > 1 and isinstance(queue[1].layer, Dense):
        queue.popleft()
    resolved, initial_length = queue[0], len(queue)
    if isinstance(resolved.layer, Conv | Dense):
        queue.popleft()
    epilogue = _pop_epilogue(queue, weights)
    if needs_fallback := len(queue) == initial_length:
        queue.popleft()
    return Block(resolved, input_shape, epilogue, needs_fallback)


def _pop_epilogue(queue: deque[ResolvedLayer], weights: FlatWeights) -> EpilogueSpec:
    spec = EpilogueSpec()

    def pop_layer_if(predicate: Callable[[Any], bool]) -> Any:
        return queue.popleft() if queue and predicate(queue[0].layer) else None

    def pop_relu() -> None:
        if relu := pop_layer_if(lambda layer: layer.type in ("relu", "relu6")):
            spec.relu = True
            spec.relu_max = 6.0 if relu.layer.type == "relu6" else spec.relu_max

    pop_relu()
    if spec.relu_max == inf and (norm := pop_layer_if(lambda layer: isinstance(layer, BatchNorm))):
        scale = weights.register_parameter(f"{norm.name}.weight")
        shift = weights.register_parameter(f"{norm.name}.bias")
        spec.norm = BatchNormParams(scale, shift, getattr(weights.module, norm.name))
        spec.relu_before_norm, spec.relu = spec.relu, False
        pop_relu()
    if pool := pop_layer_if(_is_fusible_max_pool):
        spec.pool_size = pool.layer.size[0]
        pop_relu()  # ReLU commutes with max-pooling
    if dropout := pop_layer_if(lambda layer: isinstance(layer, Dropout)):
        spec.dropout_rate = dropout.layer.rate
    return spec


def _is_fusible_max_pool(layer: Any) -> bool:
    """Return whether `layer` is an unpadded max-pool whose square windows tile the input."""
    if not isinstance(layer, Pool) or layer.type != "max_pool" or any(layer.padding):
        return False
    return len({*layer.size, *layer.stride}) == 1 and layer.size[0] <= _MAX_POOL_SIZE
