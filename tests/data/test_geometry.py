"""Decoding by a model's preprocessing, compared with torchvision."""

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from scnnbench import InputError
from scnnbench.data import cache
from scnnbench.data.decoding.files import decode_image_files, list_image_files
from scnnbench.data.evaluation import load_evaluation_data
from scnnbench.data.loading import load_dataset
from scnnbench.results.preprocessing import Preprocessing

LENGTHS = st.integers(1, 24)
CROP = Preprocessing(image_shape=(3, 4, 4), mean=[0.5], std=[0.5], resize=5)


def apply_torchvision(image, preprocessing):
    channel_count, *size = preprocessing.image_shape
    interpolation = transforms.InterpolationMode(preprocessing.interpolation)
    image = image.convert("RGB" if channel_count == 3 else "L")
    image = transforms.Resize(preprocessing.resize or size, interpolation)(image)
    return transforms.PILToTensor()(transforms.CenterCrop(size)(image)).numpy()


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    shape=st.tuples(st.sampled_from([1, 3]), LENGTHS, LENGTHS),
    resize=st.none() | LENGTHS,
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
)
@example((90, 80), (3, 4, 4), None, "bilinear", "RGB")  # draft mode would decode at 1/8 scale
def test_files_equal_torchvision(tmp_path, size, shape, resize, interpolation, mode):
    pixels = np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path := tmp_path / "image.jpg")
    preprocessing = Preprocessing(
        image_shape=shape, mean=[0], std=[1], resize=resize, interpolation=interpolation
    )
    with Image.open(path) as image:
        expected = apply_torchvision(image, preprocessing)
    assert np.array_equal(decode_image_files([path], preprocessing)[0], expected)


@pytest.mark.parametrize("size", [(4, 4), (9, 6)])
@pytest.mark.parametrize("source", ["images", "arrays.npz"])
def test_each_loader_converts_images_exactly_once(tmp_path, write_image, size, source):
    images = np.random.default_rng(0).integers(0, 256, (2, 2, *size, 3), np.uint8)
    for split, split_images in zip(("train", "test"), images, strict=True):
        for label, image in enumerate(split_images):
            write_image(f"images/{split}/{label}/0.png", image)
    arrays = {"x_train": images[0], "y_train": [0, 1], "x_test": images[1], "y_test": [0, 1]}
    np.savez(tmp_path / "arrays.npz", **arrays)
    train, test = (
        [apply_torchvision(Image.fromarray(image), CROP) for image in split] for split in images
    )
    for _ in ("first load", "cached"):
        dataset = load_dataset(tmp_path / source, preprocessing=CROP)
        assert np.array_equal(dataset.train.images, train)
        assert np.array_equal(dataset.test.images, test)
        data = load_evaluation_data(tmp_path / source, None, CROP)
        assert np.array_equal(data.test.images, test)
        calibration_images = data.load_calibration_images(5)
        assert sorted(map(bytes, calibration_images)) == sorted(map(bytes, train))


def test_only_the_geometry_enters_the_cache_key(tmp_path, digit_arrays):
    np.savez(path := tmp_path / "digits.npz", x=digit_arrays[0], y=digit_arrays[1])
    for changes, entry_count in [
        ({}, 1),
        ({"mean": [0.1], "std": [0.2], "classes": ["a"]}, 1),
        ({"resize": 6}, 2),
        ({"interpolation": "bicubic"}, 3),
    ]:
        load_dataset(path, preprocessing=CROP.model_copy(update=changes))
        assert len(list(cache.get_entry_path("any").parent.iterdir())) == entry_count
    with pytest.raises(InputError, match="Pass only one"):
        load_dataset(path, image_shape=(3, 8, 8), preprocessing=CROP)


def test_transferred_dataset_is_not_cropped_again(tmp_path, digit_arrays):
    np.savez(path := tmp_path / "digits.npz", x=digit_arrays[0], y=digit_arrays[1])
    dataset = load_dataset(path, preprocessing=CROP)
    packed_path = tmp_path / cache.SERIALIZED_FILE_NAME
    packed_path.write_bytes(cache.serialize_dataset(dataset, CROP))
    assert load_dataset(tmp_path, preprocessing=CROP).info == dataset.info
    packed_path.write_bytes(cache.serialize_dataset(load_dataset(path, image_shape=(3, 4, 4))))
    with pytest.raises(InputError, match="were not resized to a shorter side of 5"):
        load_dataset(tmp_path, preprocessing=CROP)


def test_listing_image_files(tmp_path, write_image):
    names = ["single.png", "photos/a/1.png", "photos/b.png"]
    for name in (*names, "photos/.hidden.png"):
        write_image(name)
    (tmp_path / "photos/notes.txt").write_text("text")
    files = list_image_files([tmp_path / "single.png", tmp_path / "photos"])
    assert files == [tmp_path / name for name in names]
    with pytest.raises(InputError, match=r"Cannot read .*notes\.txt"):
        decode_image_files([tmp_path / "photos/notes.txt"], CROP)
    (tmp_path / "empty").mkdir()
    for name, message in [("empty", "contains no image files"), ("missing", "does not exist")]:
        with pytest.raises(InputError, match=message):
            list_image_files([tmp_path / name])
