"""The costs and output shapes of the ONNX and ONNX Runtime operators that have MACs."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from scnnbench.analyzer import formulas
from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.attention import (
    count_attention,
    count_flex_attention,
    count_linear_attention,
    count_projected_attention,
)
from scnnbench.analyzer.onnx.experts import count_experts, count_grouped_matmul
from scnnbench.analyzer.onnx.packing import COLUMN_ATTRIBUTES
from scnnbench.analyzer.onnx.values import RUNTIME_DOMAINS, CostAndShapes, Node
from scnnbench.analyzer.onnx.windows import (
    compute_window_output_dims,
    to_channels_first,
    to_node_layout,
)
from scnnbench.analyzer.trace import Cost, Shape
from scnnbench.models.onnx.messages import messages


class MacOperator(NamedTuple):
    rule: Callable[[Node], CostAndShapes]
    weight_indices: tuple[int, ...]  # of the inputs that can be weights
    dtype: int | None = None  # of the outputs; None for the dtype of the first input


def _count_conv(
    node: Node, weight_index: int, bias_index: int | None, transposed: bool = False
) -> CostAndShapes:
    image, kernel = to_channels_first(node, node[0].dims), node[weight_index].dims
    if node.op.startswith("Nhwc"):
        kernel = to_channels_first(node, kernel)
    groups = node.attributes.get("group", 1)
    if len(image) != len(kernel):
        raise ShapeError(f"expected {len(kernel)} dimensions")
    out_channels = kernel[1] * groups if transposed else kernel[0]
    output = (
        image[0],
        out_channels,
        *compute_window_output_dims(node, image[2:], kernel[2:], transposed),
    )
    cost = formulas.count_conv(
        node[0].to_operand(image),
        node[weight_index].to_operand(kernel),
        output,
        bias=node.get(bias_index) is not None,
        groups=groups,
        transposed=transposed,
    )
    return cost, [to_node_layout(node, output)]


def _get_operand_shape(node: Node, index: int, operand_name: str) -> Shape:
    """Return the shape of input `index` after the transposes of operand "A" or "B"."""
    shape = node[index].dims
    if node.attributes.get(f"transBatch{operand_name}") and len(shape) > 2:
        shape = (*shape[1:-1], shape[0], shape[-1])
    if node.attributes.get(f"trans{operand_name}") and len(shape) > 1:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


def _count_matmul(node: Node, right_index: int, bias_index: int | None) -> CostAndShapes:
    left_shape, right_shape = (
        _get_operand_shape(node, 0, "A"),
        _get_operand_shape(node, right_index, "B"),
    )
    if node.op == "Gemm" and len(left_shape) > 2 and node.opset < 7:  # implicit flattening
        left_shape = (left_shape[0], prod(left_shape[1:]))
    inner_dim = right_shape[-2] if len(right_shape) > 1 else right_shape[0]
    if left_shape[-1] != inner_dim:
        raise ShapeError(f"expected {inner_dim} features")
    batch = np.broadcast_shapes(left_shape[:-2], right_shape[:-2])
    output = (*batch, *left_shape[-2:-1], *(right_shape[-1:] if len(right_shape) > 1 else ()))
    if (
        node[0].allocation.is_activation
        and node[right_index].allocation.is_activation
        and _is_from_bilinear(node)
    ):
        return Cost("reduce", other_ops=prod(output) * inner_dim), [output]
    left, has_bias = node[0].to_operand(left_shape), node.get(bias_index) is not None
    return formulas.count_matmul(left, node[right_index].to_operand(), output, bias=has_bias), [
        output
    ]


def _is_from_bilinear(node: Node) -> bool:
    """Return whether `node` is part of an exported torch bilinear layer.

    torch exports that layer as two matmuls. The first has one MAC per weight and row, which is the
    layer's whole count.
    """
    return any("aten.bilinear" in entry.value for entry in node.proto.metadata_props)


def _count_packed_matmul(node: Node, bias_index: int | None) -> CostAndShapes:
    if node.op == "MatMulFpQ4":
        columns = node.get_argument("", 2)[1]
    else:
        columns = node.attributes.get("N") or node[1].dims[0]
    output, has_bias = (*node[0].dims[:-1], columns), node.get(bias_index) is not None
    return formulas.count_matmul(
        node[0].to_operand(), node[1].to_tensor_info(), output, bias=has_bias
    ), [output]


def _count_fused_projections(node: Node) -> CostAndShapes:
    """Count MatMulNBitsMlp or MatMulNBitsQkv. Each matrix is followed by its scales and bias."""
    costs, outputs = [], []
    for index, columns in COLUMN_ATTRIBUTES[node.op].items():
        output = (*node[0].dims[:-1], node.attributes[columns])
        operands, has_bias = (
            (node[0].to_operand(), node[index].to_tensor_info()),
            node.get(index + 2),
        )
        costs.append(formulas.count_matmul(*operands, output, bias=has_bias is not None))
        outputs.append(output)
    outputs = outputs[:1] if node.op == "MatMulNBitsMlp" else outputs
    return formulas.sum_costs("linear", costs), [*outputs, node[0].dims]


def _count_einsum(node: Node) -> CostAndShapes:
    operands = [value.to_operand() for value in node.present_inputs]
    equation = node.attributes["equation"]
    return formulas.count_einsum(equation, operands), [
        formulas.infer_einsum_shape(equation, operands)
    ]


def _count_recurrent(node: Node) -> CostAndShapes:
    sequence, batch_first = node[0].dims, node.attributes.get("layout", 0)
    step_count, batch = sequence[1::-1] if batch_first else sequence[:2]
    matrices = [node[1].dims[1:], node[2].dims[1:]]
    if node.op == "DynamicQuantizeLSTM":
        matrices = [shape[::-1] for shape in matrices]
    if sequence[2] != matrices[0][1]:
        raise ShapeError(f"expected {matrices[0][1]} features")
    direction_count, hidden_size, state = node[1].dims[0], matrices[1][1], node.get(5)
    layer = [[node[1].to_operand(matrices[0]), node[2].to_operand(matrices[1])]] * direction_count
    cost = formulas.count_recurrent(
        node[0].to_operand(), state.to_tensor_info() if state else None, [layer], batch
    )
    if batch_first:
        return cost, [
            (batch, step_count, direction_count, hidden_size),
            *[(batch, direction_count, hidden_size)] * 2,
        ]
    return cost, [
        (step_count, direction_count, batch, hidden_size),
        *[(direction_count, batch, hidden_size)] * 2,
    ]


def _count_causal_conv(node: Node) -> CostAndShapes:
    """Count CausalConvWithState: a depthwise convolution that keeps the input's length."""
    (channels, _, *kernel), output = node[1].dims, node[0].dims
    if node.attributes.get("input_channels"):  # it convolves a slice of the last axis
        output = (*output[:-1], channels)
    image = (output[0], channels, output[1]) if node.is_channels_last else output
    cost = formulas.count_conv(
        node[0].to_operand(image),
        node[1].to_operand(),
        image,
        bias=node.get(2) is not None,
        groups=channels,
    )
    state: Shape | None = None
    if past := node.get(3):
        state = past.dims
    elif not any(node.attributes.get(key) for key in _STATE_LAYOUT_ATTRIBUTES):
        state = (*image[:-1], (kernel[-1] - 1) * node.attributes.get("dilation", 1))
    return cost, [output, state]


