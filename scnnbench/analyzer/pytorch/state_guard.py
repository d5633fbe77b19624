"""Restoring the state that a forward pass changes in the caller's module.

Copying the module would be slower, and fails or gives wrong results for modules that hold locks,
derived weights or closures over themselves.
"""

import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

_MAX_SNAPSHOT_DEPTH = 4  # nesting levels of containers and objects that are restored


@contextmanager
def preserve_module_state(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode and seed the random generators. Restore both on exit."""
    with ExitStack() as stack:
        undo_actions: list[Callable[[], Any]] = []
        stack.callback(lambda: [undo() for undo in reversed(undo_actions)])
        visited_ids: set[int] = set()
        submodules = list(module.modules())
        for submodule in submodules:
            _snapshot_module(submodule, undo_actions, visited_ids)
        for submodule in submodules:
            submodule.training = False  # some modules override eval() to rewrite their weights
            _replace_lazy_tensors(submodule)
            if isinstance(submodule, nn.DataParallel):
                submodule.device_ids = []  # run the wrapped module on this thread
        stack.enter_context(_seed_temporarily())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # fused kernels skip dispatch
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@contextmanager
def _seed_temporarily() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _snapshot_module(
    module: Any, undo_actions: list[Callable[[], Any]], visited_ids: set[int]
) -> None:
    if isinstance(module, torch.jit.RecursiveScriptModule):  # attributes are stored in C++
        concrete_type: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
        names = ["training", *module._buffers.keys(), *concrete_type.get_attributes()]
        for name in filter(module._c.hasattr, names):
            undo_actions.append(partial(module._c.setattr, name, module._c.getattr(name)))
    # A lazy module changes its class when it first runs.
    undo_actions.append(partial(object.__setattr__, module, "__class__", type(module)))
    _snapshot_value(vars(module), undo_actions, visited_ids, _MAX_SNAPSHOT_DEPTH)


def _snapshot_value(
    value: Any, undo_actions: list[Callable[[], Any]], visited_ids: set[int], remaining_depth: int
) -> None:
    if id(value) in visited_ids or remaining_depth < 0:
        return
    visited_ids.add(id(value))
    contents: Any = ()
    if isinstance(value, dict):
        undo_actions.append(partial(_restore_contents, value, dict(value)))
        contents = value.values()
    elif isinstance(value, list | set | deque):
        contents = list(value)
        undo_actions.append(partial(_restore_contents, value, contents))
    elif isinstance(value, tuple):
        contents = value
    elif isinstance(value, torch.Generator):
        undo_actions.append(partial(value.set_state, value.get_state()))
    elif _is_user_object(value):
        contents = [vars(value)]
    for item in contents:
        if not isinstance(item, _LEAF_TYPES):
            _snapshot_value(item, undo_actions, visited_ids, remaining_depth - 1)


_LEAF_TYPES = (int, float, str, type(None), torch.Tensor, nn.Module, type, types.FunctionType)


def _is_user_object(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_user_defined = package != "torch" and package not in sys.stdlib_module_names
    return hasattr(value, "__dict__") and (
        is_user_defined or isinstance(value, types.SimpleNamespace)
    )


def _restore_contents(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        is_unchanged = len(container) == len(contents) and all(
            contents.get(key, _restore_contents) is value for key, value in container.items()
        )
    else:
        is_unchanged = list(map(id, container)) == list(map(id, contents))
    if not is_unchanged:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _replace_lazy_tensors(module: nn.Module) -> None:
    """Replace lazy tensors with new ones, because the first call initializes them in place."""
    registries: Any = (module._parameters, module._buffers)
    for registry in registries:
        for name, tensor in registry.items():
            if nn.parameter.is_lazy(tensor):
                tensor_class: Any = type(tensor)
                registry[name] = tensor_class(tensor.requires_grad, tensor.device, tensor.dtype)
