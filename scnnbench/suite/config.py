"""Reads bench.toml, and finds a suite by name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError, match_choice, read_toml
from scnnbench.models.layers.parser import BUILTIN_MODELS, parse_layer_list
from scnnbench.models.layers.types import LayerList
from scnnbench.profiler.config import ProfileConfig
from scnnbench.suite.schema import (
    Grid,
    normalize_keys,
    parse_nonempty_list,
    parse_table,
    prefix_errors,
)
from scnnbench.trainer.recipes import Recipe

DEFAULT_CONFIG_PATH = Path("bench.toml")
DEFAULT_SUITE = "quick"
_KEYS_REQUIRING_DATASETS = {"recipes", "seeds", "epochs", "changes", "engine"}


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    grids: dict[str, Grid]  # by their location in the file, as error messages give it


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    suites: dict[str, Suite] = field(default_factory=dict)
    models: dict[str, LayerList] = field(default_factory=dict)
    data_directories: list[Path] = field(default_factory=list)

    def resolve_path(self, text: str) -> Path:
        """Return the absolute path for `text`, which is relative to this file's directory."""
        return (self.path.parent / Path(text.replace("\\", "/")).expanduser()).absolute()


def find_suite(name: str | None, config_path: Path | None) -> tuple[Suite, ConfigFile]:
    """Find a suite in the user's file or among the built-in suites, in that order.

    Args:
        name: The suite's name. None selects the user's only suite, or else `quick`.
        config_path: The user's file. None selects ./bench.toml if it exists.

    Returns:
        The suite, and the user's file if there is one, or else the built-in file.

    Example:
        >>> find_suite("Paper", None)[0].name
        'paper'
    """
    config_file = read_config_file(_get_builtin_config_path())
    suites = config_file.suites
    if config_path or DEFAULT_CONFIG_PATH.exists():
        config_file = read_config_file(config_path or DEFAULT_CONFIG_PATH)
        user_suites = config_file.suites
        if name is None and len(user_suites) == 1:
            return next(iter(user_suites.values())), config_file
        if name is None and config_path is not None and not user_suites:
            raise InputError(f"{config_path} has no suite. Add a table such as [suites.study].")
        shadowed_names = {key.lower() for key in user_suites}
        suites = user_suites | {
            key: suite for key, suite in suites.items() if key not in shadowed_names
        }
    if name is None or name not in suites:
        name = match_choice(name or DEFAULT_SUITE, suites, "suite")
    return suites[name], config_file


def read_config_file(path: Path) -> ConfigFile:
    """Read and validate a bench.toml. An InputError names the location of the invalid value."""
    document = read_toml(path.expanduser())
    config_file = ConfigFile(path.expanduser())
    with prefix_errors(path):
        document = normalize_keys(document, ("data_dirs", "models", "suites"))
    for directory in (
        parse_nonempty_list(document["data_dirs"]) if document.get("data_dirs") else ()
    ):
        config_file.data_directories.append(config_file.resolve_path(str(directory)))
    for name, table in _get_named_tables(document, "models", path).items():
        location = f"{path} [models.{name}]"
        if is_builtin_model_name(name):
            raise InputError(f"{location}: '{name}' is a built-in model's name. Rename it.")
        config_file.models[name] = parse_layer_list(table, location)
    for name, table in _get_named_tables(document, "suites", path).items():
        config_file.suites[name] = _parse_suite(name, table, f"{path} [suites.{name}]")
    return config_file


def is_builtin_model_name(name: str) -> bool:
    return name.lower().replace("_", "-") in BUILTIN_MODELS


def _get_builtin_config_path() -> Path:
    """A wheel contains a copy of the repository's bench.toml."""
    packaged_path = Path(__file__).with_name("shipped.toml")
    repository_path = Path(__file__).parents[2] / DEFAULT_CONFIG_PATH
    return packaged_path if packaged_path.exists() else repository_path


def _get_named_tables(document: dict[str, Any], key: str, path: Path) -> dict[str, dict[str, Any]]:
    tables = document.get(key, {})
    if not isinstance(tables, dict) or not all(isinstance(item, dict) for item in tables.values()):
        raise InputError(f"{path}: '{key}' must contain named tables, such as [{key}.example].")
    if len({name.lower() for name in tables}) < len(tables):
        raise InputError(f"{path}: The names of two {key} differ only in case. Rename one.")
    return tables


def _parse_suite(name: str, table: dict[str, Any], location: str) -> Suite:
    with prefix_errors(location):
        shared_values = _normalize_grid_keys(table, "description", "grids")
        description = str(shared_values.pop("description", ""))
        grid_tables = parse_nonempty_list(shared_values.pop("grids", {}))
        parse_table(Grid, shared_values)  # reports an invalid shared value at the suite's location
    grids = {}
    for grid_number, grid_table in enumerate(grid_tables, 1):
        grid_location = f"{location} grid {grid_number}" if grid_table else location
        with prefix_errors(grid_location):
            grid_values = _normalize_grid_keys(grid_table)
            grids[grid_location] = parse_table(Grid, shared_values | grid_values)
            _check_grid(grids[grid_location], grid_values or shared_values)
    return Suite(name, description, grids)


def _normalize_grid_keys(table: Any, *extra_keys: str) -> dict[str, Any]:
    for key in map(str.lower, table) if isinstance(table, dict) else ():
        if key in Recipe.model_fields and key != "epochs":
            hint = " For timings, use 'batch_sizes'." if key == "batch_size" else ""
            raise InputError(f"'{key}' is a recipe value: write changes = {{ {key} = … }}.{hint}")
    return normalize_keys(table, (*Grid.model_fields, *extra_keys))


def _check_grid(grid: Grid, explicit_keys: Iterable[str]) -> None:
    """Check the constraints between keys. `explicit_keys` excludes inherited ones."""
    if not grid.models:
        raise InputError("""The key 'models' is required, for example models = ["scnnb"].""")
    if not grid.datasets and "train" in grid.kinds:
        raise InputError("""Training requires 'datasets', for example datasets = ["mnist"].""")
    if not grid.datasets and "evaluate" in grid.kinds:
        raise InputError("""Evaluation requires 'datasets', for example datasets = ["photos"].""")
    if grid.scores_given_weights and any(entry.image_shape for entry in grid.datasets):
        raise InputError("A model's preprocessing sets its input size. Remove 'image_shape'.")
    if not grid.datasets and (unused_keys := _KEYS_REQUIRING_DATASETS & set(explicit_keys)):
        raise InputError(f"'{min(unused_keys)}' applies to training, which requires 'datasets'.")
    if grid.datasets and grid.input:
        raise InputError("'datasets' determines the input shape. Remove 'input'.")
    if grid.epochs and "epochs" in grid.changes:
        raise InputError("'epochs' is given both as a key and in 'changes'.")
    ProfileConfig.from_options(grid.get_timing_options())  # raises InputError if it is invalid
