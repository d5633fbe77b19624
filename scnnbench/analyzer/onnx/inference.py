"""The onnx package's shape inference, applied to one node at a time and cached."""

from typing import Any

import numpy as np

from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.values import Node, PartialShape, Value
from scnnbench.models.onnx.messages import messages

_OutputTypes = list[tuple[PartialShape | None, int]]
_MAX_ARGUMENT_ELEMENTS = 1024  # a larger input cannot be a list of sizes or axes


class OnnxInference:
    def __init__(self) -> None:
        self._cache: dict[Any, _OutputTypes] = {}

    def infer_outputs(self, node: Node) -> _OutputTypes:
        data = [_get_argument_data(value) for value in node.inputs]
        key = (
            node.op,
            node.opset,
            tuple(attribute.SerializeToString() for attribute in node.proto.attribute),
            tuple(value and (value.shape, value.dtype) for value in node.inputs),
            tuple(None if array is None else array.tobytes() for array in data),
            tuple(map(bool, node.proto.output)),
        )
        if key not in self._cache:
            self._cache[key] = _run_onnx_inference(node, data)
        return self._cache[key]


def _get_argument_data(value: Value | None) -> np.ndarray | None:
    data = value.data if value else None
    return data if data is not None and data.size <= _MAX_ARGUMENT_ELEMENTS else None


def _run_onnx_inference(node: Node, data: list[np.ndarray | None]) -> _OutputTypes:
    import onnx
    from onnx import helper, numpy_helper, shape_inference

    names = node.proto.input
    types = {
        name: helper.make_tensor_type_proto(value.dtype, value.shape)
        for name, value in zip(names, node.inputs, strict=True)
        if value is not None
    }
    pairs = zip(names, data, strict=True)
    input_data = {
        name: numpy_helper.from_array(array) for name, array in pairs if array is not None
    }
    try:
        schema = onnx.defs.get_schema(node.op, node.opset)
        output_types = shape_inference.infer_node_outputs(schema, node.proto, types, input_data)
    except shape_inference.InferenceError as error:
        # Other errors include forms that runtimes accept, so they only leave the shape unknown.
        is_shape_mismatch = "Incompatible dimensions" in str(error) or node.op == "Concat"
        if is_shape_mismatch and all(value.is_shape_known for value in node.present_inputs):
            raise ShapeError(str(error).rpartition("]")[2].strip().rstrip(".")) from None
        return []
    except (onnx.checker.ValidationError, onnx.defs.SchemaError):
        return []
    return [parse_tensor_type(output_types.get(name), {}) for name in node.proto.output]


def parse_tensor_type(
    type_proto: messages.TypeProto | None, symbols: dict[str, int]
) -> tuple[PartialShape | None, int]:
    """Return the shape and dtype of `type_proto`. `symbols` has the sizes of named dimensions."""
    tensor_type = (type_proto or messages.TypeProto()).tensor_type
    dtype = tensor_type.elem_type or messages.TensorProto.FLOAT
    if not tensor_type.HasField("shape"):
        return None, dtype
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param)
        for dim in tensor_type.shape.dim
    )
    return shape, dtype
