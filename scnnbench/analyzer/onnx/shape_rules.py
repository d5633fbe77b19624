"""Shape inference for common operators, so that most graphs are counted without importing onnx.

A rule returns None for a case that it does not cover, and the onnx package's inference is used.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.folding import apply_slice
from scnnbench.analyzer.onnx.values import Node, Value
from scnnbench.analyzer.trace import Shape
from scnnbench.models.onnx.messages import messages

_BOOL, _INT64 = messages.TensorProto.BOOL, messages.TensorProto.INT64


def infer_common_output(node: Node) -> Value | None:
    """Return the single output of `node`, or None if no rule covers it."""
    rule = _RULES.get(node.op) if len(node.output_names) == 1 and node.opset >= 7 else None
    return rule(node) if rule else None


def infer_concatenation(values: list[Value], axis: int, new_axis: bool = False) -> Value:
    """Return `values` concatenated along `axis`, or stacked if `new_axis`."""
    if not values or not all(value.is_shape_known for value in values):
        return Value()
    shape = list(values[0].dims)
    if new_axis:
        shape.insert(axis % (len(shape) + 1), len(values))
    else:
        shape[axis] = sum(value.dims[axis] for value in values)
    return Value(tuple(shape), values[0].dtype)


def _infer_broadcast(node: Node, dtype: int) -> Value:
    shapes = {value.dims for value in node.present_inputs} - {()}
    try:
        return Value(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes), dtype)
    except ValueError:
        raise ShapeError("the shapes cannot be broadcast") from None


def _infer_concat(node: Node) -> Value | None:
    axis = node.attributes["axis"] % len(node[0].dims)
    signatures = {
        (value.dims[:axis], value.dims[axis + 1 :], len(value.dims))
        for value in node.present_inputs
    }
    return infer_concatenation(node.present_inputs, axis) if len(signatures) == 1 else None


def compute_gather_shape(table: Shape, indices: Shape, axis: int) -> Shape:
    axis %= len(table)
    return (*table[:axis], *indices, *table[axis + 1 :])


def _infer_gather(node: Node) -> Value:
    shape = compute_gather_shape(node[0].dims, node[1].dims, node.attributes.get("axis", 0))
    return Value(shape, node[0].dtype)


def _infer_flatten(node: Node) -> Value:
    shape, axis = node[0].dims, node.attributes.get("axis", 1)
    return Value((prod(shape[:axis]), prod(shape[axis:])), node[0].dtype)


def infer_reduction(node: Node, axes: list[int]) -> Value:
    """Return the result of reducing the first input of `node` over `axes`."""
    shape, keep_dims = node[0].dims, node.attributes.get("keepdims", 1)
    reduced_axes = {axis % len(shape) for axis in axes}
    dims = (
        1 if axis in reduced_axes else size
        for axis, size in enumerate(shape)
        if keep_dims or axis not in reduced_axes
    )
    return Value(tuple(dims), node[0].dtype)


def _infer_reduce(node: Node) -> Value | None:
    axes = node.get_argument("axes", 1)
    return infer_reduction(node, axes) if axes else None


def create_view_rule(view: Callable[[Node, np.ndarray], np.ndarray]) -> Callable[[Node], Value]:
    """Return a rule that applies `view` to a zero-stride NumPy array, which uses no memory."""
    return lambda node: Value(view(node, np.broadcast_to(False, node[0].dims)).shape, node[0].dtype)


def _infer_constant_of_shape(node: Node) -> Value:
    value = node.attributes.get("value")
    return Value(tuple(node.get_argument("", 0)), value.data_type if value else Value().dtype)


def _infer_shape_op(node: Node) -> Value:
    dims = node[0].dims[node.attributes.get("start", 0) : node.attributes.get("end")]
    return Value((len(dims),), _INT64)


_SHAPE_PRESERVING_OPS = """
    Relu LeakyRelu PRelu Elu Gelu Mish Sigmoid HardSigmoid HardSwish Tanh Clip Softmax LogSoftmax
    Erf Sqrt Exp Log Neg Abs Not Floor Ceil Reciprocal Sin Cos Trilu CumSum LRN
    BatchNormalization LayerNormalization InstanceNormalization
"""
_RULES_BY_NAMES: dict[str, Callable[[Node], Value | None]] = {
    _SHAPE_PRESERVING_OPS: lambda node: Value(node[0].dims, node[0].dtype),
    "Add Sub Mul Div Mod Pow Min Max Sum And Or": lambda node: _infer_broadcast(
        node, node[0].dtype
    ),
    "Equal Less Greater LessOrEqual GreaterOrEqual": lambda node: _infer_broadcast(node, _BOOL),
    "Where": lambda node: _infer_broadcast(node, node[1].dtype),
    "Cast": lambda node: Value(node[0].dims, node.attributes["to"]),
    "DequantizeLinear": lambda node: Value(
        node[0].dims, node.attributes.get("output_dtype") or node[1].dtype
    ),
    "QuantizeLinear": lambda node: Value(node[0].dims, node[2].dtype) if node.get(2) else None,
    "Expand": lambda node: Value(
        np.broadcast_shapes(node[0].dims, tuple(node.get_argument("shape", 1))), node[0].dtype
    ),
    "ReduceMean ReduceSum ReduceMax": _infer_reduce,
    "Transpose": create_view_rule(lambda node, x: x.transpose(node.attributes.get("perm"))),
    "Unsqueeze": create_view_rule(
        lambda node, x: np.expand_dims(x, tuple(node.get_argument("axes", 1)))
    ),
    "Squeeze": create_view_rule(
        lambda node, x: x.squeeze(tuple(node.get_argument("axes", 1, ())) or None)
    ),
    "Slice": create_view_rule(apply_slice),
    "Concat": _infer_concat,
    "Gather": _infer_gather,
    "Flatten": _infer_flatten,
    "ConstantOfShape": _infer_constant_of_shape,
    "Shape": _infer_shape_op,
}
_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}
