"""Fused bias → ReLU → batch norm → ReLU → max-pool → dropout, forward and backward.

A program handles BLOCK_WINDOWS pooling windows × BLOCK_CHANNELS channels. It pools before it
normalizes, which is exact because every operation is monotonic. Partial windows at the edge of a
feature map produce no output, but count in the batch statistics.

Batch norm needs a reduction over the whole batch, so with it a training step launches each kernel
twice: first with REDUCE, then with WRITE.
"""

import triton
import triton.language as tl

_UNSPECIALIZED_ARGS = ["seed", "seed_offset", "batch_size", "height", "width"]


@triton.jit(do_not_specialize=_UNSPECIALIZED_ARGS)
def epilogue_forward(
    x: tl.tensor, y: tl.tensor, pooled: tl.tensor, argmax_indices: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, moment_sums: tl.tensor, batch_stats: tl.tensor,
    running_mean: tl.tensor, running_variance: tl.tensor, batch_counter: tl.tensor,
    seed: tl.tensor, seed_offset: int, batch_size: int, height: int, width: int, momentum: float,
    eps: float, dropout_rate: float, REDUCE: tl.constexpr, WRITE: tl.constexpr,
    RELU_BEFORE_NORM: tl.constexpr, RELU: tl.constexpr, RELU_MAX: tl.constexpr,
    POOL_SIZE: tl.constexpr, CHANNEL_COUNT: tl.constexpr, BLOCK_WINDOWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the epilogue of `x` to `y`.

    `pooled` and `argmax_indices` receive the raw input value and the index of each window's
    maximum. `moment_sums` is None in inference. In training, `batch_stats` receives the batch's
    mean and inverse standard deviation, and the running statistics are updated.
    """
    channel, channel_mask, window_start, rows_left, columns_left, output_index, output_mask = (
        _locate_block(
            batch_size, height, width, POOL_SIZE, CHANNEL_COUNT, BLOCK_WINDOWS, BLOCK_CHANNELS
        )
    )
    bias_value = _load_optional(bias, channel, channel_mask, 0.0)
    if moment_sums is not None:
        # Summing deviations from the first pixel avoids cancellation when the mean is large.
        pivot = _add_bias(tl.load(x + channel, channel_mask, 0.0), bias_value, RELU_BEFORE_NORM)
    if moment_sums is not None and WRITE and POOL_SIZE > 1:
        max_input = tl.load(pooled + output_index, output_mask, 0.0).to(tl.float32)
    else:
        sign = _load_optional(scale, channel, channel_mask, 1.0)
        sign = tl.where(sign > 0, 1.0, tl.where(sign < 0, -1.0, 0.0))
        max_input, max_signed = (
            tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32),
            tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32),
        )
        total, square_sum = (
            tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32),
            tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32),
        )
        argmax = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.int32)
        for position in tl.static_range(POOL_SIZE * POOL_SIZE):
            index, input_mask = _locate_pixel(
                window_start, rows_left, columns_left, channel_mask, width, position, POOL_SIZE,
                CHANNEL_COUNT,
            )  # fmt: skip
            raw_input = tl.load(x + index, input_mask, 0.0).to(tl.float32)
            value = _add_bias(raw_input, bias_value, RELU_BEFORE_NORM)
            is_max = (sign * value > max_signed) | (raw_input != raw_input) | (position == 0)
            max_input, max_signed = (
                tl.where(is_max, raw_input, max_input),
                tl.where(is_max, sign * value, max_signed),
            )
            argmax = tl.where(is_max, position, argmax)
            if REDUCE:
                deviation = tl.where(input_mask, value - pivot, 0.0)
                total, square_sum = total + deviation, square_sum + deviation * deviation
        if argmax_indices is not None:
            tl.store(pooled + output_index, max_input, output_mask)
            tl.store(argmax_indices + output_index, argmax, output_mask)
        if REDUCE:
            _add_channel_sums(moment_sums, total, channel, channel_mask)
            _add_channel_sums(moment_sums + CHANNEL_COUNT, square_sum, channel, channel_mask)
    if WRITE:
        value = _add_bias(max_input, bias_value, RELU_BEFORE_NORM)
        if scale is not None:
            mean = tl.load(running_mean + channel, channel_mask, 0.0)
            variance = tl.load(running_variance + channel, channel_mask, 1.0)
            if moment_sums is not None:
                pixel_count = tl.cast(batch_size * height * width, tl.float32)
                old_mean, old_variance = mean, variance
                mean_deviation = tl.load(moment_sums + channel, channel_mask, 0.0) / pixel_count
                variance = (
                    tl.load(moment_sums + CHANNEL_COUNT + channel, channel_mask, 0.0) / pixel_count
                    - mean_deviation * mean_deviation
                )
                mean, variance = pivot + mean_deviation, tl.where(variance < 0, 0.0, variance)
                if tl.program_id(0) == 0:
                    unbiased_variance = variance * (pixel_count / (pixel_count - 1))
                    new_mean = old_mean + momentum * (mean - old_mean)
                    new_variance = old_variance + momentum * (unbiased_variance - old_variance)
                    tl.debug_barrier()  # all threads must read the old values before the stores
                    tl.store(running_mean + channel, new_mean, channel_mask)
                    tl.store(running_variance + channel, new_variance, channel_mask)
                    tl.store(batch_stats + channel, mean, channel_mask)
                    tl.store(
                        batch_stats + CHANNEL_COUNT + channel,
                        tl.rsqrt(variance + eps),
                        channel_mask,
                    )
                    if tl.program_id(1) == 0:
                        tl.atomic_add(batch_counter, 1, sem="relaxed")
            value = (value - mean) * tl.rsqrt(variance + eps)
            value = (
                value * _load_optional(scale, channel, channel_mask, 1.0)
                + _load_optional(shift, channel, channel_mask, 0.0)
            )  # fmt: skip
        if RELU:  # NaN must propagate, so that divergence is detected
            value = tl.where(value < 0, 0.0, tl.where(value > RELU_MAX, RELU_MAX, value))
        tl.store(
            y + output_index,
            _apply_dropout(value, seed, seed_offset, output_index, dropout_rate),
            output_mask,
        )


@triton.jit(do_not_specialize=_UNSPECIALIZED_ARGS)
def epilogue_backward(
    grad_output: tl.tensor, grad_input: tl.tensor, x: tl.tensor, pooled: tl.tensor,
    argmax_indices: tl.tensor, bias: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    moment_sums: tl.tensor, batch_stats: tl.tensor, grad_bias: tl.tensor, grad_scale: tl.tensor,
    grad_shift: tl.tensor, seed: tl.tensor, seed_offset: int, batch_size: int, height: int,
    width: int, dropout_rate: float, REDUCE: tl.constexpr, WRITE: tl.constexpr,
    RELU_BEFORE_NORM: tl.constexpr, RELU: tl.constexpr, RELU_MAX: tl.constexpr,
    POOL_SIZE: tl.constexpr, CHANNEL_COUNT: tl.constexpr, BLOCK_WINDOWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_input`, add to the parameter gradients, and zero `moment_sums` for reuse."""
    channel, channel_mask, window_start, rows_left, columns_left, output_index, output_mask = (
        _locate_block(
            batch_size, height, width, POOL_SIZE, CHANNEL_COUNT, BLOCK_WINDOWS, BLOCK_CHANNELS
        )
    )
    bias_value = _load_optional(bias, channel, channel_mask, 0.0)
    value = _add_bias(
        tl.load(pooled + output_index, output_mask, 0.0), bias_value, RELU_BEFORE_NORM
    )
    if scale is not None:
        mean = tl.load(batch_stats + channel, channel_mask, 0.0)
        inverse_std = tl.load(batch_stats + CHANNEL_COUNT + channel, channel_mask, 0.0)
        normalized, scale_value = (
            (value - mean) * inverse_std,
            _load_optional(scale, channel, channel_mask, 1.0),
        )
        value = normalized * scale_value + _load_optional(shift, channel, channel_mask, 0.0)
    grad_masked = _apply_dropout(
        tl.load(grad_output + output_index, output_mask, 0.0).to(tl.float32),
        seed, seed_offset, output_index, dropout_rate,
    )  # fmt: skip
    if RELU:
        grad_masked = tl.where((value > 0) & (value < RELU_MAX), grad_masked, 0.0)
    if REDUCE:
        _add_channel_sums(grad_shift, grad_masked, channel, channel_mask)
        _add_channel_sums(grad_scale, grad_masked * normalized, channel, channel_mask)
        if tl.program_id(0) == 0:
            tl.store(moment_sums + channel, 0.0, channel_mask)
            tl.store(moment_sums + CHANNEL_COUNT + channel, 0.0, channel_mask)
    if WRITE:
        argmax = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.int8)
        if argmax_indices is not None:
            argmax = tl.load(argmax_indices + output_index, output_mask, 0)
        if scale is not None:
            pixel_count = tl.cast(batch_size * height * width, tl.float32)
            grad_mean = tl.load(grad_shift + channel, channel_mask, 0.0) / pixel_count
            slope = tl.load(grad_scale + channel, channel_mask, 0.0) / pixel_count * inverse_std
        total = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32)
        for position in tl.static_range(POOL_SIZE * POOL_SIZE):
            index, input_mask = _locate_pixel(
                window_start, rows_left, columns_left, channel_mask, width, position, POOL_SIZE,
                CHANNEL_COUNT,
            )  # fmt: skip
            gradient = tl.where(argmax == position, grad_masked, 0.0)
            if scale is not None:
                value = _add_bias(tl.load(x + index, input_mask, 0.0), bias_value, RELU_BEFORE_NORM)
                gradient = (
                    (gradient - grad_mean - (value - mean) * slope) * (scale_value * inverse_std)
                )  # fmt: skip
                if RELU_BEFORE_NORM:
                    gradient = tl.where(value > 0, gradient, 0.0)
            tl.store(grad_input + index, gradient, input_mask)
            total += tl.where(input_mask, gradient, 0.0)
        # A bias directly before batch norm has zero gradient.
        if bias is not None and (scale is None or RELU_BEFORE_NORM):
            _add_channel_sums(grad_bias, total, channel, channel_mask)


