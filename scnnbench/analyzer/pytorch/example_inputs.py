"""Creating the arguments of the forward pass that is counted."""

from math import inf
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from scnnbench.models.inputs import describe_inputs
from scnnbench.models.pytorch.loading import make_inputs
from scnnbench.models.pytorch.programs import ExampleInputs
from scnnbench.models.spec import ModelSpec


def create_example(module: nn.Module, model: ModelSpec, max_real_elements: float) -> ExampleInputs:
    """Generate inputs from `model.inputs`, with the dtype and device of the module's weights.

    An input with more than `max_real_elements` elements is created on the meta device.
    """
    float_weights = (weight for weight in module.parameters() if weight.is_floating_point())
    weight = next(float_weights, torch.empty(0, device="cpu"))
    example = make_inputs(model, weight.dtype, max_real_elements)
    if weight.is_meta:
        return example
    on_device: ExampleInputs = tree_map_only(
        torch.Tensor, lambda tensor: tensor if tensor.is_meta else tensor.to(weight.device), example
    )
    return on_device


def materialize_meta_inputs(example: ExampleInputs, module: nn.Module) -> ExampleInputs:
    """Replace each meta tensor in `example` with a generated tensor of the same shape."""

    def materialize_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        spec = ModelSpec("", "live", describe_inputs(tensor))
        generated: torch.Tensor = create_example(module, spec, inf)[0][0]
        return generated

    materialized: ExampleInputs = tree_map_only(torch.Tensor, materialize_tensor, example)
    return materialized


def create_example_from_arguments(arguments: dict[Any, Any], batch: int | None) -> ExampleInputs:
    """Convert the caller's `arguments`, keyed by position or by name, to `(args, kwargs)`.

    If `batch` is set, each tensor's rows are repeated or truncated to that number.
    """

    def to_tensor(value: Any) -> Any:
        tensor = torch.as_tensor(value)
        if batch is not None and tensor.dim():
            return tensor[torch.arange(batch) % len(tensor)]
        with torch.inference_mode(False):  # the model may write to its input
            return tensor.clone() if tensor.is_inference() else tensor

    converted = tree_map_only(lambda value: bool(getattr(value, "ndim", 0)), to_tensor, arguments)
    args = tuple(value for key, value in converted.items() if isinstance(key, int))
    return args, {key: value for key, value in converted.items() if isinstance(key, str)}
