"""Constant folding of small tensors, which exporters use to compute shapes from other shapes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from scnnbench.analyzer.onnx.values import (
    MAX_FOLDED_ELEMENTS,
    NUMPY_TYPES,
    Node,
    Value,
    read_tensor_data,
)

FoldRule = Callable[..., Any]  # receives the node, then the data of each present input


def _wrap_function(function: Callable[..., Any]) -> FoldRule:
    return lambda node, *data: function(*data)


def _wrap_variadic(function: Callable[..., Any]) -> FoldRule:
    return lambda node, *data: reduce(function, data)


def _fold_divide(node: Node, a: np.ndarray, b: np.ndarray) -> Any:
    # Integer division truncates towards zero.
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def apply_slice(node: Node, data: np.ndarray, *_: Any) -> Any:
    starts, ends = node.get_argument("starts", 1), node.get_argument("ends", 2)
    axes = node.get_argument("axes", 3, range(len(starts)))
    steps = node.get_argument("steps", 4, [1] * len(starts))
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # With a negative step, ONNX clamps a start before the first element. Python does not.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _wrap_reduction(function: Callable[..., Any]) -> FoldRule:
    def fold_reduction(node: Node, data: np.ndarray, *_: Any) -> Any:
        axes = tuple(node.get_argument("axes", 1, ())) or None
        if axes is None and node.attributes.get("noop_with_empty_axes"):
            return data
        return function(data, axis=axes)

    return fold_reduction


def _fold_constant_of_shape(node: Node, shape: np.ndarray) -> Any:
    value = node.attributes.get("value")
    data = read_tensor_data(value) if value else np.zeros(1)
    return None if data is None else np.full(shape, data.item())


def _fold_scatter(node: Node, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    result = data.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result if node.attributes.get("reduction", "none") == "none" else None


def _fold_pad(node: Node, data: np.ndarray, *_: Any) -> Any:
    if node.attributes.get("mode", "constant") != "constant" or node.get(3):
        return None
    widths = np.reshape(node.get_argument("pads", 1), (2, -1)).T
    return np.pad(data, widths, constant_values=np.ravel(node.get_argument("value", 2, 0))[0])


_NUMPY_FUNCTIONS: dict[str, Any] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Pow": np.float_power},
    **{"Neg": np.negative, "Abs": np.abs, "Sign": np.sign, "Reciprocal": np.reciprocal},
    **{"Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Log": np.log},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Where": np.where},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal, "Exp": np.exp},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"Tile": np.tile, "NonZero": lambda x: np.array(np.nonzero(x))},
    **{"Expand": lambda x, shape: x * np.ones(shape, x.dtype), "Relu": lambda x: x.clip(0)},
}
# These only change the dtype or the shape, and `fold_constants` applies both to every result.
_VALUE_PRESERVING_OPS = (
    "Identity",
    "Cast",
    "CastLike",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
)
_FOLD_RULES: dict[str, FoldRule] = {
    **{name: _wrap_function(function) for name, function in _NUMPY_FUNCTIONS.items()},
    **dict.fromkeys(_VALUE_PRESERVING_OPS, lambda node, data, *_: data),
    "Min": _wrap_variadic(np.minimum),
    "Max": _wrap_variadic(np.maximum),
    "Sum": _wrap_variadic(np.add),
    "Div": _fold_divide,
    "Mod": lambda node, a, b: (np.fmod if node.attributes.get("fmod") else np.mod)(a, b),
    "Clip": lambda node, x, *_: np.clip(
        x, node.get_argument("min", 1), node.get_argument("max", 2)
    ),
    "Concat": lambda node, *data: np.concatenate(data, node.attributes.get("axis", 1)),
    "Gather": lambda node, x, indices: np.take(x, indices, node.attributes.get("axis", 0)),
    "Transpose": lambda node, x: np.transpose(x, node.attributes.get("perm")),
    "Range": lambda node, *data: np.arange(*(scalar.item() for scalar in data)),
    "Slice": apply_slice,
    "Pad": _fold_pad,
    "ScatterND": _fold_scatter,
    "ConstantOfShape": _fold_constant_of_shape,
    "ReduceProd": _wrap_reduction(np.prod),
    "ReduceSum": _wrap_reduction(np.sum),
    "ReduceMax": _wrap_reduction(np.max),
    "ReduceMin": _wrap_reduction(np.min),
}


def fold_constants(node: Node, outputs: list[Value]) -> None:
    """Compute the data of `outputs` if the data of all inputs is known."""
    if node.domain or not outputs:
        return
    first_output = outputs[0]
    if node.op in ("Shape", "Size"):
        _fold_shape(node, first_output)
        return
    data: list[Any] = [
        value.data for value in node.present_inputs[: 1 if node.op == "CastLike" else None]
    ]
    if any(array is None for array in data):
        return
    if node.op != "NonZero" and not (
        first_output.is_shape_known and first_output.to_tensor_info().size <= MAX_FOLDED_ELEMENTS
    ):
        return
    if node.op == "Split":
        axis = node.attributes.get("axis", 0)
        ends = np.cumsum([output.dims[axis] for output in outputs])
        for output, chunk in zip(outputs, np.split(data[0], ends[:-1], axis), strict=True):
            output.data = chunk
    elif node.op in _FOLD_RULES and first_output.dtype in NUMPY_TYPES:
        with np.errstate(all="ignore"):
            result = _FOLD_RULES[node.op](node, *data)
            if result is not None:
                result = np.asarray(result).astype(NUMPY_TYPES[first_output.dtype])
                first_output.data = (
                    result.reshape(first_output.dims) if first_output.is_shape_known else result
                )
                first_output.shape = first_output.data.shape


def _fold_shape(node: Node, output: Value) -> None:
    shape = node[0].shape
    if shape is None:
        return
    dims: Any = shape[node.attributes.get("start", 0) : node.attributes.get("end")]
    if None not in dims:
        output.data = np.array(dims if node.op == "Shape" else np.prod(dims), np.int64)
