"""Families of datasets: one dataset under several ways of resizing, each with its own digest."""

import re
from collections import Counter
from collections.abc import Sequence

from scnnbench.report.queries import get_dataset, group_by
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.results.training import TrainRecord

_RESIZED_SUFFIX = re.compile(r"-at-\d+x\d+x\d+$")  # of a resized built-in dataset's name

DatasetKey = tuple[str, str]  # name and digest
_Use = tuple[DatasetInfo, Record]


def label_dataset_families(records: Sequence[Record]) -> dict[DatasetKey, str]:
    """Return a label for each dataset of `records`, which is equal within a family."""
    uses = [(dataset, record) for record in records if (dataset := get_dataset(record))]
    families: list[list[_Use]] = []
    for candidates in group_by(uses, lambda use: _get_family_key(use[0])).values():
        if _has_one_source(candidates):
            families.append(candidates)
        else:
            families += group_by(candidates, lambda use: use[0].digest).values()
    names = [_get_family_name([dataset for dataset, _ in family]) for family in families]
    name_counts = Counter(names)
    labels: dict[DatasetKey, str] = {}
    for name, family in zip(names, families, strict=True):
        label = f"{name} ({family[0][0].digest[:6]})" if name_counts[name] > 1 else name
        labels |= {(dataset.name, dataset.digest): label for dataset, _ in family}
    return labels


def _get_family_key(dataset: DatasetInfo) -> tuple[str, int, tuple[str, ...]]:
    return _RESIZED_SUFFIX.sub("", dataset.name), dataset.test_size, tuple(dataset.classes)


def _get_family_name(datasets: Sequence[DatasetInfo]) -> str:
    is_unanimous = len({dataset.name for dataset in datasets}) == 1
    return datasets[0].name if is_unanimous else _get_family_key(datasets[0])[0]


def _has_one_source(uses: Sequence[_Use]) -> bool:
    """Return whether the way in which each job read the images explains the different digests.

    A digest covers the resized pixels: of all splits in training, and otherwise of the test split.
    """

    def get_reading_key(use: _Use) -> tuple:
        dataset, record = use
        if not isinstance(record, TrainRecord | EvaluationRecord):
            return record.kind, dataset.image_shape, record.model.digest, record.model.run_id
        preprocessing = record.preprocessing
        method = preprocessing and (preprocessing.resize, preprocessing.interpolation)
        return record.kind, dataset.image_shape, method or (None, "bilinear")

    class_sizes = {
        tuple(map(sum, record.confusion))
        for _, record in uses
        if isinstance(record, TrainRecord | EvaluationRecord)
    }
    train_sizes = {dataset.train_size for dataset, record in uses if record.kind == "train"}
    return max(len(class_sizes), len(train_sizes)) <= 1 and all(
        len({dataset.digest for dataset, _ in group}) == 1
        for group in group_by(uses, get_reading_key).values()
    )
