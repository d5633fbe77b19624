"""Costs and output shapes of the mixture-of-experts operators."""

from math import prod

from scnnbench.analyzer import formulas
from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.packing import count_unpacked_elements
from scnnbench.analyzer.onnx.values import CostAndShapes, Node


def count_grouped_matmul(node: Node) -> CostAndShapes:
    """Count GroupedMatMul: each row is multiplied by each matrix that `group_indices` selects."""
    _, inner_dim, width = node[1].dims
    if node.attributes.get("transB"):
        inner_dim, width = width, inner_dim
    if node[0].dims[-1] != inner_dim:
        raise ShapeError(f"expected {inner_dim} features")
    output, has_bias = (*node[2].dims, width), node.get(3) is not None
    cost = formulas.count_matmul(node[0].to_operand(), node[1].to_operand(), output, bias=has_bias)
    return cost, [output]


def count_experts(node: Node, weight_indices: tuple[int, int, int]) -> CostAndShapes:
    """Count MoE or QMoE: each token passes through the fc1, fc2 and fc3 matrices of `k` experts.

    The total does not depend on which experts the router selects.
    """
    tokens = node[0]
    row_count = prod(tokens.dims[:-1]) * node.attributes.get("k", 1)
    costs = []
    for index in weight_indices:
        if (weight := node.get(index)) is None:
            continue
        expert_size = count_unpacked_elements(node, index, prod(weight.dims)) // weight.dims[0]
        is_output_matrix = index == weight_indices[1]  # fc2 reads the output of fc1
        input_grad = tokens.requires_grad or (
            is_output_matrix and node[weight_indices[0]].requires_grad
        )
        costs.append(
            formulas.create_mac_cost("", row_count * expert_size, input_grad, weight.requires_grad)
        )
    return formulas.sum_costs("linear", costs), [tokens.dims]
