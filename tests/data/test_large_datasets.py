"""Datasets above the memory limit, which are memory-mapped from the cache."""

import gc
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scnnbench import InputError
from scnnbench.data import storage
from scnnbench.data.decoding import images as image_decoding
from scnnbench.data.evaluation import load_evaluation_data
from scnnbench.data.loading import load_dataset
from scnnbench.data.preprocessing import fit_scaling, prepare_splits
from scnnbench.results.preprocessing import Preprocessing

SETTINGS = {"validation": 0.25, "flip_test": True}
UPSCALE = Preprocessing(image_shape=(3, 96, 96), mean=[0], std=[1], resize=100)


@pytest.fixture
def set_limit(monkeypatch):
    def set_limit(byte_count):
        monkeypatch.setenv("SCNNBENCH_DATA_LIMIT_GIB", str(byte_count / 2**30))
        monkeypatch.setattr(storage, "_VALUES_PER_SLICE", byte_count // 2)

    return set_limit


def list_cache_files(tmp_path, suffix):
    gc.collect()
    return list((tmp_path / "cache/datasets").glob(f"*{suffix}"))


def assert_mapped_copy(actual, expected):
    assert actual.info == expected.info and actual.splits.keys() == expected.splits.keys()
    for name, split in actual.splits.items():
        assert isinstance(split.images, np.memmap) and not split.images.flags.writeable
        assert np.array_equal(split.images, expected.splits[name].images)
        assert np.array_equal(split.labels, expected.splits[name].labels)


@pytest.mark.parametrize("directories", [["."], ["train", "test", "val"]])
def test_mapped_files_equal_those_in_memory(tmp_path, write_image, set_limit, directories):
    for directory in directories:
        copied_pixels = np.arange(108, dtype=np.uint8).reshape(6, 6, 3)
        write_image(f"pets/{directory}/0/0_copy.png", copied_pixels)
        for index in range(12):
            write_image(f"pets/{directory}/{index % 2}/{index}.png")
    expected = load_dataset(tmp_path / "pets")
    assert not isinstance(expected.train.images, np.memmap)
    set_limit(500)
    assert_mapped_copy(load_dataset(tmp_path / "pets"), expected)  # cached under a higher limit
    shutil.rmtree(tmp_path / "cache")
    for _ in ("first load", "cached"):
        dataset = load_dataset(tmp_path / "pets")
        assert_mapped_copy(dataset, expected)
    assert_mapped_copy(prepare_splits(dataset, SETTINGS), prepare_splits(expected, SETTINGS))
    assert not list_cache_files(tmp_path, ".scratch")
    pixel_paths = list_cache_files(tmp_path, ".pixels")
    for path in pixel_paths:
        with path.open("r+b") as file:
            file.write(b"corrupt")
    assert_mapped_copy(load_dataset(tmp_path / "pets"), expected)
    assert pixel_paths and not any(path.exists() for path in pixel_paths)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mask=st.lists(st.booleans(), min_size=4, max_size=40).filter(any), in_place=st.booleans())
def test_selecting_mapped_images_equals_indexing(set_limit, mask, in_place):
    set_limit(24)
    expected = np.random.default_rng(0).random((len(mask), 1, 2, 2), np.float32)
    images = storage.allocate_images(len(mask), (1, 2, 2), np.float32)
    images[:] = expected
    selected = storage.select_images(images, np.array(mask), in_place)
    assert isinstance(selected, np.memmap) and np.array_equal(selected, expected[mask])
    assert in_place or np.array_equal(images, expected)


@pytest.mark.parametrize("form", ["pixels", "samples", "standardized"])
def test_no_step_copies_the_images_into_memory(tmp_path, set_limit, form):
    generator, labels = np.random.default_rng(0), np.arange(300) % 2
    images = generator.integers(0, 256, (300, 8, 8, 3), np.uint8)
    if form == "standardized":
        images = np.memmap(tmp_path / "own.bin", np.float32, "w+", shape=(300, 3, 96, 96))
        images[:] = generator.standard_normal((300, 3, 96, 1), np.float32)
    source = list(zip(images, labels, strict=True)) if form == "samples" else (images, labels)
    original_images = np.array(images)
    set_limit(2**18)
    load_dataset((images[:10], labels[:10]), preprocessing=UPSCALE)  # imports modules
    tracemalloc.start()
    try:
        dataset = prepare_splits(load_dataset(source, preprocessing=UPSCALE), SETTINGS)
        fit_scaling(dataset.train.images, "standard")
        scored = load_evaluation_data(source, None, UPSCALE).test
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < scored.images.nbytes / 7  # the generated test split is a fifth
    assert isinstance(dataset.train.images, np.memmap)
    assert np.array_equal(images, original_images)


def test_lack_of_disk_space_is_reported_before_decoding(
    tmp_path, monkeypatch, write_image, set_limit
):
    for name in ("cat", "dog"):
        write_image(f"pets/{name}/0.png")
    set_limit(500)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(image_decoding, "decode_chunk", None)
    with pytest.raises(InputError, match=r"2 images of 3×96×96 .* GiB free.*SCNNBENCH_CACHE"):
        load_evaluation_data(tmp_path / "pets", None, UPSCALE)


def test_scratch_files_of_exited_processes_are_deleted(tmp_path, set_limit):
    set_limit(2)
    in_use = storage.allocate_images(4, (1, 2, 2))
    (orphan_path := tmp_path / f"cache/datasets/{2**22 + 1}.0.scratch").touch()
    storage.allocate_images(4, (1, 2, 2))
    assert not orphan_path.exists()
    assert list_cache_files(tmp_path, ".scratch") == [in_use.filename]
