"""The layer types of a layer list, and shape inference. Field names enter the model digest."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, ClassVar, Literal

from scnnbench.errors import InputError

Pair = tuple[int, int]
Shape = tuple[int, ...]
Padding = Pair | Literal["same"]
Width = int | Literal["classes"]

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "gelu", "silu", "tanh", "sigmoid")
LEAKY_RELU_SLOPE = 0.01


class InputSizeError(InputError):
    """The layer list is incompatible with the image's channel count, height or width."""


@dataclass(frozen=True)
class Conv:
    type: ClassVar[str] = "conv"
    filters: Width
    kernel: Pair = (3, 3)
    stride: Pair = (1, 1)
    padding: Padding = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = True


@dataclass(frozen=True)
class BatchNorm:
    type: ClassVar[str] = "batch_norm"
    momentum: float = 0.1
    eps: float = 1e-5


@dataclass(frozen=True)
class Activation:
    type: str


@dataclass(frozen=True)
class Pool:
    type: str  # max_pool or avg_pool
    size: Pair = (2, 2)
    stride: Pair = (2, 2)
    padding: Pair = (0, 0)


@dataclass(frozen=True)
class GlobalPool:
    """Pools each channel to 1×1, so that a convolution may follow."""

    type: str  # global_avg_pool or global_max_pool


@dataclass(frozen=True)
class Dropout:
    type: ClassVar[str] = "dropout"
    rate: float = 0.5


@dataclass(frozen=True)
class Flatten:
    type: ClassVar[str] = "flatten"


@dataclass(frozen=True)
class Dense:
    type: ClassVar[str] = "dense"
    units: Width
    bias: bool = True


Layer = Conv | BatchNorm | Activation | Pool | GlobalPool | Dropout | Flatten | Dense


