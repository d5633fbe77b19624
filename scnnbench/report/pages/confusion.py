"""The confusion matrix and the per-class accuracy of a training run or an evaluation."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from scnnbench.report.document import Block, PlotBlock, TableBlock
from scnnbench.report.plots.training import draw_confusion_matrix
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.training import TrainRecord
from scnnbench.tables.columns import IntegerColumn, PercentColumn, TextColumn
from scnnbench.tables.table import Table

OTHER_CLASSES = "(other)"  # the model's classes that the dataset lacks
_CLASS_COLUMNS = (
    TextColumn("class"),
    IntegerColumn("test_images", "test images"),
    PercentColumn("accuracy", "accuracy %", 1),
    TextColumn("most_mistaken_for", "most often misclassified as"),
)


def build_confusion_blocks(
    name: str, title: str, record: TrainRecord | EvaluationRecord
) -> Iterator[Block]:
    """Yield the figure and the table, which share the file stem `name`."""
    classes, matrix = record.dataset.classes, np.array(record.confusion)
    if not matrix[:, len(classes) :].any():
        matrix = matrix[:, : len(classes)]
    predicted_classes = [*classes, OTHER_CLASSES][: matrix.shape[1]]
    draw = partial(draw_confusion_matrix, classes=predicted_classes, counts=matrix)
    caption = f"{title}: test images by true and predicted class."
    yield PlotBlock(name, caption, draw, "confusion", title)
    rows = []
    for class_index, counts in enumerate(matrix):
        errors = np.where(np.arange(len(counts)) == class_index, 0, counts)
        rows.append(
            {
                "class": classes[class_index],
                "test_images": int(counts.sum()),
                "accuracy": float(counts[class_index] / counts.sum()) if counts.any() else None,
                "most_mistaken_for": predicted_classes[errors.argmax()] if errors.any() else None,
                **{
                    f"predicted_{index if index < len(classes) else 'other'}": count
                    for index, count in enumerate(counts.tolist())
                },
            }
        )
    yield TableBlock(name, Table(_CLASS_COLUMNS, rows), [record])
