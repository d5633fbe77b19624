"""Reading an ONNX file's graph without loading its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from scnnbench.errors import InputError
from scnnbench.models.onnx.messages import messages

# Tensors up to this size keep their values, which shape inference may need.
_MAX_RETAINED_BYTES = 4096
# The limit for a Constant node's tensor, whose values distinguish a weight from a vector of ones.
_MAX_RETAINED_CONSTANT_BYTES = 65536
# Field numbers of onnx.proto that lead to tensors: message -> field -> message.
_NESTED_MESSAGE_TYPES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_TENSOR_DATA_FIELDS = frozenset({4, 5, 6, 7, 9, 10, 11})
_FIXED_WIDTHS = {1: 8, 5: 4}


def read_structure(path: Path) -> messages.ModelProto:
    """Parse an ONNX file, skipping the values of large tensors.

    Args:
        path: The file.

    Returns:
        The model. Large tensors keep only their dtypes and shapes.

    Raises:
        InputError: The file is truncated or is not an ONNX model.

    Example:
        >>> import tempfile
        >>> graph = messages.GraphProto(name="empty")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "model.onnx")
        ...     _ = path.write_bytes(messages.ModelProto(graph=graph).SerializeToString())
        ...     read_structure(path).graph.name
        'empty'
    """
    try:
        with path.open("rb") as file:
            model = messages.ModelProto.FromString(
                _strip_tensor_data(file, path.stat().st_size, "model")
            )
    except (DecodeError, RecursionError):
        model = None
    if model is None or not model.HasField("graph"):
        raise InputError(f"{path.name} is not an ONNX model, or is truncated. Export it again.")
    return model


def list_external_files(path: Path) -> list[Path]:
    """List an ONNX model's external data files.

    Args:
        path: The model file.

    Returns:
        The files that exist in or below the model's directory, sorted.

    Example:
        >>> import tempfile
        >>> graph = messages.GraphProto(name="empty")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "model.onnx")
        ...     _ = path.write_bytes(messages.ModelProto(graph=graph).SerializeToString())
        ...     list_external_files(path)
        []
    """
    names = {
        entry.value
        for tensor in _iterate_tensors(read_structure(path))
        for entry in tensor.external_data
        if entry.key == "location"
    }
    # ONNX forbids a location outside the directory. Such a file must not be sent to a cluster.
    local_names = [name for name in names if not Path(name).anchor and ".." not in Path(name).parts]
    return [path.parent / name for name in sorted(local_names) if (path.parent / name).is_file()]


def read_input_shapes(path: Path) -> list[tuple[int | None, ...]]:
    """Return the declared shape of each input that has one, with None for a dynamic dimension."""
    graph = read_structure(path).graph
    weight_names = {tensor.name for tensor in graph.initializer}
    return [
        tuple(max(dim.dim_value, 0) or None for dim in value.type.tensor_type.shape.dim)
        for value in graph.input
        if value.name not in weight_names and value.type.tensor_type.HasField("shape")
    ]


def _iterate_tensors(model: messages.ModelProto) -> Iterator[messages.TensorProto]:
    graphs: list[Any] = [model.graph, *model.functions]
    for graph in graphs:  # the list grows during iteration
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.HasField("g"):
                    graphs.append(attribute.g)


def _strip_tensor_data(file: BinaryIO, end: int, message_type: str) -> bytes:
    """Copy the protobuf message from the current offset to `end`, omitting large tensor data."""
    output = bytearray()
    while file.tell() < end:
        tag = _read_varint(file)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            output += _encode_varint(tag) + _encode_varint(_read_varint(file))
        elif wire_type in _FIXED_WIDTHS:
            output += _encode_varint(tag) + file.read(_FIXED_WIDTHS[wire_type])
        elif wire_type != 2 or (size := _read_varint(file)) > end - file.tell():
            raise DecodeError
        elif (
            size > _MAX_RETAINED_BYTES
            and message_type == "tensor"
            and field_number in _TENSOR_DATA_FIELDS
        ):
            file.seek(size, 1)
        else:
            limit = (
                _MAX_RETAINED_CONSTANT_BYTES
                if (message_type, field_number) == ("attribute", 5)
                else _MAX_RETAINED_BYTES
            )
            nested_type = (
                _NESTED_MESSAGE_TYPES[message_type].get(field_number) if size > limit else None
            )
            body = (
                _strip_tensor_data(file, file.tell() + size, nested_type)
                if nested_type
                else file.read(size)
            )
            output += _encode_varint(tag) + _encode_varint(len(body)) + body
    return bytes(output)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
