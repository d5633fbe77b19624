"""The cost formulas that the layer-list, PyTorch and ONNX readers share.

The backward pass of a matmul or convolution repeats its MACs once for each operand that requires a
gradient. This also holds for grouped, strided and transposed convolutions.
"""

import re
from collections.abc import Iterable, Sequence
from math import prod

from scnnbench.analyzer.trace import Cost, Shape, TensorInfo

VIEW = Cost("view")
COPY = Cost("copy")
LOOKUP = Cost("lookup")
UNCOUNTED = Cost("uncounted")


class ShapeError(ValueError):
    """An operator's operand shapes are incompatible."""


def create_mac_cost(
    kind: str, macs: int, *requires_grad: bool, other_ops: int = 0, eq3: str = ""
) -> Cost:
    """Return the cost of a matmul or convolution. `requires_grad` has one flag per operand."""
    return Cost(kind, macs, macs * sum(requires_grad), other_ops, eq3)


def sum_costs(kind: str, costs: Iterable[Cost]) -> Cost:
    components = list(costs)
    return Cost(
        kind,
        sum(cost.macs for cost in components),
        sum(cost.backward_macs for cost in components),
        sum(cost.other_ops for cost in components),
    )


def count_conv(
    image: TensorInfo,
    weight: TensorInfo,
    output: Shape,
    *,
    bias: bool,
    groups: int = 1,
    transposed: bool = False,
) -> Cost:
    """Count a convolution by Eq. 3 of the SCNNB paper.

    Shapes are channels-first, with or without a batch dimension. The weight shape is (outputs,
    inputs / groups, *kernel), or (inputs, outputs / groups, *kernel) if `transposed`.
    """
    weight_dim0, weight_dim1, *kernel = weight.shape
    rank = len(kernel)
    channels = weight_dim0 if transposed else weight_dim1 * groups
    if len(image.shape) not in (rank + 1, rank + 2) or image.shape[-rank - 1] != channels:
        raise ShapeError(f"expected {channels} channels and {rank} spatial dimensions")
    # A transposed convolution applies its kernel once per input position.
    positions = (image.shape if transposed else output)[-rank:]
    batch = prod(output[: -rank - 1])
    in_channels, out_channels = (
        (weight_dim0, weight_dim1) if transposed else (weight_dim1, weight_dim0)
    )
    eq3 = f"{in_channels}×{_format_dims(kernel)}×{out_channels}×{_format_dims(positions)}"
    return create_mac_cost(
        "conv",
        batch * weight.size * prod(positions),
        image.requires_grad,
        weight.requires_grad,
        other_ops=prod(output) * bias,
        eq3=eq3 if batch == 1 else f"{batch}×({eq3})",
    )


def _format_dims(dims: Sequence[int]) -> str:
    if len(dims) in (2, 3) and len(set(dims)) == 1:
        return f"{dims[0]}{'²³'[len(dims) - 2]}"
    return "·".join(map(str, dims))


def count_matmul(
    left: TensorInfo,
    right: TensorInfo,
    output: Shape,
    *,
    bias: bool = False,
    inner_dim: int | None = None,
) -> Cost:
    """Count `inner_dim` MACs per output element. It defaults to the last dimension of `left`."""
    if inner_dim is None:
        inner_dim = left.shape[-1] if left.shape else 1
    # The operands determine the kind, because exporters rewrite linear and matmul into each other.
    kind = (
        "matmul" if left.allocation.is_activation and right.allocation.is_activation else "linear"
    )
    output_size = prod(output)
    return create_mac_cost(
        kind,
        output_size * inner_dim,
        left.requires_grad,
        right.requires_grad,
        other_ops=output_size * bias,
    )


def count_einsum(equation: str, operands: Sequence[TensorInfo]) -> Cost:
    """Count pairwise contractions from left to right.

    An index that occurs in only one operand, and not in the output, is summed first at no MAC cost.
    """
    terms, output_indices = _parse_einsum(equation, operands)
    output_set = set(output_indices)
    left, left_grad, costs = terms[0], operands[0].requires_grad, []
    for operand_index, right in enumerate(terms[1:], 1):
        remaining_indices = output_set.union(*terms[operand_index + 1 :])
        sizes = {
            index: max(left.get(index, 1), right.get(index, 1))
            for index in {*left, *right}
            if index in remaining_indices or min(left.get(index, 1), right.get(index, 1)) > 1
        }
        shared_indices = left.keys() & right.keys()
        is_contraction = bool(shared_indices - remaining_indices)
        is_outer = all((term.keys() - shared_indices) & remaining_indices for term in (left, right))
        op_count = prod(sizes.values())
        if is_contraction or is_outer:
            costs.append(
                create_mac_cost(
                    "matmul", op_count, left_grad, operands[operand_index].requires_grad
                )
            )
        else:
            costs.append(Cost("elementwise", other_ops=op_count))
        left = {index: size for index, size in sizes.items() if index in remaining_indices}
        left_grad = left_grad or operands[operand_index].requires_grad
    if not any(cost.macs for cost in costs):
        return count_elementwise("elementwise", operands)
    return sum_costs(
        "matmul" if all(operand.allocation.is_activation for operand in operands) else "linear",
        costs,
    )


