"""The reader for layer lists. It imports neither torch nor numpy."""

from math import prod

from scnnbench.analyzer import formulas
from scnnbench.analyzer.trace import Allocation, Cost, LayerInfo, OpRecord, TensorInfo, Trace
from scnnbench.models.inputs import DTYPE_SIZES
from scnnbench.models.layers import types as layer_types
from scnnbench.models.layers.types import ResolvedLayer
from scnnbench.models.spec import ModelSpec


def read_layers(model: ModelSpec) -> Trace:
    """Return the trace of a layer list, with one operator per layer."""
    model_input = model.inputs[0]
    batch, itemsize = model_input.shape[0], DTYPE_SIZES[model_input.dtype or "float32"]
    trace = Trace(inputs=[str(model_input)])
    activation = TensorInfo(
        model_input.shape, itemsize, False, Allocation(prod(model_input.shape) * itemsize)
    )
    for resolved in model.infer_shapes():
        weights = [
            TensorInfo(shape, itemsize, True) for shape in resolved.parameter_shapes.values()
        ]
        params = sum(weight.size for weight in weights)
        if isinstance(resolved.layer, layer_types.BatchNorm):  # the running mean and variance
            weights += [TensorInfo(resolved.output_shape[:1], itemsize)] * 2
        shape = (batch, *resolved.output_shape)
        cost = _count_layer(resolved, activation, weights, shape)
        allocation = (
            activation.allocation if cost.kind == "view" else Allocation(prod(shape) * itemsize)
        )
        result = TensorInfo(shape, itemsize, activation.requires_grad or params > 0, allocation)
        trace.layers[resolved.name] = LayerInfo(resolved.layer.type, 1, shape, params)
        trace.ops.append(
            OpRecord(resolved.name, resolved.layer.type, cost, [activation, *weights], [result])
        )
        trace.trainable_params += params
        activation = result
    trace.weight_bytes = trace.trainable_params * itemsize
    trace.outputs = [activation]
    return trace


def _count_layer(
    resolved: ResolvedLayer, image: TensorInfo, weights: list[TensorInfo], output: tuple[int, ...]
) -> Cost:
    match layer := resolved.layer:
        case layer_types.Conv():
            return formulas.count_conv(
                image, weights[0], output, bias=layer.bias, groups=layer.groups
            )
        case layer_types.Dense():
            return formulas.count_matmul(image, weights[0], output, bias=layer.bias)
        case layer_types.Pool():
            return formulas.count_pool(output, layer.size)
        case layer_types.GlobalPool():
            return formulas.count_elementwise("pool", [image])
        case layer_types.BatchNorm():
            return formulas.count_elementwise("norm", [image])
        case layer_types.Activation():
            return formulas.count_elementwise("activation", [image])
    return formulas.VIEW  # flatten, and dropout at inference
