"""A final dense layer with few classes, fused with cross-entropy and the backward pass of both."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["labels", "batch_size"])
def head_forward_backward(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, logits: tl.tensor, labels: tl.tensor,
    grad_logits: tl.tensor, grad_bias: tl.tensor, grad_input: tl.tensor, batch_size: int,
    smoothing: float, INPUT_COUNT: tl.constexpr, CLASS_COUNT: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Process one image per program. If `labels` is None, compute only `logits`.

    `grad_logits` is padded to BLOCK_CLASSES columns, because cuBLAS is slow on unaligned rows.
    """
    image = tl.program_id(0).to(tl.int64)
    class_index = tl.arange(0, BLOCK_CLASSES)
    class_mask = class_index < CLASS_COUNT
    accumulator = tl.zeros((BLOCK_CLASSES, BLOCK_INPUTS), tl.float32)
    for start in tl.static_range(0, INPUT_COUNT, BLOCK_INPUTS):
        column = start + tl.arange(0, BLOCK_INPUTS)
        inputs = tl.load(x + image * INPUT_COUNT + column, column < INPUT_COUNT, 0.0).to(tl.float32)
        accumulator += inputs[None, :] * _load_weights(
            weights, class_index, column, INPUT_COUNT, CLASS_COUNT
        )
    scores = tl.sum(accumulator, 1)
    if bias is not None:
        scores += tl.load(bias + class_index, class_mask, 0.0)
    tl.store(logits + image * CLASS_COUNT + class_index, scores, class_mask)
    if labels is not None:
        scores = tl.where(class_mask, scores, -float("inf"))
        exp_scores = tl.exp(scores - tl.max(scores, 0))
        target = (
            tl.where(class_index == tl.load(labels + image), 1 - smoothing, 0.0)
            + smoothing / CLASS_COUNT
        )
        gradient = (
            tl.where(class_mask, exp_scores / tl.sum(exp_scores, 0) - target, 0.0) / batch_size
        )
        tl.store(grad_logits + image * BLOCK_CLASSES + class_index, gradient)
        if bias is not None:
            tl.atomic_add(grad_bias + class_index, gradient, class_mask, sem="relaxed")
        for start in tl.static_range(0, INPUT_COUNT, BLOCK_INPUTS):
            column = start + tl.arange(0, BLOCK_INPUTS)
            grad_block = tl.sum(
                gradient[:, None]
                * _load_weights(weights, class_index, column, INPUT_COUNT, CLASS_COUNT),
                0,
            )
            tl.store(grad_input + image * INPUT_COUNT + column, grad_block, column < INPUT_COUNT)


@triton.jit
def _load_weights(
    weights: tl.tensor, row: tl.tensor, column: tl.tensor, INPUT_COUNT: tl.constexpr,
    CLASS_COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mask = (row < CLASS_COUNT)[:, None] & (column < INPUT_COUNT)[None, :]
    return tl.load(weights + row[:, None] * INPUT_COUNT + column[None, :], mask, 0.0).to(tl.float32)
