"""Winograd's F(4×4, 3×3) (Lavin and Gray, 2016): a convolution as 36 matmuls.

A 6×6 input tile d and a 3×3 filter g give a 4×4 output tile with 36 multiplications instead of 144:
Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. These kernels apply B and A, and their adjoints for the backward pass.
`planes` holds the transformed tiles, 36 × tiles × channels. The caller runs the matmuls in ATen.
"""

from typing import Any

import numpy as np
from numba import prange

from scnnbench.trainer.engines.cpu.kernels.vectors import (
    Lanes,
    Vector,
    jit_inline,
    jit_kernel,
    load,
    splat,
    store,
)

Array = np.ndarray
Vectors = tuple[Vector, ...]

G_MATRIX = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


@jit_inline
def _apply_b_transposed(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Vectors:
    even12, odd12, even34, odd34 = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, d3 - d1
    return (
        4 * d0 - 5 * d2 + d4,
        even12 + odd12,
        even12 - odd12,
        even34 + 2 * odd34,
        even34 - 2 * odd34,
        4 * d1 - 5 * d3 + d5,
    )


@jit_inline
def _apply_b(v0: Any, v1: Any, v2: Any, v3: Any, v4: Any, v5: Any) -> Vectors:
    sum12, diff12, sum34, diff34 = v1 + v2, v1 - v2, v3 + v4, v3 - v4
    return (
        4 * v0,
        4 * (v5 - diff12) - 2 * diff34,
        -5 * v0 - 4 * sum12 - sum34,
        diff12 + 2 * diff34 - 5 * v5,
        v0 + sum12 + sum34,
        v5,
    )


@jit_inline
def _apply_a_transposed(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Vectors:
    sum12, diff12, sum34, diff34 = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + sum12 + sum34, diff12 + 2 * diff34, sum12 + 4 * sum34, diff12 + 8 * diff34 + m5


@jit_inline
def _apply_a(y0: Any, y1: Any, y2: Any, y3: Any) -> Vectors:
    even12, odd12, even34, odd34 = y0 + y2, y1 + y3, y0 + 4 * y2, 2 * y1 + 8 * y3
    return y0, even12 + odd12, even12 - odd12, even34 + odd34, even34 - odd34, y3


@jit_inline
def _load_strided4(array: Array, index: int, stride: int, lanes: Lanes) -> Vectors:
    v0, v1 = load(array, index, lanes), load(array, index + stride, lanes)
    return v0, v1, load(array, index + 2 * stride, lanes), load(array, index + 3 * stride, lanes)


@jit_inline
def _load_strided6(array: Array, index: int, stride: int, lanes: Lanes) -> Vectors:
    v0, v1, v2, v3 = _load_strided4(array, index, stride, lanes)
    v4, v5 = load(array, index + 4 * stride, lanes), load(array, index + 5 * stride, lanes)
    return v0, v1, v2, v3, v4, v5


@jit_inline
def _store_strided(array: Array, index: int, stride: int, vectors: Vectors) -> None:
    for k in range(len(vectors)):
        store(array, index + k * stride, vectors[k])


@jit_inline
def _is_in_bounds(image: Array, y: int, x: int) -> bool:
    return (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])


@jit_inline
def _load_pixel(image: Array, y: int, x: int, channel: int, lanes: Lanes) -> Vector:
    """Return zeros if (y, x) is out of bounds."""
    if _is_in_bounds(image, y, x):
        return load(image, (y * image.shape[1] + x) * image.shape[2] + channel, lanes)
    return splat(0, lanes)


@jit_inline
def _load_pixels4(image: Array, y: int, x: int, channel: int, lanes: Lanes) -> Vectors:
    return (
        _load_pixel(image, y, x, channel, lanes),
        _load_pixel(image, y, x + 1, channel, lanes),
        _load_pixel(image, y, x + 2, channel, lanes),
        _load_pixel(image, y, x + 3, channel, lanes),
    )


@jit_inline
def _store_pixel(image: Array, y: int, x: int, channel: int, value: Vector) -> None:
    """Do nothing if (y, x) is out of bounds."""
    if _is_in_bounds(image, y, x):
        store(image, (y * image.shape[1] + x) * image.shape[2] + channel, value)


@jit_kernel
def transform_input(
    x: Array, pad_top: int, pad_left: int, tile_rows: int, tile_columns: int, planes: Array,
    lanes: Lanes,
) -> None:  # fmt: skip
    """Write Bᵀ d B for each 6×6 tile d of `x` to `planes`."""
    channel_count, plane_stride, lane_count = x.shape[3], planes.strides[0] // 4, len(lanes)
    for n in prange(len(x)):
        image, scratch = x[n], np.empty(36 * lane_count, np.float32)
        for tile in range(tile_rows * tile_columns):
            top, left = tile // tile_columns * 4 - pad_top, tile % tile_columns * 4 - pad_left
            for channel in range(0, channel_count, lane_count):
                for i in range(6):
                    d0, d1, d2, d3 = _load_pixels4(image, top + i, left, channel, lanes)
                    d4 = _load_pixel(image, top + i, left + 4, channel, lanes)
                    d5 = _load_pixel(image, top + i, left + 5, channel, lanes)
                    row = _apply_b_transposed(d0, d1, d2, d3, d4, d5)
                    _store_strided(scratch, i * lane_count, 6 * lane_count, row)
                index = (n * tile_rows * tile_columns + tile) * (planes.strides[1] // 4) + channel
                for j in range(6):
                    column = _apply_b_transposed(
                        *_load_strided6(scratch, 6 * j * lane_count, lane_count, lanes)
                    )
                    _store_strided(planes, index + j * plane_stride, 6 * plane_stride, column)


@jit_kernel
def transform_input_backward(
    planes: Array, pad_top: int, pad_left: int, tile_rows: int, tile_columns: int,
    grad_input: Array, lanes: Lanes,
) -> None:  # fmt: skip
    """Apply the adjoint of `transform_input`: from the gradient in `planes` to `grad_input`."""
    channel_count, plane_stride = grad_input.shape[3], planes.strides[0] // 4
    lane_count = len(lanes)
    for n in prange(len(grad_input)):
        image, scratch = grad_input[n], np.empty(36 * lane_count, np.float32)
        for index in range(0, image.size, lane_count):  # overlapping tiles accumulate from zero
            store(image, index, splat(0, lanes))
        for tile in range(tile_rows * tile_columns):
            top, left = tile // tile_columns * 4 - pad_top, tile % tile_columns * 4 - pad_left
            for channel in range(0, channel_count, lane_count):
                index = (n * tile_rows * tile_columns + tile) * (planes.strides[1] // 4) + channel
                for j in range(6):
                    column = _apply_b(
                        *_load_strided6(planes, index + j * plane_stride, 6 * plane_stride, lanes)
                    )
                    _store_strided(scratch, j * lane_count, 6 * lane_count, column)
                for i in range(6):
                    row = _apply_b(*_load_strided6(scratch, 6 * i * lane_count, lane_count, lanes))
                    for j in range(6):
                        accumulated = _load_pixel(image, top + i, left + j, channel, lanes)
                        _store_pixel(image, top + i, left + j, channel, accumulated + row[j])


@jit_kernel
def transform_output(
    planes: Array, tile_rows: int, tile_columns: int, y: Array, lanes: Lanes
) -> None:
    """Write Aᵀ m A for each 6×6 tile m of `planes` to `y`."""
    channel_count, plane_stride, lane_count = y.shape[3], planes.strides[0] // 4, len(lanes)
    for n in prange(len(y)):
        image, scratch = y[n], np.empty(24 * lane_count, np.float32)
        for tile in range(tile_rows * tile_columns):
            top, left = tile // tile_columns * 4, tile % tile_columns * 4
            for channel in range(0, channel_count, lane_count):
                index = (n * tile_rows * tile_columns + tile) * (planes.strides[1] // 4) + channel
                for j in range(6):
                    column = _apply_a_transposed(
                        *_load_strided6(planes, index + j * plane_stride, 6 * plane_stride, lanes)
                    )
                    _store_strided(scratch, j * lane_count, 6 * lane_count, column)
                for i in range(4):
                    row = _apply_a_transposed(
                        *_load_strided6(scratch, 6 * i * lane_count, lane_count, lanes)
                    )
                    for j in range(4):
                        _store_pixel(image, top + i, left + j, channel, row[j])


@jit_kernel
def transform_output_backward(
    grad_output: Array, tile_rows: int, tile_columns: int, planes: Array, lanes: Lanes
) -> None:
    """Apply the adjoint of `transform_output`: from `grad_output` to the gradient in `planes`."""
    channel_count, plane_stride = grad_output.shape[3], planes.strides[0] // 4
    lane_count = len(lanes)
    for n in prange(len(grad_output)):
        image, scratch = grad_output[n], np.empty(24 * lane_count, np.float32)
        for tile in range(tile_rows * tile_columns):
            top, left = tile // tile_columns * 4, tile % tile_columns * 4
            for channel in range(0, channel_count, lane_count):
                for i in range(4):
                    row = _apply_a(*_load_pixels4(image, top + i, left, channel, lanes))
                    _store_strided(scratch, i * lane_count, 4 * lane_count, row)
                index = (n * tile_rows * tile_columns + tile) * (planes.strides[1] // 4) + channel
                for j in range(6):
                    column = _apply_a(
                        *_load_strided4(scratch, 4 * j * lane_count, lane_count, lanes)
                    )
                    _store_strided(planes, index + j * plane_stride, 6 * plane_stride, column)
