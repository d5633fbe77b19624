"""`scnnbench.train`."""

import warnings
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import nn

from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store
from scnnbench.results.training import TrainRecord
from scnnbench.system.files import StrPath
from scnnbench.trainer.job import TrainConfig, adapt_model_to_dataset
from scnnbench.trainer.run import TrainingCallback, run_training


class Run(dict[str, Any]):
    """A finished training run: the object that `scnnbench train --format json` prints.

    Its keys are also attributes. Functions that take a model accept a `Run`.

    Attributes:
        record: The stored record.
    """

    def __init__(self, record: TrainRecord, trained_model: ModelSpec) -> None:
        super().__init__(record.to_summary())
        self.record = record
        self.trained_model = trained_model  # resolve_model reads this attribute by name

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"Run has no attribute '{key}'. Its keys are: {', '.join(self)}.")
        return self[key]

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.test_accuracy:.2%} on {self.dataset}, {self.epochs} epochs>"

    def to_frame(self) -> pd.DataFrame:
        """Return the training history, with a row for each epoch."""
        return pd.DataFrame(self.history)

    def module(self) -> nn.Module:
        """Return a new module with the trained weights, in eval mode."""
        return load_module(self.trained_model).eval()


def train(
    model: Any,
    dataset: Any,
    *,
    data_dir: StrPath | None = None,
    recipe: StrPath | None = None,
    seed: int = TrainConfig.seed,
    device: str = TrainConfig.device,
    precision: str = TrainConfig.precision,
    threads: int | None = None,
    image_shape: tuple[int, int, int] | None = None,
    engine: str = TrainConfig.engine,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
    on_progress: TrainingCallback | None = None,
    **changes: Any,
) -> Run:
    """Train a classifier, and store its record and weights. An interrupted run resumes.

    Args:
        model: A built-in name, a layer list file, "file.py:Name", "hf:…", "timm:…", a training
            run or its id, or an `nn.Module`. A module is copied, and training starts from its
            current weights. A pretrained model gets a head for the dataset's classes.
        dataset: A built-in name; a directory, archive, .csv or .npz file; a torch `Dataset` or
            `DataLoader`; a tuple of images and labels; or a dict of these objects by split name.
        data_dir: The directory that contains the built-in datasets.
        recipe: "default", "fine-tune", "paper", "fast" or a TOML file. None selects one for the
            model.
        seed: The seed for initialization, shuffling, augmentation and dropout.
        device: "auto", "cpu" or "cuda".
        precision: "auto", "fp32" or "bf16".
        threads: The thread count. Default: all usable cores.
        image_shape: The channels, height and width to convert the images to.
        engine: "auto", "stock" (plain PyTorch) or "triton".
        args: Keyword arguments of the model's constructor.
        weights: A file of initial weights.
        results: The results directory.
        on_progress: Called with a `TrainingProgress` as training advances.
        **changes: Overrides of the recipe's values, such as `epochs=2` or `freeze="backbone"`.

    Returns:
        The finished run.

    Example:
        >>> import scnnbench
        >>> scnnbench.train("lenet5", "mnist", recipe="fast", epochs=1).epochs
        1
    """
    spec = resolve_model(model, args=args, weights=weights, results=results)
    job = TrainConfig.from_options(spec, locals()).with_model_geometry()
    store = Store(results)
    record = run_training(job, store, on_progress)
    if record.is_collapsed:
        warnings.warn(record.describe_collapse(), stacklevel=2)
    weights_path = store.get_weights_path(record.id).absolute()
    trained_model = adapt_model_to_dataset(job, record.dataset)
    return Run(record, replace(trained_model, weights=weights_path, run_id=record.id))
