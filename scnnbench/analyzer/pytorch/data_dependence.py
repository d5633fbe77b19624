"""Detecting operators through which input values, and not only shapes, can change a count."""

from typing import Any

import torch

# Operators that return a tensor's value to Python, where it can select a branch or a size.
VALUE_READING_OPERATORS = frozenset({"aten::_local_scalar_dense", "aten::equal", "aten::allclose"})
# Operators whose output shape depends on the values of the argument at the given index.
_SHAPE_ARGUMENT_INDICES = {
    **dict.fromkeys(("aten::nonzero", "aten::bincount"), 0),
    **dict.fromkeys(("aten::_unique", "aten::_unique2", "aten::unique_dim"), 0),
    **dict.fromkeys(("aten::unique_consecutive", "aten::unique_dim_consecutive"), 0),
    **dict.fromkeys(("aten::masked_select", "aten::_pack_padded_sequence"), 1),
    "aten::tensor_split": 1,
}
_DEPENDS_ON_ALL_ARGUMENTS = VALUE_READING_OPERATORS | {"torchvision::nms"}
_CONDITIONALLY_DEPENDENT = ("aten::index", "aten::one_hot", "aten::repeat_interleave")
DATA_DEPENDENT_OPERATORS = _DEPENDS_ON_ALL_ARGUMENTS | {
    *_SHAPE_ARGUMENT_INDICES,
    *_CONDITIONALLY_DEPENDENT,
}
_MAX_LISTED_LAYERS = 3


def list_controlling_tensors(name: str, arguments: list[Any]) -> list[torch.Tensor]:
    """Return the arguments whose values can change a count, for a data-dependent operator."""
    if name == "aten::index":  # only a mask selects a variable number of elements
        mask_dtypes = (torch.bool, torch.uint8)
        return [index for index in arguments[1] if index is not None and index.dtype in mask_dtypes]
    if name == "aten::one_hot":
        return arguments[:1] if arguments[1] < 0 else []
    if name == "aten::repeat_interleave":  # ([input,] repeats, [dim,] output_size)
        repeats = arguments[0 if len(arguments) == 2 else 1]
        return [repeats] if isinstance(repeats, torch.Tensor) and arguments[-1] is None else []
    candidates = (
        arguments
        if name in _DEPENDS_ON_ALL_ARGUMENTS
        else [arguments[_SHAPE_ARGUMENT_INDICES[name]]]
    )
    return [argument for argument in candidates if isinstance(argument, torch.Tensor)]


def format_data_dependence_note(layers: list[str]) -> str:
    """Return the note for a run in which `layers` used input values for control flow or shapes."""
    names = [layer or "the top-level module" for layer in layers[:_MAX_LISTED_LAYERS]]
    remainder = len(layers) - len(names)
    layer_list = ", ".join(names) + (f" and {remainder} more" if remainder else "")
    return (
        f"The count depends on the data: input values or random numbers can select a branch or a "
        f"shape in {layer_list}. The count is exact for this input only."
    )
