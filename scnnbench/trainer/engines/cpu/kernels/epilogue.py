"""Fused bias, ReLU, batch norm, max-pool and dropout, in at most two passes per direction.

Batch norm and ReLU are monotonic per channel. So pooling runs first, taking the minimum where the
batch norm scale is negative, and only the pooled values are normalized. Partial sums are stored
per image, so that results do not depend on how images are assigned to threads.

`params` has a column per channel, and the rows BIAS to GRAD_SLOPE. `min_input` is 0 if a ReLU
precedes the batch norm, else -inf. The pooling size is `len(window)`, a compile-time constant.
"""

import numpy as np
from numba import prange

from scnnbench.trainer.engines.cpu.kernels.vectors import (
    Lanes,
    Vector,
    clamp_min,
    clamp_vector_start,
    jit_inline,
    jit_kernel,
    load,
    splat,
    store,
    where_equal,
    where_less,
)

Array = np.ndarray
Bounds = tuple[float, float]  # the activation's minimum and maximum output

# Row indices of `params`.
BIAS, SIGN, MEAN, SCALE, SHIFT, GRAD_OFFSET, GRAD_SLOPE = range(7)


@jit_kernel
def pool_forward(
    x: Array, params: Array, min_input: float, pooled: Array, argmax_indices: Array,
    moments: Array, window: Lanes, lanes: Lanes,
) -> None:  # fmt: skip
    """Max-pool max(x + bias, min_input) into `pooled` and `argmax_indices`.

    Unless `moments` is empty, `moments[n]` receives three rows for image n: the sum of deviations
    from a pivot value, the sum of squared deviations, and the pivot. Subtracting the pivot avoids
    catastrophic cancellation when the mean is large.
    """
    for n in prange(len(x)):
        if len(moments):
            _compute_moments(x[n], params, min_input, moments[n], lanes)
        _pool_image(x[n], params, min_input, pooled[n], argmax_indices[n], window, lanes)


