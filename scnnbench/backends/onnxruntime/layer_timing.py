"""Maps the fused and renamed kernels of an ONNX Runtime trace to the nodes of the source file."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx

from scnnbench.backends.runner import LayerSamples
from scnnbench.models.onnx.file import read_structure

TRACE_WARMUP_CALLS = 2
_OPERATOR_SUBSTRINGS_BY_KIND = {
    "conv": ("Conv",),
    "dense": ("Gemm", "MatMul"),
    "pool": ("Pool", "ReduceMean"),
    "norm": ("Normalization",),
    "activation": ("Relu", "Gelu", "Tanh", "Sigmoid", "Clip", "Softmax", "HardSwish"),
}
# The graph optimizers add these to the name of the node or output that they replace.
_OPTIMIZER_AFFIX = re.compile(
    r"^fused |(_token_\d+|_nchwc|_nhwc|_quant|_bn|_mul|_q_to_dq|/\w*Fusion\w*/?)$"
)
_FUSIBLE_OPERATORS = {"BatchNormalization", "Add", "Mul", "Identity", "LeakyRelu", "HardSigmoid"}


def extract_layer_samples(
    events: list[dict[str, Any]], source_path: Path, call_count: int
) -> list[LayerSamples]:
    """`events` are the kernel events of TRACE_WARMUP_CALLS calls and then `call_count` calls."""
    durations_ms: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        kernel_name = event["name"].removesuffix("_kernel_time")
        durations_ms[kernel_name, event["args"]["op_name"]].append(event["dur"] / 1000)
    graph = _SourceGraph(source_path)
    source_nodes = {kernel: graph.find_source_node(*kernel) for kernel in durations_ms}
    kernel_node_names = {node.name for node in source_nodes.values() if node is not None}
    layers: dict[str, LayerSamples] = {}
    for (kernel_name, operator), times_ms in durations_ms.items():
        # A kernel in a loop body runs several times per call.
        runs_per_call = max(1, len(times_ms) // (call_count + TRACE_WARMUP_CALLS))
        offsets = range(0, len(times_ms), runs_per_call)[-call_count:]
        samples_ms = [sum(times_ms[offset : offset + runs_per_call]) for offset in offsets]
        first_node = source_nodes[kernel_name, operator]
        nodes = [] if first_node is None else graph.list_fused_nodes(first_node, kernel_node_names)
        node_names = tuple(node.name or node.output[0] for node in nodes)
        # The first node's full name locates the layer, so the others can be short.
        short_names = [node.name if node.name.isalnum() else node.op_type for node in nodes[1:]]
        label = "+".join([*node_names[:1], *short_names]) or f"({operator})"
        if label in layers:
            pairs = zip(layers[label].samples_ms, samples_ms, strict=False)
            samples_ms = [previous_ms + sample_ms for previous_ms, sample_ms in pairs]
        kind = _get_layer_kind(first_node.op_type if first_node else "")
        layers[label] = LayerSamples(label, kind, samples_ms, node_names)
    return list(layers.values())


class _SourceGraph:
    def __init__(self, path: Path) -> None:
        nodes = read_structure(path).graph.node
        self._producers = {output: node for node in nodes for output in node.output}
        self._nodes_by_name = self._producers | {node.name: node for node in nodes}
        self._consumers = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._consumers[name].append(node)

    def find_source_node(self, kernel_name: str, operator: str) -> onnx.NodeProto | None:
        """Return the node that a kernel implements, or None if the runtime inserted the kernel."""
        while kernel_name not in self._nodes_by_name and _OPTIMIZER_AFFIX.search(kernel_name):
            kernel_name = _OPTIMIZER_AFFIX.sub("", kernel_name, count=1)
        node = named_node = self._nodes_by_name.get(kernel_name)
        if not _is_conv_or_matmul(operator):
            return named_node
        # A fused kernel is named after its last output: walk back to the convolution or matmul.
        while node is not None and not _is_conv_or_matmul(node.op_type):
            if not _is_fusible(node):
                return named_node
            if node.op_type == "BatchNormalization" and not self._follows_conv_or_matmul(node):
                return node  # the runtime runs an unfused batch norm as a 1×1 convolution
            producers = (self._producers[name] for name in node.input if name in self._producers)
            node = next(producers, None)
        return node or named_node

    def _follows_conv_or_matmul(self, node: onnx.NodeProto) -> bool:
        producer = self._producers.get(node.input[0])
        return producer is not None and _is_conv_or_matmul(producer.op_type)

    def list_fused_nodes(
        self, node: onnx.NodeProto, kernel_node_names: set[str]
    ) -> list[onnx.NodeProto]:
        """Return `node` and the chain of its consumers that are not in `kernel_node_names`."""
        nodes = [node]
        while len(consumers := self._consumers[node.output[0]]) == 1:
            node = consumers[0]
            if node.name in kernel_node_names or not _is_fusible(node):
                break
            if node.op_type != "Identity":
                nodes.append(node)
        return nodes


def _get_layer_kind(operator: str) -> str:
    for kind, substrings in _OPERATOR_SUBSTRINGS_BY_KIND.items():
        if any(substring in operator for substring in substrings):
            return kind
    return "other"


def _is_conv_or_matmul(operator: str) -> bool:
    return _get_layer_kind(operator) in ("conv", "dense")


def _is_fusible(node: onnx.NodeProto) -> bool:
    return node.op_type in _FUSIBLE_OPERATORS or _get_layer_kind(node.op_type) == "activation"
