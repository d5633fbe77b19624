"""The options of a training job, shared by the command line, the Python API and bench.toml.

Planning a suite imports this module, so it must not import torch.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from scnnbench.data.dataset import Dataset
from scnnbench.data.loading import load_dataset, validate_image_shape
from scnnbench.errors import InputError, match_choice
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.inputs import InputSpec
from scnnbench.models.spec import ModelSpec
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.system.digest import compute_digest, compute_file_digest
from scnnbench.trainer.pretrained import get_pretrained_preprocessing
from scnnbench.trainer.recipes import Recipe, apply_changes, read_recipe, resolve_recipe

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "fp32", "bf16")
ENGINES = ("auto", "stock", "triton")
SEED_LIMIT = 2**63  # exclusive


@dataclass(frozen=True)
class TrainConfig:
    """The config of one training run. Field names are the Python API's keywords."""

    model: ModelSpec
    dataset: Any  # a built-in name or a path, as a string, or a Python object of `load_dataset`
    data_dir: Path | None = None
    recipe: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)  # overrides of the recipe's values
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    image_shape: tuple[int, ...] | None = None  # channels, height and width to convert images to
    engine: str = "auto"
    # Not an option: whether images are converted to the geometry of a pretrained model. It is
    # False in a suite, whose dataset entry fixes the images of all its jobs.
    uses_model_geometry: bool = False

    def __post_init__(self) -> None:
        if self.model.is_exported_graph:
            raise InputError(
                f"{self.model.name} is an exported graph, which cannot be trained. "
                "Pass a layer list or file.py:Name."
            )
        if not 0 <= self.seed < SEED_LIMIT:
            raise InputError(f"seed must be an integer from 0 to 2^63 - 1, not {self.seed}.")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"threads must be 1 or more, not {self.threads}.")
        for name, choices in (("device", DEVICES), ("precision", PRECISIONS), ("engine", ENGINES)):
            object.__setattr__(self, name, match_choice(getattr(self, name), choices, name))
        apply_changes(Recipe(), self.changes)  # rejects an invalid value before any data is loaded

    @classmethod
    def list_option_names(cls) -> list[str]:
        """Return the keys that `from_options` reads."""
        names = (item.name for item in fields(cls))
        return [name for name in names if name not in ("model", "uses_model_geometry")]

    @property
    def can_adapt_model(self) -> bool:
        """Whether the model's class and channel counts may differ from the dataset's.

        A model that is built with random weights must be built to fit the dataset.
        """
        return self.model.is_pretrained or self.model.is_live or self.recipe == "fine-tune"

    def with_model_geometry(self) -> Self:
        """Return a job whose images have the size, crop and channels that its model expects."""
        return replace(self, uses_model_geometry=self.can_adapt_model)

    @classmethod
    def from_options(cls, model: ModelSpec, options: Mapping[str, Any]) -> Self:
        """Build a job from the values of a front end.

        Args:
            model: The model to train.
            options: Values by option name. A missing value or None selects the default, and
                other keys are ignored. `recipe` is a name or a TOML file, whose values
                `changes` overrides.

        Returns:
            The validated job.

        Example:
            >>> from scnnbench.models.resolve import resolve_model
            >>> options = {"dataset": "mnist", "recipe": "Fast"}
            >>> TrainConfig.from_options(resolve_model("scnnb"), options).recipe
            'fast'
        """
        names = cls.list_option_names()
        values = {name: options[name] for name in names if options.get(name) is not None}
        recipe, data_dir, image_shape = map(values.get, ("recipe", "data_dir", "image_shape"))
        values["recipe"], file_changes = read_recipe(os.fspath(recipe) if recipe else None)
        values["changes"] = file_changes | values.get("changes", {})
        values["data_dir"] = Path(data_dir) if data_dir else None
        values["image_shape"] = image_shape and tuple(image_shape)
        values["dataset"] = options["dataset"]
        if isinstance(options["dataset"], os.PathLike):  # a Path is never a built-in name
            values["dataset"] = str(Path(options["dataset"]).absolute())
        return cls(model, **values)


def load_job_dataset(
    job: TrainConfig, progress: Callable[[str, int, int], None] | None = None
) -> Dataset:
    """Load the job's dataset. `progress` receives a label, the completed count and the total."""
    load = partial(load_dataset, job.dataset, job.data_dir, progress=progress)
    if geometry := get_job_geometry(job):
        if geometry.resize is None and geometry.interpolation == "bilinear":
            return load(image_shape=geometry.image_shape)  # as in the run that it continues
        return load(preprocessing=geometry)
    dataset = load(image_shape=job.image_shape)
    if job.uses_model_geometry and _needs_rgb_images(job, dataset.info):
        return load(image_shape=(3, *dataset.info.image_shape[1:]))
    return dataset


def get_job_geometry(job: TrainConfig) -> Preprocessing | None:
    """Return the preprocessing whose size, crop and interpolation apply to the job's images."""
    if not job.uses_model_geometry:
        return None
    return get_pretrained_preprocessing(job.model, validate_image_shape(job.image_shape))


def _needs_rgb_images(job: TrainConfig, dataset: DatasetInfo) -> bool:
    """Return whether the images are gray, and the model runs only on three channels."""
    channels, *size = dataset.image_shape
    if channels != 1:
        return False
    from scnnbench.system.torch_settings import select_device
    from scnnbench.trainer.classifier import count_outputs

    model, device = replace(job.model, classes=len(dataset.classes)), select_device(job.device)
    return (
        count_outputs(model, (1, *size), device) is None
        and count_outputs(model, (3, *size), device) is not None
    )


def adapt_model_to_dataset(job: TrainConfig, dataset: DatasetInfo) -> ModelSpec:
    """Return the job's model with the dataset's image shape and class count.

    Raises InputError if a layer list is invalid at that shape.
    """
    inputs = (InputSpec((1, *dataset.image_shape)),)
    model = replace(job.model, inputs=inputs, batch=None, classes=len(dataset.classes))
    if model.is_layer_list:
        model.infer_shapes()
    return model


def compute_training_key(job: TrainConfig, dataset: DatasetInfo) -> str:
    """Return the digest that identifies the job's record and checkpoint.

    It covers the model, its initial weights, the dataset's content, the recipe, the seed, and
    the requested device, precision and engine. It does not cover the thread count.
    """
    model = adapt_model_to_dataset(job, dataset)
    recipe = resolve_recipe(model, dataset, job.recipe, job.changes)
    return compute_digest(
        "train",
        model.name,
        compute_model_digest(model),
        model.weights and compute_file_digest(model.weights),
        dataset.digest,
        recipe.name,
        recipe.values.select_key_fields(),
        job.seed,
        job.device,
        job.precision,
        job.engine,
    )
