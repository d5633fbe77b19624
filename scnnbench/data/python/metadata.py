"""What a torch `Dataset` declares about itself, through any `Subset` or concatenation."""

import re
from collections.abc import Iterator
from typing import Any

from scnnbench.data.python.streams import is_data_instance
from scnnbench.data.python.values import convert_to_array
from scnnbench.errors import InputError


def find_class_names(name: str, dataset: Any) -> list[str] | None:
    """Return the names that the dataset's integer labels index, or None if it has none."""
    if (classes := getattr(dataset, "classes", None)) is not None:
        if not hasattr(classes, "__len__") or _has_remapped_labels(dataset, len(classes)):
            return None
        # torchvision's ImageNet has a tuple of synonyms for each class.
        return [
            ", ".join(map(str, item)) if isinstance(item, tuple) else str(convert_to_array(item))
            for item in classes
        ]
    candidates = [find_class_names(name, part) for part in _list_parts(dataset)]
    if any(classes != candidates[0] for classes in candidates):
        raise InputError(
            f"The parts of {name} have different `classes`, so one label stands for several "
            "classes. Give them the same classes."
        )
    return candidates[0] if candidates else None


def has_resizing_transform(dataset: Any) -> bool:
    """Test whether the dataset's `transform` resizes or crops its images."""
    return all(
        re.search("Resize|Crop", repr(getattr(leaf, "transform", None)))
        for leaf in _iterate_leaves(dataset)
    )


def _has_remapped_labels(dataset: Any, class_count: int) -> bool:
    """Test for a `target_transform` after which labels no longer index `classes`."""
    if (transform := getattr(dataset, "target_transform", None)) is None:
        return False
    for index in range(class_count):
        try:
            label = convert_to_array(transform(index))
        except (LookupError, TypeError, AttributeError):  # it is defined only for other values
            return True
        if (label.argmax() if label.size > 1 else label.item()) != index:
            return True
    return False


def _list_parts(dataset: Any) -> list[Any]:
    if is_data_instance(dataset, "Subset"):
        return [dataset.dataset]
    return (
        list(dataset.datasets) if is_data_instance(dataset, "ConcatDataset", "ChainDataset") else []
    )


def _iterate_leaves(dataset: Any) -> Iterator[Any]:
    if not (parts := _list_parts(dataset)):
        yield dataset
    for part in parts:
        yield from _iterate_leaves(part)
