"""Shape inference for operators without MACs.

The rules here cover what the onnx package's inference lacks: sequences, ONNX Runtime's operators
and the oldest opsets.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import ceil, prod

import numpy as np

from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.folding import apply_slice
from scnnbench.analyzer.onnx.inference import OnnxInference
from scnnbench.analyzer.onnx.packing import count_unpacked_elements
from scnnbench.analyzer.onnx.shape_rules import (
    compute_gather_shape,
    create_view_rule,
    infer_common_output,
    infer_concatenation,
    infer_reduction,
)
from scnnbench.analyzer.onnx.values import Node, UnknownShapeError, Value, create_constant
from scnnbench.analyzer.onnx.windows import (
    compute_window_output_dims,
    to_channels_first,
    to_node_layout,
)
from scnnbench.models.layers.types import format_shape
from scnnbench.models.onnx.messages import messages


class ShapeInference:
    def __init__(self) -> None:
        self._inference = OnnxInference()

    def infer_outputs(self, node: Node, kind: str | None) -> list[Value]:
        """Return the leading outputs of `node` that can be inferred. The others are unknown."""
        with suppress(UnknownShapeError):
            if kind and node.op in _RULES and (outputs := _RULES[node.op](node)):
                return outputs
            if not node.domain and (output := infer_common_output(node)):
                return [output]
        outputs = (
            []
            if node.domain
            else [Value(*output_type) for output_type in self._inference.infer_outputs(node)]
        )
        if (
            not (outputs and outputs[0].shape is not None)
            and kind in _SHAPE_PRESERVING_KINDS
            and node.present_inputs
        ):
            with suppress(UnknownShapeError):
                return _infer_elementwise(node) if node.op not in _SHAPE_CHANGING_OPS else outputs
        return outputs


_SHAPE_PRESERVING_KINDS = ("norm", "activation", "elementwise")
_SHAPE_CHANGING_OPS = (
    *("Resize", "Upsample", "GridSample", "AffineGrid", "Col2Im", "Where", "QLinearWhere"),
    *("MulInteger", "Pack", "Unpack", "DequantizePacked"),
)


def _infer_elementwise(node: Node) -> list[Value]:
    first_input, shape = node[0], node[0].dims
    if node.op in ("QLinearAdd", "QLinearMul"):
        shape = np.broadcast_shapes(shape, node[3].dims)
    elif node.op in ("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max") and node.opset > 6:
        shape = np.broadcast_shapes(*(value.dims for value in node.present_inputs))
    elif node.op == "BiasSplitGelu" or (node.op == "SwiGLU" and node.get(1) is None):
        shape = (*shape[:-1], shape[-1] // 2)
    dtype = {
        "QuantizeLinear": node[2].dtype if node.get(2) else messages.TensorProto.UINT8,
        "DequantizeLinear": node[1].dtype if node.get(1) else messages.TensorProto.FLOAT,
    }.get(node.op, first_input.dtype)
    # outputs 1 and 2 are statistics; output 3 is the sum before the norm
    if node.op.startswith("Skip"):
        return [Value(shape, dtype), Value(), Value(), Value(shape, dtype)]
    return [Value(shape, dtype) for _ in range(2 if node.op == "LinearAttentionGate" else 1)]


def _infer_reshape(node: Node) -> list[Value]:
    input_shape, target_shape = node[0].dims, node.get_argument("shape", 1)
    allow_zero = node.attributes.get("allowzero")
    output_shape = [
        input_shape[axis] if size == 0 and not allow_zero else size
        for axis, size in enumerate(target_shape)
    ]
    if -1 in output_shape:
        output_shape[output_shape.index(-1)] = prod(input_shape) // (-prod(output_shape) or 1)
    if prod(output_shape) != prod(input_shape):
        raise ShapeError(f"cannot reshape to {format_shape(target_shape)}")
    return [Value(tuple(output_shape), node[0].dtype)]


def _infer_range(node: Node) -> list[Value]:
    start, limit, step = (node.get_argument("", index)[0] for index in range(3))
    return [Value((max(ceil((limit - start) / step), 0),), node[0].dtype)]


def _infer_pool(node: Node) -> list[Value]:
    batch, channels, *dims = to_channels_first(node, node[0].dims)
    if "Global" in node.op:
        pooled_dims = (1,) * len(dims)
    else:
        pooled_dims = compute_window_output_dims(node, tuple(dims), node.attributes["kernel_shape"])
    shape = to_node_layout(node, (batch, channels, *pooled_dims))
    return [Value(shape, node[0].dtype), Value(shape, messages.TensorProto.INT64)]


def _infer_reorder(node: Node) -> list[Value]:
    """Infer a conversion to or from ONNX Runtime's blocked layout, which pads the channels."""
    if node.op == "ReorderInput":
        return [Value(to_channels_first(node, node[0].dims))]
    batch, _, *dims = node[0].dims
    return [Value(to_node_layout(node, (batch, node.attributes["channels"], *dims)))]


