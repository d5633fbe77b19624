"""The reader for ONNX files: a traversal of the graph that propagates shapes instead of tensors."""

from collections import ChainMap, Counter
from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from scnnbench.analyzer import formulas
from scnnbench.analyzer.custom import CUSTOM_FORMULAS
from scnnbench.analyzer.onnx.control_flow import CONTROL_FLOW_HANDLERS
from scnnbench.analyzer.onnx.declarations import DeclaredShapes
from scnnbench.analyzer.onnx.folding import fold_constants
from scnnbench.analyzer.onnx.graphs import (
    compute_body_key,
    instantiate_function,
    sort_topologically,
)
from scnnbench.analyzer.onnx.inputs import bind_inputs
from scnnbench.analyzer.onnx.mac_ops import MacOperator, find_mac_operator, get_output_dtype
from scnnbench.analyzer.onnx.non_mac_ops import get_non_mac_kind
from scnnbench.analyzer.onnx.shapes import ShapeInference
from scnnbench.analyzer.onnx.values import (
    FLOAT_TYPES,
    Node,
    Origin,
    UnknownShapeError,
    Value,
    create_constant,
    create_stored_value,
)
from scnnbench.analyzer.onnx.weights import WeightCounter, derive_projection, derive_sources
from scnnbench.analyzer.trace import Allocation, Cost, LayerInfo, OpRecord, Trace
from scnnbench.errors import InputError
from scnnbench.models.layers.types import format_shape
from scnnbench.models.onnx.file import read_structure
from scnnbench.models.onnx.messages import messages
from scnnbench.models.spec import ModelSpec

Scope = MutableMapping[str, Any]
_MAX_NESTING_DEPTH = 64
_NON_DIFFERENTIABLE_OPS = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})
_UNKNOWN_SHAPE_NOTE = (
    "Some shapes depend on the data or on an unknown operator. Tensors with such a shape are "
    "excluded from other_ops, bytes_moved and peak_activation_bytes."
)


def read_onnx(model: ModelSpec) -> Trace:
    """Return the trace of the ONNX file at `model.path`."""
    assert model.path is not None
    proto = read_structure(model.path)
    bindings = bind_inputs(proto.graph, model)
    walker = _GraphWalker(proto, bindings.symbols)
    outputs = walker.run_graph(walker.prepare_graph(proto.graph, "", "", ()), dict(bindings.values))
    trace = walker.trace
    trace.outputs = [value.to_tensor_info() for value in outputs]
    trace.inputs, trace.run_count = bindings.format_inputs(), bindings.run_count
    trace.notes = [*bindings.notes, *trace.notes, *walker.weights.list_notes()]
    trace.trainable_params, trace.weight_bytes = walker.weights.params, walker.weights.nbytes
    call_counts = Counter(op.layer for op in trace.ops)
    for name, info in trace.layers.items():
        info.calls = call_counts[name] * bindings.run_count
    return trace


@dataclass
class _Graph:
    """A graph at one call site. It is prepared once, and can be run many times."""

    proto: messages.GraphProto
    nodes: list[tuple[str, messages.NodeProto]]
    initializers: dict[str, Value]
    constants: dict[str, Value]  # outputs of Constant and ConstantOfShape nodes, by name
    types: dict[str, messages.TypeProto]
    prefix: str
    definition: Hashable