@triton.jit
def _locate_block(
    batch_size: int, height: int, width: int, POOL_SIZE: tl.constexpr, CHANNEL_COUNT: tl.constexpr,
    BLOCK_WINDOWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return this program's channel indices and their mask. Then, for each window: its first input
    index, the rows and columns from there to the image's edge, its output index and output mask."""
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask = channel < CHANNEL_COUNT
    window = tl.program_id(0) * BLOCK_WINDOWS + tl.arange(0, BLOCK_WINDOWS)[:, None]
    row_count, column_count = tl.cdiv(height, POOL_SIZE), tl.cdiv(width, POOL_SIZE)
    batch_row = window // column_count
    image, row, column = batch_row // row_count, batch_row % row_count, window % column_count
    window_start = (image * height + row * POOL_SIZE) * width + column * POOL_SIZE
    rows_left, columns_left = (
        tl.where(image < batch_size, height - row * POOL_SIZE, 0),
        width - column * POOL_SIZE,
    )
    output_index = (image * (height // POOL_SIZE) + row) * (width // POOL_SIZE) + column
    window_start, output_index = (
        window_start.to(tl.int64) * CHANNEL_COUNT + channel,
        output_index.to(tl.int64) * CHANNEL_COUNT + channel,
    )
    return (
        channel, channel_mask, window_start, rows_left, columns_left, output_index,
        (rows_left >= POOL_SIZE) & (columns_left >= POOL_SIZE) & channel_mask,
    )  # fmt: skip


@triton.jit
def _locate_pixel(
    window_start: tl.tensor, rows_left: tl.tensor, columns_left: tl.tensor,
    channel_mask: tl.tensor, width: int, POSITION: tl.constexpr, POOL_SIZE: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return the input index and mask of the pixel at row-major POSITION in each window."""
    index = window_start + (POSITION // POOL_SIZE * width + POSITION % POOL_SIZE) * CHANNEL_COUNT
    return (
        index,
        (rows_left > POSITION // POOL_SIZE) & (columns_left > POSITION % POOL_SIZE) & channel_mask,
    )


@triton.jit
def _load_optional(
    pointer: tl.tensor, channel: tl.tensor, channel_mask: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    values = tl.full(channel.shape, DEFAULT, tl.float32)
    if pointer is not None:
        values = tl.load(pointer + channel, channel_mask, 0.0)
    return values


@triton.jit
def _add_bias(
    raw_input: tl.tensor, bias_value: tl.tensor, RELU_BEFORE_NORM: tl.constexpr
) -> tl.tensor:
    value = raw_input.to(tl.float32) + bias_value
    if RELU_BEFORE_NORM:
        value = tl.where(value < 0, 0.0, value)
    return value


@triton.jit
def _apply_dropout(
    value: tl.tensor, seed: tl.tensor, seed_offset: int, index: tl.tensor, rate: float
) -> tl.tensor:
    if seed is not None:
        value *= tl.where(tl.rand(tl.load(seed) + seed_offset, index) >= rate, 1 / (1 - rate), 0.0)
    return value


@triton.jit
def _add_channel_sums(
    pointer: tl.tensor, values: tl.tensor, channel: tl.tensor, channel_mask: tl.tensor
) -> None:
    tl.atomic_add(pointer + channel, tl.sum(values, 0), channel_mask, sem="relaxed")