def _infer_resize(node: Node) -> list[Value]:
    """Apply `scales` in float32, as ONNX Runtime does: 10 × 0.7 is 7, and 6 in ONNX's inference."""
    scales = node.get_argument("scales", 2 if node.op == "Resize" and node.opset > 10 else 1)
    if not scales:  # `sizes` is given instead
        return []
    shape = list(node[0].dims)
    for axis, scale in zip(node.attributes.get("axes", range(len(shape))), scales, strict=True):
        shape[axis] = int(np.float32(shape[axis]) * np.float32(scale))
    return [Value(tuple(shape), node[0].dtype)]


def _infer_unpool(node: Node) -> list[Value]:
    batch, channels, *sizes = node[0].dims
    shape = node.get_argument("", 2) or (
        batch,
        channels,
        *compute_window_output_dims(
            node, tuple(sizes), node.attributes["kernel_shape"], transposed=True
        ),
    )
    return [Value(tuple(shape), node[0].dtype)]


def _infer_crop(node: Node) -> list[Value]:
    batch, channels, height, width = node[0].dims
    left, top, right, bottom = node.attributes["border"]
    sizes = node.attributes.get("scale") or (height - top - bottom, width - left - right)
    return [Value((batch, channels, *sizes), node[0].dtype)]


def _infer_expand_dims(node: Node) -> list[Value]:
    shape = list(node[0].dims)
    shape.insert(node.get_argument("", 1)[0] % (len(shape) + 1), 1)
    return [Value(tuple(shape), node[0].dtype)]


def _infer_unfold(node: Node) -> list[Value]:
    shape, axis, size = list(node[0].dims), node.attributes.get("dim", -1), node.attributes["size"]
    shape[axis] = (shape[axis] - size) // node.attributes.get("step", 1) + 1
    return [Value((*shape, size), node[0].dtype)]


def _infer_broadcast(node: Node, indices: tuple[int, ...], dtype: int) -> list[Value]:
    return [Value(np.broadcast_shapes(*(node[index].dims for index in indices)), dtype)]


def _infer_embed_layer_norm(node: Node) -> list[Value]:
    shape = (*node[0].dims, node[2].dims[1])
    return [Value(shape), Value(shape[:1], messages.TensorProto.INT32), Value(shape)]


def _infer_quantized_gather(node: Node) -> list[Value]:
    *leading_dims, packed_width = node[0].dims
    table = (*leading_dims, count_unpacked_elements(node, 0, packed_width))
    shape = compute_gather_shape(table, node[1].dims, node.attributes.get("gather_axis", 0))
    return [Value(shape, node[2].dtype)]


def _get_sequence_items(node: Node) -> list[Value]:
    items = node[0].items
    if items is None:
        raise UnknownShapeError
    return items


