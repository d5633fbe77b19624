import numpy as np
import pytest

import scnnbench

LAYER_LIST = """
layers = [
    { type = "conv", filters = 16, padding = "same" },
    { type = "batch_norm" },
    { type = "relu" },
    { type = "max_pool" },
    { type = "conv", filters = 16, padding = "same" },
    { type = "relu" },
    { type = "dense", units = 32 },
    { type = "relu" },
    { type = "dropout", rate = 0.2 },
    { type = "dense", units = "classes" },
]
"""


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "tiny.toml"
    path.write_text(LAYER_LIST)
    return path


@pytest.fixture
def edit_model(model_path):
    """Return a function that replaces text in the layer list at `model_path`."""

    def replace_text(old, new):
        assert old in model_path.read_text()
        model_path.write_text(model_path.read_text().replace(old, new))

    return replace_text


@pytest.fixture
def dataset_path(tmp_path):
    """Noisy 16×16 images in three classes. The position of a bright bar encodes the class."""
    rng = np.random.default_rng(0)
    arrays = {}
    for split, image_count in (("train", 257), ("test", 90)):
        labels = np.arange(image_count) % 3
        images = rng.integers(120, size=(image_count, 16, 16), dtype=np.uint8)
        for label in range(3):
            images[labels == label, 5 * label + 1 : 5 * label + 4] += 100
        arrays |= {f"x_{split}": images, f"y_{split}": labels}
    np.savez(tmp_path / "bars.npz", **arrays)
    return tmp_path / "bars.npz"


@pytest.fixture
def train_model(tmp_path, dataset_path):
    """Return `scnnbench.train`, by default for one epoch of `dataset_path` on one CPU thread."""

    def train_with_defaults(model, dataset=dataset_path, **options):
        defaults = {"results": tmp_path / "results", "threads": 1, "device": "cpu", "epochs": 1}
        return scnnbench.train(model, dataset, **defaults | options)

    return train_with_defaults
