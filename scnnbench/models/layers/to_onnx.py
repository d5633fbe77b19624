"""Converting a layer list to an ONNX graph, without torch."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from scnnbench.errors import InputError
from scnnbench.models.layers import types as layer_types
from scnnbench.models.layers.types import ResolvedLayer, format_shape
from scnnbench.models.spec import ModelSpec
from scnnbench.version import __version__

OPSET = 20  # the first with Gelu
_IR_VERSION = 9  # the oldest that has this opset, so that older runtimes load the file
_OPS_WITHOUT_ATTRIBUTES = {
    "relu": "Relu",
    "gelu": "Gelu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "flatten": "Flatten",
    "dropout": "Identity",
    "global_avg_pool": "GlobalAveragePool",
    "global_max_pool": "GlobalMaxPool",
}


def build_onnx(model: ModelSpec, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Build the float32 inference graph of a layer list.

    Args:
        model: A layer list model.
        weights: Arrays named as in the module's state dict.

    Returns:
        A graph from `input` to `logits` with a dynamic `batch` dimension. Each node has its layer's
        name.

    Example:
        >>> from scnnbench.models.resolve import create_layer_list_spec
        >>> layers = layer_types.LayerList((layer_types.Pool("max_pool"),))
        >>> build_onnx(create_layer_list_spec("pool", layers), {}).graph.node[0].op_type
        'MaxPool'
    """
    layers = model.infer_shapes()
    nodes, initializers, input_name = [], [], "input"
    for resolved in layers:
        tensors = _collect_initializers(resolved, weights)
        output_name = "logits" if resolved is layers[-1] else f"{resolved.name}.output"
        inputs = [input_name, *tensors]
        if resolved.layer.type == "silu":  # x · sigmoid(x), which runtimes fuse
            gate = f"{resolved.name}.gate"
            nodes.append(helper.make_node("Sigmoid", [input_name], [gate], gate))
            inputs.append(gate)
        op_type, attributes = _select_operator(resolved)
        nodes.append(helper.make_node(op_type, inputs, [output_name], resolved.name, **attributes))
        initializers += [numpy_helper.from_array(array, name) for name, array in tensors.items()]
        input_name = output_name
    graph_input, graph_output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
        for name, shape in (("input", layers[0].input_shape), ("logits", layers[-1].output_shape))
    )
    return helper.make_model(
        helper.make_graph(nodes, model.name, [graph_input], [graph_output], initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="scnnbench",
        producer_version=__version__,
    )


def _collect_initializers(
    resolved: ResolvedLayer, weights: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the layer's constant tensors in the order of the operator's inputs."""
    if resolved.layer.type == "relu6":
        limits = {"min": 0, "max": 6}
        return {f"{resolved.name}.{key}": np.array(limits[key], np.float32) for key in limits}
    shapes = resolved.parameter_shapes
    if isinstance(resolved.layer, layer_types.BatchNorm):
        shapes |= dict.fromkeys(("running_mean", "running_var"), shapes["weight"])
    tensors = {}
    for key, shape in shapes.items():
        name = f"{resolved.name}.{key}"
        if name not in weights or weights[name].shape != shape:
            raise InputError(f"The weight {name} must have shape {format_shape(shape)}.")
        tensors[name] = np.asarray(weights[name], np.float32)
    return tensors


def _select_operator(resolved: ResolvedLayer) -> tuple[str, dict[str, Any]]:
    match layer := resolved.layer:
        case layer_types.Conv():
            window = {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": resolved.pads}
            return "Conv", {**window, "dilations": layer.dilation, "group": layer.groups}
        case layer_types.Pool():
            window = {"kernel_shape": layer.size, "strides": layer.stride, "pads": resolved.pads}
            if layer.type == "max_pool":
                return "MaxPool", window
            return "AveragePool", {**window, "count_include_pad": 1}  # as in torch
        case layer_types.Dense():
            return "Gemm", {"transB": 1}
        case layer_types.BatchNorm():
            return "BatchNormalization", {"epsilon": layer.eps}
        case layer_types.Activation(type="leaky_relu"):
            return "LeakyRelu", {"alpha": layer_types.LEAKY_RELU_SLOPE}
        case layer_types.Activation(type="relu6"):
            return "Clip", {}
        case layer_types.Activation(type="silu"):
            return "Mul", {}
    return _OPS_WITHOUT_ATTRIBUTES[layer.type], {}