@dataclass(frozen=True)
class ResolvedLayer:
    """A layer with its shapes, which exclude the batch. `name` is also its submodule's name."""

    name: str
    layer: Layer
    input_shape: Shape
    output_shape: Shape
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right, as in ONNX

    @property
    def parameter_shapes(self) -> dict[str, Shape]:
        """The shapes of the trainable parameters, by name."""
        layer, width = self.layer, self.output_shape[0]
        if isinstance(layer, BatchNorm):
            return {"weight": (width,), "bias": (width,)}
        if isinstance(layer, Conv):
            weight: Shape = (width, self.input_shape[0] // layer.groups, *layer.kernel)
        elif isinstance(layer, Dense):
            weight = (width, self.input_shape[0])
        else:
            return {}
        return {"weight": weight, "bias": (width,)} if layer.bias else {"weight": weight}


@dataclass(frozen=True)
class LayerList:
    """A sequential model, with its default input size, class count and recipe."""

    layers: tuple[Layer, ...]
    description: str = ""
    input: Shape = (1, 28, 28)
    classes: int = 10
    init: str = "torch"  # or "keras": Glorot-uniform weights and zero biases
    recipe: dict[str, Any] = field(default_factory=dict)  # parsed by the trainer

    def to_table(self) -> dict[str, Any]:
        """Return the list as a TOML table, with all defaults included."""
        layers = [{"type": layer.type, **asdict(layer)} for layer in self.layers]
        return {**vars(self), "layers": layers}

    def infer_shapes(self, image_shape: Shape, class_count: int) -> list[ResolvedLayer]:
        """Name each layer and compute its input and output shapes.

        Args:
            image_shape: Channels, height and width.
            class_count: The value of `"classes"` in the list.

        Returns:
            The layers, with a `Flatten` inserted before a dense layer and after a final 1×1 map.

        Raises:
            InputSizeError: A layer is incompatible with its input shape.

        Example:
            >>> LayerList((Conv(8),)).infer_shapes((1, 28, 28), 10)[0].output
            (8, 26, 26)
        """
        resolved_layers: list[ResolvedLayer] = []
        prefix_counts: Counter[str] = Counter()
        shape = image_shape

        def append_layer(layer: Layer) -> None:
            nonlocal shape
            prefix = _NAME_PREFIXES.get(layer.type, layer.type)
            prefix_counts[prefix] += 1
            resolved_layers.append(
                _resolve_layer(f"{prefix}{prefix_counts[prefix]}", layer, shape, class_count)
            )
            shape = resolved_layers[-1].output_shape

        for layer in self.layers:
            if isinstance(layer, Dense) and len(shape) > 1:
                append_layer(Flatten())
            append_layer(layer)
        if shape[1:] == (1, 1):
            append_layer(Flatten())
        return resolved_layers


_NAME_PREFIXES = {
    "batch_norm": "bn",
    "relu6": "relu",
    "max_pool": "pool",
    "avg_pool": "pool",
    "global_avg_pool": "pool",
    "global_max_pool": "pool",
}


def format_shape(shape: Shape) -> str:
    """Format a shape for display.

    Args:
        shape: The dimensions.

    Returns:
        The dimensions joined by `×`.

    Example:
        >>> format_shape((3, 32, 32))
        '3×32×32'
    """
    return "×".join(map(str, shape))


def _resolve_layer(name: str, layer: Layer, shape: Shape, class_count: int) -> ResolvedLayer:
    if isinstance(layer, Flatten):
        return ResolvedLayer(name, layer, shape, (prod(shape),))
    if isinstance(layer, Dense):
        return ResolvedLayer(
            name, layer, shape, (class_count if layer.units == "classes" else layer.units,)
        )
    if not isinstance(layer, Conv | Pool | GlobalPool):
        return ResolvedLayer(name, layer, shape, shape)
    if len(shape) != 3:
        raise InputError(
            f"Layer {name} needs channels×height×width but receives {format_shape(shape)}. "
            "Move it before the first dense or flatten layer."
        )
    if isinstance(layer, GlobalPool):
        return ResolvedLayer(name, layer, shape, (shape[0], 1, 1))
    if isinstance(layer, Pool):
        return _resolve_window_layer(name, layer, shape, shape[0], layer.size)
    filters = class_count if layer.filters == "classes" else layer.filters
    if shape[0] % layer.groups or filters % layer.groups:
        raise InputSizeError(
            f"Layer {name} has {layer.groups} groups, which must divide both its {shape[0]} "
            f"input channels and its {filters} filters."
        )
    (height, width), (dilation_y, dilation_x) = layer.kernel, layer.dilation
    return _resolve_window_layer(
        name, layer, shape, filters, (dilation_y * (height - 1) + 1, dilation_x * (width - 1) + 1)
    )


def _resolve_window_layer(
    name: str, layer: Conv | Pool, shape: Shape, channel_count: int, window: Pair
) -> ResolvedLayer:
    leading_pads, trailing_pads, output_dims = [], [], []
    for axis, (dim_size, window_size, stride) in enumerate(
        zip(shape[1:], window, layer.stride, strict=True)
    ):
        if layer.padding == "same":  # ceil(dim_size / stride) outputs; extra padding trails
            total_padding = max((-(-dim_size // stride) - 1) * stride + window_size - dim_size, 0)
        else:
            total_padding = 2 * layer.padding[axis]
        if dim_size + total_padding < window_size:
            raise InputSizeError(
                f"The input is too small: layer {name} receives {format_shape(shape)}, less than "
                f"its {format_shape(window)} window. Use a larger input or fewer layers."
            )
        leading_pads.append(total_padding // 2)
        trailing_pads.append(total_padding - total_padding // 2)
        output_dims.append((dim_size + total_padding - window_size) // stride + 1)
    pads = (leading_pads[0], leading_pads[1], trailing_pads[0], trailing_pads[1])
    return ResolvedLayer(name, layer, shape, (channel_count, *output_dims), pads)
