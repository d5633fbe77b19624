"""Binding each graph input to a concrete shape."""

from dataclasses import dataclass, field

from scnnbench.analyzer.onnx.inference import parse_tensor_type
from scnnbench.analyzer.onnx.values import NUMPY_TYPES, Value
from scnnbench.errors import InputError, format_suggestion
from scnnbench.models.inputs import DTYPES, InputSpec
from scnnbench.models.layers.types import format_shape
from scnnbench.models.onnx.messages import messages
from scnnbench.models.spec import ModelSpec


@dataclass
class InputBindings:
    values: dict[str, Value] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=dict)
    run_count: int = 1  # executions of a fixed-batch graph that cover the requested batch
    notes: list[str] = field(default_factory=list)

    def format_inputs(self) -> list[str]:
        inputs = []
        for name, value in self.values.items():
            dtype = str(NUMPY_TYPES.get(value.dtype))
            shape = (value.dims[0] * self.run_count, *value.dims[1:]) if value.dims else ()
            inputs.append(InputSpec(shape, dtype if dtype in DTYPES[1:] else None, name))
        return list(map(str, inputs))


def bind_inputs(graph: messages.GraphProto, model: ModelSpec) -> InputBindings:
    """Bind the graph's inputs to the shapes in `model.inputs`, or else to their declared shapes."""
    # Before IR version 4, initializers were also listed as inputs.
    initializer_names = {tensor.name for tensor in graph.initializer}
    graph_inputs = {
        graph_input.name: graph_input
        for graph_input in graph.input
        if graph_input.name not in initializer_names
    }
    requested_shapes, bindings = _match_input_shapes(model, list(graph_inputs)), InputBindings()
    for name, shape in requested_shapes.items():
        _bind_input(graph_inputs[name], shape, bindings, model)
    for name, graph_input in graph_inputs.items():
        if name not in requested_shapes:
            _bind_input(
                graph_input,
                _get_default_shape(graph_input, bindings, model, list(graph_inputs)),
                bindings,
                model,
            )
    bindings.values = {name: bindings.values[name] for name in graph_inputs}
    if bindings.run_count > 1:
        bindings.notes.append(
            f"The file has a fixed batch size, so {bindings.run_count} runs are counted."
        )
    return bindings


def _match_input_shapes(model: ModelSpec, names: list[str]) -> dict[str, tuple[int, ...]]:
    """Return the requested shapes by input name. Unnamed shapes are assigned in order."""
    shapes = {
        model_input.name: model_input.shape for model_input in model.inputs if model_input.name
    }
    for name in shapes:
        if name not in names:
            raise InputError(
                f"{model.name} has no input '{name}'. {format_suggestion(name, names)}"
            )
    unbound_names = [name for name in names if name not in shapes]
    unnamed_shapes = [model_input.shape for model_input in model.inputs if not model_input.name]
    if len(unnamed_shapes) > len(unbound_names):
        raise InputError(
            f"Too many input shapes: {model.name} has {len(names)} input(s), {', '.join(names)}."
        )
    return shapes | dict(zip(unbound_names, unnamed_shapes, strict=False))


def _format_declared_shape(graph_input: messages.ValueInfoProto) -> str:
    dims = graph_input.type.tensor_type.shape.dim
    return "×".join(str(max(dim.dim_value, 0) or dim.dim_param or "?") for dim in dims)


def _find_batch_axis(graph_input: messages.ValueInfoProto) -> int:
    names = [dim.dim_param.lower() for dim in graph_input.type.tensor_type.shape.dim]
    return next((axis for axis, name in enumerate(names) if "batch" in name), 0)


def _get_default_shape(
    graph_input: messages.ValueInfoProto,
    bindings: InputBindings,
    model: ModelSpec,
    names: list[str],
) -> tuple[int, ...]:
    shape, axis = (
        parse_tensor_type(graph_input.type, bindings.symbols)[0],
        _find_batch_axis(graph_input),
    )
    dims = list(shape or ())
    if dims and dims[axis] is None:
        dims[axis] = model.batch or 1
        note = "The file's dynamic batch dimension was taken as 1. Set it with --batch."
        if model.batch is None and note not in bindings.notes:
            bindings.notes.append(note)
    elif dims and model.batch and graph_input.name == names[0] and axis == 0:
        dims[0] = model.batch
    if shape is None or None in dims:
        example = "x".join(str(dim or 128) for dim in dims) or "1x3x224x224"
        raise InputError(
            f"The input {graph_input.name} of {model.name} has dynamic dimensions "
            f"({_format_declared_shape(graph_input) or 'all'}). "
            f"Set them, as in --input {graph_input.name}={example}."
        )
    return tuple(dim or 0 for dim in dims)


def _bind_input(
    graph_input: messages.ValueInfoProto,
    shape: tuple[int, ...],
    bindings: InputBindings,
    model: ModelSpec,
) -> None:
    declared_shape, dtype = parse_tensor_type(graph_input.type, {})
    if declared_shape is not None:
        if (
            shape
            and declared_shape
            and declared_shape[0]
            and shape[0] > declared_shape[0]
            and shape[0] % declared_shape[0] == 0
        ):
            run_count, run_shape = shape[0] // declared_shape[0], (declared_shape[0], *shape[1:])
            if _matches_declaration(run_shape, declared_shape) and bindings.run_count in (
                1,
                run_count,
            ):
                bindings.run_count, shape = run_count, run_shape
        if not _matches_declaration(shape, declared_shape):
            lacks_batch = (
                _matches_declaration((declared_shape[0] or 1, *shape), declared_shape)
                if declared_shape
                else False
            )
            hint = (
                "Add the batch dimension."
                if lacks_batch
                else "Use that shape, or export the model again."
            )
            expected = _format_declared_shape(graph_input) or "a scalar"
            raise InputError(
                f"The input {graph_input.name} of {model.name} expects {expected}, not "
                f"{format_shape(shape)}. {hint}"
            )
        for dim, size in zip(graph_input.type.tensor_type.shape.dim, shape, strict=True):
            if dim.dim_param not in ("", "?"):
                bindings.symbols.setdefault(dim.dim_param, size)
    value = bindings.values[graph_input.name] = Value(shape, dtype)
    value.allocation.nbytes = value.to_tensor_info().nbytes


def _matches_declaration(shape: tuple[int, ...], declared_shape: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, declared_shape, strict=False)
    return len(shape) == len(declared_shape) and all(dim in (None, 0, size) for size, dim in pairs)
