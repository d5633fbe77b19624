"""The output sizes of convolution and pooling, in channels-first or channels-last layout."""

from scnnbench.analyzer.formulas import ShapeError
from scnnbench.analyzer.onnx.values import Node
from scnnbench.analyzer.trace import Shape


def to_channels_first(node: Node, shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1]) if node.is_channels_last else shape


def to_node_layout(node: Node, shape: Shape) -> Shape:
    """Convert a channels-first `shape` to the layout of `node`."""
    return (shape[0], *shape[2:], shape[1]) if node.is_channels_last else shape


def compute_window_output_dims(
    node: Node, dims: Shape, kernel: Shape, transposed: bool = False
) -> Shape:
    """Return the spatial output dimensions of sliding `kernel` over the spatial `dims`."""
    rank, attributes = len(dims), node.attributes
    if transposed and attributes.get("output_shape"):
        return tuple(attributes["output_shape"][-rank:])
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    auto_pad = attributes.get("auto_pad", "NOTSET")
    pads = (auto_pad != "VALID" and attributes.get("pads")) or [0] * 2 * rank
    output_padding = attributes.get("output_padding") or [0] * rank
    output_dims = []
    for axis, (input_size, stride) in enumerate(zip(dims, strides, strict=True)):
        window_size = dilations[axis] * (kernel[axis] - 1) + 1
        padding = pads[axis] + pads[axis + rank]
        if auto_pad.startswith("SAME"):
            size = input_size * stride if transposed else -(-input_size // stride)
        elif transposed:
            size = stride * (input_size - 1) + output_padding[axis] + window_size - padding
        elif attributes.get("ceil_mode"):  # the last window must start inside the input
            size = -(-(input_size + padding - window_size) // stride) + 1
            size -= (size - 1) * stride >= input_size + pads[axis]
        else:
            size = (input_size + padding - window_size) // stride + 1
        if size < 1:
            raise ShapeError(f"the padded input is smaller than the window size {window_size}")
        output_dims.append(size)
    return tuple(output_dims)
