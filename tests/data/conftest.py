import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from scnnbench.data.builtin import discovery, download
from scnnbench.data.builtin.registry import IDX_FILES


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Use an empty cache and empty default directories, and disable the public mirrors."""
    monkeypatch.setenv("SCNNBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SCNNBENCH_MIRROR", "none")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SCNNBENCH_DATA_DIR", raising=False)
    monkeypatch.setattr(discovery, "SYSTEM_DIRECTORY", tmp_path / "system")
    monkeypatch.setattr(download, "RETRY_DELAYS_S", (0, 0, 0))


@pytest.fixture
def digit_arrays():
    """Training images and labels, then test images and labels."""
    generator = np.random.default_rng(0)
    return [
        array
        for count in (30, 10)
        for array in (
            generator.integers(0, 256, (count, 6, 5), np.uint8),
            np.arange(count, dtype=np.uint8) % 10,
        )
    ]


@pytest.fixture
def write_idx():
    def write_idx(directory, arrays, names=IDX_FILES):
        directory.mkdir(parents=True, exist_ok=True)
        for name, array in zip(names, arrays, strict=True):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content += array.tobytes()
            (directory / name).write_bytes(
                gzip.compress(content) if name.endswith(".gz") else content
            )
        return directory

    return write_idx


@pytest.fixture
def write_image(tmp_path):
    """Write pixels, by default distinct 6×6 RGB noise, to a path relative to `tmp_path`."""
    generator = np.random.default_rng(0)

    def write_image(relative_path, pixels=None, **options):
        if pixels is None:
            pixels = generator.integers(0, 256, (6, 6, 3), np.uint8)
        (path := tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, **options)
        return pixels

    return write_image