class _GraphWalker:
    def __init__(self, model: messages.ModelProto, symbols: dict[str, int]) -> None:
        self.trace, self.shapes = Trace(separator="/"), ShapeInference()
        self.declarations = DeclaredShapes(model.graph, symbols)
        self.weights = WeightCounter(
            any(tensor.data_type in FLOAT_TYPES for tensor in model.graph.initializer)
        )
        imports = [entry for function in model.functions for entry in function.opset_import]
        imports += model.opset_import
        versions = {entry.domain or "ai.onnx": entry.version for entry in imports}
        self.opset = versions.get("ai.onnx", 1)
        self.functions = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
        }
        self._graphs: dict[str, _Graph] = {}
        self._definitions: dict[Hashable, tuple[dict[str, Value], dict[str, Value]]] = {}
        self._name_counts: Counter[str] = Counter()
        self._nesting_depth = 0

    def prepare_graph(
        self, proto: messages.GraphProto, call_site: str, prefix: str, definition: Hashable
    ) -> _Graph:
        """Return the graph for `call_site`. Graphs with equal `definition` share their weights."""
        if call_site not in self._graphs:
            if definition not in self._definitions:
                tensors: dict[str, Any] = {tensor.name: tensor for tensor in proto.initializer}
                tensors |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
                initializers = {
                    name: create_stored_value(tensors[name], Origin.INITIALIZER) for name in tensors
                }
                self._definitions[definition] = initializers, {}
            initializers, constants = self._definitions[definition]
            nodes = [
                (self._create_layer_name(node, prefix), node)
                for node in sort_topologically(proto.node)
            ]
            infos = (*proto.value_info, *proto.output, *proto.input)
            types = {info.name: info.type for info in infos}
            self._graphs[call_site] = _Graph(
                proto, nodes, initializers, constants, types, prefix, definition
            )
        return self._graphs[call_site]

    def _create_layer_name(self, node: messages.NodeProto, prefix: str) -> str:
        """Return a unique layer name for `node`, with a suffix such as "#2" for duplicates."""
        base_name = name = prefix + (node.name or node.op_type)
        while self._name_counts[name]:
            self._name_counts[base_name] += 1
            name = f"{base_name}#{self._name_counts[base_name]}"
        self._name_counts[name] += 1
        return name

    def run_graph(self, graph: _Graph, scope: Scope) -> list[Value]:
        """Record the nodes of `graph`, add their values to `scope`, and return its outputs."""
        scope.update(graph.initializers)
        for layer, proto in graph.nodes:
            try:
                inputs = [scope[name] if name else None for name in proto.input[:]]
            except KeyError as missing_name:
                raise InputError(
                    f"Invalid ONNX graph: input {missing_name} of node '{layer}' is not a graph "
                    "input, an initializer or a node output."
                ) from None
            node = Node(proto, layer, inputs, self.opset, graph.types)
            try:
                outputs = self._visit_node(node, graph, scope)
            except InputError:
                raise
            except (ValueError, LookupError, ArithmeticError, TypeError) as error:
                raise InputError(_describe_node_error(node, error)) from None
            outputs += [Value() for _ in node.output_names[len(outputs) :]]
            scope.update(zip(node.output_names, outputs, strict=False))
        return [scope.get(output.name) or Value() for output in graph.proto.output]

    def _run_subgraph(self, graph: _Graph, scope: Scope, inputs: list[Any]) -> list[Value]:
        self._nesting_depth += 1
        if self._nesting_depth > _MAX_NESTING_DEPTH:
            raise InputError(
                f"The ONNX graph is nested more than {_MAX_NESTING_DEPTH} levels deep."
            )
        for index, graph_input in enumerate(graph.proto.input):
            scope[graph_input.name] = inputs[index] if index < len(inputs) else None
        outputs = self.run_graph(graph, scope)
        self._nesting_depth -= 1
        return outputs

    def _visit_node(self, node: Node, graph: _Graph, scope: Scope) -> list[Value]:
        if node.full_name == "Constant":
            name = node.output_names[0]
            if name not in graph.constants:
                graph.constants[name] = _read_constant_node(node)
            return [graph.constants[name]]
        is_registered = node.full_name in CUSTOM_FORMULAS or node.op in CUSTOM_FORMULAS
        function = self.functions.get((node.proto.domain, node.op, node.proto.overload))
        if function is not None and not is_registered:
            body = self._graphs.get(node.layer) or self.prepare_graph(
                instantiate_function(function, node.proto),
                node.layer,
                f"{node.layer}/",
                compute_body_key(node.proto, graph.definition),
            )
            return self._run_subgraph(body, {}, node.inputs)
        if node.full_name in CONTROL_FLOW_HANDLERS and not is_registered:
            return self._visit_control_flow(node, graph, scope)
        return self._visit_operator(node, graph)

    def _visit_control_flow(self, node: Node, graph: _Graph, scope: Scope) -> list[Value]:
        def run_subgraph(subgraph: messages.GraphProto, inputs: list[Value]) -> list[Value]:
            name = next(key for key, value in node.attributes.items() if value is subgraph)
            definition = (graph.definition, *node.output_names, name)
            prepared = self.prepare_graph(
                subgraph, f"{node.layer}\0{name}", graph.prefix, definition
            )
            return self._run_subgraph(prepared, ChainMap({}, scope), inputs)

        self.trace.layers.setdefault(node.layer, LayerInfo(node.op))
        outputs, is_exact = CONTROL_FLOW_HANDLERS[node.op](node, run_subgraph, self.trace.ops)
        if not is_exact:
            self.trace.ops.append(OpRecord(node.layer, node.op, formulas.UNCOUNTED, [], []))
            self._add_note(f"The work of {node.op} depends on the data, so its minimum is counted.")
        return outputs

    def _visit_operator(self, node: Node, graph: _Graph) -> list[Value]:
        mac_op, kind = find_mac_operator(node), get_non_mac_kind(node)
        params = self.weights.count_node_weights(node, mac_op, kind)
        cost, outputs = self._count_mac_operator(node, mac_op) if mac_op else (None, None)
        outputs = (outputs or self.shapes.infer_outputs(node, kind))[: len(node.output_names)]
        outputs += [Value() for _ in node.output_names[len(outputs) :]]
        fold_constants(node, outputs)
        if graph.types:
            self.declarations.fill_shapes(node, outputs, kind)
        is_constant = _propagate_metadata(node, outputs, kind, graph.constants)
        if outputs and not is_constant:
            outputs[0].projection = derive_projection(node, outputs[0], mac_op, cost)
            if kind and not outputs[0].is_shape_known and outputs[0].items is None:
                node.notes.append(_UNKNOWN_SHAPE_NOTE)
        for note in node.notes:
            self._add_note(note)
        if is_constant and kind and not params:
            return outputs  # shape arithmetic, or preprocessing of a weight
        reads = [value.to_tensor_info() for value in node.present_inputs]
        named_outputs = [
            value for name, value in zip(node.output_names, outputs, strict=True) if name
        ]
        writes = [value.to_tensor_info() for value in named_outputs]
        shapes = [value.dims if value.is_shape_known else None for value in named_outputs]
        custom_formula = CUSTOM_FORMULAS.get(node.full_name) or CUSTOM_FORMULAS.get(node.op)
        if custom_formula and all(value.is_shape_known for value in node.present_inputs):
            cost = custom_formula.compute_cost(node.full_name, reads, shapes, node.attributes)
        elif kind == "pool" and "kernel_shape" in node.attributes:
            cost = formulas.count_pool(writes[0].shape, node.attributes["kernel_shape"])
        elif kind:
            cost = formulas.count_elementwise(kind, reads + writes)
        info = self.trace.layers.setdefault(node.layer, LayerInfo(node.op))
        info.output_shape = shapes[0] if shapes else None
        info.params += params
        op = OpRecord(node.layer, node.full_name, cost or formulas.UNCOUNTED, reads, writes)
        self.trace.ops.append(op)
        return outputs

    def _count_mac_operator(
        self, node: Node, mac_op: MacOperator
    ) -> tuple[Cost | None, list[Value] | None]:
        if node.domain.endswith("nchwc"):
            self._add_note("The graph uses a blocked layout, so padding channels are counted.")
            channels = node[1].dims[1] * node.attributes.get("group", 1)
            if node[0].is_shape_known:
                node[0].shape = (node[0].dims[0], channels, *node[0].dims[2:])
        try:
            cost, shapes = mac_op.rule(node)
        except UnknownShapeError:
            self._add_note(f"The input shape of a {node.op} node is known only at run time.")
            return None, None
        return cost, [Value(shape, get_output_dtype(node, mac_op)) for shape in shapes]

    def _add_note(self, text: str) -> None:
        if text not in self.trace.notes:
            self.trace.notes.append(text)


