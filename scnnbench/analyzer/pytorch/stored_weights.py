"""Finding the weights that quantized and mkldnn modules store outside their parameters."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

MKLDNN_BIAS_NOTE = (
    "params excludes the all-zero biases of mkldnn layers: the conversion to mkldnn stores one "
    "for each layer that has no bias."
)


def list_packed_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the weights and biases that a quantized layer stores in a packed object."""
    packed = getattr(module, "_packed_params", None)
    accessors = [(module, "_weight_bias"), (packed, "_weight_bias"), (packed, "_weight")]
    accessors += [(packed, "unpack")]  # for a scripted convolution
    unpack = next((getattr(*accessor) for accessor in accessors if hasattr(*accessor)), None)
    return filter(torch.is_tensor, tree_leaves(unpack()) if unpack else ())


def list_mkldnn_weights(module: nn.Module) -> tuple[list[torch.Tensor], bool]:
    """Return the buffers that `torch.utils.mkldnn.to_mkldnn` made from the module's parameters,
    and whether an all-zero bias was excluded from them."""
    buffers = dict(module._buffers.items())
    weight, bias = buffers.get("weight"), buffers.get("bias")
    if weight is None or not weight.is_mkldnn:
        return [], False
    if bias is None:
        return [weight], False
    is_placeholder = weight.dim() > 1 and not bias.to_dense().any()
    return [weight] if is_placeholder else [weight, bias], is_placeholder
