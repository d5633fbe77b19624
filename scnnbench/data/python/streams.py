"""Reading the samples of a `Dataset` or a `DataLoader`, each once and in a fixed order."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from scnnbench.data.python.values import (
    convert_image,
    convert_to_array,
    is_torch_instance,
    unpack_pair,
)
from scnnbench.errors import InputError


class Sample(NamedTuple):
    image: np.ndarray  # C×H×W
    label: np.ndarray


def is_data_instance(value: object, *class_names: str) -> bool:
    """Test for one of the named classes of torch.utils.data."""
    return is_torch_instance(value, "torch.utils.data", *class_names)


def is_map_style(dataset: object) -> bool:
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return is_indexable and not is_data_instance(dataset, "IterableDataset")


class SampleStream:
    """The samples of a dataset or a loader. `indices` is None for an iterable dataset."""

    def __init__(self, name: str, source: Any) -> None:
        loader = source if is_data_instance(source, "DataLoader") else None
        self.name, self.dataset = name, source if loader is None else loader.dataset
        self.indices: Sequence[int] | None = None
        if is_map_style(self.dataset):
            self.indices = (
                range(len(self.dataset)) if loader is None else _list_indices(name, loader)
            )
        elif isinstance(self.dataset, Iterator) and iter(self.dataset) is self.dataset:
            if not is_data_instance(self.dataset, "IterableDataset"):
                raise InputError(
                    f"{name} is an iterator, which can be read only once. Pass a list."
                )
        elif not isinstance(self.dataset, Iterable):
            raise InputError(
                f"{name} must be a name, a path, a torch Dataset (with __len__ or __iter__), a "
                "DataLoader, a tuple (images, labels), or a dict of these by split name, not "
                f"{type(self.dataset).__name__}."
            )
        # A custom collate function can transform the samples, so it is part of the data.
        self._loader = None if loader is None or _has_default_collate(loader) else loader

    def iterate_samples(self, indices: Iterable[int] | None) -> Iterator[Sample]:
        """Yield the samples at `indices`, or all those of an iterable dataset."""
        items = iter(self.dataset) if indices is None else map(self.dataset.__getitem__, indices)
        loader, is_batched = self._loader, False
        if loader is not None:
            is_batched = loader.batch_sampler is not None
            groups = map(list, batched(items, loader.batch_size or 32)) if is_batched else items
            items = map(loader.collate_fn, groups)
        for item in items:
            images, labels = unpack_pair(self.name, item)
            is_batch = is_batched or (indices is None and getattr(images, "ndim", 0) == 4)
            if is_batch and len(images) != len(labels):
                raise InputError(
                    f"A batch of {self.name} has {len(images)} images and {len(labels)} labels."
                )
            for image, label in (
                zip(images, labels, strict=True) if is_batch else [(images, labels)]
            ):
                # The label is copied, since a dataset may reuse its buffer.
                yield Sample(
                    convert_image(f"A sample of {self.name}", image), convert_to_array(label).copy()
                )


def _has_default_collate(loader: Any) -> bool:
    module = sys.modules["torch.utils.data"]
    return loader.collate_fn in (module.default_collate, module.default_convert)


def _list_indices(name: str, loader: Any) -> Sequence[int]:
    """Return the distinct indices from which `loader` draws, sorted."""
    module = sys.modules["torch.utils.data"]
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is module.BatchSampler:
        sampler = sampler.sampler
    # A subclass can draw from other indices, so the types are compared exactly.
    if type(sampler) in (module.SequentialSampler, module.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is module.DistributedSampler:
        return range(len(sampler.dataset))
    if type(sampler) is module.WeightedRandomSampler:
        return np.flatnonzero(convert_to_array(sampler.weights)).tolist()
    first, second = (
        sorted(
            set(chain.from_iterable(convert_to_array(item).ravel().tolist() for item in sampler))
        )
        for _ in range(2)
    )
    if first != second:
        raise InputError(
            f"The {type(sampler).__name__} of {name} selects different samples on each pass. Pass "
            "the loader's dataset, or a Subset of it."
        )
    return first
