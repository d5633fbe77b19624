"""Preparing the nodes of a graph or a function for traversal."""

from collections.abc import Hashable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from scnnbench.errors import InputError
from scnnbench.models.onnx.messages import messages


def sort_topologically(nodes: Sequence[messages.NodeProto]) -> list[messages.NodeProto]:
    """Return `nodes` in topological order.

    ONNX requires this order, but runtimes accept any, so edited graphs may be unsorted.
    """
    node_list = list(nodes)
    producer_indices = {
        name: index for index, node in enumerate(node_list) for name in node.output[:] if name
    }
    dependencies = [
        [producer_indices[name] for name in _iter_input_names(node) if name in producer_indices]
        for node in node_list
    ]
    if all(
        producer < index for index, producers in enumerate(dependencies) for producer in producers
    ):
        return node_list
    try:
        return [
            node_list[index]
            for index in TopologicalSorter(dict(enumerate(dependencies))).static_order()
        ]
    except CycleError:
        raise InputError("Invalid ONNX graph: it has a cycle.") from None


def _iter_input_names(node: messages.NodeProto) -> Iterator[str]:
    """Yield the names that `node` reads, including outer-scope names in its subgraphs."""
    yield from node.input[:]  # a slice is faster than iterating over a protobuf field
    for attribute in node.attribute[:]:
        if attribute.HasField("g"):
            graph = attribute.g
            local_names = {name for inner_node in graph.node for name in inner_node.output}
            local_names.update(
                declaration.name for declaration in (*graph.input, *graph.initializer)
            )
            yield from (
                name
                for inner_node in graph.node
                for name in _iter_input_names(inner_node)
                if name not in local_names
            )


def compute_body_key(call: messages.NodeProto, caller: Hashable) -> Hashable:
    """Return a key that is equal for calls whose function bodies contain the same constants."""
    attributes = tuple(attribute.SerializeToString() for attribute in call.attribute)
    # The data of a large tensor attribute is not loaded, so it cannot be compared.
    has_tensor = any(attribute.HasField("t") for attribute in call.attribute)
    call_site = (caller, *call.output) if has_tensor else None
    return call.domain, call.op_type, call.overload, attributes, call_site


def instantiate_function(
    function: messages.FunctionProto, call: messages.NodeProto
) -> messages.GraphProto:
    """Return `function` as a graph, with attribute references resolved from `call`."""
    body = messages.GraphProto(node=function.node)
    body.input.extend(messages.ValueInfoProto(name=name) for name in function.input)
    body.output.extend(messages.ValueInfoProto(name=name) for name in function.output)
    arguments = {
        argument.name: argument for argument in (*function.attribute_proto, *call.attribute)
    }
    graphs = [body]
    for graph in graphs:  # subgraphs are appended during the iteration
        for node in graph.node:
            for attribute in list(node.attribute):
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in arguments:
                    attribute.CopyFrom(arguments[reference])
                    attribute.name = name
                elif reference:
                    node.attribute.remove(attribute)
                elif attribute.HasField("g"):
                    graphs.append(attribute.g)
    return body
