import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scnnbench import InputError
from scnnbench.data.builtin.registry import IDX_FILES
from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.loading import load_dataset
from scnnbench.data.splits import ensure_test_split

KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")


def save_npz(path, arrays, keys=KERAS_KEYS):
    np.savez(path, **dict(zip(keys, arrays, strict=True)))
    return path


@pytest.mark.parametrize(
    ("convert_images", "convert_labels", "keys"),
    [
        (lambda x: x[..., None], lambda y: y[:, None], KERAS_KEYS),
        (lambda x: x[:, None], lambda y: np.eye(10)[y], ("X_train", "Y_train", "X_test", "Y_test")),
        (lambda x: x / 255, lambda y: y.astype(float), ("trainX", "trainY", "testX", "testY")),
        (lambda x: np.where(x == 255, 1.0000001, x / 255), lambda y: y, KERAS_KEYS),
        (
            lambda x: np.where(x == 0, -0.04, np.where(x == 255, 1.06, x / 255)),
            lambda y: y,
            KERAS_KEYS,
        ),
        (lambda x: np.where(x == 0, -3.0, np.where(x == 255, 259.5, x)), lambda y: y, KERAS_KEYS),
        (lambda x: np.rint(x * (4095 / 255)).astype(np.uint16), lambda y: y, KERAS_KEYS),
        (lambda x: x / 255 / 255, lambda y: y, KERAS_KEYS),
        (lambda x: x.astype(np.float32), lambda y: y.astype(str), KERAS_KEYS),
        (
            lambda x: np.asfortranarray(x, ">i4"),
            lambda y: y.astype("S"),
            ("train_images", "train_labels", "val_images", "val_labels"),
        ),
    ],
)
def test_npz_layouts_give_the_same_dataset(
    tmp_path, digit_arrays, write_idx, convert_images, convert_labels, keys
):
    arrays = [
        convert_images(digit_arrays[0]),
        convert_labels(digit_arrays[1]),
        convert_images(digit_arrays[2]),
        convert_labels(digit_arrays[3]),
    ]
    dataset = load_dataset(save_npz(tmp_path / "own.npz", arrays, keys))
    assert (
        dataset.info.digest
        == load_dataset(write_idx(tmp_path / "kmnist", digit_arrays)).info.digest
    )
    assert np.array_equal(dataset.train.images[:, 0], digit_arrays[0])
    assert dataset.train.images.flags.c_contiguous and dataset.train.images.flags.writeable
    assert dataset.train.labels.dtype == np.int64 and dataset.info.name == "own"


def test_channels_are_moved_first_and_labels_keep_their_names(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
    labels = np.array([10, 2, 10, -1])
    dataset = load_dataset(save_npz(tmp_path / "a.npz", [images, labels, ~images, labels]))
    assert dataset.train.images[1, 2, 3, 4] == images[1, 3, 4, 2]
    assert (dataset.info.classes, dataset.test.labels.tolist()) == (["-1", "2", "10"], [2, 1, 2, 0])


@pytest.mark.parametrize(
    ("index", "corrupt", "message"),
    [
        (0, lambda x: x / 128 - 1, "x_train .* run from -1"),
        (0, lambda x: np.where(x > 9, x, np.nan), "x_train .* run from nan"),
        (0, lambda x: x / 255, "x_train .* run to 1, but those of x_test"),
        (0, lambda x: (x - 33.0) / 78, "x_train .* run from -0.42"),
        (0, lambda x: x[:0], "contains no images"),
        (1, lambda y: y[1:], "30 images, but y_train .* 29 labels"),
        (1, lambda y: y / 3, "y_train .* one class for each image"),
        (1, lambda y: y.astype(object), "y_train .* pickled"),
        (2, lambda x: x[:, 1:], "Save them at one size"),
    ],
)
def test_invalid_npz_array_is_rejected(tmp_path, digit_arrays, index, corrupt, message):
    digit_arrays[index] = corrupt(digit_arrays[index])
    with pytest.raises(InputError, match=message):
        load_dataset(save_npz(tmp_path / "bad.npz", digit_arrays))


def test_npz_with_unknown_keys_or_invalid_content_is_rejected(tmp_path, digit_arrays):
    with pytest.raises(InputError, match=r"contains a, b, c, d\. It needs x_train"):
        load_dataset(save_npz(tmp_path / "keys.npz", digit_arrays, "abcd"))
    (tmp_path / "text.npz").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"not an \.npz file"):
        load_dataset(tmp_path / "text.npz")


