"""The statically known properties of ONNX values, and nodes with their input values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from scnnbench.analyzer.trace import Allocation, Cost, Shape, TensorInfo
from scnnbench.models.onnx.messages import messages

PartialShape = tuple[int | None, ...]  # None for a data-dependent dimension
CostAndShapes = tuple[Cost, list[Shape | None]]  # an operator's cost and output shapes
RUNTIME_DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
MAX_FOLDED_ELEMENTS = 2**16  # constants up to this size are folded, for shape inference


_DTYPES_BY_NAME = dict(messages.TensorProto.DataType.items())
_NUMPY_TYPE_NAMES = "FLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
NUMPY_TYPES = {_DTYPES_BY_NAME[name]: np.dtype(name.lower()) for name in _NUMPY_TYPE_NAMES.split()}
NUMPY_TYPES[messages.TensorProto.FLOAT] = np.dtype(np.float32)
_DTYPES_BY_NUMPY_TYPE = {numpy_type: dtype for dtype, numpy_type in NUMPY_TYPES.items()}
# The names of the other types contain their bit width: BFLOAT16, INT4, FLOAT8E5M2.
ITEM_SIZES: dict[int, float] = {
    dtype: int(bits[0]) / 8
    for name, dtype in _DTYPES_BY_NAME.items()
    if (bits := re.search(r"\d+", name))
} | {dtype: numpy_type.itemsize for dtype, numpy_type in NUMPY_TYPES.items()}
FLOAT_TYPES = frozenset(
    dtype for name, dtype in _DTYPES_BY_NAME.items() if "FLOAT" in name or name == "DOUBLE"
)
_ATTRIBUTE_FIELDS = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g"}


_ATTRIBUTE_TYPES = {code: name for name, code in messages.AttributeProto.AttributeType.items()}
_NON_WEIGHT_TYPES = frozenset(_DTYPES_BY_NAME[name] for name in ("INT64", "BOOL", "STRING"))


class Origin(Enum):
    INITIALIZER = auto()
    CONSTANT = auto()  # a Constant node
    FILL = auto()  # a ConstantOfShape node


class Projection(NamedTuple):
    """The convolution or linear layer that produced a value."""

    channels: int
    has_bias: bool


@dataclass(slots=True, eq=False)
class StoredTensor:
    """A tensor that the file stores, and that is a candidate weight."""

    size: int
    dtype: int
    origin: Origin
    proto: messages.TensorProto | None = None
    unpacked_size: int | None = None  # set if an operator unpacks it
    is_counted: bool = False


@dataclass(slots=True)
class Value:
    """What is known about a tensor or a sequence without running the graph."""

    shape: PartialShape | None = None
    dtype: int = messages.TensorProto.FLOAT
    data: np.ndarray | None = None
    allocation: Allocation = field(default_factory=lambda: Allocation(0))
    requires_grad: bool = False
    sources: tuple[StoredTensor, ...] = ()  # the stored tensors that a constant derives from
    items: "list[Value] | None" = None  # of a sequence
    producer_op: str = ""
    projection: Projection | None = None
    depends_on_input_shape: bool = False

    @property
    def is_shape_known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def dims(self) -> Shape:
        """The shape. Raises UnknownShapeError unless all dimensions are known."""
        if self.shape is None or None in self.shape:
            raise UnknownShapeError
        return self.shape  # type: ignore[return-value]

    def to_tensor_info(self) -> TensorInfo:
        """Return the value's metadata. A value of unknown shape has zero elements."""
        shape: Any = (0,) if self.shape is None or None in self.shape else self.shape
        return TensorInfo(shape, ITEM_SIZES.get(self.dtype, 4), self.requires_grad, self.allocation)

    def to_operand(self, shape: Shape | None = None) -> TensorInfo:
        """Return the metadata with `shape`, by default its own. Raises UnknownShapeError."""
        shape = self.dims if shape is None else shape
        return TensorInfo(shape, ITEM_SIZES.get(self.dtype, 4), self.requires_grad, self.allocation)

    def set_origin(self, origin: Origin, proto: messages.TensorProto | None = None) -> None:
        """Record that this value is a stored tensor, and so a candidate weight."""
        if self.dtype not in _NON_WEIGHT_TYPES:
            self.sources = (StoredTensor(prod(self.dims), self.dtype, origin, proto),)


