"""Worker-side query of the GPU's properties."""

import torch

from scnnbench.backends.workers.config import GpuInfo
from scnnbench.system.torch_settings import select_device


def get_gpu_info() -> GpuInfo:
    """Describe the first visible GPU. Raise InputError, with the reason, if there is none."""
    select_device("cuda")
    properties = torch.cuda.get_device_properties(0)
    return GpuInfo(
        name=properties.name,
        uuid=f"GPU-{properties.uuid}",
        free_bytes=torch.cuda.mem_get_info()[0],
        supports_tf32_and_bf16=properties.major >= 8,
    )
