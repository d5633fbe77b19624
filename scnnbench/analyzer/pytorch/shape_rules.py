"""Shape inference for common torch operators. Each rule returns tensors on the meta device.

torch's meta kernels are written in Python, and their first use imports sympy and dynamo. These
rules avoid that in the common cases. A rule returns None for any other case, including invalid
arguments, and the recorder then calls torch's kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ShapeRule = Callable[..., Any]


def to_meta_tensor(tensor: Tensor) -> Tensor:
    if tensor.is_meta and type(tensor) is Tensor:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _create_meta_tensor(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")


def _broadcast_shapes(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    rank = max(len(first), len(second))
    pairs = list(
        zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)), strict=True)
    )
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def _infer_unary(x: Tensor, *_: Any) -> Tensor | None:
    return _create_meta_tensor(x.shape, x) if x.is_floating_point() else None


def _infer_softmax(x: Tensor, dim: Any, dtype: Any) -> Tensor | None:
    return (
        _infer_unary(x)
        if not dtype and isinstance(dim, int) and -x.dim() <= dim < x.dim()
        else None
    )


def _infer_binary(x: Any, y: Any, *_: Any) -> Tensor | None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if isinstance(y, int | float):
        return _create_meta_tensor(x.shape, x)
    shape = (
        _broadcast_shapes(x.shape, y.shape)
        if isinstance(y, Tensor) and y.dtype == x.dtype
        else None
    )
    return None if shape is None else _create_meta_tensor(shape, x)


def _create_in_place_rule(rule: ShapeRule) -> ShapeRule:
    def infer_in_place(x: Tensor, *args: Any) -> Tensor | None:
        result = rule(x, *args)
        return x if result is not None and result.shape == x.shape else None

    return infer_in_place


def _infer_batch_norm(x: Tensor, *args: Any) -> Tensor | None:
    is_valid = x.dim() > 1 and all(
        tensor is None or tensor.shape == x.shape[1:2] for tensor in args[:4]
    )
    return _infer_unary(x) if is_valid else None


def _infer_layer_norm(x: Tensor, shape: list[int], *_: Any) -> Tensor | None:
    return _infer_unary(x) if list(x.shape[-len(shape) :]) == list(shape) else None


def _infer_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or x.dtype != weight.dtype:
        return None
    is_valid = bias is None or bias.shape == weight.shape[:1]
    return _create_meta_tensor((*x.shape[:-1], weight.shape[0]), x) if is_valid else None


def _infer_matmul(x: Tensor, y: Tensor) -> Tensor | None:
    if min(x.dim(), y.dim()) < 2 or x.shape[-1] != y.shape[-2] or x.dtype != y.dtype:
        return None
    batch = _broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return None if batch is None else _create_meta_tensor((*batch, x.shape[-2], y.shape[-1]), x)


def _infer_grouped_matmul(x: Tensor, y: Tensor, offsets: Tensor | None, *_: Any) -> Tensor | None:
    """Cover the mixture-of-experts form. The meta kernel accepts bfloat16 only."""
    if offsets is None or (x.dim(), y.dim()) != (2, 3) or x.dtype != y.dtype:
        return None
    is_valid = y.shape[:2] == (len(offsets), x.shape[1])
    return _create_meta_tensor((x.shape[0], y.shape[2]), x) if is_valid else None


def _infer_sliding_window(x: Tensor, channels: int, *settings: Any) -> Tensor | None:
    """`settings` holds the window size, stride, padding and dilation."""
    if any(not isinstance(setting, list | tuple) for setting in settings):
        return None
    rank = x.dim() - 2
    per_axis = [list(setting) * rank if len(setting) == 1 else setting for setting in settings]
    if (
        any(len(setting) != rank for setting in per_axis)
        or min(per_axis[1]) < 1
        or min(per_axis[2]) < 0
    ):
        return None
    dims = [
        (dim_size + 2 * padding - dilation * (window - 1) - 1) // stride + 1
        for dim_size, window, stride, padding, dilation in zip(x.shape[2:], *per_axis, strict=True)
    ]
    return _create_meta_tensor((x.shape[0], channels, *dims), x) if min(dims) > 0 else None


def _infer_conv(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor | None:
    stride, padding, dilation, groups = settings
    if x.dim() != weight.dim() or x.shape[1] != weight.shape[1] * groups or x.dtype != weight.dtype:
        return None
    return _infer_sliding_window(x, weight.shape[0], weight.shape[2:], stride, padding, dilation)


def _infer_max_pool2d(
    x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    if ceil_mode or x.dim() != 4:
        return None
    return _infer_sliding_window(x, x.shape[1], window, stride or window, padding, dilation)


def _infer_avg_pool2d(
    x: Tensor, window: Any, stride: Any, padding: Any, ceil_mode: bool, *_: Any
) -> Any:
    return _infer_max_pool2d(x, window, stride, padding, [1], ceil_mode)


def _infer_adaptive_pool2d(x: Tensor, size: list[int]) -> Tensor | None:
    return (
        _create_meta_tensor((*x.shape[:2], *size), x) if x.dim() == 4 and len(size) == 2 else None
    )


def _infer_attention(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """Return one tensor, like the fused kernels. The meta kernel would decompose the operator."""
    enable_gqa = options[-1]
    batch = query.shape[:-2] if enable_gqa else _broadcast_shapes(query.shape[:-2], key.shape[:-2])
    if batch is None or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError("the query, key and value shapes are incompatible")
    return _create_meta_tensor((*batch, query.shape[-2], value.shape[-1]), query)


def _infer_recurrent(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Infer the outputs directly. The meta kernel would loop over the time steps."""
    is_packed = x.dim() == 2
    states, weights = args[1:3] if is_packed else args[:2]
    states = states if isinstance(states, list | tuple) else [states]
    if x.shape[-1] != weights[0].shape[1]:
        raise ValueError(f"expected {weights[0].shape[1]} features")
    direction_count = 2 if args[-1 if is_packed else -2] else 1
    output = _create_meta_tensor((*x.shape[:-1], states[0].shape[-1] * direction_count), x)
    return output, *(_create_meta_tensor(state.shape, x) for state in states)


