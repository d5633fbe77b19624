"""Converting a layer list to an `nn.Sequential`."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn

from scnnbench.models.layers import types as layer_types
from scnnbench.models.layers.types import LayerList, ResolvedLayer, Shape

_PARAMETERLESS_FACTORIES: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": lambda: nn.LeakyReLU(layer_types.LEAKY_RELU_SLOPE),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "flatten": nn.Flatten,
    "global_avg_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "global_max_pool": lambda: nn.AdaptiveMaxPool2d(1),
}


class UnevenlyPaddedConv(nn.Conv2d):
    """A convolution with asymmetric "same" padding, which torch rejects for strides above 1.

    The class name, attribute names and bytecode enter the digest of a live module that contains it.
    """

    pads = (0, 0, 0, 0)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        top, left, bottom, right = self.pads
        return super().forward(nn.functional.pad(input, (left, right, top, bottom)))


def build_module(layers: LayerList, image_shape: Shape, class_count: int) -> nn.Sequential:
    """Build a layer list, initializing its weights from torch's global RNG.

    Args:
        layers: The layer list.
        image_shape: Channels, height and width.
        class_count: The value of `"classes"` in the list.

    Returns:
        The module, with one named child for each layer.

    Example:
        >>> layers = LayerList((layer_types.Dense("classes"),))
        >>> build_module(layers, (1, 4, 4), 3).dense1
        Linear(in_features=16, out_features=3, bias=True)
    """
    modules = OrderedDict(
        (resolved.name, _build_layer(resolved))
        for resolved in layers.infer_shapes(image_shape, class_count)
    )
    if layers.init == "keras":
        for module in modules.values():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
    return nn.Sequential(modules)


def _build_layer(resolved: ResolvedLayer) -> nn.Module:
    layer, in_channels, out_channels = (
        resolved.layer,
        resolved.input_shape[0],
        resolved.output_shape[0],
    )
    match layer:
        case layer_types.Conv():
            is_symmetric = resolved.pads[:2] == resolved.pads[2:]
            conv = (nn.Conv2d if is_symmetric else UnevenlyPaddedConv)(
                in_channels,
                out_channels,
                layer.kernel,
                layer.stride,
                resolved.pads[:2] if is_symmetric else 0,
                layer.dilation,
                layer.groups,
                layer.bias,
            )
            if isinstance(conv, UnevenlyPaddedConv):
                conv.pads = resolved.pads
            return conv
        case layer_types.Dense():
            return nn.Linear(in_channels, out_channels, layer.bias)
        case layer_types.BatchNorm():
            norm_class = nn.BatchNorm2d if len(resolved.input_shape) == 3 else nn.BatchNorm1d
            return norm_class(in_channels, layer.eps, layer.momentum)
        case layer_types.Pool():
            pool_class = nn.MaxPool2d if layer.type == "max_pool" else nn.AvgPool2d
            return pool_class(layer.size, layer.stride, layer.padding)
        case layer_types.Dropout():
            return nn.Dropout(layer.rate)
    return _PARAMETERLESS_FACTORIES[layer.type]()
