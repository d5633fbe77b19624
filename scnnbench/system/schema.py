"""The base class of stored data, and the stored description of a machine."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class MachineInfo(FrozenModel):
    id: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: list[str]
    system: str


class Energy(FrozenModel):
    source: Literal["nvml", "rapl"]
    joules_per_image: float  # of the whole GPU or of all CPU packages, including idle power