class UnknownShapeError(Exception):
    """A formula requires a dimension that is not statically known."""


def create_constant(data: Any) -> Value:
    array = np.asarray(data)
    return Value(
        array.shape, _DTYPES_BY_NUMPY_TYPE[array.dtype], array, Allocation(0, is_activation=False)
    )


def create_stored_value(tensor: Any, origin: Origin) -> Value:
    """Return the value of a dense or sparse tensor. Only small tensors have their data read."""
    is_sparse = isinstance(tensor, messages.SparseTensorProto)
    shape, dtype = tuple(tensor.dims), (tensor.values if is_sparse else tensor).data_type
    value = Value(shape, dtype, None, Allocation(0, is_activation=False))
    size = prod(shape)
    value.set_origin(origin, None if is_sparse else tensor)
    can_affect_shapes = size <= (16 if dtype in FLOAT_TYPES else MAX_FOLDED_ELEMENTS)
    if (
        can_affect_shapes
        and not is_sparse
        and tensor.data_location != messages.TensorProto.EXTERNAL
    ):
        value.data = read_tensor_data(tensor)
    return value


def read_tensor_data(tensor: messages.TensorProto) -> np.ndarray | None:
    """Return the tensor's data, or None if it was not loaded or NumPy lacks its dtype."""
    dtype = NUMPY_TYPES.get(tensor.data_type)
    if dtype is None:
        return None
    if tensor.raw_data:
        flat = np.frombuffer(tensor.raw_data, dtype.newbyteorder("<")).astype(dtype)
    elif dtype == np.float16:  # stored as bit patterns in int32_data
        flat = np.array(tensor.int32_data, np.uint16).view(dtype)
    else:
        integer_data = tensor.int64_data or tensor.int32_data or tensor.uint64_data
        flat = np.array(integer_data or tensor.float_data or tensor.double_data).astype(dtype)
    return flat.reshape(tuple(tensor.dims)) if flat.size == prod(tensor.dims) else None


def _read_attribute(attribute: messages.AttributeProto) -> Any:
    kind = _ATTRIBUTE_TYPES[attribute.type]
    value = getattr(attribute, _ATTRIBUTE_FIELDS.get(kind, kind.lower()), None)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return list(value) if value is not None and kind.endswith("S") else value


class Node:
    """A graph node with the values of its inputs. An omitted optional input is None."""

    def __init__(
        self,
        proto: messages.NodeProto,
        layer: str,
        inputs: list[Value | None],
        opset: int,
        types: Mapping[str, messages.TypeProto] | None = None,
    ) -> None:
        self.proto, self.layer, self.inputs, self.opset = proto, layer, inputs, opset
        self.types = types or {}  # the declarations in the node's graph, by value name
        self.notes: list[str] = []  # assumptions made in counting this node
        self.op: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
        self.present_inputs = [value for value in inputs if value is not None]
        self.full_name = f"{self.domain}::{self.op}" if self.domain else self.op
        self.output_names: list[str] = proto.output[:]  # protobuf fields are slow to read

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: _read_attribute(attribute) for attribute in self.proto.attribute[:]}

    def get(self, index: int | None) -> Value | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Value:
        value = self.get(index)
        if value is None:
            raise ValueError(f"input {index + 1} is missing")
        return value

    def get_argument(self, name: str, index: int, default: Any = None) -> Any:
        """Return input `index` as a list, or else the attribute `name`, which old opsets use.

        Raises UnknownShapeError if the input is present and is not a known constant.
        """
        value = self.get(index)
        if value is None:
            return self.attributes.get(name, default)
        if value.data is None:
            raise UnknownShapeError
        return value.data.reshape(-1).tolist()

    @property
    def is_channels_last(self) -> bool:
        has_nhwc_name = self.op.startswith("Nhwc") or self.domain.endswith(".nhwc")
        return has_nhwc_name or bool(self.attributes.get("channels_last"))
