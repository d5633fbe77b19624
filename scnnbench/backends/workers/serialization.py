"""Serialization of a caller's module and inputs for workers, which never run the caller's code."""

import io
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils import _pytree as pytree

from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec, describe_inputs


def serialize_module(module: nn.Module, path: Path) -> None:
    """Pickle `module` to `path`. Classes that a worker cannot import are pickled by value."""
    source_modules = {sys.modules.get(type(layer).__module__) for layer in module.modules()}
    registered_names = cloudpickle.list_registry_pickle_by_value()
    unimportable_modules = [
        source
        for source in source_modules
        if source and source.__name__ not in registered_names
        if not _is_importable(source.__name__)
    ]
    for source in unimportable_modules:
        cloudpickle.register_pickle_by_value(source)
    try:
        with path.open("wb") as file:
            _ModulePickler(file).dump(module)
    except OSError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied to a worker process: {error}. Remove "
            f"{_locate_unpicklable(module)}, or pass the model as 'file.py:Name'."
        ) from error
    finally:
        for source in unimportable_modules:
            cloudpickle.unregister_pickle_by_value(source)


def _locate_unpicklable(module: nn.Module) -> str:
    for prefix, submodule in module.named_modules():
        for name, value in vars(submodule).items():
            try:
                if name not in ("_modules", "_parameters", "_buffers"):
                    _ModulePickler(io.BytesIO()).dump(value)
            except Exception:
                return f"the attribute '{f'{prefix}.{name}'.lstrip('.')}'"
    return "that object from the globals and class attributes that the model's code uses"


def _is_importable(module_name: str) -> bool:
    """Return False for a module that was loaded from its file path."""
    package_name = module_name.partition(".")[0]
    finders = [finder for finder in (PathFinder, *sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package_name, None) for finder in finders)


class _ModulePickler(cloudpickle.Pickler):
    """Also pickles TorchScript modules, parametrized modules and subclasses of ModuleType."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return _load_script_module, (value.save_to_buffer(),)
        if isinstance(value, nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        # cloudpickle handles ModuleType but not its subclasses, such as torch.backends.cudnn.
        is_module_subclass = isinstance(value, ModuleType) and type(value) is not ModuleType
        if is_module_subclass and sys.modules.get(name := value.__name__) is value:
            return import_module, (name,)
        return super().reducer_override(value)


def _load_script_module(archive: bytes) -> Any:
    from torch.jit._serialization import load  # public up to torch 2.15 only

    return load(io.BytesIO(archive), map_location="cpu")


def read_input(inputs: Any) -> tuple[tuple[InputSpec, ...], Any]:
    """Return the shapes of a Python caller's `inputs`, and (args, kwargs) if it has tensors."""

    def to_cpu_tensor(value: Any) -> Any:
        return torch.as_tensor(value).detach().cpu()

    inputs = pytree.tree_map_only((torch.Tensor, np.ndarray), to_cpu_tensor, inputs)
    if not any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(inputs)):
        return describe_inputs(inputs), None
    if isinstance(inputs, Mapping):
        tensors_by_name = {
            name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)
        }
        return describe_inputs(tensors_by_name), ((), dict(inputs))
    args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    return describe_inputs(tensors), (args, {})
