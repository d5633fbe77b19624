"""The record of a model's accuracy on one dataset, backend and precision."""

import math
from typing import Any, Literal

from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo, Record

Z_SCORE = 1.959964  # two-sided, 95%


def compute_wilson_interval(accuracy: float, image_count: int) -> tuple[float, float]:
    """Return the Wilson score interval of `accuracy` on a test set of `image_count` images.

    scipy.stats.binomtest is slow to import, and rejects a mean over seeds as the success count.
    """
    weight = Z_SCORE**2 / image_count
    center = accuracy + weight / 2
    half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    low, high = (center - half_width) / (1 + weight), (center + half_width) / (1 + weight)
    return min(max(0.0, low), accuracy), max(min(1.0, high), accuracy)


class EvaluationRecord(Record):
    """The result of one `evaluate` case."""

    kind: Literal["evaluate"] = "evaluate"
    dataset: DatasetInfo
    preprocessing: Preprocessing
    backend: str
    device: str
    precision: str
    image_count: int
    accuracy: float  # top-1, from 0 to 1
    accuracy_low: float  # 95% Wilson interval
    accuracy_high: float
    top5_accuracy: float | None  # None if the model has at most five outputs
    # [true class][predicted class], in the order of dataset.classes. A last, extra column counts
    # predictions of the model's classes that the dataset lacks.
    confusion: list[list[int]]
    mistakes: list[int]  # indices of the misclassified images
    file_bytes: int | None = None  # of the ONNX file that ran
    output_count: int | None = None  # of the model's logits
    calibration: str | None = None  # describes the inputs on which int8 was calibrated
    notes: list[str] = []

    def get_invalid_reason(self) -> str | None:
        class_count = len(self.dataset.classes)
        if self.image_count <= 0:
            return f"image_count={self.image_count} must be positive"
        if not all(0 <= value <= 1 for value in (self.accuracy, self.top5_accuracy or 0)):
            return "accuracy and top5_accuracy must be between 0 and 1"
        if not 0 <= self.accuracy_low <= self.accuracy_high <= 1:
            return "accuracy_low and accuracy_high must be an interval between 0 and 1"
        if len(self.confusion) != class_count or any(
            len(row) not in (class_count, class_count + 1) for row in self.confusion
        ):
            return f"confusion must be a {class_count}×{class_count + 1} matrix"
        if min(self.mistakes, default=0) < 0 or max(self.mistakes, default=0) >= self.image_count:
            return f"mistakes must be indices below image_count={self.image_count}"
        return None

    def to_summary(self) -> dict[str, Any]:
        """Return the object that `evaluate --format json` prints. Its `confusion` is square if
        the dataset has each of the model's classes."""
        classes = self.dataset.classes
        has_other_classes = self.output_count != len(classes) or any(
            any(row[len(classes) :]) for row in self.confusion
        )
        return {
            "model": self.model.name,
            "dataset": self.dataset.name,
            **self.model_dump(include={"backend", "device", "precision", "image_count"}),
            **self.model_dump(include={"accuracy", "accuracy_low", "accuracy_high"}),
            "top5_accuracy": self.top5_accuracy,
            "classes": classes,
            "class_accuracy": {
                name: row[index] / sum(row) if any(row) else None
                for index, (name, row) in enumerate(zip(classes, self.confusion, strict=True))
            },
            "confusion": [row[: len(classes) + has_other_classes] for row in self.confusion],
            "preprocessing": self.preprocessing.model_dump(mode="json", exclude={"classes"}),
            **self.model_dump(include={"file_bytes", "calibration", "notes"}),
            "id": self.id,
        }