def infer_einsum_shape(equation: str, operands: Sequence[TensorInfo]) -> Shape:
    terms, output_indices = _parse_einsum(equation, operands)
    sizes = {
        index: {term.get(index, 1) for term in terms}
        for operand_term in terms
        for index in operand_term
    }
    if any(len(index_sizes - {1}) > 1 for index_sizes in sizes.values()):
        raise ShapeError(f"the operands have inconsistent index sizes in {equation}")
    return tuple(max(sizes[index]) for index in output_indices)


def _parse_einsum(
    equation: str, operands: Sequence[TensorInfo]
) -> tuple[list[dict[str, int]], list[str]]:
    """Return each operand's mapping from index to size, and the output's indices."""
    input_spec, arrow, output_spec = re.sub(r"\s", "", equation).partition("->")
    terms = [_map_index_sizes(*pair) for pair in zip(input_spec.split(","), operands, strict=True)]
    if not arrow:
        unique_indices = (
            index for index in input_spec if index.isalpha() and input_spec.count(index) == 1
        )
        output_spec = "..." + "".join(sorted(unique_indices))
    ellipsis_rank = max(sum(index.startswith("...") for index in term) for term in terms)
    return terms, _expand_ellipsis(output_spec, ellipsis_rank)


def _expand_ellipsis(term: str, ellipsis_rank: int) -> list[str]:
    prefix, ellipsis, suffix = term.partition("...")
    return [
        *prefix,
        *(f"...{axis}" for axis in reversed(range(ellipsis_rank)) if ellipsis),
        *suffix,
    ]


def _map_index_sizes(term: str, operand: TensorInfo) -> dict[str, int]:
    names = _expand_ellipsis(term, ellipsis_rank=len(operand.shape) - len(term) + len("..."))
    return dict(zip(names, operand.shape, strict=True))


def count_attention(
    query: TensorInfo, key: TensorInfo, value: TensorInfo, output: Shape, key_count: int
) -> Cost:
    """Count QKᵀ and the matmul with V. Both are counted as dense, regardless of any mask.

    The last dimension of `query` and `output` is one head's width. `output` has one row per query
    and head.
    """
    score_count = prod(output[:-1]) * key_count
    return sum_costs(
        "attention",
        [
            create_mac_cost(
                "",
                score_count * query.shape[-1],
                query.requires_grad,
                key.requires_grad,
                other_ops=score_count,
            ),
            create_mac_cost(
                "",
                score_count * output[-1],
                query.requires_grad or key.requires_grad,
                value.requires_grad,
            ),
        ],
    )


def count_recurrent(
    sequence: TensorInfo,
    state: TensorInfo | None,
    layers: Sequence[Sequence[Sequence[TensorInfo]]],
    batch: int,
) -> Cost:
    """Count an RNN, GRU or LSTM.

    `layers[layer][direction]` holds the input matrix, the state matrix and an optional projection
    matrix. Each multiplies every row of `sequence` once.
    """
    row_count, input_grad, costs = prod(sequence.shape[:-1]), sequence.requires_grad, []
    state_grad = state is not None and state.requires_grad
    for directions in layers:
        output_grad = (
            input_grad
            or state_grad
            or any(matrix.requires_grad for matrices in directions for matrix in matrices)
        )
        for input_matrix, state_matrix, *projection in directions:
            gate_count = row_count * input_matrix.shape[0]
            costs += [
                create_mac_cost(
                    "",
                    row_count * input_matrix.size,
                    input_grad,
                    input_matrix.requires_grad,
                    other_ops=gate_count,
                ),
                # The first time step reads the initial state, which may not require a gradient.
                create_mac_cost(
                    "", batch * state_matrix.size, state_grad, state_matrix.requires_grad
                ),
                create_mac_cost(
                    "",
                    (row_count - batch) * state_matrix.size,
                    output_grad,
                    state_matrix.requires_grad,
                ),
                *(
                    create_mac_cost("", row_count * matrix.size, output_grad, matrix.requires_grad)
                    for matrix in projection
                ),
            ]
        input_grad = output_grad
    return sum_costs("recurrent", costs)


def count_bilinear(
    left: TensorInfo, right: TensorInfo, weight: TensorInfo, output: Shape, *, bias: bool
) -> Cost:
    """Count one MAC per weight element and output row."""
    macs = prod(output[:-1]) * weight.size
    requires_grad = (left.requires_grad, right.requires_grad, weight.requires_grad)
    return create_mac_cost("linear", macs, *requires_grad, other_ops=prod(output) * bias)


def count_pool(output: Shape, window: Sequence[int]) -> Cost:
    """Count one operation per element of each pooling window."""
    return Cost("pool", other_ops=prod(output) * prod(window))


def count_elementwise(kind: str, tensors: Iterable[TensorInfo]) -> Cost:
    """Count an operator without MACs as one operation per element of its largest tensor."""
    if kind in ("view", "copy", "lookup"):
        return Cost(kind)
    return Cost(kind, other_ops=max((tensor.size for tensor in tensors), default=0))
