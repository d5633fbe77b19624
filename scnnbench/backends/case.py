"""One model with one combination of backend, device, mode, thread count and precision."""

from dataclasses import dataclass, field
from typing import Any

from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.models.spec import ModelSpec


@dataclass(frozen=True)
class Case:
    model: ModelSpec
    backend: str = "torch"
    device: str = "cpu"
    mode: str = "inference"
    threads: int | None = None  # None: every usable core of the machine that runs the case
    precision: str = "fp32"
    example: Any = field(default=None, compare=False)  # a Python caller's (args, kwargs)
    dataset: Any = None  # for calibration and accuracy: a name, a path or a Python caller's data
    preprocessing: PreprocessingOptions = field(default_factory=PreprocessingOptions)

    @property
    def label(self) -> str:
        batch = f"batch {self.model.batch}" if self.model.batch else ""
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}" if self.threads else ""
        settings = (self.backend, self.device, self.mode, self.precision, batch, threads)
        return f"{self.model.name} ({', '.join(filter(None, settings))})"
