"""`scnnbench.analyze` and `scnnbench.register_formula`."""

import os
from collections.abc import Mapping
from typing import Any

from scnnbench.analyzer.aggregation import Counts
from scnnbench.analyzer.custom import register_formula
from scnnbench.analyzer.job import count_model
from scnnbench.models.inputs import InputSpec, describe_inputs, is_shape
from scnnbench.models.resolve import resolve_model

__all__ = ["analyze", "register_formula"]


def analyze(
    model: Any,
    inputs: Any = None,
    *,
    batch: int | None = None,
    dataset: str | os.PathLike[str] | None = None,
    args: dict[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    results: str | os.PathLike[str] = "results",
) -> Counts:
    """Count a model's MACs, parameters and memory traffic, without modifying the model.

    Args:
        model: An nn.Module, or anything that the command line accepts as MODEL.
        inputs: A shape that includes the batch dimension, a tensor, or a tuple or dict of them,
            which become the positional or keyword arguments of `forward`. If there is at least one
            tensor, other values are passed to `forward` unchanged.
        batch: The batch size, which replaces the first dimension of each input.
        dataset: The name or path of a dataset that supplies the image shape and class count.
        args: Keyword arguments for the model's class or factory function.
        weights: The path of a weights file to load.
        results: The results directory in which to look up `model` if it is a training run ID.

    Returns:
        The totals, and the counts by layer and by operator kind.

    Raises:
        InputError: The model cannot be loaded, or does not accept the inputs.

    Example:
        >>> import scnnbench
        >>> counts = scnnbench.analyze("scnnb", (1, 1, 28, 28))
        >>> counts.conv_macs, counts.macs, counts.params
        (3838464, 7865344, 4047178)
    """
    dataset_shape = None
    if dataset is not None:
        from scnnbench.data.shapes import get_dataset_shape

        dataset_shape = get_dataset_shape(os.fspath(dataset))
    arguments = _index_arguments(inputs)
    has_tensors = any(_list_tensors(value) for value in arguments.values())
    spec = resolve_model(
        model,
        inputs=_describe_tensor_arguments(arguments) if has_tensors else describe_inputs(inputs),
        batch=batch,
        dataset_shape=dataset_shape,
        args=args,
        weights=weights,
        results=results,
    )
    if not has_tensors or spec.is_layer_list or not spec.runs_in_torch:
        return count_model(spec)
    from scnnbench.analyzer.pytorch.example_inputs import create_example_from_arguments

    return count_model(spec, create_example_from_arguments(arguments, batch))


def _index_arguments(inputs: Any) -> dict[Any, Any]:
    """Return the arguments of `forward`, keyed by position or by name."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    is_sequence = type(inputs) in (tuple, list) and not is_shape(inputs)
    return dict(enumerate(inputs if is_sequence else [inputs]))


def _list_tensors(value: Any) -> list[Any]:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return [value] if not hasattr(value, "is_integer") else []  # exclude NumPy scalars
    children = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, Mapping | tuple | list)
    return [tensor for child in children for tensor in _list_tensors(child)] if is_container else []


def _describe_tensor_arguments(arguments: dict[Any, Any]) -> list[InputSpec]:
    inputs: list[InputSpec] = []
    for key, value in arguments.items():
        tensors = _list_tensors(value)
        is_named = isinstance(key, str) and len(tensors) == 1
        inputs += describe_inputs({key: tensors[0]} if is_named else tensors) if tensors else ()
    return inputs
