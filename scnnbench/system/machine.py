"""The hardware and library versions that a record stores."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from scnnbench.errors import InputError
from scnnbench.system.cgroups import CGROUP_ROOT, get_cpu_quota, get_memory_quota
from scnnbench.system.digest import compute_digest
from scnnbench.system.schema import MachineInfo
from scnnbench.version import __version__

_LIBRARIES = ("torch", "numpy", "numba", "onnx", "onnxruntime", "onnxruntime-gpu")
_CPUINFO_PATH = Path("/proc/cpuinfo")
# By "CPU implementer" and "CPU part", from Linux's arch/arm64/include/asm/cputype.h.
_ARM_CORE_NAMES = {
    ("0x41", "0xd03"): "Cortex-A53",
    ("0x41", "0xd05"): "Cortex-A55",
    ("0x41", "0xd08"): "Cortex-A72",
    ("0x41", "0xd0b"): "Cortex-A76",
    ("0x41", "0xd0c"): "Neoverse-N1",
    ("0x41", "0xd40"): "Neoverse-V1",
    ("0x41", "0xd42"): "Cortex-A78AE",
    ("0x41", "0xd49"): "Neoverse-N2",
    ("0x41", "0xd4f"): "Neoverse-V2",
}


def require_posix(command: str) -> None:
    """Check that the platform can start worker processes.

    Args:
        command: The subcommand's name, for the error message.

    Raises:
        InputError: The platform is Windows.

    Example:
        >>> require_posix("profile")
    """
    if sys.platform == "win32" or not hasattr(os, "fork"):
        raise InputError(
            f"`scnnbench {command}` needs Linux or macOS: its worker processes use POSIX "
            "process control, which Windows lacks. On Windows, run it under WSL."
        )


def get_machine_info() -> MachineInfo:
    """Describe this machine.

    Returns:
        The hardware, the resource limits of this process, and an id that ignores those limits.

    Example:
        >>> len(get_machine_info().id)
        10
    """
    cpu = _get_cpu_name()
    memory_gib = round(psutil.virtual_memory().total / 2**30)
    # Records may be published, so they contain the host name only as part of a digest.
    digest = compute_digest(platform.node(), cpu, psutil.cpu_count(), memory_gib, _list_gpu_names())
    return MachineInfo(
        id=digest[:10],
        cpu=cpu,
        cores=get_usable_cpu_count(),
        memory_bytes=get_memory_limit(),
        gpus=list(_list_gpu_names()),
        system=f"{platform.system()} {platform.machine()}",
    )


@cache
def get_library_versions() -> dict[str, str]:
    """List the software versions that can affect a measurement.

    Returns:
        The versions of scnnbench, Python and the installed numeric libraries, by name.

    Example:
        >>> get_library_versions()["scnnbench"] == __version__
        True
    """
    versions = {"scnnbench": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def get_usable_cpu_count(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Count the cores that this process can use.

    Args:
        cgroup_root: The mount point of the cgroup file system.

    Returns:
        The size of the affinity mask, capped by the cgroup CPU quota. At least 1.

    Example:
        >>> get_usable_cpu_count() >= 1
        True
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, get_cpu_quota(cgroup_root))))


def get_memory_limit(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Find how much memory this process can use.

    Args:
        cgroup_root: The mount point of the cgroup file system.

    Returns:
        The minimum of physical memory, the cgroup limits and RLIMIT_AS, in bytes.

    Example:
        >>> get_memory_limit() <= psutil.virtual_memory().total
        True
    """
    limits = [psutil.virtual_memory().total, get_memory_quota(cgroup_root)]
    with suppress(ImportError):  # Windows has no resource limits
        import resource

        if (soft_limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(soft_limit)
    return int(min(limits))


def get_available_memory() -> int:
    """Return the host's available memory in bytes, capped by `get_memory_limit`."""
    return min(psutil.virtual_memory().available, get_memory_limit())


def get_cpu_flags() -> set[str]:
    """Return the instruction set extensions in /proc/cpuinfo, or an empty set without it."""
    fields = _parse_cpuinfo()
    return set(fields.get("flags", fields.get("Features", "")).split())


@cache
def _read_cpuinfo() -> str:
    return _CPUINFO_PATH.read_text() if _CPUINFO_PATH.exists() else ""


def _parse_cpuinfo() -> dict[str, str]:
    first_cpu = _read_cpuinfo().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _get_arm_name() -> str:
    """aarch64's /proc/cpuinfo has no model name, so name each core type by its ID registers."""
    core_ids = re.findall(
        r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", _read_cpuinfo(), re.DOTALL
    )
    names = (
        _ARM_CORE_NAMES.get(core_id, "ARM implementer {} part {}".format(*core_id))
        for core_id in core_ids
    )
    return " + ".join(sorted(set(names)))


@cache
def _get_macos_name() -> str:
    """Query sysctl, because `platform.processor()` is "arm" or "i386" on every Mac."""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _get_cpu_name() -> str:
    if platform.system() == "Darwin":
        name = _get_macos_name()
    else:
        name = _get_arm_name() or _parse_cpuinfo().get("model name", "")
    name = name or platform.processor() or platform.machine()
    # Hypervisors report one name for several CPU generations, so append the vector extension.
    extensions = {
        "amx_bf16": "AMX",
        "avx512_bf16": "AVX-512 bf16",
        "avx512f": "AVX-512",
        "avx2": "AVX2",
    }
    extension = next((label for flag, label in extensions.items() if flag in get_cpu_flags()), None)
    return f"{name} ({extension})" if extension else name


@cache
def _list_gpu_names() -> tuple[str, ...]:
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return tuple(map(pynvml.nvmlDeviceGetName, handles))
    except pynvml.NVMLError:
        return ()
