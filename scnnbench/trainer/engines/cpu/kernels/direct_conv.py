"""Direct convolution for few input channels, where ATen's kernels are several times slower.

`x` is already padded, and flattened per image. `window_offsets` holds the start of each output
pixel's window in an image, and `tap_offsets` the offset of each filter tap within a window.
"""

import numpy as np
from numba import prange

from scnnbench.trainer.engines.cpu.kernels.vectors import (
    Lanes,
    clamp_vector_start,
    jit_kernel,
    load,
    splat,
    store,
)

Array = np.ndarray


@jit_kernel
def conv_forward(
    x: Array, window_offsets: Array, tap_offsets: Array, weight: Array, y: Array, lanes: Lanes
) -> None:
    """Write the convolution to `y`. Blocks of 4 pixels reuse each weight load 4 times."""
    pixel_count, filter_count = len(window_offsets), y.shape[3]
    for n in prange(len(x)):
        image, output = x[n], y[n]
        for block_start in range(0, pixel_count, 4):
            pixel = min(block_start, pixel_count - 4)
            for start in range(0, filter_count, len(lanes)):
                channel = clamp_vector_start(start, filter_count, lanes)
                sum0 = sum1 = sum2 = sum3 = splat(0, lanes)
                for tap in range(len(tap_offsets)):
                    weights = load(weight, tap * filter_count + channel, lanes)
                    sum0 = sum0 + weights * image[window_offsets[pixel] + tap_offsets[tap]]
                    sum1 = sum1 + weights * image[window_offsets[pixel + 1] + tap_offsets[tap]]
                    sum2 = sum2 + weights * image[window_offsets[pixel + 2] + tap_offsets[tap]]
                    sum3 = sum3 + weights * image[window_offsets[pixel + 3] + tap_offsets[tap]]
                store(output, pixel * filter_count + channel, sum0)
                store(output, (pixel + 1) * filter_count + channel, sum1)
                store(output, (pixel + 2) * filter_count + channel, sum2)
                store(output, (pixel + 3) * filter_count + channel, sum3)


@jit_kernel
def compute_weight_gradient(
    x: Array, window_offsets: Array, tap_offsets: Array, grad_output: Array, partial_sums: Array,
    lanes: Lanes,
) -> None:  # fmt: skip
    """Write image n's weight gradient to `partial_sums[n]`, in blocks of 3 taps."""
    filter_count = grad_output.shape[3]
    for n in prange(len(x)):
        image, image_gradient, grad_weight = x[n], grad_output[n], partial_sums[n]
        for start in range(0, filter_count, len(lanes)):
            channel = clamp_vector_start(start, filter_count, lanes)
            for block_start in range(0, len(tap_offsets), 3):
                tap = min(block_start, len(tap_offsets) - 3)
                tap0, tap1, tap2 = tap_offsets[tap], tap_offsets[tap + 1], tap_offsets[tap + 2]
                sum0 = sum1 = sum2 = splat(0, lanes)
                for pixel in range(len(window_offsets)):
                    gradient = load(image_gradient, pixel * filter_count + channel, lanes)
                    sum0 = sum0 + gradient * image[window_offsets[pixel] + tap0]
                    sum1 = sum1 + gradient * image[window_offsets[pixel] + tap1]
                    sum2 = sum2 + gradient * image[window_offsets[pixel] + tap2]
                store(grad_weight, tap * filter_count + channel, sum0)
                store(grad_weight, (tap + 1) * filter_count + channel, sum1)
                store(grad_weight, (tap + 2) * filter_count + channel, sum2)
