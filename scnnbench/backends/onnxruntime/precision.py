"""Worker-side detection of the precision of an ONNX file's weights and of its kernels."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

import onnx

_PRECISION_BY_TYPE = {"float": "fp32", "double": "fp64", "float16": "fp16", "bfloat16": "bf16"}
_PRECISION_BY_PREFIX = {"float8": "fp8", "float6": "fp6", "float4": "fp4"}
_PRECISION_BY_PREFIX |= {f"int{bits}": f"int{bits}" for bits in (2, 4, 8, 16)}
_MAC_OPERATORS = ("Conv", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN")
# These operators pack weights of `bits` bits into uint8.
_PACKED_WEIGHT_INDEX = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0}
_QUANTIZING_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def get_stored_precision(graph: onnx.GraphProto) -> str:
    """Return the precision of the largest fraction of the weights."""
    graphs = list(_walk_graphs(graph))
    nodes = [node for subgraph in graphs for node in subgraph.node]
    tensors = {tensor.name: tensor for subgraph in graphs for tensor in subgraph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    precisions = {name: _get_tensor_precision(tensor.data_type) for name, tensor in tensors.items()}
    # Zero points and scales describe other tensors, and can outnumber a small model's weights.
    excluded_names = set()
    for node in nodes:
        if node.op_type in _QUANTIZING_OPERATORS:
            excluded_names.update(node.input[1:])
        if node.op_type == "QuantizeLinear" and len(node.input) > 2:  # fake-quantized weights
            precisions[node.input[0]] = precisions.get(node.input[2])
        if (index := _PACKED_WEIGHT_INDEX.get(node.op_type)) is not None:
            bits = next((field.i for field in node.attribute if field.name == "bits"), 4)
            precisions[node.input[index]] = f"int{bits}"
            excluded_names.update(node.input[2:])
    weight_names = [name for name in tensors if precisions[name] and name not in excluded_names]
    element_counts: Counter[str] = Counter()
    for name in [name for name in weight_names if len(tensors[name].dims) > 1] or weight_names:
        element_counts[str(precisions[name])] += prod(tensors[name].dims)
    if element_counts:
        return element_counts.most_common(1)[0][0]
    input_types = (value.type.tensor_type.elem_type for value in graph.input)
    return next(filter(None, map(_get_tensor_precision, input_types)), "fp32")


def list_kernel_precisions(events: list[dict[str, Any]], stored_precision: str) -> list[str]:
    """Return the precisions of the convolutions and matmuls in an ONNX Runtime trace, or of its
    floating-point kernels if it has none."""
    kernels = [
        (event["args"]["op_name"], _get_precision(next(iter(operands[0]))))
        for event in events
        if (operands := event["args"]["input_type_shape"])
    ]
    precisions = set()
    for operator, precision in kernels:
        if operator in _PACKED_WEIGHT_INDEX:  # takes floats, and reads the packed weights itself
            precisions.add(stored_precision)
        elif precision and any(name in operator for name in _MAC_OPERATORS):
            quantizes_input = operator.startswith(("DynamicQuantize", "QAtt"))
            precisions.add("int8" if quantizes_input else precision)
    conversions = ("Cast", *_QUANTIZING_OPERATORS)
    return sorted(
        precisions
        or {precision for name, precision in kernels if precision and name not in conversions}
    )


def _get_tensor_precision(data_type: int) -> str | None:
    return _get_precision(onnx.TensorProto.DataType.Name(data_type))


def _get_precision(type_name: str) -> str | None:
    """Return None for the types of indices, masks and strings."""
    name = type_name.lower().removeprefix("ml").removeprefix("u").removesuffix("_t")
    prefix_matches = (
        precision for prefix, precision in _PRECISION_BY_PREFIX.items() if name.startswith(prefix)
    )
    return _PRECISION_BY_TYPE.get(name) or next(prefix_matches, None)


def _walk_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _walk_graphs(attribute.g)
