"""The digest of a live module, computed from its attributes, tensors and bytecode."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from scnnbench.system.digest import compute_digest

_SCALAR_TYPES = (str, bytes, int, float, complex, type(None), range, slice, np.generic)
_TORCH_SCALAR_TYPES = (torch.dtype, torch.device, torch.layout, torch.qscheme, torch.memory_format)
# Every command sets the mode that it needs, and the others are torch's internal state.
_IGNORED_ATTRIBUTES = frozenset({"training", "_compiled_call_impl", "_is_full_backward_hook"})
_HOOK_ATTRIBUTES = frozenset(key for key in vars(nn.Module()) if "_hooks" in key)


def compute_live_digest(module: nn.Module) -> str:
    """Hash the object graph of `module`. Tied weights hash differently from equal weights."""
    hasher = hashlib.sha256()
    visited: dict[int, tuple[int, Any]] = {}  # keeps each object alive, so that its id is unique
    stack: list[Any] = [module]
    while stack:
        value = stack.pop()
        if isinstance(value, _SCALAR_TYPES + _TORCH_SCALAR_TYPES):
            hasher.update(f"{value!r}\0".encode())
        elif isinstance(value, memoryview):
            hasher.update(value)
        elif id(value) in visited and not isinstance(value, tuple):  # a shared reference
            hasher.update(f"again {visited[id(value)][0]}\0".encode())
        else:
            if not isinstance(value, tuple):
                visited[id(value)] = len(visited), value
            parts = list(_iterate_parts(value))
            hasher.update(f"{type(value).__name__} {len(parts)}\0".encode())
            stack += parts
    return compute_digest(hasher.hexdigest())


def _iterate_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from _iterate_tensor_parts(value)
    elif isinstance(value, np.ndarray):
        yield from (value.shape, value.tolist() if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, Mapping):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, nn.Module):
        yield from _iterate_module_parts(value)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.FunctionType):
        yield from _iterate_function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif hasattr(value, "__wrapped__"):  # static methods and cached functions
        yield value.__wrapped__
    elif isinstance(value, type):
        yield value.__qualname__
        if not _is_library(value):
            yield value.__bases__
            yield {
                key: member
                for key, member in vars(value).items()
                if not _is_class_metadata(key, member)
            }
    elif isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        yield value.__name__
    elif not _is_library(type(value)) or _is_attribute_container(value):
        yield from (type(value), getattr(value, "__dict__", None))
    elif type(value).__module__.startswith(("torch._ops", "pathlib")):
        yield str(value)


def _iterate_module_parts(module: nn.Module) -> Iterator[Any]:
    if hasattr(module, "_orig_mod"):  # a torch.compile wrapper
        yield module._orig_mod
    elif isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        source: Any = module
        yield getattr(source, "code", None)
        yield (
            vars(source.code_with_constants[1]) if is_scripted and hasattr(source, "code") else None
        )
        yield from (dict(module.named_children()), dict(module.state_dict(keep_vars=True)))
    else:
        yield type(module)
        for key, value in vars(module).items():
            if key not in _IGNORED_ATTRIBUTES:  # hooks are keyed by a process-wide counter
                yield from (key, list(value.values()) if key in _HOOK_ATTRIBUTES else value)
        if hasattr(module, "_weight_bias"):  # packed quantized weights are not attributes
            yield dict(module.state_dict())


def _iterate_tensor_parts(tensor: torch.Tensor) -> Iterator[Any]:
    if nn.parameter.is_lazy(tensor):
        return
    is_trainable = isinstance(tensor, nn.Parameter) and tensor.requires_grad
    yield from (tuple(tensor.shape), tensor.dtype, is_trainable)
    if not tensor.is_meta:
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = values.cpu().resolve_conj().contiguous().view(-1)
        yield flat.view(torch.uint8).numpy().data if flat.numel() else None


def _iterate_function_parts(function: types.FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    captured = [cell.cell_contents for cell in cells]
    if _is_library(function):  # it may be a decorator around the user's function
        yield [value for value in captured if isinstance(value, types.FunctionType)]
    else:
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, captured)
        names = _iterate_global_names(function.__code__)
        yield {name: function.__globals__[name] for name in names if name in function.__globals__}


def _iterate_global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    yield from (
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_global_names(constant)


def _is_library(value: Any) -> bool:
    """Test for code of Python, torch or numpy, whose versions a record stores instead."""
    is_function = isinstance(value, types.FunctionType)
    package = str(value.__globals__.get("__name__") if is_function else value.__module__).split(
        "."
    )[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy")


def _is_attribute_container(value: Any) -> bool:
    """Test for an options namespace, or a torch hook that computes a weight."""
    return type(value).__module__.startswith(("types", "argparse", "torch.nn."))


def _is_class_metadata(key: str, value: Any) -> bool:
    if key.startswith("__annotate"):  # its closure includes the class's line number
        return True
    return key.startswith("__") and not isinstance(value, types.FunctionType)
