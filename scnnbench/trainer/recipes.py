"""Training hyperparameters: the named recipes, and overrides of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError

from scnnbench.data.builtin.registry import BUILTIN_DATASETS
from scnnbench.errors import InputError, match_choice, read_toml
from scnnbench.models.spec import ModelSpec
from scnnbench.results.keys import select_key_fields
from scnnbench.results.records import DatasetInfo
from scnnbench.system.schema import FrozenModel
from scnnbench.trainer.pretrained import get_pretrained_scaling

RECIPES = ("default", "fine-tune", "paper", "fast")
ADAM_BETA2, ADAM_EPSILON = 0.999, 1e-7  # Keras's defaults
_Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_VERSION_1_FIELDS = (
    *("epochs", "batch_size", "optimizer", "learning_rate", "momentum", "weight_decay"),
    *("schedule", "warmup", "label_smoothing", "validation", "scaling"),
    *("flip", "flip_test", "shift", "rotation", "zoom", "translate"),
)


def _join_patterns(value: Any) -> Any:
    """Normalize a list or a comma-separated string to a sorted comma-separated string."""
    parts = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(parts, list | tuple | set) or not all(isinstance(p, str) for p in parts):
        return value
    return ",".join(sorted({pattern.strip() for pattern in ",".join(parts).split(",")} - {""}))


def _split_channel_values(value: Any) -> Any:
    """Convert "R,G,B", a number, an array or a tensor to a list."""
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return None if value is None else np.asarray(value).ravel().tolist()


_ChannelValues = Annotated[
    Annotated[list[float], Field(min_length=1)] | None, BeforeValidator(_split_channel_values)
]


class Recipe(FrozenModel):
    """A run's hyperparameters, which docs/training.md describes.

    The defaults are those of section 4.2 of the SCNNB paper. The field names are hashed into the
    training key.
    """

    epochs: int = Field(default=300, ge=1, le=100_000)
    batch_size: int = Field(default=128, ge=1)
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], _Lowercase] = "sgd"
    learning_rate: float = Field(default=0.02, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=5e-6, ge=0)
    schedule: Annotated[Literal["constant", "linear", "cosine"], _Lowercase] = "constant"
    warmup: float = Field(default=0.0, ge=0, lt=1)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    validation: float = Field(default=0.0, ge=0, lt=1)
    scaling: Annotated[Literal["standard", "unit", "model"], _Lowercase] = "standard"
    flip: bool = False
    flip_test: bool = False
    shift: int = Field(default=0, ge=0)
    rotation: float = Field(default=0.0, ge=0, le=180)
    zoom: float = Field(default=0.0, ge=0, lt=1)
    translate: float = Field(default=0.0, ge=0, lt=1)
    fan_in_limit: int = Field(default=0, ge=0)
    head_rate_factor: float = Field(default=1.0, gt=0)
    freeze: Annotated[str, BeforeValidator(_join_patterns)] = ""
    mean: _ChannelValues = None
    std: _ChannelValues = None

    def get_rate_scale(self, parameter_shape: Sequence[int]) -> float:
        """Return the factor on the learning rate of a parameter of `parameter_shape`.

        Adam's update is about the learning rate for every weight, while initial weights scale with
        1 / sqrt(fan-in). The same factor here bounds the relative update of a wide layer.
        """
        fan_in = prod(parameter_shape[1:])
        return sqrt(self.fan_in_limit / fan_in) if 0 < self.fan_in_limit < fan_in else 1.0

    def select_key_fields(self) -> dict[str, Any]:
        """Return the values that identify this recipe in a training key."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        return select_key_fields(dict(self), defaults, _VERSION_1_FIELDS)

    def compute_step_rates(self, epoch: int, steps_per_epoch: int) -> np.ndarray:
        """Compute the learning rate schedule of one epoch.

        Args:
            epoch: The epoch's number, from 1.
            steps_per_epoch: The number of batches in an epoch.

        Returns:
            The learning rate of each step. For `adam` it includes the bias correction, as in
            Keras, which adds epsilon to the square root of the uncorrected second moment.

        Example:
            >>> Recipe(epochs=1, learning_rate=1, schedule="linear").compute_step_rates(1, 2)
            array([0.75, 0.25])
        """
        step = np.arange((epoch - 1) * steps_per_epoch, epoch * steps_per_epoch) + 1
        progress = (step - 0.5) / (self.epochs * steps_per_epoch)
        rates = np.full(steps_per_epoch, self.learning_rate)
        if self.schedule == "linear":
            rates *= np.minimum(1, (1 - progress) / (1 - self.warmup))
        elif self.schedule == "cosine":
            decay_progress = np.maximum(0, progress - self.warmup) / (1 - self.warmup)
            rates *= (1 + np.cos(np.pi * decay_progress)) / 2
        if self.warmup:
            rates *= np.minimum(1, progress / self.warmup)
        if self.optimizer == "adam":
            rates *= np.sqrt(1 - ADAM_BETA2**step) / (1 - self.momentum**step)
        return rates


