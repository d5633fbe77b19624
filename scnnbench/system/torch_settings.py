"""Device capabilities and torch's global settings."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from scnnbench.errors import InputError, match_choice
from scnnbench.system.machine import get_cpu_flags, get_machine_info


def select_device(name: str) -> str:
    """Resolve a device option. An unavailable GPU is an error, never a fallback to the CPU.

    Args:
        name: "auto", "cpu" or "cuda".

    Returns:
        "cpu" or "cuda".

    Raises:
        InputError: `name` is unknown, or CUDA was requested and is unavailable.

    Example:
        >>> select_device("CPU")
        'cpu'
    """
    name = match_choice(name, ("auto", "cpu", "cuda"), "device")
    if name == "cpu" or torch.cuda.is_available():
        return "cpu" if name == "cpu" else "cuda"
    if name == "auto":
        return "cpu"
    if torch.version.cuda is None:
        cause = f"PyTorch {torch.__version__} was built without CUDA"
    elif get_machine_info().gpus:
        cause = "PyTorch cannot access the GPU (check the driver and CUDA_VISIBLE_DEVICES)"
    else:
        cause = "this machine has no NVIDIA GPU with a driver"
    raise InputError(f"CUDA is not available: {cause}. Use --device cpu.")


def has_bf16(device: str) -> bool:
    """Test for hardware bf16 support. Emulated bf16 is slower than fp32.

    Args:
        device: "cpu" or "cuda".

    Returns:
        Whether the device executes bf16 natively.

    Example:
        >>> precision = "bf16" if has_bf16("cpu") else "fp32"
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(get_cpu_flags() & {"avx512_bf16", "amx_bf16"})


def has_triton() -> bool:
    """Test whether Triton kernels can run on the current GPU.

    Triton ships with torch's CUDA builds for Linux. It needs Ampere or later, and compiles its
    launchers with a C compiler and Python's headers, which slim containers lack.

    Returns:
        Whether all of these requirements are met.

    Example:
        >>> can_use_triton = torch.cuda.is_available() and has_triton()
    """
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(find_spec("triton") and compiler and headers) and has_bf16("cuda")


def _get_precision_switches() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "cuda.matmul": backends.cuda.matmul,
        "cudnn.conv": backends.cudnn.conv,
        "cudnn.rnn": backends.cudnn.rnn,
        "mkldnn.matmul": backends.mkldnn.matmul,
        "mkldnn.conv": backends.mkldnn.conv,
        "mkldnn.rnn": backends.mkldnn.rnn,
    }


def get_precision_flags() -> dict[str, str]:
    """Read the precision that each torch backend uses for fp32 operators.

    Returns:
        The `fp32_precision` setting, such as "ieee" or "tf32", by backend and operator.

    Example:
        >>> "cudnn.conv" in get_precision_flags()
        True
    """
    return {name: switch.fp32_precision for name, switch in _get_precision_switches().items()}


def set_tf32(enabled: bool) -> None:
    """Set the precision of fp32 operators for the whole process.

    The legacy switches are set too: their getters, which `torch.backends.cudnn.flags` calls, raise
    when they disagree with `fp32_precision`.

    Args:
        enabled: Whether CUDA uses TF32. All other backends use IEEE fp32.

    Example:
        >>> with apply_training_settings("cpu", threads=1):
        ...     set_tf32(True)
        ...     get_precision_flags()["cuda.matmul"]
        'tf32'
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = enabled
    for name, switch in _get_precision_switches().items():
        switch.fp32_precision = "tf32" if enabled and name.startswith("cu") else "ieee"


@contextmanager
def _preserve_precision_flags() -> Iterator[None]:
    flags = get_precision_flags()
    # Derived from `flags`, as the legacy getters raise if the caller has mixed the two APIs.
    matmul_precision = "high" if flags["cuda.matmul"] == "tf32" else "highest"
    try:
        yield
    finally:
        is_medium = flags["mkldnn.matmul"] == "bf16"
        torch.set_float32_matmul_precision("medium" if is_medium else matmul_precision)
        torch.backends.cudnn.allow_tf32 = flags["cudnn.conv"] == "tf32"
        for name, switch in _get_precision_switches().items():
            switch.fp32_precision = flags[name]


@contextmanager
def apply_training_settings(device: str, threads: int) -> Iterator[None]:
    """Set the thread count, IEEE fp32 and autograd; restore them and the RNG state on exit.

    Args:
        device: "cpu" or "cuda".
        threads: The intra-op thread count.

    Example:
        >>> with apply_training_settings("cpu", threads=1):
        ...     torch.get_num_threads()
        1
    """
    previous_threads, previous_benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    gpus = [torch.cuda.current_device()] if device == "cuda" else []
    with _preserve_precision_flags(), torch.random.fork_rng(gpus):
        try:
            torch.set_num_threads(threads)
            torch.backends.cudnn.benchmark = True
            set_tf32(False)
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            torch.set_num_threads(previous_threads)
            torch.backends.cudnn.benchmark = previous_benchmark