@jit_inline
def _compute_moments(
    x: Array, params: Array, min_input: float, moments: Array, lanes: Lanes
) -> None:
    height, width, channel_count = x.shape
    accumulators = _allocate_accumulators(channel_count, lanes)
    for row in range(height):
        for start in range(0, channel_count, len(lanes)):
            channel = clamp_vector_start(start, channel_count, lanes)
            bias = _load_param(params, BIAS, channel, lanes)
            center_index = (height // 2 * width + width // 2) * channel_count + channel
            pivot = clamp_min(load(x, center_index, lanes) + bias, min_input)
            total = square_sum = splat(0, lanes)
            for pixel in range(row * width, (row + 1) * width):
                deviation = (
                    clamp_min(load(x, pixel * channel_count + channel, lanes) + bias, min_input)
                    - pivot
                )
                total = total + deviation
                square_sum = square_sum + deviation * deviation
            _accumulate_sums(accumulators, start, total, square_sum, moments, channel, lanes)
            store(moments, 2 * channel_count + channel, pivot)


@jit_inline
def _pool_image(
    x: Array, params: Array, min_input: float, pooled: Array, argmax_indices: Array, window: Lanes,
    lanes: Lanes,
) -> None:  # fmt: skip
    _, width, channel_count = x.shape
    (row_count, column_count, _), pool_size = pooled.shape, len(window)
    for row in range(row_count):
        for start in range(0, channel_count, len(lanes)):
            channel = clamp_vector_start(start, channel_count, lanes)
            bias, sign = (
                _load_param(params, BIAS, channel, lanes),
                _load_param(params, SIGN, channel, lanes),
            )
            for column in range(column_count):
                window_start = (row * width + column) * pool_size * channel_count + channel
                maximum, argmax = (
                    clamp_min(load(x, window_start, lanes) + bias, min_input),
                    splat(0, lanes),
                )
                for k in range(1, pool_size * pool_size):
                    index = window_start + (k // pool_size * width + k % pool_size) * channel_count
                    value = clamp_min(load(x, index, lanes) + bias, min_input)
                    # The comparison is strict, so a tie keeps the lowest index.
                    argmax = where_less(maximum * sign, value * sign, k, argmax)
                    maximum = where_less(maximum * sign, value * sign, value, maximum)
                store(pooled, (row * column_count + column) * channel_count + channel, maximum)
                if pool_size > 1:
                    store(
                        argmax_indices,
                        (row * column_count + column) * channel_count + channel,
                        argmax,
                    )


@jit_kernel
def activation_forward(
    x: Array, params: Array, bounds: Bounds, noise: Array, drop_threshold: float,
    keep_scale: float, output: Array, lanes: Lanes,
) -> None:  # fmt: skip
    """Write (x - mean) × scale + shift, clamped to `bounds`, to `output`.

    Unless `noise` is empty, apply dropout: zero where `noise` is below `drop_threshold`, and
    multiply by `keep_scale` elsewhere.
    """
    batch_size, height, width, channel_count = x.shape
    min_output, max_output = bounds
    for n in prange(batch_size):
        for pixel in range(n * height * width, (n + 1) * height * width):
            for start in range(0, channel_count, len(lanes)):
                channel = clamp_vector_start(start, channel_count, lanes)
                index = pixel * channel_count + channel
                centered = load(x, index, lanes) - _load_param(params, MEAN, channel, lanes)
                value = (
                    centered * _load_param(params, SCALE, channel, lanes)
                    + _load_param(params, SHIFT, channel, lanes)
                )  # fmt: skip
                value = where_less(max_output, value, max_output, clamp_min(value, min_output))
                if len(noise):
                    value = where_less(
                        load(noise, index, lanes), drop_threshold, 0, value * keep_scale
                    )
                store(output, index, value)


@jit_kernel
def activation_backward(
    grad_output: Array, x: Array, params: Array, bounds: Bounds, noise: Array,
    drop_threshold: float, keep_scale: float, grad_masked: Array, partial_sums: Array, lanes: Lanes,
) -> None:  # fmt: skip
    """Backpropagate through dropout and the clamp, into `grad_masked`.

    `partial_sums[n]` receives image n's sums of `grad_masked` and of `grad_masked` × (x - mean).
    """
    batch_size, height, width, channel_count = x.shape
    min_output, max_output = bounds
    for n in prange(batch_size):
        accumulators, image_sums = _allocate_accumulators(channel_count, lanes), partial_sums[n]
        for row in range(n * height, (n + 1) * height):
            for start in range(0, channel_count, len(lanes)):
                channel = clamp_vector_start(start, channel_count, lanes)
                mean, scale = (
                    _load_param(params, MEAN, channel, lanes),
                    _load_param(params, SCALE, channel, lanes),
                )
                shift = _load_param(params, SHIFT, channel, lanes)
                total = dot_product = splat(0, lanes)
                for pixel in range(row * width, (row + 1) * width):
                    index = pixel * channel_count + channel
                    centered = load(x, index, lanes) - mean
                    value = centered * scale + shift
                    gradient = where_less(min_output, value, load(grad_output, index, lanes), 0)
                    gradient = where_less(value, max_output, gradient, 0)
                    if len(noise):
                        gradient = where_less(
                            load(noise, index, lanes), drop_threshold, 0, gradient * keep_scale
                        )
                    store(grad_masked, index, gradient)
                    total = total + gradient
                    dot_product = dot_product + gradient * centered
                _accumulate_sums(
                    accumulators, start, total, dot_product, image_sums, channel, lanes
                )


@jit_kernel
def pool_backward(
    grad_pooled: Array, argmax_indices: Array, x: Array, params: Array, min_input: float,
    grad_input: Array, partial_sums: Array, window: Lanes, lanes: Lanes,
) -> None:  # fmt: skip
    """Write the gradient of `x` to `grad_input`, and image n's sum of it to `partial_sums[n]`.

    Each window's argmax receives scale × `grad_pooled`. Every pixel also receives the gradient
    through the batch statistics, GRAD_OFFSET + GRAD_SLOPE × (value - mean).
    """
    for n in prange(len(x)):
        _unpool_image(
            grad_pooled[n], argmax_indices[n], x[n], params, min_input, grad_input[n],
            partial_sums[n], window, lanes,
        )  # fmt: skip


@jit_inline
def _unpool_image(
    grad_pooled: Array, argmax_indices: Array, x: Array, params: Array, min_input: float,
    grad_input: Array, image_sums: Array, window: Lanes, lanes: Lanes,
) -> None:  # fmt: skip
    height, width, channel_count = x.shape
    (row_count, column_count, _), pool_size = grad_pooled.shape, len(window)
    accumulators = _allocate_accumulators(channel_count, lanes)
    for y in range(height):
        for start in range(0, channel_count, len(lanes)):
            channel = clamp_vector_start(start, channel_count, lanes)
            bias, mean = (
                _load_param(params, BIAS, channel, lanes),
                _load_param(params, MEAN, channel, lanes),
            )
            offset, slope = (
                _load_param(params, GRAD_OFFSET, channel, lanes),
                _load_param(params, GRAD_SLOPE, channel, lanes),
            )
            scale, total = _load_param(params, SCALE, channel, lanes), splat(0, lanes)
            for column in range(-(-width // pool_size)):
                grad_window = argmax = splat(0, lanes)
                # Trailing rows and columns that do not fill a window have no pooled gradient.
                if y // pool_size < row_count and column < column_count:
                    index = (y // pool_size * column_count + column) * channel_count + channel
                    grad_window = load(grad_pooled, index, lanes) * scale
                    argmax = load(argmax_indices, index, lanes) if pool_size > 1 else argmax
                for k in range(pool_size):
                    if column * pool_size + k < width:
                        index = (y * width + column * pool_size + k) * channel_count + channel
                        value = load(x, index, lanes) + bias
                        gradient = where_equal(
                            argmax, y % pool_size * pool_size + k, grad_window, 0
                        )
                        gradient = where_less(
                            min_input, value, gradient + offset + slope * (value - mean), 0
                        )
                        store(grad_input, index, gradient)
                        total += gradient
            _accumulate_sums(accumulators, start, total, total, image_sums, channel, lanes)


@jit_kernel
def sum_relu(x: Array, bias: Array, relu_mask: Array, partial_sums: Array, lanes: Lanes) -> None:
    """Write 1 to `relu_mask` where x + bias > 0, else 0.

    `partial_sums[n]` receives image n's sums of relu(x + bias) and of `relu_mask`.
    """
    batch_size, height, width, channel_count = x.shape
    for n in prange(batch_size):
        accumulators, image_sums = _allocate_accumulators(channel_count, lanes), partial_sums[n]
        for row in range(n * height, (n + 1) * height):
            for start in range(0, channel_count, len(lanes)):
                channel = clamp_vector_start(start, channel_count, lanes)
                total = active_count = splat(0, lanes)
                for pixel in range(row * width, (row + 1) * width):
                    value = clamp_min(
                        load(x, pixel * channel_count + channel, lanes)
                        + load(bias, channel, lanes),
                        0,
                    )
                    is_active = where_less(0, value, 1, 0)
                    store(relu_mask, pixel * channel_count + channel, is_active)
                    total, active_count = total + value, active_count + is_active
                _accumulate_sums(
                    accumulators, start, total, active_count, image_sums, channel, lanes
                )


@jit_inline
def _load_param(params: Array, row: int, channel: int, lanes: Lanes) -> Vector:
    return load(params, row * params.shape[1] + channel, lanes)


@jit_inline
def _allocate_accumulators(channel_count: int, lanes: Lanes) -> Array:
    """Return two zeroed accumulators per vector of channels.

    Accumulating in the output would count twice where its last two vectors overlap.
    """
    return np.zeros(2 * (channel_count + len(lanes)), np.float32)


@jit_inline
def _accumulate_sums(
    accumulators: Array, start: int, sum0: Vector, sum1: Vector, output: Array, channel: int,
    lanes: Lanes,
) -> None:  # fmt: skip
    """Add `sum0` and `sum1` to their accumulators, and store the totals in rows 0 and 1."""
    sum0 = sum0 + load(accumulators, 2 * start, lanes)
    sum1 = sum1 + load(accumulators, 2 * start + len(lanes), lanes)
    store(accumulators, 2 * start, sum0)
    store(accumulators, 2 * start + len(lanes), sum1)
    store(output, channel, sum0)
    store(output, output.shape[1] + channel, sum1)
