"""Detecting that a model is too large before it exhausts memory."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from scnnbench.errors import InputError
from scnnbench.system.machine import get_available_memory

_TENSOR_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)
_INITIALIZER_NAMES = ("normal_", "uniform_", "trunc_normal_", "kaiming_uniform_", "fill_", "zero_")


class _AllocationLimitExceeded(BaseException):
    """Derives from BaseException, so that `except Exception` in user code does not catch it."""


class _AllocationLimit(TorchFunctionMode):
    def __init__(self, max_bytes: int) -> None:
        self.remaining_bytes = max_bytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TENSOR_FACTORIES and args:
            dims = args[0] if isinstance(args[0], tuple | list) else args
            if all(type(dim_size) is int for dim_size in dims):
                self.remaining_bytes -= 4 * prod(dims)
            if self.remaining_bytes < 0:
                raise _AllocationLimitExceeded
        return func(*args, **(kwargs or {}))


class _SkipMetaInitialization(TorchFunctionMode):
    """Skips initializers on meta tensors, which have no effect but dominate a count's run time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in _INITIALIZER_NAMES and getattr(
            target, "is_meta", False
        ):
            return target
        return func(*args, **kwargs)


def build_small_or_meta(build: Callable[[], nn.Module], max_bytes: int) -> tuple[nn.Module, bool]:
    """Build a module, on the meta device if it allocates more than `max_bytes`.

    Return the module and whether its tensors have data. A module whose constructor reads tensor
    values is built with data regardless of its size.
    """
    rng_state = torch.get_rng_state()
    try:
        with _AllocationLimit(max_bytes):
            return build(), True
    except _AllocationLimitExceeded:
        pass
    try:
        with torch.device("meta"), _SkipMetaInitialization():
            return build(), False
    except InputError:
        pass
    finally:
        torch.set_rng_state(rng_state)
    return build(), True


def compute_state_bytes(module: nn.Module) -> int:
    """Return the total size of the module's initialized parameters and buffers."""
    tensors = (*module.parameters(), *module.buffers())
    return sum(
        tensor.numel() * tensor.element_size()
        for tensor in tensors
        if not nn.parameter.is_lazy(tensor)
    )


def check_memory_available(required_bytes: int, description: str, hint: str) -> None:
    """Check that an allocation fits in the available memory.

    Args:
        required_bytes: The size of the allocation.
        description: What is allocated, as the subject of the error message.
        hint: The sentence that ends the error message.

    Raises:
        InputError: Too little memory is available.

    Example:
        >>> check_memory_available(1024, "The input", "Use a smaller batch size.")
    """
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"{description} would take {required_bytes / 2**30:,.1f} GiB of memory, and "
            f"{available_bytes / 2**30:,.1f} GiB is available. {hint}"
        )
