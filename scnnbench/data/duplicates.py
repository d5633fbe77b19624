"""Images with identical pixels in several splits or classes."""

import hashlib
from dataclasses import replace

import numpy as np

from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.storage import select_images
from scnnbench.errors import InputError


def hash_images(images: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return a 64-bit hash of each image's pixels."""
    key = str(seed).encode()
    hashes = (hashlib.blake2b(image, digest_size=8, key=key).digest() for image in images)
    return np.fromiter(map(int.from_bytes, hashes), np.uint64, len(images))


def remove_leaked_images(raw_dataset: RawDataset, dataset_name: str) -> RawDataset:
    """Remove the test and validation images that are identical to a training image.

    The scratch file of a memory-mapped `raw_dataset` is reused for the result.
    """
    splits, notes = dict(raw_dataset.splits), list(raw_dataset.notes)
    train_hashes = hash_images(splits["train"].images)
    for name, split in raw_dataset.splits.items():
        if name == "train":
            continue
        is_leaked = np.isin(hash_images(split.images), train_hashes)
        if not is_leaked.any():
            continue
        if not is_leaked.all():
            images = select_images(split.images, ~is_leaked, in_place=True)
            splits[name] = Split(images, split.labels[~is_leaked])
        elif name == "validation":
            del splits[name]
        else:
            raise InputError(
                f"All {len(is_leaked):,} test images of {dataset_name} are copies of training "
                "images, so test accuracy cannot be measured. Add distinct test images, or "
                "remove the test split to have one generated."
            )
        notes.append(
            f"Left out {is_leaked.sum():,} of {len(is_leaked):,} {name} images that are copies "
            "of training images."
        )
    return (
        raw_dataset
        if notes == raw_dataset.notes
        else replace(raw_dataset, splits=splits, notes=notes)
    )


def reject_copied_classes(raw_dataset: RawDataset, dataset_name: str) -> None:
    """Raise InputError if most images of a class also occur in other classes."""
    train, classes = raw_dataset.splits["train"], raw_dataset.classes
    _, groups = np.unique(hash_images(train.images), return_inverse=True)
    labelled_groups = np.unique(groups * len(classes) + train.labels) // len(classes)
    is_shared = np.bincount(labelled_groups)[groups] > 1
    for index in np.flatnonzero(is_shared):  # blank images are equal without being copies
        is_shared[index] = np.ptp(train.images[index], axis=(1, 2)).any()
    sizes = np.bincount(train.labels, minlength=len(classes))
    shared_counts = np.bincount(train.labels[is_shared], minlength=len(classes))
    copied_labels = np.flatnonzero(2 * shared_counts > sizes)
    if not len(copied_labels):
        return
    # Of an original and its copy, the copy usually has more duplicates or a longer name.
    label = max(copied_labels, key=lambda label: (shared_counts[label], len(classes[label])))
    has_copy = np.isin(groups, groups[is_shared & (train.labels == label)])
    other_names = [
        f"'{classes[other]}'" for other in np.unique(train.labels[has_copy]) if other != label
    ]
    raise InputError(
        f"In {dataset_name}, {shared_counts[label]:,} of the {sizes[label]:,} images in "
        f"'{classes[label]}' are copies of images in {', '.join(other_names[:5])}. A directory of "
        "copies is not a class: move it out of the dataset."
    )
