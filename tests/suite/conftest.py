import textwrap
import time

import numpy as np
import pytest

TINY_MODEL_TABLE = """
[models.tiny]
layers = [{ type = "conv", filters = 2 }, { type = "relu" }, { type = "dense", units = "classes" }]
"""

MODEL_SOURCE = """
import os, time
from torch import nn
from sizes import WIDTH

class Net(nn.Sequential):
    def __init__(self, failure=None):
        if failure == "raise":
            raise KeyError("no such layer")
        if failure == "crash":
            os.abort()
        print("output of the model")
        super().__init__(nn.Flatten(), nn.Linear(64, WIDTH), nn.Linear(WIDTH, 2))

    def forward(self, images):
        {forward_statement}
        return super().forward(images)
"""


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    """Change to a directory with the dataset shades.npz; return a function to write bench.toml."""
    monkeypatch.chdir(tmp_path)
    labels = np.arange(80) % 2
    noise = np.random.default_rng(0).integers(0, 100, (80, 8, 8))
    images = (noise + 150 * labels[:, None, None]).astype(np.uint8)
    np.savez(
        "shades.npz",
        x_train=images[:64],
        y_train=labels[:64],
        x_test=images[64:],
        y_test=labels[64:],
    )

    def write_file(text):
        (path := tmp_path / "bench.toml").write_text(textwrap.dedent(text) + TINY_MODEL_TABLE)
        return path

    return write_file


@pytest.fixture
def write_model(tmp_path):
    """Return a function to write nets.py, which defines Net, and sizes.py, which it imports."""

    def write_files(forward_statement="pass", width=4):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}\n")
        (tmp_path / "nets.py").write_text(MODEL_SOURCE.format(forward_statement=forward_statement))

    return write_files


@pytest.fixture
def wait_until():
    """Return a function to poll a condition. Only a failing test reaches the timeout."""

    def poll_condition(condition):
        deadline = time.monotonic() + 300
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return value

    return poll_condition
