"""Filters and overrides that `scnnbench run` applies to a suite."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import PurePosixPath
from typing import Any

from scnnbench.data.builtin.registry import normalize_name
from scnnbench.errors import InputError, format_suggestion, match_choice
from scnnbench.profiler.cases import DEVICES
from scnnbench.suite.config import Suite
from scnnbench.suite.schema import JOB_KINDS, DatasetEntry, Grid, ModelEntry

MAX_JOBS = 10_000

NameLister = Callable[[Any], list[str]]  # returns the names that select an entry of an axis


@dataclass(frozen=True)
class Selection:
    """An empty filter selects everything."""

    models: Sequence[str] = ()
    datasets: Sequence[str] = ()
    recipes: Sequence[str] = ()
    seeds: Sequence[int] = ()
    jobs: Sequence[str] = ()
    min_seeds: int = 1
    device: str | None = None
    retime: bool = False  # ignore stored timings

    @property
    def kinds(self) -> list[str]:
        """The selected kinds of job."""
        return [match_choice(kind, JOB_KINDS, "job") for kind in self.jobs or JOB_KINDS]


def apply_selection(suite: Suite, selection: Selection) -> Suite:
    """Return `suite` with the overrides applied and its axes filtered, except for job kinds."""
    if not 1 <= selection.min_seeds <= MAX_JOBS:
        raise InputError(f"--min-seeds must be from 1 to {MAX_JOBS:,}, not {selection.min_seeds}.")
    grids = {location: _apply_overrides(grid, selection) for location, grid in suite.grids.items()}
    suite = replace(suite, grids=grids)
    name_listers: dict[str, NameLister] = {
        "models": _list_model_names,
        "datasets": _list_dataset_names,
        "recipes": lambda recipe: [recipe],
        "seeds": lambda seed: [str(seed)],
    }
    for axis, list_names in name_listers.items():
        if requested_names := list(map(str, getattr(selection, axis))):
            suite = _filter_axis(suite, axis, requested_names, list_names)
    return suite


def _apply_overrides(grid: Grid, selection: Selection) -> Grid:
    seeds = dict.fromkeys(grid.seeds)
    unused_seeds = (seed for seed in count() if seed not in seeds)
    extra_seeds = islice(unused_seeds, max(0, selection.min_seeds - len(seeds)))
    overrides: dict[str, Any] = {"seeds": [*seeds, *extra_seeds]}
    if selection.device is not None:
        device = match_choice(selection.device, DEVICES, "device")
        overrides |= {"train_device": device, "devices": [device]}
    return grid.model_copy(update=overrides)


def _filter_axis(
    suite: Suite, axis: str, requested_names: list[str], list_names: NameLister
) -> Suite:
    """Keep the requested entries of `axis`, and drop the grids that have none."""
    grids = suite.grids
    if axis in ("recipes", "seeds"):
        grids = {location: grid for location, grid in grids.items() if "train" in grid.kinds}
    entries = [entry for grid in grids.values() for entry in getattr(grid, axis)]
    valid_names = dict.fromkeys(name for entry in entries for name in list_names(entry))
    for name in requested_names:
        if normalize_name(name) not in map(normalize_name, valid_names):
            hint = format_suggestion(name, valid_names) if valid_names else f"It lists no {axis}."
            raise InputError(f"The suite {suite.name} has no {axis[:-1]} '{name}'. {hint}")
    normalized_names = set(map(normalize_name, requested_names))
    filtered_grids = {}
    for location, grid in grids.items():
        matches = [
            alternative
            for entry in getattr(grid, axis)
            for alternative in _split_fallback(entry)
            if normalized_names & set(map(normalize_name, list_names(alternative)))
        ]
        if matches:
            filtered_grids[location] = grid.model_copy(update={axis: matches})
    return replace(suite, grids=filtered_grids)


def _split_fallback(entry: Any) -> list[Any]:
    """Return a dataset and its fallback as separate entries, so that a filter can select one."""
    if not (isinstance(entry, DatasetEntry) and entry.fallback):
        return [entry]
    sources = (entry.source, entry.fallback)
    return [DatasetEntry(source=source, image_shape=entry.image_shape) for source in sources]


def _list_model_names(entry: ModelEntry) -> list[str]:
    target = PurePosixPath(entry.source.rpartition(":")[2])
    return [entry.name] if entry.name else [target.stem, target.name, entry.source]


def _list_dataset_names(entry: DatasetEntry) -> list[str]:
    sources = filter(None, (entry.source, entry.fallback))
    return [name for source in sources for name in (PurePosixPath(source).stem, source)]
