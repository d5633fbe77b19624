"""The record of a training run."""

from typing import Any, Literal

from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.system.schema import FrozenModel


class EpochMetrics(FrozenModel):
    """The losses, accuracies and training time of one epoch."""

    epoch: int  # from 1
    train_loss: float
    train_accuracy: float  # in training mode, with dropout and augmentation
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    test_loss: float
    test_accuracy: float
    seconds: float  # training steps, including shuffling and augmentation


class Scaling(FrozenModel):
    """Per-channel input normalization: (pixel / 255 - mean) / std."""

    mean: list[float]
    std: list[float]


class TrainRecord(Record):
    """The result of one training run."""

    kind: Literal["train"] = "train"
    dataset: DatasetInfo
    dataset_path: str | None = None  # from Store.encode_path; None for built-in or Python data
    recipe: str  # "default", "fine-tune", "paper" or "fast"
    settings: dict[str, Any]  # every value of the recipe, as used
    changed: dict[str, Any]  # the recipe's original value of each overridden setting
    seed: int
    device: str
    precision: str
    precision_flags: dict[str, str] = {}  # torch's fp32 mode for each backend, as read back
    threads: int
    engine: str  # "tuned", "triton", "cuda-graph" or "stock"
    scaling: Scaling
    # False if the images were already standardized, with unknown values. `scaling` is then the
    # identity, which does not apply to pixels.
    has_known_scaling: bool = True
    # None without `has_known_scaling`, and in records from before version 0.3.0.
    preprocessing: Preprocessing | None = None
    history: list[EpochMetrics]
    epochs_by_hardware: dict[str, int] = {}  # several entries if resumed on other hardware
    cores_taken: float  # mean number of cores used by other processes
    confusion: list[list[int]]  # [true class][predicted class], after the last epoch
    predictions: list[int]  # for each test image, after the last epoch
    mistakes: list[int]  # indices of the misclassified test images

    @property
    def test_accuracy(self) -> float:
        return self.history[-1].test_accuracy

    @property
    def is_collapsed(self) -> bool:
        """Whether the final weights predict a single class for a test set that has several."""
        class_count = sum(map(any, self.confusion))
        return class_count > 1 and sum(map(any, zip(*self.confusion, strict=True))) == 1

    def describe_collapse(self) -> str:
        """Return the warning for a run that `is_collapsed`."""
        class_name = self.dataset.classes[self.predictions[0]]
        return (
            f"The model predicts the class '{class_name}' for every test image, so it has not "
            "learned to classify. Try the default recipe, a lower learning rate or more epochs."
        )

    @property
    def train_seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.history)

    def get_invalid_reason(self) -> str | None:
        class_count, test_size = len(self.dataset.classes), self.dataset.test_size
        if not (self.history and class_count and test_size > 0):
            return "history, dataset.classes and the test split must not be empty"
        if not all(0 <= epoch.test_accuracy <= 1 for epoch in self.history):
            return "test_accuracy must be between 0 and 1"
        if [len(row) for row in self.confusion] != [class_count] * class_count:
            return f"confusion must be a {class_count}×{class_count} matrix"
        if min(self.mistakes, default=0) < 0 or max(self.mistakes, default=0) >= test_size:
            return f"mistakes must be indices below test_size={test_size}"
        if not self.changed.keys() <= self.settings.keys():
            return "changed has a key that settings lacks"
        return None

    def to_summary(self) -> dict[str, Any]:
        """Return the object that `train --format json` prints."""
        return {
            "id": self.id,
            "model": self.model.name,
            "dataset": self.dataset.name,
            "recipe": self.recipe,
            "changed": {key: self.settings[key] for key in self.changed},
            "seed": self.seed,
            "epochs": len(self.history),
            "device": self.device,
            "precision": self.precision,
            "threads": self.threads,
            "engine": self.engine,
            "test_accuracy": self.test_accuracy,
            "collapsed": self.is_collapsed,
            "train_seconds": self.train_seconds,
            "class_accuracy": {
                name: row[index] / sum(row) if any(row) else None
                for index, (name, row) in enumerate(
                    zip(self.dataset.classes, self.confusion, strict=True)
                )
            },
            "confusion": self.confusion,
            "history": [epoch.model_dump(exclude_none=True) for epoch in self.history],
        }
