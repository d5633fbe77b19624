"""Building a model from `file.py:Name` or `package.module:name`."""

import copy
import difflib
from typing import Any

import torch
from torch import nn

from scnnbench.errors import InputError
from scnnbench.models.importing import import_model_module
from scnnbench.models.signatures import get_signature
from scnnbench.models.spec import ModelSpec
from scnnbench.models.user_errors import wrap_user_errors


def find_factory(model: ModelSpec) -> Any:
    """Import the model's class, function or module instance, preserving torch's RNG state."""
    assert model.target is not None
    module_name, _, attribute = model.target.rpartition(":")
    with torch.random.fork_rng(devices=[]):
        factory: Any = import_model_module(model)
    location = model.path.name if model.path else module_name
    for name in attribute.split("."):
        if not hasattr(factory, name):
            raise InputError(f"{location} has no '{name}'. {_suggest_attribute(name, factory)}")
        factory = getattr(factory, name)
    if not callable(factory):
        raise InputError(f"{attribute} is a {type(factory).__name__}, not a class or a function.")
    _check_arguments(factory, model)
    return factory


def call_factory(factory: Any, model: ModelSpec) -> nn.Module:
    """Call `factory` with `model.args`, or copy it if it is a module instance."""
    with wrap_user_errors():
        result = copy_module(factory) if isinstance(factory, nn.Module) else factory(**model.args)
        if isinstance(result, torch.export.ExportedProgram):
            result = result.module()
    if not isinstance(result, nn.Module):
        raise InputError(f"{model.target} returned a {type(result).__name__}, not an nn.Module.")
    return result


def copy_module(module: nn.Module) -> nn.Module:
    """Deep-copy a module, even a pruned or weight-normalized one.

    `copy.deepcopy` alone rejects their weights, which are not leaf tensors.

    Args:
        module: The module.

    Returns:
        A copy that shares no tensors with `module`.

    Example:
        >>> module = nn.Linear(2, 2)
        >>> copy_module(module).weight is module.weight
        False
    """
    derived_tensors = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, derived_tensors)


def _suggest_attribute(name: str, module: Any) -> str:
    public_attributes = {
        key: value for key, value in vars(module).items() if not key.startswith("_")
    }
    names = {key.lower(): key for key, value in public_attributes.items() if callable(value)}
    if not names:
        return "It defines no class or function."
    if matches := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{names[matches[0]]}'?"
    return f"It defines: {', '.join(list(names.values())[:12])}{', …' * (len(names) > 12)}."


def _check_arguments(factory: Any, model: ModelSpec) -> None:
    if isinstance(factory, nn.Module):
        if model.args:
            raise InputError(f"{model.target} is a module instance, so it takes no --arg.")
        return
    try:
        signature = get_signature(factory, follow_wrapped=False)
        signature.bind(**model.args)
    except ValueError:  # a builtin without a signature
        return
    except TypeError as error:
        parameter_names = ", ".join(signature.parameters) or "none"
        raise InputError(
            f"Cannot build {model.target}: {error}. Pass its arguments ({parameter_names}) "
            "as --arg key=value."
        ) from None
