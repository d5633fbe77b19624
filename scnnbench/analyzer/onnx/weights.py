"""Classifying a graph's stored tensors as parameters or as other constants, by their use."""

from collections.abc import Container
from dataclasses import dataclass, field
from math import prod

from scnnbench.analyzer.onnx.mac_ops import MacOperator
from scnnbench.analyzer.onnx.non_mac_ops import (
    ALL_INDICES,
    CANDIDATE_WEIGHT_INDICES,
    WEIGHT_INDICES,
)
from scnnbench.analyzer.onnx.packing import count_unpacked_elements
from scnnbench.analyzer.onnx.values import (
    ITEM_SIZES,
    Node,
    Origin,
    Projection,
    StoredTensor,
    Value,
    read_tensor_data,
)
from scnnbench.analyzer.trace import Cost
from scnnbench.models.onnx.messages import messages

_ADDITION_OPS = ("Add", "Sum", "QLinearAdd")
# Operators that exporters insert between a matmul or convolution and its bias or scale.
_PROJECTION_PRESERVING_OPS = frozenset(
    {*_ADDITION_OPS, "Mul", "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
    | {"Transpose", "QuantizeLinear", "DequantizeLinear", "BatchNormalization"}
)


@dataclass
class WeightCounter:
    """Counts each stored tensor once, at the first node that uses it as a weight."""

    # Some converters store every weight in a Constant node. Others store masks and grids there.
    has_initializers: bool
    params: int = 0
    nbytes: int = 0
    _filled_params: int = 0
    _ambiguous_tensors: set[StoredTensor] = field(default_factory=set)

    def count_node_weights(self, node: Node, mac_op: MacOperator | None, kind: str | None) -> int:
        """Mark the weights that `node` reads, and return the size of those not counted before."""
        if not any(value.sources for value in node.present_inputs):
            return 0
        previous_params = self.params
        weight_indices: Container[int] = (
            mac_op.weight_indices if mac_op else WEIGHT_INDICES.get(node.op, ())
        )
        candidate_indices = (
            ALL_INDICES if not mac_op and not kind else CANDIDATE_WEIGHT_INDICES.get(node.op, ())
        )
        has_activation = any(value.allocation.is_activation for value in node.present_inputs)
        for index, value in enumerate(node.inputs):
            if value is None or not value.sources:
                continue
            if mac_op and index in weight_indices:
                # A uniform constant times another constant is an initial state, not a weight.
                weights = [
                    stored for stored in value.sources if has_activation or not _is_uniform(stored)
                ]
            elif value.dtype == messages.TensorProto.INT32:
                continue
            elif index in weight_indices:
                weights = [
                    stored for stored in value.sources if self._is_layer_weight(stored, value, node)
                ]
            elif index in candidate_indices and has_activation:
                weights = [
                    stored for stored in value.sources if self._is_learned(stored, value, node)
                ]
            else:
                continue
            value.requires_grad = value.requires_grad or bool(weights)
            for stored in weights:
                self._count_weight(stored, node, index)
        return self.params - previous_params

    def list_notes(self) -> list[str]:
        """Return the assumptions made in counting the parameters."""
        notes = []
        if self._filled_params:
            notes.append(
                f"params includes {self._filled_params:,} weights that ConstantOfShape nodes "
                "generate, and that the file does not store."
            )
        if excluded := sum(
            stored.size for stored in self._ambiguous_tensors if not stored.is_counted
        ):
            notes.append(
                f"params excludes {excluded:,} values in Constant or ConstantOfShape nodes that "
                "shift or scale activations. They are assumed to be fixed, like masks and grids."
            )
        return notes

    def _is_stored_as_weight(self, stored: StoredTensor) -> bool:
        """Whether `stored` has an origin that this graph uses for weights."""
        if stored.origin is Origin.FILL:
            return self._filled_params > 0
        return stored.origin is Origin.INITIALIZER or not self.has_initializers

    def _is_layer_weight(self, stored: StoredTensor, value: Value, node: Node) -> bool:
        """Classify an embedding table, or the scale or bias of a normalization or activation."""
        if self._is_stored_as_weight(stored):
            return True
        if node.op == "Gather":  # a vector with constant indices is shape arithmetic
            return node[1].allocation.is_activation or (
                len(value.shape or ()) > 1 and not _is_uniform(stored)
            )
        # Exporters give a normalization without affine parameters constant ones and zeros.
        if "Norm" in node.op and _is_uniform(stored):
            self._ambiguous_tensors.add(stored)
            return False
        return True

    def _is_learned(self, stored: StoredTensor, value: Value, node: Node) -> bool:
        """Classify a tensor that is combined element-wise with an activation."""
        if any(operand.producer_op == "DynamicQuantizeLinear" for operand in node.present_inputs):
            return False  # a weight's quantization scale, times its input's
        projection = _find_projection(node)
        if stored.size == 1:
            if projection is None or projection.has_bias or node.op not in _ADDITION_OPS:
                return False
            if value.shape:
                return projection.channels == 1 or self._is_stored_as_weight(stored)
            return projection.channels == 1 and self._is_stored_as_weight(stored)
        is_per_channel = projection is not None and stored.size == projection.channels
        if is_per_channel or self._is_stored_as_weight(stored):
            return True
        if stored.origin is Origin.CONSTANT:
            self._ambiguous_tensors.add(stored)
        return False

    def _count_weight(self, stored: StoredTensor, node: Node, index: int) -> None:
        if stored.is_counted:
            return
        stored.is_counted = True
        size = stored.unpacked_size or count_unpacked_elements(node, index, stored.size)
        self.nbytes += int(stored.size * ITEM_SIZES.get(stored.dtype, 4))
        self.params += size
        self._filled_params += size * (stored.origin is Origin.FILL)


def _is_uniform(stored: StoredTensor) -> bool:
    """Whether `stored` is not an initializer and repeats a single value."""
    if stored.origin is not Origin.CONSTANT or stored.proto is None:
        return stored.origin is Origin.FILL
    data = read_tensor_data(stored.proto)
    return data is not None and data.size > 0 and bool((data == data.flat[0]).all())


def _find_projection(node: Node) -> Projection | None:
    return next((value.projection for value in node.present_inputs if value.projection), None)


def derive_projection(
    node: Node, output: Value, mac_op: MacOperator | None, cost: Cost | None
) -> Projection | None:
    """Return the convolution or linear layer that `output` is an affine function of, if any."""
    if mac_op is not None:
        if cost is None or cost.kind not in ("conv", "linear"):
            return None
        axis = 1 if cost.kind == "conv" and not node.is_channels_last else -1
        # The `other_ops` of a matmul or convolution are its bias additions.
        return Projection(output.dims[axis] if output.dims else 1, has_bias=cost.other_ops > 0)
    projection = _find_projection(node) if node.op in _PROJECTION_PRESERVING_OPS else None
    if projection is None:
        return None
    operands = [value for value in node.present_inputs if value.projection is not projection]
    if any(
        not value.is_shape_known or prod(value.dims) > projection.channels for value in operands
    ):
        return projection if node.op == "Reshape" else None
    return projection._replace(has_bias=True) if node.op in _ADDITION_OPS else projection


def derive_sources(
    node: Node, output: Value, constants: dict[str, Value]
) -> tuple[StoredTensor, ...]:
    """Return the stored tensors that the constant `output` of `node` is derived from.

    `constants` caches ConstantOfShape results, so that a loop body's weights count once.
    """
    if (
        node.op == "ConstantOfShape"
        and output.is_shape_known
        and not node[0].depends_on_input_shape
    ):
        if node.proto.output[0] not in constants:
            output.set_origin(Origin.FILL)
        return constants.setdefault(node.proto.output[0], output).sources
    if node.op in ("Shape", "Size", "ConstantOfShape", "Range"):
        return ()
    source_inputs = (
        node.present_inputs
        if node.op in (*CANDIDATE_WEIGHT_INDICES, "Div", "Sub")
        else node.present_inputs[:1]
    )
    if node.op != "DequantizeLinear":  # int32 is for sizes and indices, or for a quantized bias
        source_inputs = [
            value for value in source_inputs if value.dtype != messages.TensorProto.INT32
        ]
    sources = dict.fromkeys(stored for value in source_inputs for stored in value.sources)
    if node.op in ("Unpack", "DequantizePacked") and len(sources) == 1 and output.is_shape_known:
        next(iter(sources)).unpacked_size = prod(output.dims)
    return tuple(stored for stored in sources if len(source_inputs) == 1 or stored.size > 1)
