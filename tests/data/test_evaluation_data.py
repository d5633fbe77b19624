"""Which images an evaluation scores, and which it calibrates on."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from scnnbench import InputError
from scnnbench.data.builtin.registry import BUILTIN_DATASETS, FASHION_MNIST
from scnnbench.data.dataset import Split
from scnnbench.data.decoding import images, workers
from scnnbench.data.evaluation import load_evaluation_data
from scnnbench.data.identity import compute_array_hashes
from scnnbench.data.loading import load_dataset
from scnnbench.results.preprocessing import Preprocessing

UNCHANGED = Preprocessing(image_shape=(3, 6, 6), mean=[0], std=[1])


@pytest.mark.parametrize(
    ("scored", "others", "train_size"),
    [
        (["cat", "dog"], [], 0),
        (["cat"], [], 0),
        (["test/cat"], ["train/cat"], 1),
        (["test/dog"], ["train/cat", "train/dog", "val/cat"], 2),
        (["val/cat", "val/dog"], ["train/cat", "train/dog"], 2),
        (["test/cat", "test/dog"], ["val/cat", "val/dog"], 0),
        (["cat/test", "dog/test"], ["cat/train", "dog/train"], 2),
    ],
)
def test_scored_images_of_each_layout(tmp_path, write_image, scored, others, train_size):
    expected = [write_image(f"pets/{name}/0.png").transpose(2, 0, 1) for name in scored]
    for name in others:
        write_image(f"pets/{name}/0.png")
    for _ in ("first load", "cached"):
        data = load_evaluation_data(tmp_path / "pets", None, UNCHANGED)
        assert np.array_equal(data.test.images, expected)
        for label, name in zip(data.test.labels, scored, strict=True):
            assert data.info.classes[label] in name.split("/")
        assert (data.info.name, data.info.train_size) == ("pets", train_size)
        assert data.calibrates_on_test_images == (train_size == 0)
        is_scored = bytes(data.load_calibration_images(1)) in map(bytes, expected)
        assert is_scored == data.calibrates_on_test_images


def test_training_files_are_decoded_only_for_calibration(tmp_path, write_image):
    for name in ("train/cat", "train/dog", "test/cat"):
        write_image(f"pets/{name}/0.png")
    (tmp_path / "pets/train/dog/0.png").write_text("corrupt")
    data = load_evaluation_data(tmp_path / "pets", None, UNCHANGED)
    with pytest.raises(InputError, match=r"Cannot read .*train/dog/0\.png"):
        data.load_calibration_images(2)
    write_image("pets/test/cat/0.png")
    assert load_evaluation_data(tmp_path / "pets", None, UNCHANGED).info.digest != data.info.digest


def test_files_with_only_a_test_split(tmp_path, write_image):
    pixels = np.array([write_image(f"data/images/{index}.png") for index in range(4)])
    (tmp_path / "data/test.csv").write_text("file,label\n0.png,a\n1.png,a\n2.png,b\n3.png,b\n")
    np.savez(tmp_path / "arrays.npz", x_test=pixels, y_test=list("aabb"))
    for name in ("data/test.csv", "arrays.npz"):
        data = load_evaluation_data(tmp_path / name, None, UNCHANGED)
        assert np.array_equal(data.test.images, pixels.transpose(0, 3, 1, 2))
        assert (data.info.classes, data.test.labels.tolist()) == (["a", "b"], [0, 0, 1, 1])


def test_builtin_dataset_keeps_its_class_names(tmp_path, monkeypatch, digit_arrays, write_idx):
    train_images, train_labels, test_images, test_labels = digit_arrays
    splits = {
        "train": Split(train_images[:, None], train_labels),
        "test": Split(test_images[:, None], test_labels),
    }
    builtin = replace(FASHION_MNIST, image_shape=(1, 6, 5), hashes=compute_array_hashes(splits))
    monkeypatch.setitem(BUILTIN_DATASETS, builtin.name, builtin)
    directory = write_idx(tmp_path / "raw", digit_arrays)
    native = UNCHANGED.model_copy(update={"image_shape": (1, 6, 5)})
    for source in (directory, builtin.name, (test_images, test_labels)):
        info = load_evaluation_data(source, directory, native).info
        assert info.official and info.digest == load_dataset(directory).info.digest
    crop = native.model_copy(update={"resize": 8})  # the same shape, but other pixels
    for source in (directory, builtin.name):
        data = load_evaluation_data(source, directory, crop)
        dataset = load_dataset(source, directory, preprocessing=crop)
        assert np.array_equal(data.test.images, dataset.test.images)
        for info in (data.info, dataset.info):
            assert (info.name, info.official) == ("fashion-mnist-at-1x6x5", False)
            assert info.classes == list(builtin.classes)


@pytest.mark.parametrize("do_workers_fail", [False, True])
def test_worker_processes_decode_the_same_pixels(
    tmp_path, monkeypatch, write_image, do_workers_fail
):
    pixels = np.array([write_image(f"pets/cat/{index}.png") for index in range(9)])
    monkeypatch.setattr(images, "_FILES_PER_WORKER", 4)
    monkeypatch.setattr(images, "get_usable_cpu_count", lambda: 2)
    monkeypatch.setattr(images, "decode_chunk", None)
    if do_workers_fail:
        monkeypatch.setattr(sys, "executable", "false")
    else:
        monkeypatch.setattr(workers, "decode_chunk", None)
    data = load_evaluation_data(tmp_path / "pets", None, UNCHANGED)
    assert np.array_equal(data.test.images, pixels.transpose(0, 3, 1, 2))