def _infer_split_to_sequence(node: Node) -> list[Value]:
    shape, axis = list(node[0].dims), node.attributes.get("axis", 0)
    sizes = node.get_argument("split", 1, [1])
    if node.get(1) is None or not node[1].shape:  # equal chunks, then the remainder
        chunk_count, remainder = divmod(shape[axis], sizes[0])
        sizes = sizes * chunk_count + [remainder] * (remainder > 0)
    axis %= len(shape)
    drops_axis = node.get(1) is None and not node.attributes.get("keepdims", 1)
    shapes = [
        (*shape[:axis], *([] if drops_axis else [size]), *shape[axis + 1 :]) for size in sizes
    ]
    return [Value(items=[Value(item_shape, node[0].dtype) for item_shape in shapes])]


def _infer_sequence_insert(node: Node) -> list[Value]:
    items = list(_get_sequence_items(node))
    items.insert(node.get_argument("position", 2, [len(items)])[0], node[1])
    return [Value(items=items)]


def _infer_sequence_erase(node: Node) -> list[Value]:
    items = list(_get_sequence_items(node))
    del items[node.get_argument("position", 1, [-1])[0]]
    return [Value(items=items)]


_POOL_OPS = (
    "MaxPool",
    "AveragePool",
    "LpPool",
    "NhwcMaxPool",
    "QLinearAveragePool",
    "MaxpoolWithMask",
)
_GLOBAL_POOL_OPS = (
    "GlobalAveragePool",
    "GlobalMaxPool",
    "GlobalLpPool",
    "QLinearGlobalAveragePool",
)
_RULES: dict[str, Callable[[Node], list[Value]]] = {
    **dict.fromkeys((*_POOL_OPS, *_GLOBAL_POOL_OPS), _infer_pool),
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), _infer_reorder),
    **dict.fromkeys(
        ("EmbedLayerNormalization", "QEmbedLayerNormalization"), _infer_embed_layer_norm
    ),
    **dict.fromkeys(
        ("Identity", "Optional", "OptionalGetElement", "MemcpyFromHost", "MemcpyToHost"),
        lambda node: [replace(value) for value in node.present_inputs],
    ),
    "Dropout": lambda node: [replace(node[0]), Value(node[0].shape, messages.TensorProto.BOOL)],
    "Reshape": _infer_reshape,
    "Range": _infer_range,
    **dict.fromkeys(("Resize", "Upsample"), _infer_resize),
    "MaxUnpool": _infer_unpool,
    "Crop": _infer_crop,
    "CropAndResize": lambda node: [
        Value((node[1].dims[0], node[0].dims[1], *node.get_argument("", 3)), node[0].dtype)
    ],
    "DynamicSlice": lambda node: [create_view_rule(apply_slice)(node)],
    "ExpandDims": _infer_expand_dims,
    "UnfoldTensor": _infer_unfold,
    "Trilu": lambda node: [Value(node[0].dims, node[0].dtype)],
    "TorchEmbedding": lambda node: [Value((*node[1].dims, node[0].dims[1]), node[0].dtype)],
    "QLinearWhere": lambda node: _infer_broadcast(node, (0, 1, 4), node[1].dtype),
    "MulInteger": lambda node: _infer_broadcast(node, (0, 2), messages.TensorProto.INT32),
    "GatherBlockQuantized": _infer_quantized_gather,
    "QLinearReduceMean": lambda node: [infer_reduction(node, node.attributes["axes"])],
    "QLinearConcat": lambda node: [
        infer_concatenation(node.present_inputs[2::3], node.attributes["axis"])
    ],
    "SplitToSequence": _infer_split_to_sequence,
    "SequenceConstruct": lambda node: [Value(items=node.present_inputs)],
    "SequenceEmpty": lambda node: [Value(items=[])],
    "SequenceInsert": _infer_sequence_insert,
    "SequenceErase": _infer_sequence_erase,
    "SequenceAt": lambda node: [
        replace(_get_sequence_items(node)[node.get_argument("position", 1)[0]])
    ],
    "SequenceLength": lambda node: [create_constant(np.int64(len(_get_sequence_items(node))))],
    "ConcatFromSequence": lambda node: [
        infer_concatenation(
            _get_sequence_items(node),
            node.attributes["axis"],
            node.attributes.get("new_axis", False),
        )
    ],
}