def test_memory_limit_is_checked_from_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in KERAS_KEYS:
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 224, 224)}
                np.lib.format.write_array_header_1_0(member, header)
    (directory := tmp_path / "idx").mkdir()
    for name in IDX_FILES:
        (directory / name).write_bytes(b"\0\0\x08\x03" + b"\0\x01\0\0" * 3)
    for path in (tmp_path / "huge.npz", directory):
        with pytest.raises(InputError, match="GiB of memory, and the limit is"):
            load_dataset(path)


def test_idx_directories(tmp_path, digit_arrays, write_idx):
    names = [f"emnist-digits-{name.replace('t10k', 'test')}" for name in IDX_FILES]
    directory = write_idx(tmp_path / "root/raw", digit_arrays, names)
    write_idx(directory, digit_arrays, [name.removesuffix(".gz") for name in names])
    assert np.array_equal(load_dataset(directory.parent).test.images[:, 0], digit_arrays[2])
    write_idx(directory, digit_arrays)
    with pytest.raises(InputError, match="belong to two datasets"):
        load_dataset(directory)
    with pytest.raises(InputError, match="test labels is missing"):
        load_dataset(write_idx(tmp_path / "three", digit_arrays[:3], IDX_FILES[:3]))


def split_train_test(images, labels):
    splits = ensure_test_split(RawDataset({"train": Split(images, labels)}, [])).splits
    return splits["train"], splits["test"]


@given(st.lists(st.integers(2, 60), min_size=2, max_size=6), st.integers(0, 99))
def test_generated_split_is_a_stratified_order_independent_partition(sizes, seed):
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = generator.integers(0, 256, (len(labels), 1, 4, 4), np.uint8)
    train, test = split_train_test(images, labels)
    assert np.bincount(test.labels).tolist() == [max(1, round(size / 5)) for size in sizes]
    assert sorted(map(bytes, [*train.images, *test.images])) == sorted(map(bytes, images))
    order = generator.permutation(len(labels))
    _, permuted_test = split_train_test(images[order], labels[order])
    assert set(map(bytes, permuted_test.images)) == set(map(bytes, test.images))


def test_duplicate_images_stay_in_one_split():
    images = np.random.default_rng(0).integers(0, 256, (14, 1, 4, 4), np.uint8)
    train, test = split_train_test(np.tile(images, (3, 1, 1, 1)), np.arange(42) % 2)
    assert len(test.images) and not set(map(bytes, train.images)) & set(map(bytes, test.images))


def test_small_float_range_is_kept_only_if_rounding_is_lossless(tmp_path, digit_arrays):
    levels = digit_arrays[0] // 32
    dataset = load_dataset(save_npz(tmp_path / "a.npz", [levels / 1.0, digit_arrays[1]], "xy"))
    assert np.unique(dataset.train.images).tolist() == list(range(8))
    with pytest.raises(InputError, match=r"run from 0 to 1\.5"):
        load_dataset(save_npz(tmp_path / "b.npz", [digit_arrays[0] / 170, digit_arrays[1]], "xy"))


def test_npz_beside_a_preview_image_is_read(tmp_path, digit_arrays):
    (directory := tmp_path / "project").mkdir()
    save_npz(directory / "data.npz", digit_arrays)
    (directory / "preview.png").touch()
    assert load_dataset(directory).info.train_size == 30