def _infer_cat(tensors: list[Tensor], dim: int) -> Tensor | None:
    first = tensors[0]
    if not -first.dim() <= dim < first.dim():
        return None
    dim %= first.dim()
    signatures = {
        (tensor.dtype, tensor.dim(), tensor.shape[:dim], tensor.shape[dim + 1 :])
        for tensor in tensors
    }
    if len(signatures) > 1:
        return None
    length = sum(tensor.shape[dim] for tensor in tensors)
    return _create_meta_tensor((*first.shape[:dim], length, *first.shape[dim + 1 :]), first)


def _infer_clone(x: Tensor, memory_format: Any) -> Tensor | None:
    return _create_meta_tensor(x.shape, x) if memory_format == torch.contiguous_format else None


_UNARY_OPERATORS = (
    "relu relu6 leaky_relu gelu silu mish elu sigmoid tanh hardtanh hardswish hardsigmoid"
)
_RULES_BY_NAMES: dict[str, ShapeRule] = {
    _UNARY_OPERATORS: _infer_unary,
    "add sub mul div": _infer_binary,
    "softmax log_softmax _softmax": _infer_softmax,
    "batch_norm": _infer_batch_norm,
    "layer_norm": _infer_layer_norm,
    "linear": _infer_linear,
    "matmul": _infer_matmul,
    "_grouped_mm": _infer_grouped_matmul,
    "conv1d conv2d conv3d": _infer_conv,
    "max_pool2d": _infer_max_pool2d,
    "avg_pool2d": _infer_avg_pool2d,
    "adaptive_avg_pool2d": _infer_adaptive_pool2d,
    "scaled_dot_product_attention": _infer_attention,
    "lstm gru rnn_tanh rnn_relu": _infer_recurrent,
    "cat": _infer_cat,
    "clone": _infer_clone,
}
SHAPE_RULES = {
    f"aten::{name}": rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()
}
SHAPE_RULES |= {
    f"{name}_": _create_in_place_rule(rule)
    for name, rule in SHAPE_RULES.items()
    if rule in (_infer_unary, _infer_binary)
}
