"""Energy measurement from hardware counters: RAPL for CPUs and NVML for GPUs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from scnnbench.system.schema import Energy

POWERCAP_DIRECTORY = Path("/sys/class/powercap")
NVML_DURATION_S = 2.0  # NVML updates its counter only about every 100 ms
RAPL_DURATION_S = 0.25

Workload = Callable[[float], int]  # runs for a duration in seconds; returns the image count


def measure_cpu_energy(workload: Workload, powercap: Path = POWERCAP_DIRECTORY) -> Energy | None:
    """Measure the energy that all CPU packages use during a workload.

    Args:
        workload: Runs inference for a duration in seconds and returns the number of images.
        powercap: The sysfs directory of the RAPL counters.

    Returns:
        The energy per image, or None if no counter is readable.

    Example:
        >>> cpu_energy(lambda duration_s: 1, Path("missing")) is None
        True
    """
    try:
        name_files = powercap.glob("intel-rapl:*/name")  # AMD's counters have the same prefix
        zones = [path.parent for path in name_files if path.read_text().startswith("package")]
        counter_ranges = [int((zone / "max_energy_range_uj").read_text()) for zone in zones]
        start_counts = [int((zone / "energy_uj").read_text()) for zone in zones]
    except OSError:  # usually readable only by root
        return None
    if not zones:
        return None
    image_count = workload(RAPL_DURATION_S)
    end_counts = [int((zone / "energy_uj").read_text()) for zone in zones]
    used_uj = sum(
        (end - start) % modulus
        for start, end, modulus in zip(start_counts, end_counts, counter_ranges, strict=True)
    )
    return Energy(source="rapl", joules_per_image=used_uj / 1e6 / image_count) if used_uj else None


def measure_gpu_energy(workload: Workload, uuid: str) -> Energy | None:
    """Measure the energy that a GPU uses during a workload.

    Args:
        workload: Runs inference for a duration in seconds and returns the number of images.
        uuid: The GPU's UUID.

    Returns:
        The energy per image, or None if NVML has no counter for the GPU.

    Example:
        >>> gpu_energy(lambda duration_s: 1, "GPU-unknown") is None
        True
    """
    import pynvml

    with suppress(pynvml.NVMLError):
        handle = get_gpu_handle(uuid)
        start_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        image_count = workload(NVML_DURATION_S)
        if used_mj := pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - start_mj:
            return Energy(source="nvml", joules_per_image=used_mj / 1e3 / image_count)
    return None


def get_gpu_handle(uuid: str) -> Any:
    """Look up a GPU in NVML.

    Args:
        uuid: The GPU's UUID. An index is unusable, because NVML ignores CUDA_VISIBLE_DEVICES.

    Returns:
        The NVML device handle.

    Raises:
        pynvml.NVMLError: There is no driver or no such GPU.
    """
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)
