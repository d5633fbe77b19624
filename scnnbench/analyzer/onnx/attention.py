"""Costs and output shapes of the ONNX and ONNX Runtime attention operators."""

from math import prod

from scnnbench.analyzer import formulas
from scnnbench.analyzer.onnx.non_mac_ops import get_non_mac_kind
from scnnbench.analyzer.onnx.values import CostAndShapes, Node, Value
from scnnbench.analyzer.trace import Cost, Shape

# Index of the `past_sequence_length` input, which is present if the KV cache is preallocated.
_PAST_LENGTH_INPUTS = {
    "com.microsoft::Attention": 6,
    "com.microsoft::DecoderMaskedSelfAttention": 6,
    "com.microsoft::DecoderMaskedMultiHeadAttention": 7,
    "com.microsoft::MultiHeadAttention": 8,
}


def count_attention(node: Node, past_index: int, head_attributes: tuple[str, str]) -> CostAndShapes:
    """Count attention over separate or packed queries, keys and values, of rank 3, 4 or 5."""
    query, key, value = node[0], node.get(1) or node[0], node.get(2) or node.get(1) or node[0]
    head_count = node.attributes.get(head_attributes[0]) or query.dims[1]
    key_head_count = node.attributes.get(head_attributes[1]) or (
        key.dims[1] if len(key.dims) == 4 else head_count
    )
    batch, query_count = query.dims[0], query.dims[2 if len(query.dims) == 4 else 1]
    if len(query.dims) == 3 and node.get(1) is None:
        width = query.dims[2] // (head_count + 2 * key_head_count)
    else:
        width = query.dims[-1] // (head_count if len(query.dims) == 3 else 1)
    value_width = width
    if node.get(2) is not None:
        value_width = value.dims[-1] // (key_head_count if len(value.dims) == 3 else 1)
    new_key_count = key.dims[2 if len(key.dims) == 4 else 1]
    key_count, cache_length = _count_keys(node, past_index, new_key_count)
    rows = (batch, head_count, query_count)
    output = (
        (*rows, value_width)
        if len(query.dims) == 4
        else (batch, query_count, head_count * value_width)
    )
    cache_shapes = [(batch, key_head_count, cache_length, size) for size in (width, value_width)]
    cost = _count_heads([query, key, value], rows, (width, value_width), key_count)
    return cost, [output, *cache_shapes, (*rows, key_count)]


def count_projected_attention(node: Node, past_index: int) -> CostAndShapes:
    """Count ONNX Runtime's Attention, which includes the query, key and value projections."""
    (batch, query_count, _), head_count = node[0].dims, node.attributes["num_heads"]
    packed_width = node[1].dims[1]
    query_width, _, value_width = node.attributes.get("qkv_hidden_sizes") or [packed_width // 3] * 3
    key_count, cache_length = _count_keys(node, past_index, query_count)
    projection = formulas.count_matmul(
        node[0].to_operand(),
        node[1].to_operand(),
        (batch, query_count, packed_width),
        bias=node.get(2) is not None,
    )
    widths = query_width // head_count, value_width // head_count
    cost = _count_heads([node[1]] * 3, (batch, head_count, query_count), widths, key_count)
    output, present = (
        (batch, query_count, value_width),
        (2, batch, head_count, cache_length, widths[1]),
    )
    return formulas.sum_costs("attention", [projection, cost]), [output, present]


def count_flex_attention(node: Node) -> CostAndShapes:
    """Count FlexAttention. It is uncounted if `score_mod` or `prob_mod` may contain MACs."""
    cost, shapes = count_attention(node, past_index=3, head_attributes=("", ""))
    subgraphs = [
        node.attributes[key] for key in ("score_mod", "prob_mod") if key in node.attributes
    ]
    modifiers = [Node(proto, "", [], node.opset) for graph in subgraphs for proto in graph.node]
    return cost if all(map(get_non_mac_kind, modifiers)) else formulas.UNCOUNTED, shapes[:1]


def count_linear_attention(node: Node) -> CostAndShapes:
    """Count the matmuls with the recurrent state S.

    They are the update k⊗v, the readout qᵀS and, under a delta rule, the retrieval Sᵀk. Each costs
    key width × value width per head and token.
    """
    query, key, value = node[0], node[1], node[2]
    batch, length, _ = query.dims
    query_head_count = node.attributes["q_num_heads"]
    state_head_count = node.attributes.get("v_num_heads") or node.attributes["kv_num_heads"]
    output_head_count = max(query_head_count, state_head_count)
    widths = query.dims[2] // query_head_count, value.dims[2] // state_head_count
    head_macs = batch * length * prod(widths)
    state_grad = any(operand.requires_grad for operand in node.present_inputs[1:])
    costs = [
        formulas.create_mac_cost(
            "", state_head_count * head_macs, key.requires_grad, value.requires_grad
        ),
        formulas.create_mac_cost(
            "", output_head_count * head_macs, query.requires_grad, state_grad
        ),
    ]
    if "delta" in node.attributes.get("update_rule", "gated_delta"):
        costs.append(
            formulas.create_mac_cost(
                "", state_head_count * head_macs, key.requires_grad, state_grad
            )
        )
    state: Shape = (batch, state_head_count, *widths)
    if window := node.attributes.get("state_window"):
        state = (window, *state)
    output = (batch, length, output_head_count * widths[1])
    return formulas.sum_costs("attention", costs), [output, state, (batch, length, *state[1:])]


def _count_heads(operands: list[Value], rows: Shape, widths: Shape, key_count: int) -> Cost:
    """`rows` is (batch, heads, queries). `widths` is one head's key width and value width."""
    query, key, value = (operand.to_operand((*rows, widths[0])) for operand in operands)
    return formulas.count_attention(query, key, value, (*rows, widths[1]), key_count)


def _count_keys(node: Node, past_index: int, new_key_count: int) -> tuple[int, int]:
    """Return the number of keys that a query attends to, and the length of the output KV cache."""
    past = node.get(past_index)
    past_length = past.dims[-2] if past else 0
    if not past_length:
        return new_key_count, new_key_count
    if node.op == "GroupQueryAttention":
        key_count = _get_total_length(node)
    elif used_length := node.get(_PAST_LENGTH_INPUTS.get(node.full_name)):
        data = used_length.data
        key_count = None if data is None else int(data.item()) + new_key_count
    else:
        key_count = past_length + new_key_count
    if key_count is None:
        is_growing = _declares_growing_cache(node, past_index)
        key_count = past_length + new_key_count if is_growing else max(past_length, new_key_count)
        node.notes.append(
            f"The count depends on the data: {node.op} reads the used length of its KV cache from "
            f"an input. A full cache of {key_count:,} keys is counted."
        )
    elif node.attributes.get("sliding_window_cache"):
        return min(key_count, past_length + new_key_count), past_length
    return key_count, max(key_count, past_length)


def _get_total_length(node: Node) -> int | None:
    """Return GroupQueryAttention's past plus new length, or None if it depends on the data."""
    if node[5].data is not None:  # seqlens_k: the total length minus 1, for each sequence
        return int(node[5].data.max()) + 1
    return None if node[6].data is None else int(node[6].data.item())


def _declares_growing_cache(node: Node, past_index: int) -> bool:
    """Whether the file declares different lengths for the input and the output KV cache."""
    names = [node.proto.input[past_index], *node.proto.output[1:2]]
    shapes = [node.types[name].tensor_type.shape.dim for name in names if name in node.types]
    lengths = {shape[-2].dim_param or shape[-2].dim_value for shape in shapes if len(shape) > 1}
    return len(lengths - {0, -1}) == 2