_KERAS_DEFAULTS = {
    "epochs": 50,
    "batch_size": 32,
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
    "validation": 0.2,
    "scaling": "unit",
}
_FAST = {
    "epochs": 30,
    "learning_rate": 0.1,
    "schedule": "linear",
    "warmup": 0.15,
    "weight_decay": 5e-4,
    "label_smoothing": 0.1,
    "shift": 1,
}
# Chosen with benchmarks/default_recipe.py. The batch size follows from the dataset's size.
_DEFAULT: dict[str, Any] = _FAST | {
    "optimizer": "adam",
    "learning_rate": 0.005,
    "weight_decay": 0.0,
    "fan_in_limit": 128,
}
# Chosen with benchmarks/fine_tuning.py --validate.
_FINE_TUNE: dict[str, Any] = {
    "epochs": 10,
    "batch_size": 32,
    "optimizer": "adamw",
    "learning_rate": 5e-4,
    "head_rate_factor": 10.0,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "warmup": 0.1,
    "label_smoothing": 0.1,
}
_LARGE_BATCH_FINE_TUNE: dict[str, Any] = {"batch_size": 64, "learning_rate": 1e-3}
_LARGE_BATCH_MIN_IMAGES = 1000  # a smaller dataset would have too few steps
_OPTIMIZER_FIELDS = {"optimizer", "learning_rate", "momentum", "weight_decay"}
_BATCH_SIZES, _MIN_STEPS_PER_EPOCH = (16, 32, 64, 128), 40
_BASE_RECIPES: dict[str, dict[str, Any]] = {
    "scnnb": {},
    "icnn": _KERAS_DEFAULTS | {"rotation": 10.0, "zoom": 0.05, "translate": 0.05},
    "icnn-base": _KERAS_DEFAULTS,
    "fast": _FAST,
    "default": _DEFAULT,
    "fine-tune": _FINE_TUNE,
}
# Flips are limited to known datasets, since a flip can change a digit's or a letter's class.
_SCNNB_CIFAR_AUGMENTATION = {"flip": True, "shift": 4}  # assumed: the paper specifies none
_AUGMENTATION: dict[str, dict[str, Any]] = {
    "mnist": {"shift": 0, "rotation": 10.0, "zoom": 0.1, "translate": 0.07},
    "fashion-mnist": {"flip": True},
    "cifar10": {"flip": True, "shift": 2},
    "cifar10-jpeg": {"flip": True, "shift": 2},
}
_BY_DATASET: dict[tuple[str, str], dict[str, Any]] = {
    ("scnnb", "fashion-mnist"): {"flip": True, "flip_test": True},
    ("scnnb", "cifar10"): _SCNNB_CIFAR_AUGMENTATION,
    ("scnnb", "cifar10-jpeg"): _SCNNB_CIFAR_AUGMENTATION,
    ("fast", "mnist"): _AUGMENTATION["mnist"] | {"epochs": 15},
    ("fast", "fashion-mnist"): _AUGMENTATION["fashion-mnist"],
    ("fast", "cifar10"): _AUGMENTATION["cifar10"],
    ("fast", "cifar10-jpeg"): _AUGMENTATION["cifar10-jpeg"],
}


@dataclass(frozen=True)
class ResolvedRecipe:
    """A named recipe, specialized for a dataset, with the user's overrides applied."""

    name: str  # one of RECIPES
    values: Recipe
    original_values: dict[str, Any]  # the named recipe's value of each overridden field


