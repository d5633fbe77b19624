"""The options of `evaluate` and `predict`, shared by the command line and the Python API.

`scnnbench --help` imports this module, so it must not import torch, numpy or pydantic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from scnnbench.backends.durations import DEFAULT_TIMEOUT_S, validate_duration
from scnnbench.backends.option_lists import parse_integers, parse_list
from scnnbench.backends.planning import CasePlan, plan_cases
from scnnbench.backends.preprocessing_options import PreprocessingOptions, normalize_dataset
from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec

DEFAULT_TOP_COUNT = 5


@dataclass(frozen=True)
class EvaluationConfig:
    """Where and how a model classifies images. Field names are the Python API's keywords."""

    device: str = "cpu"
    backend: tuple[str, ...] = ()
    precision: tuple[str, ...] = ()
    batch: int | None = None  # None: derived from the image size
    threads: int | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    dataset: Any = None  # None: a training run's own
    data_dir: Path | None = None
    preprocessing: PreprocessingOptions = field(default_factory=PreprocessingOptions)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build a config from the values of a front end.

        Args:
            options: Values by option name. Other keys are ignored.

        Returns:
            The config.

        Example:
            >>> EvaluationConfig.from_options({"precision": "fp32,int8"}).precision
            ('fp32', 'int8')
        """
        timeout_s, data_dir = options.get("timeout_s", cls.timeout_s), options.get("data_dir")
        validate_duration("timeout", timeout_s)
        return cls(
            device=str(options.get("device", cls.device)),  # accepts a torch.device
            backend=tuple(parse_list(options.get("backend"), ", ")),
            precision=tuple(parse_list(options.get("precision"), ", ")),
            batch=parse_count(options.get("batch"), "batch"),
            threads=parse_count(options.get("threads"), "threads"),
            timeout_s=timeout_s,
            dataset=normalize_dataset(options.get("dataset")),
            data_dir=None if data_dir is None else Path(data_dir).expanduser(),
            preprocessing=PreprocessingOptions.from_options(options),
        )

    def plan_cases(self, models: Sequence[ModelSpec], example: Any = None) -> CasePlan:
        """Return the supported cases. `example` holds a Python caller's input tensors."""
        plan = plan_cases(
            models,
            self.device,
            backends=self.backend,
            threads=[self.threads] if self.threads else [],
            precisions=self.precision,
            dataset=self.dataset,
            preprocessing=self.preprocessing,
        )
        return replace(plan, cases=[replace(case, example=example) for case in plan.cases])


def parse_count(value: Any, option_name: str) -> int | None:
    """Return `value` as one positive integer, or None if it is None."""
    if value is None:
        return None
    counts = parse_integers(value, option_name)
    if len(counts) != 1 or counts[0] < 1:
        raise InputError(f"{option_name} takes one whole number of 1 or more, not {value}.")
    return counts[0]
