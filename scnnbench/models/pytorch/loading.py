"""Building a `ModelSpec` as an `nn.Module`, with its weights and example inputs."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import nn

from scnnbench.errors import InputError
from scnnbench.models.hub.loading import create_hub_builder
from scnnbench.models.importing import use_current_sources
from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.to_torch import build_module
from scnnbench.models.pytorch.memory import (
    build_small_or_meta,
    check_memory_available,
    compute_state_bytes,
)
from scnnbench.models.pytorch.programs import (
    ExampleInputs,
    build_program_module,
    make_program_inputs,
    read_program,
)
from scnnbench.models.pytorch.python_models import call_factory, copy_module, find_factory
from scnnbench.models.pytorch.weights import load_weights
from scnnbench.models.spec import ModelSpec

_MAX_UNCHECKED_BYTES = 2**30  # larger models are first sized on the meta device
_MAX_MATERIALIZED_BYTES = 2**25  # larger models take longer to initialize than to count


def load_module(model: ModelSpec) -> nn.Module:
    """Build a model with torch's global RNG and default device, and load its weights.

    Args:
        model: Any model except an ONNX file.

    Returns:
        A new module. The exception is a live module without `weights`, which is returned itself:
        copy it before modifying it.

    Raises:
        InputError: The model cannot be built, or exceeds the available memory.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> load_module(resolve_model("lenet5")).conv1.out_channels
        6
    """
    with use_current_sources(model):
        builder = _create_builder(model)
        module, is_materialized = _build_with_limit(model, builder, _MAX_UNCHECKED_BYTES)
        if not is_materialized:
            check_memory_available(
                compute_state_bytes(module),
                model.name,
                "`scnnbench complexity` can still count it.",
            )
            module = builder()
    return _apply_weights(module, model)


def load_module_or_meta(model: ModelSpec) -> tuple[nn.Module, bool]:
    """Like `load_module`, but build a large model on the meta device.

    Args:
        model: Any model except an ONNX file.

    Returns:
        The module, and whether its tensors have data.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> module, is_materialized = load_module_or_meta(resolve_model("lenet5"))
        >>> is_materialized
        True
    """
    with use_current_sources(model):
        builder = _create_builder(model)
        module, is_materialized = _build_with_limit(model, builder, _MAX_MATERIALIZED_BYTES)
    return _apply_weights(module, model), is_materialized


def make_example_inputs(model: ModelSpec) -> ExampleInputs:
    """Create seeded inputs on the CPU, or use those stored in a .pt2 program.

    Args:
        model: The model. A program's stored inputs are used if `model.inputs` is empty.

    Returns:
        The positional and keyword arguments of a forward call.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> args, kwargs = make_example_inputs(resolve_model("lenet5", batch=2))
        >>> args[0].shape
        torch.Size([2, 1, 28, 28])
    """
    if model.kind == "pt2" and not model.inputs:
        return make_program_inputs(read_program(model), model)
    return make_inputs(model)


def make_inputs(
    model: ModelSpec,
    float_dtype: torch.dtype = torch.float32,
    max_materialized_elements: float = torch.inf,
) -> ExampleInputs:
    """Create seeded tensors for `model.inputs`.

    Args:
        model: The model.
        float_dtype: The dtype of inputs that specify none.
        max_materialized_elements: Larger inputs are created on the meta device.

    Returns:
        The positional and keyword arguments of a forward call.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> args, kwargs = make_inputs(resolve_model("lenet5"), torch.float64)
        >>> args[0].dtype
        torch.float64
    """
    if not model.inputs:
        raise InputError(f"{model.name} needs an input shape, as in --input 1x3x224x224.")
    generator = torch.Generator().manual_seed(0)

    def make_tensor(input_spec: InputSpec) -> torch.Tensor:
        dtype = getattr(torch, input_spec.dtype) if input_spec.dtype else float_dtype
        if prod(input_spec.shape) > max_materialized_elements:
            return torch.empty(input_spec.shape, dtype=dtype, device="meta")
        check_memory_available(
            prod(input_spec.shape) * dtype.itemsize,
            f"The input {input_spec}",
            "Use a smaller shape.",
        )
        if dtype.is_floating_point:
            return torch.randn(input_spec.shape, generator=generator, device="cpu").to(dtype)
        # 1 is a valid token id, and as an attention mask it excludes nothing.
        return torch.ones(input_spec.shape, dtype=dtype, device="cpu")

    args = tuple(make_tensor(input_spec) for input_spec in model.inputs if input_spec.name is None)
    return args, {
        input_spec.name: make_tensor(input_spec)
        for input_spec in model.inputs
        if input_spec.name is not None
    }


def _create_builder(model: ModelSpec) -> Callable[[], nn.Module]:
    if not model.runs_in_torch:
        raise InputError(f"{model.name} is an ONNX file, which PyTorch cannot run.")
    if model.layers is not None and model.classes is not None:
        return partial(build_module, model.layers, model.inputs[0].shape[1:], model.classes)
    if model.kind == "pt2":
        return lambda: build_program_module(read_program(model))
    if model.is_library_model:
        return create_hub_builder(model, load_checkpoint=model.has_hub_weights)
    if model.is_live:
        return lambda: copy_module(model.live) if model.weights else model.live
    return partial(call_factory, find_factory(model), model)


def _build_with_limit(
    model: ModelSpec, builder: Callable[[], nn.Module], max_bytes: int
) -> tuple[nn.Module, bool]:
    if model.is_exported_graph or model.is_live:
        return builder(), True
    if model.has_hub_weights:  # a checkpoint cannot be loaded on the meta device
        module, is_materialized = build_small_or_meta(create_hub_builder(model, False), 0)
        return builder() if is_materialized else module, is_materialized
    return build_small_or_meta(builder, max_bytes)


def _apply_weights(module: nn.Module, model: ModelSpec) -> nn.Module:
    if model.weights is not None:
        from scnnbench.models.stored_preprocessing import read_class_count

        # Fine-tuning may have replaced the head. A layer list derives its head from `classes`.
        has_fixed_head = model.is_layer_list or model.is_exported_graph
        class_count = None if has_fixed_head else read_class_count(model.weights)
        load_weights(module, model.weights, class_count)
    return module
