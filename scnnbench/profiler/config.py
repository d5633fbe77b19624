"""The options of a timing job, shared by the command line, the Python API and bench.toml.

`scnnbench --help` imports this module, so it must not import torch, numpy or pydantic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from scnnbench.backends.case import Case
from scnnbench.backends.option_lists import parse_integers, parse_list
from scnnbench.backends.planning import plan_cases
from scnnbench.backends.preprocessing_options import PreprocessingOptions, normalize_dataset
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler.cases import TimingConfig


@dataclass(frozen=True)
class ProfileConfig:
    """The cases to time, and how to time them. Field names are the Python API's keywords.

    Each tuple is an axis of the sweep. An empty tuple selects the default of `plan_cases`.
    """

    device: str = "cpu"
    backend: tuple[str, ...] = ()
    mode: tuple[str, ...] = ()
    batch: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    precision: tuple[str, ...] = ()
    dataset: Any = None  # for calibration and accuracy: a name, a path or a Python caller's data
    data_dir: Path | None = None
    preprocessing: PreprocessingOptions = field(default_factory=PreprocessingOptions)
    timing: TimingConfig = field(default_factory=TimingConfig)

    @classmethod
    def list_option_names(cls) -> list[str]:
        """Return the keys that `from_options` reads, except those of `PreprocessingOptions`."""
        names = (item.name for item in (*fields(cls), *fields(TimingConfig)))
        return [name for name in names if name not in ("timing", "preprocessing")]

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build a config from the values of a front end.

        Args:
            options: Values by option name. A missing value or None selects the default, and
                other keys are ignored. An axis is one value, an iterable or separated text.

        Returns:
            The config.

        Example:
            >>> config = ProfileConfig.from_options({"batch": "1,128", "budget_s": 2.0})
            >>> config.batch, config.timing.budget_s
            ((1, 128), 2.0)
        """
        names = cls.list_option_names()
        values = {name: options[name] for name in names if options.get(name) is not None}
        timing_names = [item.name for item in fields(TimingConfig) if item.name in values]
        values["timing"] = TimingConfig(**{name: values.pop(name) for name in timing_names})
        for name in ("backend", "mode", "precision"):
            values[name] = tuple(parse_list(values.get(name), ", "))
        for name in ("batch", "threads"):
            values[name] = tuple(parse_integers(values.get(name), name))
        if "device" in values:
            values["device"] = str(values["device"])  # accepts a torch.device
        if "dataset" in values:
            values["dataset"] = normalize_dataset(values["dataset"])
        if "data_dir" in values:
            values["data_dir"] = Path(values["data_dir"]).expanduser()
        return cls(**values, preprocessing=PreprocessingOptions.from_options(options))

    def plan_cases(
        self, models: Sequence[ModelSpec], example: Any = None
    ) -> tuple[list[Case], list[str]]:
        """Return the supported cases, and a message for each kind of unsupported combination.

        `example` holds a Python caller's input tensors.
        """
        plan = plan_cases(models, **self._get_axes())
        return [replace(case, example=example) for case in plan.cases], plan.left_out

    def plan_pairs(
        self, baseline: ModelSpec, candidate: ModelSpec, example: Any = None
    ) -> tuple[list[tuple[Case, Case]], list[str]]:
        """Like `plan_cases`, for the combinations that both models support."""
        from scnnbench.profiler.comparison import plan_pairs

        pairs, messages = plan_pairs(baseline, candidate, **self._get_axes())
        return [
            (replace(baseline_case, example=example), replace(candidate_case, example=example))
            for baseline_case, candidate_case in pairs
        ], messages

    def _get_axes(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "backends": self.backend,
            "modes": self.mode,
            "batches": self.batch,
            "threads": self.threads,
            "precisions": self.precision,
            "dataset": self.dataset,
            "preprocessing": self.preprocessing,
        }
