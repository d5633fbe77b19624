"""The keys of a suite's tables in bench.toml, and their validation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from scnnbench.errors import InputError, match_choice
from scnnbench.models.inputs import parse_shape
from scnnbench.profiler.cases import ALLOCATORS, BACKENDS, DEVICES, MODES, PRECISIONS
from scnnbench.profiler.comparison import parse_fraction
from scnnbench.profiler.config import ProfileConfig, parse_list
from scnnbench.system.schema import FrozenModel
from scnnbench.trainer import job as training
from scnnbench.trainer.recipes import RECIPES, Recipe, apply_changes

JOB_KINDS = ("count", "train", "evaluate", "profile")  # in the order in which they run

# The grid's key for each option that is passed on unchanged. The planner sweeps over the others.
TRAINING_KEYS = {
    "device": "train_device",
    "precision": "train_precision",
    "threads": "train_threads",
    "engine": "engine",
}
TIMING_KEYS = {
    "backend": "backends",
    "mode": "modes",
    "batch": "batch_sizes",
    "threads": "threads",
    "precision": "precisions",
    "layers": "layers",
    "budget_s": "budget",
    "target": "target",
    "allocator": "allocator",
    "timeout_s": "timeout",
}


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of an InputError in the block with `location`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def parse_nonempty_list(value: Any) -> list[Any]:
    """Return a TOML list, or a list of the single `value`."""
    if not (values := parse_list(value)):
        raise InputError("The list is empty. Give a value, or omit the key.")
    return values


def normalize_keys(table: Any, valid_keys: Iterable[str]) -> dict[str, Any]:
    """Return `table` with each key spelled as in `valid_keys`. Reject unknown and repeated keys."""
    if not isinstance(table, dict):
        raise InputError(f"Expected a table, not {table!r}.")
    normalized = {}
    for raw_key, value in table.items():
        if (key := match_choice(raw_key, valid_keys, "key")) in normalized:
            raise InputError(f"The key '{key}' is given twice.")
        normalized[key] = value
    return normalized


class _StrictTable(FrozenModel):
    model_config = ConfigDict(strict=True)


def parse_table[T: _StrictTable](table_type: type[T], table: Any) -> T:
    """Validate a TOML table. The InputError for an invalid one names the first invalid key."""
    try:
        return table_type(**normalize_keys(table, table_type.model_fields))
    except ValidationError as error:
        details = error.errors()[0]
        key, validator_error = details["loc"][0], details.get("ctx", {}).get("error")
        if details["type"] == "missing":
            raise InputError(f"The key '{key}' is required.") from None
        pydantic_message = f"{details['msg'].replace('Input', 'Value')}, not {details['input']!r}."
        raise InputError(f"{key}: {validator_error or pydantic_message}") from None


def _validate_choice(choices: Iterable[str], description: str) -> AfterValidator:
    return AfterValidator(lambda name: match_choice(name, choices, description))


def _validate_entry(entry_type: type[_StrictTable]) -> BeforeValidator:
    """A string is short for a table with only `source`."""
    return BeforeValidator(
        lambda value: parse_table(
            entry_type, {"source": value} if isinstance(value, str) else value
        )
    )


def _parse_shapes(value: Any) -> list[Any]:
    """A list of integers is one shape."""
    values = parse_nonempty_list(value)
    return [str(values)] if all(isinstance(item, int) for item in values) else values


def _parse_changes(table: Any) -> dict[str, list[Any]]:
    changes = {
        key: parse_nonempty_list(value)
        for key, value in normalize_keys(table, Recipe.model_fields).items()
    }
    for key, values in changes.items():
        for value in values:
            apply_changes(Recipe(), {key: value})  # raises InputError for an invalid value
    return changes


def _parse_sweep(table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise InputError(f"Expected a table such as {{ width = [16, 32] }}, not {table!r}.")
    return {name: parse_nonempty_list(values) for name, values in table.items()}


def _parse_resolution(value: Any) -> tuple[int, int]:
    """Return the height and width. One number is a square."""
    sizes = parse_shape(str(value))
    if len(sizes) > 2:
        raise InputError(f"""A resolution is a number or "HEIGHTxWIDTH", not {value!r}.""")
    return sizes[0], sizes[-1]


def _parse_target(value: Any) -> float:
    return parse_fraction(str(value), "This key")


type OneOrMore[T] = Annotated[list[T], BeforeValidator(parse_nonempty_list)]
InputShapes = Annotated[list[str], BeforeValidator(_parse_shapes)]
Resolution = tuple[int, int]  # height and width
PositiveInt = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0)]


class ModelEntry(_StrictTable):
    source: str  # any form of MODEL
    name: str | None = None
    args: dict[str, Any] = {}
    sweep: Annotated[dict[str, list[Any]], BeforeValidator(_parse_sweep)] = {}  # by argument
    input: InputShapes = []
    weights: str | None = None
    # The preprocessing options of `evaluate`.
    mean: OneOrMore[float] | None = None
    std: OneOrMore[float] | None = None
    resize: PositiveInt | None = None
    crop: PositiveInt | None = None
    classes: str | list[str] | None = None  # a file, or the names


class DatasetEntry(_StrictTable):
    source: str
    fallback: str | None = None  # used if it is on this machine and `source` is not
    image_shape: str | list[int] | None = None


class Grid(_StrictTable):
    """The axes and options of a set of jobs. Field names are the TOML keys (docs/suites.md)."""

    models: OneOrMore[Annotated[ModelEntry, _validate_entry(ModelEntry)]] = []
    jobs: OneOrMore[Annotated[str, _validate_choice(JOB_KINDS, "job")]] = []
    input: InputShapes = []
    datasets: OneOrMore[Annotated[DatasetEntry, _validate_entry(DatasetEntry)]] = []
    resolutions: OneOrMore[Annotated[Resolution, BeforeValidator(_parse_resolution)]] = []

    recipes: OneOrMore[Annotated[str, _validate_choice(RECIPES, "recipe")]] = []
    seeds: OneOrMore[Annotated[int, Field(ge=0, lt=training.SEED_LIMIT)]] = [
        training.TrainConfig.seed
    ]
    epochs: OneOrMore[PositiveInt] = []
    changes: Annotated[dict[str, list[Any]], BeforeValidator(_parse_changes)] = {}
    # For the options in TRAINING_KEYS and TIMING_KEYS, None selects the config's default.
    train_device: Annotated[str, _validate_choice(training.DEVICES, "device")] | None = None
    train_precision: Annotated[str, _validate_choice(training.PRECISIONS, "precision")] | None = (
        None
    )
    train_threads: PositiveInt | None = None
    engine: Annotated[str, _validate_choice(training.ENGINES, "engine")] | None = None

    devices: OneOrMore[Annotated[str, _validate_choice(DEVICES, "device")]] = [ProfileConfig.device]
    backends: OneOrMore[Annotated[str, _validate_choice(BACKENDS, "backend")]] = []
    modes: OneOrMore[Annotated[str, _validate_choice(MODES, "mode")]] = []
    precisions: OneOrMore[Annotated[str, _validate_choice(PRECISIONS, "precision")]] = []
    batch_sizes: OneOrMore[PositiveInt] = []
    threads: OneOrMore[PositiveInt] = []
    layers: bool | None = None
    budget: Seconds | None = None
    target: Annotated[float, BeforeValidator(_parse_target)] | None = None
    allocator: Annotated[str, _validate_choice(ALLOCATORS, "allocator")] | None = None
    timeout: Seconds | None = None

    @property
    def kinds(self) -> list[str]:
        """The kinds of job in this grid."""
        return self.jobs or ["count", *(["train"] if self.datasets else []), "profile"]

    @property
    def scores_given_weights(self) -> bool:
        """Whether the grid evaluates its models as they are, each with its own preprocessing."""
        return "evaluate" in self.kinds and "train" not in self.kinds

    @property
    def sweeps(self) -> dict[str, list[Any]]:
        """The values of each recipe field that the grid overrides."""
        return self.changes | ({"epochs": self.epochs} if self.epochs else {})

    def get_training_options(self) -> dict[str, Any]:
        """Return the options for `TrainConfig.from_options` that all the grid's runs share."""
        return {option: getattr(self, key) for option, key in TRAINING_KEYS.items()}

    def get_timing_options(self) -> dict[str, Any]:
        """Return the options for `ProfileConfig.from_options`, except the device."""
        return {option: getattr(self, key) for option, key in TIMING_KEYS.items()}
