"""The PREPROCESSING options of a command. `scnnbench --help` imports this module."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec
from scnnbench.system.files import StrPath

if TYPE_CHECKING:
    from scnnbench.results.preprocessing import Preprocessing

type ChannelValues = str | float | Iterable[float]
type ClassNames = StrPath | Iterable[str]

OPTION_NAMES = ("mean", "std", "resize", "crop", "classes")


@dataclass(frozen=True)
class PreprocessingOptions:
    """The values that override a model's own preprocessing. It is false if none is given."""

    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    resize: int | None = None
    crop: int | None = None
    classes: ClassNames | None = None
    # Whether the dataset is a Python object, whose images may need no mean and std.
    allows_standardized: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Select the values from the parameters of a command or of its Python function."""
        values = {name: _to_reusable(options.get(name)) for name in OPTION_NAMES}
        is_object = not isinstance(options.get("dataset"), str | os.PathLike | None)
        return cls(**values, allows_standardized=is_object)

    def __bool__(self) -> bool:
        return any(getattr(self, name) is not None for name in OPTION_NAMES)

    def resolve(
        self, model: ModelSpec, results: StrPath, image_shape: Sequence[int] | None = None
    ) -> "Preprocessing":
        """Return the model's preprocessing with these values. Raise InputError if it is unknown.
        With `allows_standardized`, an unknown mean and std are 0 and 1 instead."""
        from scnnbench.models.preprocessing import resolve_preprocessing

        values = {name: getattr(self, name) for name in OPTION_NAMES}
        if self.allows_standardized and not self.has_normalization(model, results):
            values |= {"mean": 0, "std": 1}
        return resolve_preprocessing(model, results, image_shape=image_shape, **values)

    def find(self, model: ModelSpec, results: StrPath) -> "Preprocessing | None":
        """Like `resolve`, but return None if the mean and std are unknown."""
        from scnnbench.models.preprocessing import get_model_preprocessing

        if self:
            return self.resolve(model, results) if self.has_normalization(model, results) else None
        with suppress(InputError):  # a model that takes no images can still be timed and exported
            return get_model_preprocessing(model, results)
        return None

    def has_normalization(self, model: ModelSpec, results: StrPath) -> bool:
        """Return whether these values or the model give a mean or a std."""
        is_given = self.mean is not None or self.std is not None
        return is_given or PreprocessingOptions().find(model, results) is not None

    def require_normalization(self, model: ModelSpec, results: StrPath) -> None:
        """Raise InputError, which names the options to pass, if the mean or std is unknown."""
        replace(self, allows_standardized=False).resolve(model, results)


def normalize_dataset(dataset: Any) -> Any:
    """Return a path as a string, and a name or a Python caller's data unchanged."""
    return os.fspath(dataset) if isinstance(dataset, os.PathLike) else dataset


def _to_reusable(value: Any) -> Any:
    """Convert an iterator, which only one reader could consume, and an array to a list."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterator) else value
