"""The SGD and Adam updates."""

import triton
import triton.language as tl

from scnnbench.trainer.recipes import ADAM_BETA2, ADAM_EPSILON

_BETA2, _EPSILON = tl.constexpr(ADAM_BETA2), tl.constexpr(ADAM_EPSILON)


@triton.jit(do_not_specialize=["learning_rate"])
def update_weights(
    gradients: tl.tensor, weights: tl.tensor, velocities: tl.tensor, second_moments: tl.tensor,
    bf16_weights: tl.tensor, element_count: int, learning_rate: tl.tensor, rate_scale: float,
    momentum: float, weight_decay: float, ZERO_GRAD: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Apply SGD if `second_moments` is None, else Adam.

    `bf16_weights` receives a rounded copy of the updated weights. ZERO_GRAD zeroes `gradients`,
    so that the next step can accumulate into them.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < element_count
    # These are not read again until the next step, and must not evict the activations from cache.
    weight = tl.load(weights + index, mask, eviction_policy="evict_first")
    velocity = tl.load(velocities + index, mask, eviction_policy="evict_first")
    gradient = tl.load(gradients + index, mask).to(tl.float32) + weight_decay * weight
    if second_moments is not None:
        velocity = momentum * velocity + (1 - momentum) * gradient
        second_moment = (
            _BETA2 * tl.load(second_moments + index, mask) + (1 - _BETA2) * gradient * gradient
        )
        tl.store(second_moments + index, second_moment, mask)
        step = velocity / (tl.sqrt(second_moment) + _EPSILON)
    else:
        velocity = momentum * velocity + gradient
        step = velocity
    weight -= tl.load(learning_rate).to(tl.float32) * rate_scale * step
    tl.store(velocities + index, velocity, mask, eviction_policy="evict_first")
    tl.store(weights + index, weight, mask, eviction_policy="evict_first")
    if bf16_weights is not None:
        tl.store(bf16_weights + index, weight, mask)
    if ZERO_GRAD:
        tl.debug_barrier()  # in a small block, several threads may read the same gradient
        tl.store(gradients + index, 0.0, mask)
