"""The cost rules of the torch operators that have MACs, and of the pooling operators."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from scnnbench.analyzer import formulas
from scnnbench.analyzer.trace import Cost, Shape, TensorInfo

# A rule receives the operator's positional arguments, with defaults applied and each tensor
# replaced by its TensorInfo, and the shape of the first output.
CostRule = Callable[[list[Any], Shape], Cost]


def _count_conv(
    args: list[Any], output_shape: Shape, groups_index: int = 6, transposed: bool | None = False
) -> Cost:
    """`groups_index` is an argument index. If `transposed` is None, it is read from `args`."""
    is_transposed = args[6] if transposed is None else transposed
    has_bias = args[2] is not None
    return formulas.count_conv(
        args[0],
        args[1],
        output_shape,
        bias=has_bias,
        groups=args[groups_index],
        transposed=is_transposed,
    )


def _count_backend_conv(
    args: list[Any],
    output_shape: Shape,
    weight: int = 1,
    bias: int | None = None,
    transposed: bool = False,
) -> Cost:
    """Count a backend-specific convolution. `weight` and `bias` are argument indices."""
    image, kernel = args[0], args[weight]
    groups = 1 if transposed else image.shape[1 - len(kernel.shape)] // kernel.shape[1]
    has_bias = bias is not None and args[bias] is not None
    return formulas.count_conv(
        image, kernel, output_shape, bias=has_bias, groups=groups, transposed=transposed
    )


def _count_mkldnn_conv(args: list[Any], output_shape: Shape) -> Cost:
    """The binary overloads have a second activation before the weight."""
    weight = 1 if isinstance(args[3], list) else 2
    return _count_backend_conv(args, output_shape, weight, bias=weight + 1)


def _count_conv_tbc(args: list[Any], output_shape: Shape) -> Cost:
    image, weight = args[:2]
    time, batch, channels = image.shape
    image = image._replace(shape=(batch, channels, time))
    weight = weight._replace(shape=weight.shape[::-1])
    return formulas.count_conv(image, weight, (batch, output_shape[2], output_shape[0]), bias=True)


def _count_packed_conv(args: list[Any], output_shape: Shape) -> Cost:
    packed: Any = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    weight, bias = packed.unpack()
    shape = tuple(weight.shape)
    if len(shape) > len(output_shape):  # a 1-D convolution is packed as a 2-D one
        shape = (*shape[:2], *shape[3:])
    options = {"groups": packed.groups(), "transposed": packed.transpose()}
    return formulas.count_conv(
        args[0], TensorInfo(shape, 1), output_shape, bias=bias is not None, **options
    )


def _count_matmul(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_matmul(args[0], args[1], output_shape)


def _count_linear(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_matmul(args[0], args[1], output_shape, bias=args[2] is not None)


def _count_packed_linear(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_matmul(args[0], TensorInfo(()), output_shape, bias=True)


def _count_addmm(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_matmul(args[1], args[2], output_shape, bias=True)


def _count_addbmm(args: list[Any], output_shape: Shape) -> Cost:
    inner_dim = args[1].shape[0] * args[1].shape[2]
    return formulas.count_matmul(args[1], args[2], output_shape, bias=True, inner_dim=inner_dim)


def _count_vecdot(args: list[Any], output_shape: Shape) -> Cost:
    inner_dim = torch.broadcast_shapes(args[0].shape, args[1].shape)[args[2]]
    return formulas.count_matmul(args[0], args[1], output_shape, inner_dim=inner_dim)


def _count_tensordot(args: list[Any], output_shape: Shape) -> Cost:
    """A contracted dimension of size 1 broadcasts: the other operand is summed over it first."""
    left, right, left_axes, right_axes = args[:4]
    pairs = zip(left_axes, right_axes, strict=True)
    inner_dim = prod(min(left.shape[first], right.shape[second]) for first, second in pairs)
    return formulas.count_matmul(left, right, output_shape, inner_dim=inner_dim)


def _count_inner(args: list[Any], output_shape: Shape) -> Cost:
    if args[0].shape and args[1].shape:
        return _count_matmul(args, output_shape)
    return formulas.count_elementwise("elementwise", args[:2])  # a multiplication by a scalar


def _count_outer(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_matmul(args[0], args[1], output_shape, inner_dim=1)


def _count_distances(args: list[Any], output_shape: Shape) -> Cost:
    """The Euclidean distance has one MAC per pair of rows and feature. Other norms have none."""
    if args[2] == 2:
        return _count_matmul(args, output_shape)
    return Cost("reduce", other_ops=prod(output_shape) * args[0].shape[-1])


def _count_grouped_matmul(args: list[Any], output_shape: Shape, offsets: int) -> Cost:
    """Count a grouped matmul.

    The groups partition the rows (2-D × 3-D), the columns (3-D × 2-D) or the contracted dimension
    (2-D × 2-D). `args[offsets]` is the end of the last group, or None if the groups cover that
    dimension.
    """
    left, right, end = args[0], args[1], args[offsets]
    (rows, inner_dim), columns = left.shape[-2:], right.shape[-1]
    match len(left.shape), len(right.shape):
        case 3, 3:
            rows *= left.shape[0]
        case 2, 3 if end is not None:
            rows = min(rows, end)
        case 3, 2 if end is not None:
            columns = min(columns, end)
        case 2, 2 if end is not None:
            inner_dim = min(inner_dim, end)
    return formulas.count_matmul(left, right, (rows, columns), inner_dim=inner_dim)


def _count_einsum(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_einsum(args[0], args[1])


def _count_bilinear(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_bilinear(
        args[0], args[1], args[2], output_shape, bias=args[3] is not None
    )


def _count_trilinear(args: list[Any], output_shape: Shape) -> Cost:
    if args[3:7] != [[1, 3], [0], [1, 2], [2, 3]]:  # not the form that bilinear uses
        return formulas.UNCOUNTED
    return formulas.count_bilinear(args[0], args[2], args[1], output_shape, bias=False)


def _count_attention(args: list[Any], output_shape: Shape) -> Cost:
    query, key, value = args[:3]
    return formulas.count_attention(query, key, value, output_shape, key_count=key.shape[-2])


def _count_multi_head_attention(
    query: TensorInfo, key: TensorInfo, head_count: int, projections: TensorInfo
) -> Cost:
    """Count the query, key, value and output projections, and the attention."""
    *batch, query_count, width = query.shape
    weight = projections._replace(shape=(width, width))
    per_head = query._replace(
        shape=(*batch, head_count, query_count, width // head_count),
        requires_grad=projections.requires_grad,
    )
    costs = [
        formulas.count_matmul(operand, weight, operand.shape, bias=True)
        for operand in (query, key, key, query)
    ]
    costs.append(
        formulas.count_attention(
            per_head, per_head, per_head, per_head.shape, key_count=key.shape[-2]
        )
    )
    return formulas.sum_costs("attention", costs)


def _count_encoder_layer(args: list[Any], output_shape: Shape) -> Cost:
    tokens, up_weight, down_weight = args[0], args[14], args[16]
    hidden = tokens._replace(shape=(*output_shape[:-1], up_weight.shape[0]))
    costs = [
        _count_multi_head_attention(tokens, tokens, args[2], args[3]),
        formulas.count_matmul(tokens, up_weight, hidden.shape, bias=True),
        formulas.count_matmul(hidden, down_weight, output_shape, bias=True),
    ]
    return formulas.sum_costs("attention", costs)


def _count_recurrent(args: list[Any], output_shape: Shape, packed_gate_count: int = 0) -> Cost:
    sequence = args[0]
    is_packed_sequence = len(sequence.shape) == 2
    state, weights, _, layer_count = args[2:6] if is_packed_sequence else args[1:5]
    state = state[0] if isinstance(state, list) else state
    direction_count, batch, hidden_size = (
        state.shape[0] // layer_count,
        state.shape[1],
        state.shape[2],
    )
    if packed_gate_count:
        widths = [sequence.shape[-1], *[hidden_size * direction_count] * (layer_count - 1)]
        layers = [
            [_create_gate_matrices(packed_gate_count, width, hidden_size)] * direction_count
            for width in widths
        ]
    else:
        matrices = [weight for weight in weights if len(weight.shape) == 2]
        layers = _split_evenly(_split_evenly(matrices, layer_count * direction_count), layer_count)
    return formulas.count_recurrent(sequence, state, layers, batch)


def _count_recurrent_cell(args: list[Any], output_shape: Shape, packed_gate_count: int = 0) -> Cost:
    row, state = args[0], args[1][0] if isinstance(args[1], list) else args[1]
    matrices = (
        _create_gate_matrices(packed_gate_count, row.shape[-1], output_shape[-1])
        if packed_gate_count
        else args[2:4]
    )
    return formulas.count_recurrent(row, state, [[matrices]], batch=prod(row.shape[:-1]))


def _count_mkldnn_lstm(args: list[Any], output_shape: Shape) -> Cost:
    return formulas.count_recurrent(args[0], args[5], [[args[1:3]]], batch=args[5].shape[-2])


def _create_gate_matrices(gate_count: int, input_size: int, hidden_size: int) -> list[TensorInfo]:
    return [
        TensorInfo((gate_count * hidden_size, input_size)),
        TensorInfo((gate_count * hidden_size, hidden_size)),
    ]


def _split_evenly(items: list[Any], chunk_count: int) -> list[Any]:
    chunk_size = len(items) // chunk_count
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]


def _count_pool(args: list[Any], output_shape: Shape, rank: int) -> Cost:
    window = list(args[1]) if isinstance(args[1], list | tuple) else [args[1]]
    return formulas.count_pool(output_shape, window * rank if len(window) == 1 else window)


def _build_rule_table(namespace: str, rows: dict[str, Any]) -> dict[str, Any]:
    """Return a mapping from qualified name to rule. Each key of `rows` lists several names."""
    return {f"{namespace}::{name}": rule for names, rule in rows.items() for name in names.split()}


def _expand_ranks(*patterns: str) -> str:
    """Return each pattern formatted with the ranks 1, 2 and 3, separated by spaces."""
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


_GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
# Index of each grouped matmul's `offs` argument, which the recorder replaces with its last value.
GROUP_OFFSET_INDICES = {
    "aten::_grouped_mm": 2,
    "aten::_scaled_grouped_mm": 4,
    "aten::_scaled_grouped_mm_v2": 8,
}

MAC_RULES: dict[str, CostRule] = _build_rule_table(
    "aten",
    {
        _expand_ranks("conv{}d") + " mkldnn_convolution": _count_conv,
        _expand_ranks("conv_transpose{}d"): partial(_count_conv, transposed=True),
        "convolution _convolution convolution_overrideable": partial(
            _count_conv, groups_index=8, transposed=None
        ),
        "cudnn_convolution": _count_backend_conv,
        "cudnn_convolution_relu miopen_convolution miopen_convolution_relu "
        "miopen_depthwise_convolution _nnpack_spatial_convolution": partial(
            _count_backend_conv, bias=2
        ),
        "_slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d "
        "_conv_depthwise2d conv_depthwise3d": partial(_count_backend_conv, bias=3),
        "cudnn_convolution_add_relu miopen_convolution_add_relu": partial(
            _count_backend_conv, bias=4
        ),
        "slow_conv_transpose2d slow_conv_transpose3d": partial(
            _count_backend_conv, bias=3, transposed=True
        ),
        "conv_tbc": _count_conv_tbc,
        "matmul linalg_matmul mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 "
        "_euclidean_dist": _count_matmul,
        "linear mkldnn_linear": _count_linear,
        "addmm _addmm_activation baddbmm addmv _scaled_addmm": _count_addmm,
        "addbmm": _count_addbmm,
        "outer ger kron": _count_outer,
        "inner": _count_inner,
        "tensordot": _count_tensordot,
        "cdist _cdist_forward": _count_distances,
        "addr": lambda args, output_shape: formulas.count_matmul(
            args[1], args[2], output_shape, bias=True, inner_dim=1
        ),
        "linalg_vecdot cosine_similarity": _count_vecdot,
        "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
        "_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear "
        "fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation "
        "fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation": _count_packed_linear,
        "einsum": _count_einsum,
        "bilinear": _count_bilinear,
        "_trilinear": _count_trilinear,
        "scaled_dot_product_attention _scaled_dot_product_flash_attention "
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
        "_scaled_dot_product_cudnn_attention "
        "_scaled_dot_product_fused_attention_overrideable": _count_attention,
        "_native_multi_head_attention": lambda args, output_shape: _count_multi_head_attention(
            args[0], args[1], args[4], args[5]
        ),
        "_transformer_encoder_layer_fwd": _count_encoder_layer,
        " ".join(_GATE_COUNTS): _count_recurrent,
        " ".join(
            f"{name}_cell quantized_{name}_cell" for name in _GATE_COUNTS
        ): _count_recurrent_cell,
        "quantized_lstm": partial(_count_recurrent, packed_gate_count=4),
        "quantized_gru": partial(_count_recurrent, packed_gate_count=3),
        "mkldnn_rnn_layer": _count_mkldnn_lstm,
    },
) | _build_rule_table(
    "quantized",
    {
        _expand_ranks("conv{}d", "conv{}d_relu", "conv{}d_dynamic", "conv_transpose{}d")
        + f" {_expand_ranks('conv_transpose{}d_dynamic')}"
        + " conv2d_add conv2d_add_relu": _count_packed_conv,
        "linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic "
        "linear_dynamic_fp16 linear_relu_dynamic_fp16": _count_packed_linear,
        "matmul": _count_matmul,
        **{
            f"quantized_{name}_cell_dynamic": partial(
                _count_recurrent_cell, packed_gate_count=gate_count
            )
            for name, gate_count in _GATE_COUNTS.items()
        },
    },
)
MAC_RULES |= {
    name: partial(_count_grouped_matmul, offsets=index)
    for name, index in GROUP_OFFSET_INDICES.items()
}
MAC_RULES |= _build_rule_table(
    "mkldnn",
    {"_convolution_pointwise": _count_mkldnn_conv, "_linear_pointwise": _count_packed_linear},
)
MAC_RULES |= _build_rule_table(
    "onednn",
    {
        _expand_ranks("qconv{}d_pointwise") + " qconv_pointwise": partial(
            _count_backend_conv, weight=3
        ),
        "qlinear_pointwise linear_dynamic_fp16 linear_relu_dynamic_fp16": _count_packed_linear,
    },
)
MAC_RULES["higher_order::flex_attention"] = _count_attention
MAC_RULES["torchvision::deform_conv2d"] = partial(_count_conv, groups_index=11)

POOL_RULES: dict[str, CostRule] = {
    f"{name}{rank}d{suffix}": partial(_count_pool, rank=rank)
    for name in ("aten::max_pool", "aten::avg_pool", "aten::quantized_max_pool")
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")
}