_STATE_LAYOUT_ATTRIBUTES = ("channels_last", "state_channels_last", "state_window", "state_length")


def _count_dynamic_pads_conv(node: Node) -> CostAndShapes:
    node.attributes["pads"] = node.get_argument("pads", 2)
    return _count_conv(node, weight_index=1, bias_index=3, transposed=True)


def _count_distances(node: Node) -> CostAndShapes:
    """Count CDist, whose metrics are both Euclidean: one MAC per pair of rows and feature."""
    output = (node[0].dims[0], node[1].dims[0])
    return formulas.count_matmul(node[0].to_operand(), node[1].to_operand(), output), [output]


def _create_conv_operator(
    weight_index: int, bias_index: int | None, dtype: int | None = None, transposed: bool = False
) -> MacOperator:
    rule = partial(
        _count_conv, weight_index=weight_index, bias_index=bias_index, transposed=transposed
    )
    return MacOperator(
        rule, (weight_index,) if bias_index is None else (weight_index, bias_index), dtype
    )


def _create_matmul_operator(
    right_index: int, bias_index: int | None = None, dtype: int | None = None
) -> MacOperator:
    rule = partial(_count_matmul, right_index=right_index, bias_index=bias_index)
    return MacOperator(
        rule, (0, right_index) if bias_index is None else (0, right_index, bias_index), dtype
    )


def _create_attention_operator(
    past_index: int, head_attributes: tuple[str, str], *weight_indices: int
) -> MacOperator:
    rule = partial(count_attention, past_index=past_index, head_attributes=head_attributes)
    return MacOperator(rule, weight_indices)