def resolve_recipe(
    model: ModelSpec, dataset: DatasetInfo, name: str | None, changes: dict[str, Any]
) -> ResolvedRecipe:
    """Resolve the recipe of a run.

    Args:
        model: The model. A layer list's `[recipe]` table overrides the named recipe's values.
        dataset: The dataset, which determines the augmentation and the default batch size.
        name: One of RECIPES. If None, it is `fine-tune` for pretrained weights, and otherwise the
            layer list's base recipe or the default.
        changes: Field values that override both the named recipe and the layer list.

    Returns:
        The recipe's name, its values, and the original value of each overridden field.

    Raises:
        InputError: A name is unknown, or a value is invalid.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> sizes = {"image_shape": (1, 28, 28), "train_size": 100, "test_size": 10}
        >>> dataset = DatasetInfo(name="x", digest="0", official=False, classes=["a", "b"], **sizes)
        >>> recipe = resolve_recipe(resolve_model("scnnb"), dataset, None, {"epochs": 2})
        >>> recipe.name, recipe.values.epochs, recipe.original_values
        ('paper', 2, {'epochs': 300})
    """
    model_table = model.layers.recipe if model.layers else {}
    model_changes = {key.lower(): value for key, value in model_table.items()}
    model_base = model_changes.pop("base", None)
    base = model_base and match_choice(model_base, (*_BASE_RECIPES, "paper"), "base recipe")
    name = name and match_choice(name, RECIPES, "recipe")
    if name == "fine-tune" or (name is None and model.is_pretrained):
        # The table's values are for training from random weights, unless its base says otherwise.
        base, model_changes = "fine-tune", model_changes if base == "fine-tune" else {}
    elif name in ("default", "fast"):
        base = name
    elif base == "paper" or (name == "paper" and base in (None, "default", "fast", "fine-tune")):
        base = "scnnb"
    elif base is None:
        changed_fields = set(map(_match_field_name, model_changes | changes))
        # Without a recipe name, optimizer values refer to SGD, as in `fast`. Adam's scale differs.
        is_fast = changed_fields & _OPTIMIZER_FIELDS or (
            model.builtin and dataset.name in BUILTIN_DATASETS
        )
        base = "fast" if is_fast else "default"
    base_values = _get_base_values(base, dataset)
    model_scaling = get_pretrained_scaling(model, dataset.image_shape)
    if model_scaling is not None and (model.is_pretrained or base == "fine-tune"):
        _check_channel_count(model, dataset, len(model_scaling.mean))
        base_values = apply_changes(base_values, {"scaling": "model"})
    values = apply_changes(apply_changes(base_values, model_changes), changes)
    if values.scaling == "model" and model_scaling is None:
        raise InputError(
            f"scaling=model needs weights that record their normalization, and {model.name} has "
            "none. Pass --mean and --std instead."
        )
    if values.shift >= (min_dimension := min(dataset.image_shape[1:])):
        raise InputError(
            f"shift={values.shift} must be less than the smaller image dimension ({min_dimension})."
        )
    original_values = {key: value for key, value in base_values if getattr(values, key) != value}
    return ResolvedRecipe(base if base in RECIPES else "paper", values, original_values)


def _check_channel_count(model: ModelSpec, dataset: DatasetInfo, channel_count: int) -> None:
    channels, height, width = dataset.image_shape
    if channels != channel_count:
        raise InputError(
            f"{model.name} was trained on {channel_count} channel(s), but the images of "
            f"{dataset.name} have {channels}. Set image_shape to {channel_count}x{height}x{width}."
        )


def _get_base_values(base: str, dataset: DatasetInfo) -> Recipe:
    if base == "fine-tune" and dataset.train_size >= _LARGE_BATCH_MIN_IMAGES:
        return Recipe(**_FINE_TUNE | _LARGE_BATCH_FINE_TUNE)
    if base != "default":
        return Recipe(**_BASE_RECIPES[base] | _BY_DATASET.get((base, dataset.name), {}))
    max_batch_size = max(dataset.train_size // _MIN_STEPS_PER_EPOCH, _BATCH_SIZES[0])
    batch_size = max(size for size in _BATCH_SIZES if size <= max_batch_size)
    return Recipe(**_DEFAULT | _AUGMENTATION.get(dataset.name, {}), batch_size=batch_size)


def read_recipe(recipe: str | None) -> tuple[str | None, dict[str, Any]]:
    """Parse the `--recipe` option.

    Args:
        recipe: One of RECIPES, the path of a TOML file with `base` and field values, or None.

    Returns:
        The recipe's name, or None if none is given, and the file's field values.

    Raises:
        InputError: The name is unknown, or the file is unreadable or invalid.

    Example:
        >>> read_recipe("Fast")
        ('fast', {})
    """
    if recipe is None or not recipe.lower().endswith(".toml"):
        return recipe and match_choice(recipe, RECIPES, "recipe"), {}
    valid_keys = ("base", *Recipe.model_fields)
    table = read_toml(Path(recipe).expanduser())
    try:
        values = {match_choice(key, valid_keys, "key"): value for key, value in table.items()}
        if not values:
            raise InputError("The file is empty. Set `base` or a value, such as `epochs = 60`.")
        if len(values) < len(table):
            raise InputError("A key is given twice, in different spellings.")
        name = match_choice(values.pop("base"), RECIPES, "recipe") if "base" in values else None
        apply_changes(Recipe(), values)
    except InputError as error:
        raise InputError(f"{recipe}: {error}") from None
    return name, values


def apply_changes(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """Override fields of a recipe, and validate the result.

    Args:
        recipe: The original values.
        changes: The new values by field name. Letter case, `-` and `_` in names are ignored.

    Returns:
        A new recipe.

    Raises:
        InputError: A name is unknown, or a value is invalid.

    Example:
        >>> apply_changes(Recipe(), {"Batch-Size": 64}).batch_size
        64
    """
    values = {_match_field_name(key): value for key, value in changes.items()}
    for key, value in values.items():
        if isinstance(value, bool) and Recipe.model_fields[key].annotation is not bool:
            raise InputError(f"The recipe's {key} cannot be a boolean.")
    try:
        return Recipe(**dict(recipe) | values)
    except ValidationError as error:
        details = error.errors()[0]
        field_name, requirement = details["loc"][0], details["msg"].removeprefix("Input ")
        raise InputError(
            f"The recipe's {field_name} {requirement}, not {details['input']}."
        ) from None


def _match_field_name(key: str) -> str:
    return match_choice(key, Recipe.model_fields, "recipe value")
