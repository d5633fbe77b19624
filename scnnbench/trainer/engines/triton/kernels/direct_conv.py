"""Direct convolution for few input channels, as an implicit GEMM: (pixels × taps)(taps × filters).

`SHAPE` is (input height, input width, input channels, output height, output width).
`WINDOW` is the kernel size, stride, dilation and padding, each as vertical then horizontal.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pixel_count"], do_not_specialize_on_alignment=["x"])
def conv_forward(
    x: tl.tensor, weights: tl.tensor, y: tl.tensor, pixel_count: int, SHAPE: tl.constexpr,
    WINDOW: tl.constexpr, FILTER_COUNT: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK_FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a block of BLOCK_PIXELS × BLOCK_FILTERS outputs to `y`."""
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.program_id(1) * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)[None, :]
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    weight_mask = (tap < WINDOW[0] * WINDOW[1] * SHAPE[2]) & (channel < FILTER_COUNT)
    filters = tl.load(weights + tap * FILTER_COUNT + channel, weight_mask, 0.0)
    windows = _load_windows(x, pixel, tl.arange(0, BLOCK_TAPS)[None, :], pixel_count, SHAPE, WINDOW)
    output = tl.dot(windows.to(filters.dtype), filters, input_precision="ieee")
    tl.store(
        y + pixel.to(tl.int64) * FILTER_COUNT + channel,
        output,
        (pixel < pixel_count) & (channel < FILTER_COUNT),
    )


@triton.jit(do_not_specialize=["pixel_count"], do_not_specialize_on_alignment=["x"])
def add_weight_gradient(
    x: tl.tensor, grad_output: tl.tensor, grad_weight: tl.tensor, pixel_count: int,
    SHAPE: tl.constexpr, WINDOW: tl.constexpr, FILTER_COUNT: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_FILTERS: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:  # fmt: skip
    """Atomically add the gradient of BLOCKS_PER_PROGRAM blocks of pixels to `grad_weight`."""
    channel = tl.program_id(1) * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)[None, :]
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    accumulator = tl.zeros((BLOCK_TAPS, BLOCK_FILTERS), tl.float32)
    for block in range(BLOCKS_PER_PROGRAM):
        pixel = (
            (tl.program_id(0) * BLOCKS_PER_PROGRAM + block) * BLOCK_PIXELS
            + tl.arange(0, BLOCK_PIXELS)
        )  # fmt: skip
        output_mask = (pixel[:, None] < pixel_count) & (channel < FILTER_COUNT)
        gradient = tl.load(
            grad_output + pixel[:, None].to(tl.int64) * FILTER_COUNT + channel, output_mask, 0.0
        )
        windows = _load_windows(x, pixel[None, :], tap, pixel_count, SHAPE, WINDOW)
        accumulator = tl.dot(
            windows.to(gradient.dtype), gradient, accumulator, input_precision="ieee"
        )
    weight_mask = (tap < WINDOW[0] * WINDOW[1] * SHAPE[2]) & (channel < FILTER_COUNT)
    tl.atomic_add(
        grad_weight + tap * FILTER_COUNT + channel, accumulator, weight_mask, sem="relaxed"
    )


@triton.jit
def _load_windows(
    x: tl.tensor, pixel: tl.tensor, tap: tl.tensor, pixel_count: int, SHAPE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the im2col block for output pixels `pixel` and taps `tap`. Padding reads as zero."""
    image, position = pixel // (SHAPE[3] * SHAPE[4]), tap // SHAPE[2]
    row = pixel // SHAPE[4] % SHAPE[3] * WINDOW[2] + (position // WINDOW[1] * WINDOW[4] - WINDOW[6])
    column = pixel % SHAPE[4] * WINDOW[3] + (position % WINDOW[1] * WINDOW[5] - WINDOW[7])
    mask = (row >= 0) & (row < SHAPE[0]) & (column >= 0) & (column < SHAPE[1])
    mask &= (pixel < pixel_count) & (position < WINDOW[0] * WINDOW[1])
    image_start = x + image.to(tl.int64) * (SHAPE[0] * SHAPE[1] * SHAPE[2])
    return tl.load(image_start + ((row * SHAPE[1] + column) * SHAPE[2] + tap % SHAPE[2]), mask, 0.0)