_FLOAT, _INT32 = messages.TensorProto.FLOAT, messages.TensorProto.INT32
_STANDARD_OPERATORS = {
    "Conv": _create_conv_operator(1, 2),
    "ConvInteger": _create_conv_operator(1, None, _INT32),
    "QLinearConv": _create_conv_operator(3, 8),
    "ConvTranspose": _create_conv_operator(1, 2, transposed=True),
    "DeformConv": _create_conv_operator(1, 3),
    "MatMul": _create_matmul_operator(1),
    "Gemm": _create_matmul_operator(1, 2),
    "MatMulInteger": _create_matmul_operator(1, None, _INT32),
    "QLinearMatMul": _create_matmul_operator(3),
    "Einsum": MacOperator(_count_einsum, tuple(range(16))),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), MacOperator(_count_recurrent, (1, 2, 3, 7))),
    "Attention": _create_attention_operator(4, ("q_num_heads", "kv_num_heads")),
    "LinearAttention": MacOperator(count_linear_attention, ()),
    "CausalConvWithState": MacOperator(_count_causal_conv, (1, 2)),
    "GroupedMatMul": MacOperator(count_grouped_matmul, (1, 3)),
}
_RUNTIME_OPERATORS = {
    **{name: _STANDARD_OPERATORS[name] for name in ("Conv", "QLinearConv", "ConvTranspose")},
    **{name: _STANDARD_OPERATORS[name] for name in ("CausalConvWithState", "LinearAttention")},
    "ConvTransposeWithDynamicPads": MacOperator(_count_dynamic_pads_conv, (1, 3)),
    **dict.fromkeys(("FusedConv", "NhwcConv", "NhwcFusedConv"), _create_conv_operator(1, 2)),
    "QLinearConvTranspose": _create_conv_operator(3, 8, transposed=True),
    **dict.fromkeys(
        ("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"), _create_matmul_operator(1)
    ),
    **dict.fromkeys(("FusedGemm", "GemmFastGelu", "GemmFloat8"), _create_matmul_operator(1, 2)),
    "MatMulInteger16": _create_matmul_operator(1, None, _INT32),
    "MatMulIntegerToFloat": _create_matmul_operator(1, 6, _FLOAT),
    "DynamicQuantizeMatMul": _create_matmul_operator(1, 4),
    "QGemm": _create_matmul_operator(3, 6),
    "MatMulNBits": MacOperator(partial(_count_packed_matmul, bias_index=5), (1, 5)),
    "MatMulBnb4": MacOperator(partial(_count_packed_matmul, bias_index=None), (1,)),
    "MatMulFpQ4": MacOperator(partial(_count_packed_matmul, bias_index=None), (1,)),
    "MatMulBlockQuantizedFp4Weight": MacOperator(
        partial(_count_packed_matmul, bias_index=5), (1, 5)
    ),
    "MatMulBlockQuantizedFp8Weight": MacOperator(
        partial(_count_packed_matmul, bias_index=4), (1, 4)
    ),
    "MatMulNBitsMlp": MacOperator(_count_fused_projections, (2, 3, 5, 6, 8)),
    "MatMulNBitsQkv": MacOperator(_count_fused_projections, (2, 3, 5, 6, 8, 9, 11)),
    "CDist": MacOperator(_count_distances, (0, 1)),
    "MoE": MacOperator(partial(count_experts, weight_indices=(2, 4, 6)), (2, 3, 4, 5, 6, 7)),
    "QMoE": MacOperator(partial(count_experts, weight_indices=(2, 5, 8)), (2, 4, 5, 7, 8, 10)),
    "DynamicQuantizeLSTM": _STANDARD_OPERATORS["LSTM"],
    **dict.fromkeys(
        ("Attention", "DecoderMaskedSelfAttention"),
        MacOperator(partial(count_projected_attention, past_index=4), (1, 2)),
    ),
    "QAttention": MacOperator(partial(count_projected_attention, past_index=8), (1, 2), _FLOAT),
    "MultiHeadAttention": _create_attention_operator(6, ("num_heads", "num_heads"), 3),
    "DecoderMaskedMultiHeadAttention": _create_attention_operator(
        5, ("num_heads", "num_heads"), 10
    ),
    "GroupQueryAttention": _create_attention_operator(3, ("num_heads", "kv_num_heads"), 11, 14, 15),
}
_OPERATORS_BY_DOMAIN = {
    "": _STANDARD_OPERATORS,
    "ai.onnx.preview": {"FlexAttention": MacOperator(count_flex_attention, ())},
    **dict.fromkeys(RUNTIME_DOMAINS, _RUNTIME_OPERATORS),
}


def find_mac_operator(node: Node) -> MacOperator | None:
    return _OPERATORS_BY_DOMAIN.get(node.domain, {}).get(node.op)


def get_output_dtype(node: Node, mac_op: MacOperator) -> int:
    if node.op == "QGemm" and node.get(7) is None:  # without an output scale
        return _FLOAT
    return mac_op.dtype or node[0].dtype
