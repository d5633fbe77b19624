"""The SGD and Adam updates.

`state` is `FlatWeights.state`: it has two rows for SGD and three for Adam. Unless `bf16_weights`
is empty, it receives a rounded copy of the updated weights.
"""

import numpy as np
from numba import prange

from scnnbench.trainer.engines.cpu.kernels.vectors import (
    Vector,
    clamp_min,
    jit_inline,
    jit_kernel,
    load,
    sqrt,
    store,
    where_less,
)
from scnnbench.trainer.engines.fused.weights import ALIGNMENT
from scnnbench.trainer.recipes import ADAM_BETA2, ADAM_EPSILON

Array = np.ndarray
Hyperparameters = tuple[float, float, float]  # learning rate, momentum, weight decay

UPDATE_LANES = (0,) * ALIGNMENT
# Smaller magnitudes would decay to denormals, which are slow on many processors.
_MIN_MAGNITUDE = 1e-30


@jit_inline
def update_vector(
    state: Array, bf16_weights: Array, index: int, gradient: Vector,
    hyperparameters: Hyperparameters,
) -> None:  # fmt: skip
    """Update the vector of weights at column `index` of `state`."""
    learning_rate, momentum, weight_decay = hyperparameters
    row_size = state.shape[1]
    weight, velocity = load(state, index, UPDATE_LANES), load(state, row_size + index, UPDATE_LANES)
    gradient = gradient + weight_decay * weight
    if len(state) == 3:
        step = velocity = momentum * velocity + (1 - momentum) * gradient
        second_moment = load(state, 2 * row_size + index, UPDATE_LANES)
        second_moment = clamp_min(
            ADAM_BETA2 * second_moment + (1 - ADAM_BETA2) * (gradient * gradient), _MIN_MAGNITUDE
        )
        store(state, 2 * row_size + index, second_moment)
        step = step / (sqrt(second_moment) + ADAM_EPSILON)
    else:
        step = velocity = momentum * velocity + gradient
    store(state, row_size + index, _flush_to_zero(velocity))
    weight = weight - learning_rate * step
    store(state, index, weight)
    if len(bf16_weights):
        store(bf16_weights, index, weight)


@jit_inline
def _flush_to_zero(value: Vector) -> Vector:
    """Return `value` with magnitudes below `_MIN_MAGNITUDE` set to zero."""
    return where_less(value, _MIN_MAGNITUDE, where_less(-_MIN_MAGNITUDE, value, 0, value), value)


@jit_kernel
def update_weights(
    state: Array, bf16_weights: Array, gradients: Array, start: int, end: int,
    hyperparameters: Hyperparameters,
) -> None:  # fmt: skip
    """Update the weights from index `start` up to `end`."""
    for block in prange((end - start) // len(UPDATE_LANES)):
        index = start + block * len(UPDATE_LANES)
        update_vector(
            state, bf16_weights, index, load(gradients, index, UPDATE_LANES), hyperparameters
        )
