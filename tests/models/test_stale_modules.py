"""A model that is edited while Python runs is built from the code that its digest covers."""

import importlib
import pickle
import sys

import pytest
import torch

from scnnbench import InputError
from scnnbench.models import stale_modules
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model

MODEL_SOURCE = """
from torch import nn
from zoo_sizes import WIDTH

class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, WIDTH)

    def forward(self, x):
        from zoo.lazy import REPEAT_COUNT
        return super().forward(x).repeat(REPEAT_COUNT)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A directory on `sys.path`, outside the working directory, with the package `zoo`."""
    directory = tmp_path / "library"
    (directory / "zoo").mkdir(parents=True)
    (directory / "zoo/__init__.py").touch()
    (directory / "zoo/net.py").write_text(MODEL_SOURCE)
    (directory / "zoo/lazy.py").write_text("REPEAT_COUNT = 1")
    (directory / "zoo_sizes.py").write_text("WIDTH = 2")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield directory
    stale_modules.remove_packages({"zoo", "zoo_sizes"})


def load_model(target="zoo.net:Net"):
    return load_module(resolve_model(target))


def test_edited_package_is_imported_again(library):
    original = load_model()
    assert type(load_model()) is type(original)
    assert original(torch.ones(1)).shape == (2,)
    original_digest = compute_model_digest(resolve_model("zoo.net:Net"))
    (library / "zoo_sizes.py").write_text("WIDTH = 3")
    (library / "zoo/lazy.py").write_text("REPEAT_COUNT = 2")
    assert load_model()(torch.ones(1)).shape == (6,)
    assert compute_model_digest(resolve_model("zoo.net:Net")) != original_digest


def test_package_is_imported_again_after_another_model_reimported_its_dependency(library):
    factory = "\nimport torch\ndef build(): return torch.nn.Linear(1, WIDTH)"
    assert load_model().out_features == 2
    (library / "zoo_sizes.py").write_text("WIDTH = 3" + factory)
    assert load_model("zoo_sizes:build").out_features == 3
    assert load_model().out_features == 3


@pytest.mark.parametrize("is_in_working_directory", [False, True])
def test_package_that_the_caller_imported_is_built_from_disk_and_left_loaded(
    library, monkeypatch, is_in_working_directory
):
    if is_in_working_directory:
        monkeypatch.chdir(library)
    caller_module = importlib.import_module("zoo.net")
    for width in (3, 4):
        (library / "zoo_sizes.py").write_text(f"WIDTH = {width}")
        assert load_model().out_features == width
        assert sys.modules["zoo.net"] is caller_module
    assert pickle.loads(pickle.dumps(caller_module.Net())).out_features == 2


def test_edited_installed_package_requires_a_restart(library, monkeypatch):
    monkeypatch.setattr(stale_modules, "is_user_file", lambda filename: False)
    assert load_model().out_features == 2
    (library / "zoo/net.py").write_text(MODEL_SOURCE.replace("1, WIDTH", "10, WIDTH"))
    with pytest.raises(InputError, match=r"net\.py has changed .* 'zoo' .* Restart Python"):
        load_model()


def test_edited_package_with_an_extension_module_requires_a_restart(library, monkeypatch):
    monkeypatch.setattr(stale_modules, "has_extension_module", lambda package: package == "zoo")
    assert load_model().out_features == 2
    (library / "zoo/net.py").write_text(MODEL_SOURCE.replace("1, WIDTH", "10, WIDTH"))
    with pytest.raises(InputError, match=r"net\.py has changed .* 'zoo' .* Restart Python"):
        load_model()
