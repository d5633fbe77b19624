"""Matmuls and convolutions with one operand made sparse by ReLU, max-pooling or dropout.

Each kernel converts the sparse operand to CSR: row pointers, column offsets and nonzero values.
A column offset is the flat index of the dense operand's vector that the value multiplies.
Indices are cast to uint64 so that numba omits its negative-index check.
"""

import numpy as np
from numba import prange, uint64

from scnnbench.trainer.engines.cpu.kernels.update import (
    UPDATE_LANES,
    Hyperparameters,
    update_vector,
)
from scnnbench.trainer.engines.cpu.kernels.vectors import (
    Lanes,
    Vector,
    clamp_vector_start,
    jit_inline,
    jit_kernel,
    load,
    prefetch,
    splat,
    store,
)

Array = np.ndarray
CsrMatrix = tuple[Array, Array, Array]  # row pointers, column offsets, values

UNIT_LANES = (0,) * 64
_TILE_INPUT_COUNT = 96  # a weight tile of 96 inputs × 64 units fits in L1
_BLOCK_PIXEL_COUNT = 256  # these pixels' windows stay in cache across all filters


@jit_kernel
def dense_forward(x: Array, weight: Array, y: Array) -> None:
    """Compute y = x weightᵀ for a sparse `x`."""
    (batch_size, input_count), unit_count, lane_count = x.shape, len(weight), len(UNIT_LANES)
    tile_count = -(-input_count // _TILE_INPUT_COUNT)
    row_pointers, offsets, values = _allocate_csr(tile_count * batch_size, _TILE_INPUT_COUNT)
    column_offsets = np.arange(0, _TILE_INPUT_COUNT * lane_count, lane_count)
    for tile in range(tile_count):
        x_tile = x[:, tile * _TILE_INPUT_COUNT : (tile + 1) * _TILE_INPUT_COUNT]
        for n in range(batch_size):
            _append_csr_row(
                x_tile, n, column_offsets, (row_pointers, offsets, values), tile * batch_size + n
            )
    for panel in prange(-(-unit_count // lane_count)):
        first_unit = clamp_vector_start(panel * lane_count, unit_count, UNIT_LANES)
        _multiply_panel((row_pointers, offsets, values), weight, first_unit, y)


@jit_inline
def _multiply_panel(csr: CsrMatrix, weight: Array, first_unit: int, y: Array) -> None:
    """Compute the `len(UNIT_LANES)` columns of `y` that start at `first_unit`."""
    (batch_size, unit_count), input_count, lane_count = y.shape, weight.shape[1], len(UNIT_LANES)
    row_pointers, offsets, values = csr
    transposed, accumulators = (
        _allocate_aligned(_TILE_INPUT_COUNT * lane_count),
        _allocate_aligned(batch_size * lane_count),
    )
    for tile, first_input in enumerate(range(0, input_count, _TILE_INPUT_COUNT)):
        for lane in range(lane_count):
            weight_row = weight[first_unit + lane, first_input : first_input + _TILE_INPUT_COUNT]
            for k in range(len(weight_row)):
                transposed[uint64(k * lane_count + lane)] = weight_row[uint64(k)]
        for n in range(batch_size):
            # Prefetch the next tile's weight rows, spread evenly over the batch.
            for k in range(n * lane_count // batch_size, (n + 1) * lane_count // batch_size):
                for distance in range(_TILE_INPUT_COUNT, 2 * _TILE_INPUT_COUNT + 1, 16):
                    prefetch(weight, (first_unit + k) * input_count + first_input + distance)
            total, csr_row = load(accumulators, n * lane_count, UNIT_LANES), tile * batch_size + n
            for k in range(row_pointers[csr_row], row_pointers[csr_row + 1]):
                total = total + values[uint64(k)] * load(transposed, offsets[uint64(k)], UNIT_LANES)
            store(accumulators, n * lane_count, total)
    for n in range(batch_size):
        store(y, n * unit_count + first_unit, load(accumulators, n * lane_count, UNIT_LANES))


@jit_kernel
def dense_backward(
    grad_output: Array, x: Array, grad_input: Array, state: Array, bf16_weights: Array,
    weight_offset: int, hyperparameters: Hyperparameters,
) -> None:  # fmt: skip
    """Compute `grad_input` and update a dense layer's weights, in one pass over the weights.

    The weights start at column `weight_offset` of `state`. Their gradient is never stored.
    """
    (batch_size, input_count), unit_count = x.shape, grad_output.shape[1]
    lane_count = len(UPDATE_LANES)
    row_pointers, offsets, values = _allocate_csr(unit_count, batch_size)
    column_offsets, grad_by_unit = np.arange(0, batch_size * lane_count, lane_count), grad_output.T
    for unit in range(unit_count):
        _append_csr_row(grad_by_unit, unit, column_offsets, (row_pointers, offsets, values), unit)
    for panel in prange(input_count // lane_count):
        column = panel * lane_count
        x_panel, grad_panel = (  # both fit in L1
            _allocate_aligned(batch_size * lane_count),
            _allocate_aligned(batch_size * lane_count),
        )
        for n in range(batch_size):
            store(x_panel, n * lane_count, load(x, n * input_count + column, UPDATE_LANES))
        for unit in range(unit_count):
            index = weight_offset + unit * input_count + column
            for row in range(len(state)):  # the stride is too long for the hardware prefetcher
                prefetch(state, row * state.shape[1] + index + 16 * input_count)
                prefetch(state, row * state.shape[1] + index + 16 * input_count + lane_count // 2)
            weight = load(state, index, UPDATE_LANES)
            grad_weight = _backpropagate_row(
                (row_pointers, offsets, values), unit, x_panel, grad_panel, 0, weight, UPDATE_LANES
            )
            update_vector(state, bf16_weights, index, grad_weight, hyperparameters)
        for n in range(batch_size):
            store(
                grad_input, n * input_count + column, load(grad_panel, n * lane_count, UPDATE_LANES)
            )


@jit_kernel
def conv_backward(
    grad_output: Array, scales: Array, x: Array, window_offsets: Array, vector_offsets: Array,
    weight: Array, grad_input: Array, partial_sums: Array, lanes: Lanes,
) -> None:  # fmt: skip
    """Compute the input and weight gradients of a convolution.

    The output gradient is `grad_output[image, pixel, filter]` × `scales[image, filter]`. `x` and
    `window_offsets` are as in direct_conv. Each filter is split into vectors, and `vector_offsets`
    holds the offset of each vector's inputs within a window. Each thread adds its weight gradient
    to its own row of `partial_sums`.
    """
    for thread in prange(len(partial_sums)):
        csr = _allocate_csr(grad_output.shape[2], min(len(window_offsets), _BLOCK_PIXEL_COUNT))
        for n in range(
            thread * len(x) // len(partial_sums), (thread + 1) * len(x) // len(partial_sums)
        ):
            grad_input[n] = 0
            for first_pixel in range(0, len(window_offsets), _BLOCK_PIXEL_COUNT):
                grad_by_filter = grad_output[n, first_pixel : first_pixel + _BLOCK_PIXEL_COUNT].T
                _backpropagate_block(
                    grad_by_filter, scales[n], x[n], window_offsets[first_pixel:], vector_offsets,
                    weight, grad_input[n], partial_sums[thread], csr, lanes,
                )  # fmt: skip


@jit_inline
def _backpropagate_block(
    grad_by_filter: Array, scales: Array, x: Array, window_offsets: Array, vector_offsets: Array,
    weight: Array, grad_input: Array, grad_weight: Array, csr: CsrMatrix, lanes: Lanes,
) -> None:  # fmt: skip
    active_filters = np.flatnonzero(scales)
    for csr_row in range(len(active_filters)):
        _append_csr_row(grad_by_filter, active_filters[csr_row], window_offsets, csr, csr_row)
    for vector_index in range(len(vector_offsets)):
        for csr_row in range(len(active_filters)):
            index, scale = (
                (active_filters[csr_row] * len(vector_offsets) + vector_index) * len(lanes),
                scales[active_filters[csr_row]],
            )
            scaled_weight = scale * load(weight, index, lanes)
            total = _backpropagate_row(
                csr, csr_row, x, grad_input, vector_offsets[vector_index], scaled_weight, lanes
            )
            store(grad_weight, index, load(grad_weight, index, lanes) + scale * total)


@jit_inline
def _backpropagate_row(
    csr: CsrMatrix, csr_row: int, x: Array, grad_input: Array, base_offset: int, weight: Vector,
    lanes: Lanes,
) -> Vector:  # fmt: skip
    """Add one CSR row's contribution to `grad_input`, and return the gradient of `weight`."""
    row_pointers, offsets, values = csr
    grad_weight = splat(0, lanes)
    for k in range(row_pointers[csr_row], row_pointers[csr_row + 1]):
        value, index = values[uint64(k)], offsets[uint64(k)] + base_offset
        grad_weight = grad_weight + value * load(x, index, lanes)
        store(grad_input, index, load(grad_input, index, lanes) + value * weight)
    return grad_weight


@jit_inline
def _allocate_csr(row_count: int, column_count: int) -> CsrMatrix:
    capacity = row_count * column_count + 1
    return (
        np.zeros(row_count + 1, np.int64),
        np.empty(capacity, np.int32),
        np.empty(capacity, np.float32),
    )


@jit_inline
def _append_csr_row(
    matrix: Array, row: int, column_offsets: Array, csr: CsrMatrix, csr_row: int
) -> None:
    """Write the nonzero values of `matrix[row]` to row `csr_row` of `csr`."""
    row_pointers, offsets, values = csr
    nonzero_count = row_pointers[csr_row]
    for k in range(matrix.shape[1]):  # branchless: the zero pattern is unpredictable
        value = matrix[uint64(row), uint64(k)]
        offsets[uint64(nonzero_count)], values[uint64(nonzero_count)] = (
            column_offsets[uint64(k)],
            value,
        )
        nonzero_count += value != 0
    row_pointers[csr_row + 1] = nonzero_count


@jit_inline
def _allocate_aligned(size: int) -> Array:
    """Return at least `size` zeros, aligned to a 64-byte cache line."""
    buffer = np.zeros(size + 16, np.float32)
    return buffer[-np.int64(buffer.ctypes.data) % 64 // 4 :]
