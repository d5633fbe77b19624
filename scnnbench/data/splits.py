"""Recognizing split names, and generating a missing test split."""

import re
from collections.abc import Container
from dataclasses import replace

import numpy as np

from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.duplicates import hash_images
from scnnbench.data.storage import select_images
from scnnbench.errors import InputError

TEST_FRACTION = 0.2
SPLIT_SEED = 0
VALIDATION_AS_TEST_NOTE = "It has no labelled test split, so its validation split is the test set."

_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), "validation"),
}
GENERIC_WORDS = frozenset(
    ("data", "dataset", "datasets", "set", "split", "image", "images", "img", "imgs", "files")
)


def split_words(name: str) -> list[str]:
    """Split a name into lowercase words at punctuation, digits and camel-case boundaries."""
    return re.findall(r"t10k|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `Train`, `x_test` or `validation set` denotes."""
    splits = {_SPLITS_BY_WORD[word] for word in split_words(name) if word in _SPLITS_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def get_qualifier(name: str) -> frozenset[str]:
    """Return the words of `name` that are neither split names nor generic.

    `seg_train` and `seg_test` share the qualifier {"seg"}, and `Test images` has none.
    """
    return frozenset(split_words(name)).difference(_SPLITS_BY_WORD, GENERIC_WORDS)


def get_scored_split_name(split_names: Container[str]) -> str:
    """Return the split that an evaluation scores."""
    return next(name for name in ("test", "validation", "train") if name in split_names)


def sample_indices(total_count: int, count: int) -> np.ndarray:
    """Return a fixed random sample of at most `count` indices. Data may be sorted by class."""
    return np.random.default_rng(0).permutation(total_count)[:count]


def ensure_test_split(raw_dataset: RawDataset) -> RawDataset:
    """If there is no test split, use the validation split, or else hold out training images.

    The scratch file of a memory-mapped `raw_dataset` is reused for the result.
    """
    splits = dict(raw_dataset.splits)
    if "test" in splits:
        return raw_dataset
    if "validation" in splits:
        splits["test"] = splits.pop("validation")
        note = VALIDATION_AS_TEST_NOTE
    else:
        all_images = splits["train"]
        is_test = _select_test_images(all_images)
        test_images = select_images(all_images.images, is_test)
        train_images = select_images(all_images.images, ~is_test, in_place=True)
        splits["train"] = Split(train_images, all_images.labels[~is_test])
        splits["test"] = Split(test_images, all_images.labels[is_test])
        note = (
            f"It has no test split, so one was made: {TEST_FRACTION:.0%} of each class "
            f"(stratified, seed {SPLIT_SEED}), {is_test.sum():,} of {len(is_test):,} images."
        )
    return replace(raw_dataset, splits=splits, notes=[*raw_dataset.notes, note])


def _select_test_images(all_images: Split) -> np.ndarray:
    """Return a mask of the test images, stratified by class.

    Images are ordered by a seeded hash of their pixels. The split is therefore independent of file
    names and the numpy version, and duplicates are adjacent and stay in one split.
    """
    hashes = hash_images(all_images.images, SPLIT_SEED)
    order = np.lexsort((hashes, all_images.labels))
    is_test = np.zeros(len(order), bool)
    for indices in np.split(order, np.flatnonzero(np.diff(all_images.labels[order])) + 1):
        if len(indices) > 1:
            test_count = max(1, round(TEST_FRACTION * len(indices)))
            count_with_copies = np.searchsorted(
                hashes[indices], hashes[indices[test_count - 1]], "right"
            )
            is_test[
                indices[: count_with_copies if count_with_copies < len(indices) else test_count]
            ] = True
    if not is_test.any():
        raise InputError("Each class has one image, which leaves none to test on. Add images.")
    return is_test
