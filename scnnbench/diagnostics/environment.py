"""Checks of the machine and the installed packages, for the known misconfigurations."""

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from scnnbench.diagnostics.result import Verdict
from scnnbench.system.contention import can_detect_contention
from scnnbench.system.energy import get_gpu_handle
from scnnbench.system.machine import get_library_versions, get_machine_info


def describe_versions() -> Verdict:
    versions = dict(get_library_versions())
    for name in ("onnxscript", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return "passed", ", ".join(f"{name} {version}" for name, version in versions.items())


def describe_machine() -> Verdict:
    machine = get_machine_info()
    resources = f"{machine.cores} usable cores, {machine.memory_bytes / 2**30:.1f} GiB"
    gpus = ", ".join(machine.gpus) or "no NVIDIA GPU"
    return "passed", f"{machine.system}, {machine.cpu}, {resources}, {gpus}"


def check_onnxruntime_packages() -> Verdict:
    installed_packages = [
        name for name in ("onnxruntime", "onnxruntime-gpu") if name in get_library_versions()
    ]
    if len(installed_packages) > 1:
        return "failed", (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
        )
    package = "".join(installed_packages)
    return "passed", f"No conflict between onnxruntime and onnxruntime-gpu: {package}"


def check_compiler(device: str) -> Verdict:
    """Inductor builds CPU kernels with $CXX, and Triton builds its launchers with $CC."""
    if device == "cuda":
        variable, defaults = "CC", ["gcc", "clang"]
    else:
        variable, defaults = "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    requirement = "The compile backend" + (
        " and the triton engine need" if device == "cuda" else " needs"
    )
    candidates = [os.environ[variable]] if os.environ.get(variable) else defaults
    compiler = next(filter(None, map(shutil.which, candidates)), None)
    if compiler is None:
        names = " or ".join(Path(name).name for name in candidates)
        fix = f"Install it or set {variable}."
        return "failed", f"{requirement} a compiler, and {names} was not found. {fix}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "failed", f"{requirement} Python.h. Install Python's headers (python3-dev)."
    return "passed", Path(compiler).name


def check_contention_detection() -> Verdict:
    if can_detect_contention():
        return "passed", "Samples with run-queue delay are detected and repeated."
    return "skipped", "The kernel has no schedstat, so time only on an otherwise idle machine."


def check_compute_mode(gpu_uuid: str | None) -> Verdict:
    """Without `gpu_uuid`, check every GPU: CUDA cannot open an exclusive one that is in use."""
    import pynvml

    try:
        pynvml.nvmlInit()
        all_handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        handles = [get_gpu_handle(gpu_uuid)] if gpu_uuid else all_handles
        modes = set(map(pynvml.nvmlDeviceGetComputeMode, handles))
        driver_version = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        return "skipped", f"NVML cannot read the compute mode: {error}."
    if pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS in modes:
        return "failed", (
            "The GPU is in exclusive-process mode, which allows one CUDA context, while `profile` "
            "and `compare` use several. An administrator can run `nvidia-smi -c DEFAULT`."
        )
    return "passed", f"Not in exclusive-process mode; driver {driver_version}"
