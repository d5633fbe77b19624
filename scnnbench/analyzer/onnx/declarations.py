"""When a shape that the file declares (`value_info`, graph outputs) may be used.

Declarations go stale when a graph is edited or its inputs are made dynamic. They are therefore
used only for a shape that the graph does not imply, and only if nothing indicates staleness.
"""

from collections.abc import Iterable

from scnnbench.analyzer.onnx.inference import parse_tensor_type
from scnnbench.analyzer.onnx.values import Node, PartialShape, Value
from scnnbench.models.onnx.messages import messages

_DATA_DEPENDENT_SHAPES = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
_UNNAMED = "?"  # the symbol of a dynamic dimension that has no name


class DeclaredShapes:
    def __init__(self, graph: messages.GraphProto, symbols: dict[str, int]) -> None:
        initializers = {tensor.name for tensor in graph.initializer}
        inputs = [info.type for info in graph.input if info.name not in initializers]
        self._symbols, self._input_symbols = symbols, _list_symbols(inputs)
        self._unchecked_declarations: list[tuple[messages.TypeProto, PartialShape | None]] = []
        self._is_stale = False

    def fill_shapes(self, node: Node, outputs: list[Value], kind: str | None) -> None:
        """Set each unknown shape in `outputs` to its declared shape, if that is usable."""
        for name, value in zip(node.output_names, outputs, strict=True):
            if name not in node.types or value.items is not None:
                continue
            declaration = node.types[name]
            self._unchecked_declarations.append((declaration, value.shape))
            if value.is_shape_known or _depends_on_data(node, kind):
                continue
            shape, dtype = parse_tensor_type(declaration, self._symbols)
            if shape is None or None in shape or not self._is_current(node, declaration):
                continue
            value.shape, value.dtype = shape, dtype
            node.notes.append(
                f"The output shape of {node.full_name} cannot be inferred, so the shape that the "
                "file declares is used. Later counts are correct only if that shape is."
            )

    def _is_current(self, node: Node, declaration: messages.TypeProto) -> bool:
        """Whether no declaration so far contradicts the graph, and `declaration` varies with
        every dynamic dimension of the node's inputs."""
        while self._unchecked_declarations and not self._is_stale:
            earlier_declaration, inferred = self._unchecked_declarations.pop()
            self._is_stale = _contradicts(
                parse_tensor_type(earlier_declaration, self._symbols)[0], inferred
            )
        required_symbols: set[str] = set()
        for name, value in zip(node.proto.input, node.inputs, strict=True):
            if value is not None and value.allocation.is_activation:
                is_declared = name in node.types and node.types[name].tensor_type.HasField("shape")
                declared_symbols = _list_symbols([node.types[name]]) if is_declared else set()
                # A fully static declaration may predate the dynamic inputs.
                required_symbols |= declared_symbols or self._input_symbols
        return not self._is_stale and required_symbols <= _list_symbols([declaration])


def _depends_on_data(node: Node, kind: str | None) -> bool:
    """Whether the output shape depends on input values. Unknown operators are assumed not to."""
    if node.op in _DATA_DEPENDENT_SHAPES or not all(
        value.is_shape_known for value in node.present_inputs
    ):
        return True
    shape_inputs = (
        node.present_inputs if node.op in ("ConstantOfShape", "Range") else node.present_inputs[1:]
    )
    return kind is not None and any(value.allocation.is_activation for value in shape_inputs)


def _contradicts(first: PartialShape | None, second: PartialShape | None) -> bool:
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        a != b and None not in (a, b) for a, b in zip(first, second, strict=True)
    )


def _list_symbols(types: Iterable[messages.TypeProto]) -> set[str]:
    """Return the names of the dynamic dimensions. An unknown rank counts as an unnamed one."""
    symbols = set()
    for tensor_type in (declaration.tensor_type for declaration in types):
        if not tensor_type.HasField("shape"):
            symbols.add(_UNNAMED)
        symbols |= {
            dim.dim_param or _UNNAMED for dim in tensor_type.shape.dim if dim.dim_value <= 0
        }
    return symbols
