"""Exported programs (.pt2), and the inputs that they were exported with."""

import logging
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from scnnbench.errors import InputError
from scnnbench.models.layers.types import format_shape
from scnnbench.models.spec import ModelSpec

ExampleInputs = tuple[tuple[Any, ...], dict[str, Any]]


def read_program(model: ModelSpec) -> "torch.export.ExportedProgram":
    """Load the model's .pt2 file and check that it supports the model's input shapes."""
    assert model.path is not None
    logger = logging.getLogger("torch.export")  # it logs a traceback before raising
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with model.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            program = torch.export.load(file)
    except Exception as error:
        cause = str(error.__context__ or error).strip().partition("\n")[0][:200]
        raise InputError(
            f"torch {torch.__version__} cannot load {model.path.name} ({cause}). Save it again "
            "with torch.export.save under this version."
        ) from None
    finally:
        logger.disabled = was_disabled
    _check_shapes(program, model)
    return program


def build_program_module(program: "torch.export.ExportedProgram") -> nn.Module:
    """Convert a program to a module whose `eval` method has no effect."""
    module: Any = program.module()
    module.eval = lambda: module  # torch's `eval` raises, because export fixes the mode
    return module


def make_program_inputs(program: "torch.export.ExportedProgram", model: ModelSpec) -> ExampleInputs:
    """Return the program's example inputs, repeated or truncated to the model's batch size."""
    if program.example_inputs is None:
        shapes = [
            (_get_example_shape(value), value.dtype) for _, value in _list_user_inputs(program)
        ]
        example: Any = tuple(torch.ones(shape, dtype=dtype) for shape, dtype in shapes), {}
    else:
        example = program.example_inputs

    def resize_batch(tensor: torch.Tensor) -> torch.Tensor:
        if model.batch is None or not tensor.dim():
            return tensor
        return tensor[torch.arange(model.batch) % len(tensor)]

    args, kwargs = tree_map_only(torch.Tensor, resize_batch, example)
    return tuple(args), dict(kwargs or {})


def read_input_shapes(model: ModelSpec) -> list[tuple[int | None, ...]]:
    """Return the shapes of the inputs with which the model's .pt2 program was exported."""
    return [tuple(_get_example_shape(value)) for _, value in _list_user_inputs(read_program(model))]


def _list_user_inputs(program: "torch.export.ExportedProgram") -> list[tuple[str, torch.Tensor]]:
    nodes = program.graph.find_nodes(op="placeholder")
    input_nodes = [node for node in nodes if node.name in program.graph_signature.user_inputs]
    return [
        (node.name, node.meta["val"]) for node in input_nodes if torch.is_tensor(node.meta["val"])
    ]


def _get_example_shape(value: torch.Tensor) -> list[int]:
    dims: Any = value.shape
    return [dim_size if isinstance(dim_size, int) else dim_size.node.hint or 2 for dim_size in dims]


def _check_shapes(program: "torch.export.ExportedProgram", model: ModelSpec) -> None:
    """Reject shapes that differ in a static dimension, for which the graph may be incorrect."""
    program_inputs = _list_user_inputs(program)
    if model.inputs:
        inputs_by_name = dict(program_inputs)
        pairs = [
            (inputs_by_name.get(input_spec.name or "", value), input_spec.shape)
            for input_spec, (_, value) in zip(model.inputs, program_inputs, strict=False)
        ]
    else:
        batch = model.batch
        pairs = [
            (value, (batch, *_get_example_shape(value)[1:]))
            for _, value in program_inputs
            if batch and value.dim()
        ]
    for value, shape in pairs:
        static_dims = [dim_size if isinstance(dim_size, int) else None for dim_size in value.shape]
        if len(static_dims) != len(shape) or any(
            dim_size not in (None, actual_size)
            for dim_size, actual_size in zip(static_dims, shape, strict=True)
        ):
            exported_shape = "×".join(str(dim_size or "any") for dim_size in static_dims)
            lacks_batch = len(shape) == len(static_dims) - 1
            hint = "Add the batch dimension" if lacks_batch else "Export it with dynamic_shapes"
            raise InputError(
                f"{model.name} was exported for the shape {exported_shape}, not "
                f"{format_shape(shape)}. {hint}."
            )