def _propagate_metadata(
    node: Node, outputs: list[Value], kind: str | None, constants: dict[str, Value]
) -> bool:
    """Set the allocation, gradient flag and sources of `outputs`.

    Return whether they are constant, that is, independent of the values of the model's inputs.
    """
    is_constant = node.op in ("Shape", "Size") or not any(
        value.allocation.is_activation
        for value in node.present_inputs[: 1 if node.op == "CastLike" else None]
    )
    requires_grad = node.op not in _NON_DIFFERENTIABLE_OPS and any(
        value.requires_grad for value in node.present_inputs
    )
    sources = derive_sources(node, outputs[0], constants) if is_constant and outputs else ()
    depends_on_input_shape = is_constant and any(
        value.allocation.is_activation or value.depends_on_input_shape
        for value in node.present_inputs
    )
    for value in outputs:
        value.depends_on_input_shape = depends_on_input_shape
        value.requires_grad = requires_grad and value.dtype != messages.TensorProto.BOOL
        value.sources, value.producer_op = sources, node.op
        shares_allocation = (kind == "view" and value is outputs[0]) or (is_constant and kind)
        if (
            shares_allocation
            and node.present_inputs
            and node[0].allocation.is_activation != is_constant
        ):
            value.allocation = node[0].allocation
        else:
            nbytes = sum(item.to_tensor_info().nbytes for item in value.items or [value])
            value.allocation = Allocation(nbytes, is_activation=not is_constant)
    return is_constant


def _read_constant_node(node: Node) -> Value:
    ((name, value),) = node.attributes.items()
    if name in ("value", "sparse_value"):
        return create_stored_value(value, Origin.CONSTANT)
    if "string" in name:
        return Value(
            np.shape(value), messages.TensorProto.STRING, None, Allocation(0, is_activation=False)
        )
    result = create_constant(np.array(value, np.int64 if "int" in name else np.float32))
    result.set_origin(Origin.CONSTANT)
    return result


def _describe_node_error(node: Node, error: Exception) -> str:
    shapes = [value.dims for value in node.present_inputs if value.is_shape_known and value.shape]
    inputs = " and ".join(map(format_shape, shapes[:2])) or "its inputs"
    cause = str(error) if isinstance(error, ValueError) else f"the node is malformed ({error!r})"
    return f"Node {node.layer} ({node.op}) failed on {inputs}: {cause}. Check the input shape."
