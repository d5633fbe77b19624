import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scnnbench import InputError
from scnnbench.data import reading
from scnnbench.data.builtin.registry import BUILTIN_DATASETS, CIFAR10_JPEG
from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.duplicates import remove_leaked_images
from scnnbench.data.identity import compute_array_hashes
from scnnbench.data.loading import load_dataset


@pytest.fixture
def root(tmp_path, write_image):
    for split, image_count in (("train", 4), ("test", 2), ("val", 1)):
        for name in "ab":
            for index in range(image_count):
                write_image(f"data/{split}/{name}/{index}.png")
    return tmp_path / "data"


def test_copies_of_training_images_are_excluded_and_counted(root, write_image):
    pixels = write_image("data/train/a/original.png")
    expected = load_dataset(root).info
    write_image("data/test/a/other_format.bmp", pixels)
    write_image("data/test/b/other_label.png", pixels)
    write_image("data/val/a/copy.png", pixels)
    info = load_dataset(root).info
    assert (info.digest, info.test_size) == (expected.digest, 4)
    assert info.notes == [
        "Left out 2 of 6 test images that are copies of training images.",
        "Left out 1 of 3 validation images that are copies of training images.",
    ]


def test_split_of_only_copies(root):
    for split in ("val", "test"):
        assert len(load_dataset(root).splits) == (3 if split == "val" else 2)
        shutil.rmtree(root / split)
        shutil.copytree(root / "train", root / split)
    with pytest.raises(InputError, match=r"All 8 test images .* are copies"):
        load_dataset(root)


@given(st.sets(st.integers(0, 19), min_size=1), st.lists(st.integers(0, 29)))
def test_exactly_the_unseen_images_remain(train_ids, test_ids):
    def build_split(ids):
        return Split(np.array(ids, np.uint8).repeat(4).reshape(-1, 1, 2, 2), np.array(ids))

    test_ids = [*test_ids, 30]
    raw_dataset = RawDataset(
        {"train": build_split(list(train_ids)), "test": build_split(test_ids)}, []
    )
    test = remove_leaked_images(raw_dataset, "data").splits["test"]
    expected = [image_id for image_id in test_ids if image_id not in train_ids]
    assert test.labels.tolist() == test.images[:, 0, 0, 0].tolist() == expected


@pytest.mark.parametrize("shape", [None, (1, 4, 4)])
def test_builtin_dataset_keeps_its_duplicates(tmp_path, write_image, monkeypatch, shape):
    for split, image_count in (("train", 3), ("test", 2)):
        for name in "ab":
            for index in range(image_count):
                write_image(f"data/{split}/{name}/{index}.png")
    splits = load_dataset(tmp_path / "data").splits
    shutil.copy(tmp_path / "data/train/a/0.png", tmp_path / "data/test/a/0.png")
    splits["test"].images[0] = splits["train"].images[0]
    builtin = replace(
        CIFAR10_JPEG, image_shape=(3, 6, 6), classes=("a", "b"), hashes=compute_array_hashes(splits)
    )
    monkeypatch.setitem(BUILTIN_DATASETS, builtin.name, builtin)
    monkeypatch.setattr(reading, "CIFAR10_JPEG", builtin)
    monkeypatch.setattr(reading, "_CIFAR10_SPLIT_SIZES", {"train": 6, "test": 4})
    info = load_dataset(tmp_path / "data", image_shape=shape).info
    assert (info.name, info.test_size) == (builtin.name + ("-at-1x4x4" if shape else ""), 4)


@pytest.mark.parametrize(
    ("name", "pattern"), [("a - Copy", "a/*"), ("all", "*/*"), ("favorites", "*/0.png")]
)
def test_directory_of_copies_is_not_a_class(root, name, pattern):
    train = root / "train"
    paths = list(train.glob(pattern))
    (train / name).mkdir()
    for path in paths:
        shutil.copy(path, train / name / f"{path.parent.name}{path.name}")
    for dataset_path in (train, root):
        with pytest.raises(InputError, match=f"images in '{name}' are copies of images in 'a'"):
            load_dataset(dataset_path)


def test_one_mislabelled_copy_or_blank_images_are_not_a_copied_class(root, write_image):
    shutil.copy(root / "train/a/0.png", root / "train/b/copy.png")
    for path in ("a/blank", "empty/0", "empty/1"):
        write_image(f"data/train/{path}.png", np.zeros((6, 6, 3), np.uint8))
    assert load_dataset(root).info.classes == ["a", "b", "empty"]
