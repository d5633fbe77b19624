"""The number of elements in weights that store several elements per byte."""

from math import prod

from scnnbench.analyzer.onnx.values import Node
from scnnbench.models.onnx.messages import messages

# Operator -> index of a packed matrix with K rows -> attribute that holds its column count.
COLUMN_ATTRIBUTES = {
    "MatMulNBits": {1: "N"},
    "MatMulBnb4": {1: "N"},
    "MatMulNBitsMlp": {3: "N", 6: "N"},
    "MatMulNBitsQkv": {3: "Nq", 6: "Nkv", 9: "Nkv"},
}
_EXPERT_MATRICES = {2: "fc1", 5: "fc2", 8: "fc3"}


def count_unpacked_elements(node: Node, index: int, stored_size: int) -> int:
    """Return the element count of input `index` of `node`, whose storage has `stored_size`."""
    if node[index].dtype != messages.TensorProto.UINT8 or not node.domain:
        return stored_size
    attributes = node.attributes
    if columns := COLUMN_ATTRIBUTES.get(node.op, {}).get(index):
        return int(attributes["K"] * attributes[columns])
    match node.op, index:
        case "MatMulFpQ4", 1:
            return int(prod(node.get_argument("", 2)))
        case "MatMulBlockQuantizedFp4Weight", 1:
            bits = 4
        case "GatherBlockQuantized", 0:
            bits = attributes.get("bits", 4)
        case "QMoE", _ if index in _EXPERT_MATRICES:
            default = attributes.get("expert_weight_bits", 4)
            bits = attributes.get(f"{_EXPERT_MATRICES[index]}_expert_weight_bits") or default
        case _:
            bits = 8
    return int(stored_size * 8 // bits)
