"""The per-step choice between a sparse kernel and a dense one."""

from dataclasses import dataclass

from torch import Tensor

from scnnbench.trainer.engines.cpu.arrays import as_array


def estimate_density(batch: Tensor) -> float:
    """Return the fraction of nonzero values in every eighth image of `batch`."""
    return float((as_array(batch)[::8] != 0).mean())


@dataclass
class SparsityPolicy:
    """Decides from the data and never from timings, so that training stays deterministic."""

    override: bool | None = None  # True forces the sparse kernels, False the dense ones

    def should_use_sparse_kernel(self, density: float, break_even_density: float) -> bool:
        return density < break_even_density if self.override is None else self.override
