"""Counting If, Loop and Scan: each subgraph is counted once per execution."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from scnnbench.analyzer import formulas
from scnnbench.analyzer.onnx.shape_rules import infer_concatenation
from scnnbench.analyzer.onnx.values import Node, Value, create_constant
from scnnbench.analyzer.trace import OpRecord
from scnnbench.models.onnx.messages import messages

MAX_UNROLLED_OPS = 2_000_000  # loop iterations beyond this many operators are uncounted

# Runs a subgraph on its inputs, appends its operators to the trace, and returns its outputs.
SubgraphRunner = Callable[[messages.GraphProto, list[Value]], list[Value]]
# The node's outputs, and whether all of its MACs were counted.
ControlFlowResult = tuple[list[Value], bool]


def _sum_macs(ops: list[OpRecord]) -> int:
    return sum(op.cost.macs for op in ops)


def _has_no_macs(ops: list[OpRecord]) -> bool:
    return all(not op.cost.macs and op.cost.kind != "uncounted" for op in ops)


def _merge_alternatives(first: Value, second: Value) -> Value:
    """Return a value that has only the properties common to `first` and `second`."""
    shape = None
    if (
        first.shape is not None
        and second.shape is not None
        and len(first.shape) == len(second.shape)
    ):
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    allocation = first.allocation if first.allocation.is_activation else Value().allocation
    return Value(shape, first.dtype, None, allocation, first.requires_grad or second.requires_grad)


def _run_if(node: Node, run_subgraph: SubgraphRunner, ops: list[OpRecord]) -> ControlFlowResult:
    """Count the selected branch, or the one with fewer MACs if the condition is unknown."""
    branches = [node.attributes["then_branch"], node.attributes["else_branch"]]
    if node[0].data is not None:
        return run_subgraph(branches[0 if node[0].data.all() else 1], []), True
    start, branch_results = len(ops), []
    for branch in branches:
        outputs = run_subgraph(branch, [])
        branch_results.append((ops[start:], outputs))
        del ops[start:]
    (min_ops, outputs), (max_ops, other_outputs) = sorted(
        branch_results, key=lambda result: _sum_macs(result[0])
    )
    ops += min_ops
    mac_totals = [
        (_sum_macs(branch_ops), _sum_macs([op for op in branch_ops if op.cost.kind == "conv"]))
        for branch_ops in (min_ops, max_ops)
    ]
    is_exact = mac_totals[0] == mac_totals[1] and all(op.cost.kind != "uncounted" for op in max_ops)
    return [
        _merge_alternatives(a, b) for a, b in zip(outputs, other_outputs, strict=True)
    ], is_exact


def _run_loop(node: Node, run_subgraph: SubgraphRunner, ops: list[OpRecord]) -> ControlFlowResult:
    body, max_trip_count, condition = node.attributes["body"], node.get(0), node.get(1)
    carried = [value or Value() for value in node.inputs[2:]]
    trip_count = (
        int(max_trip_count.data.item())
        if max_trip_count and max_trip_count.data is not None
        else None
    )
    keep_going, start = condition or create_constant(True), len(ops)
    iterations: list[list[Value]] = []
    while trip_count is None or len(iterations) < trip_count:
        if keep_going.data is not None and not keep_going.data.all():
            break
        is_infinite = max_trip_count is None and condition is None
        op_count = len(ops) + len(iterations) * len(body.node)
        if (
            keep_going.data is None
            or (max_trip_count and trip_count is None)
            or is_infinite
            or op_count > MAX_UNROLLED_OPS
        ):
            return _run_unknown_iterations(node, run_subgraph, ops, carried, start)
        result = run_subgraph(
            body, [create_constant(np.int64(len(iterations))), keep_going, *carried]
        )
        # the body's condition is ignored if the node has no condition input
        keep_going = result[0] if condition else keep_going
        iterations.append(result[1 + len(carried) :])
        carried = result[1 : 1 + len(carried)]
    scan_outputs = zip(*iterations, strict=True)
    return [*carried, *(_stack_values(list(values), 0, ops, node) for values in scan_outputs)], True


def _run_unknown_iterations(
    node: Node, run_subgraph: SubgraphRunner, ops: list[OpRecord], carried: list[Value], start: int
) -> ControlFlowResult:
    """Run one more iteration to find its weights and shapes, and discard its operators."""
    op_count, body = len(ops), node.attributes["body"]
    control_inputs = [Value((), messages.TensorProto.INT64), Value((), messages.TensorProto.BOOL)]
    result = run_subgraph(
        body, [*control_inputs, *(replace(value, data=None) for value in carried)]
    )
    is_exact = _has_no_macs(ops[start:])
    del ops[op_count:]
    return [
        _merge_alternatives(old, new) for old, new in zip(carried, result[1:], strict=False)
    ], is_exact


def _run_scan(node: Node, run_subgraph: SubgraphRunner, ops: list[OpRecord]) -> ControlFlowResult:
    body, scan_input_count = node.attributes["body"], node.attributes["num_scan_inputs"]
    carried, sequences = (
        node.present_inputs[:-scan_input_count],
        node.present_inputs[-scan_input_count:],
    )
    if node.opset < 9 or not all(value.is_shape_known for value in sequences):
        return [], False
    axes = node.attributes.get("scan_input_axes") or [0] * scan_input_count
    trip_count = sequences[0].dims[axes[0]]
    slices = [
        replace(value, shape=tuple(np.delete(value.dims, axis).tolist()), data=None)
        for value, axis in zip(sequences, axes, strict=True)
    ]
    if len(ops) + trip_count * len(body.node) > MAX_UNROLLED_OPS:
        return [], False
    iterations = []
    for _ in range(trip_count):
        result = run_subgraph(body, [*carried, *slices])
        iterations.append(result[len(carried) :])
        carried = result[: len(carried)]
    scan_outputs = [list(values) for values in zip(*iterations, strict=True)]
    axes = node.attributes.get("scan_output_axes") or [0] * len(scan_outputs)
    stacked = [_stack_values(*pair, ops, node) for pair in zip(scan_outputs, axes, strict=True)]
    return [*carried, *stacked], True


def _stack_values(values: list[Value], axis: int, ops: list[OpRecord], node: Node) -> Value:
    stacked = infer_concatenation(values, axis, new_axis=True)
    stacked.requires_grad = any(value.requires_grad for value in values)
    stacked.allocation.nbytes = stacked.to_tensor_info().nbytes
    reads = [value.to_tensor_info() for value in values]
    ops.append(OpRecord(node.layer, node.op, formulas.COPY, reads, [stacked.to_tensor_info()]))
    return stacked


CONTROL_FLOW_HANDLERS = {"If": _run_if, "Loop": _run_loop, "Scan": _run_scan}
