import argparse
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torchscript
from safetensors.torch import save_file, save_model
from torch import nn

from scnnbench import InputError, analyze
from scnnbench.models.identity import compute_model_digest, list_source_files
from scnnbench.models.inputs import InputSpec
from scnnbench.models.pytorch.loading import load_module, make_example_inputs
from scnnbench.models.resolve import resolve_model

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL_SOURCE = """
from torch import nn

class Tiny(nn.Sequential):
    def __init__(self, width=2):
        super().__init__(nn.Linear(4, width), nn.BatchNorm1d(width))

def with_depth(depth): return Tiny(depth)
def return_none(): pass
def divide_by_zero(): return 1 / 0
def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model
def huge(): return nn.Sequential(*(nn.Linear(2**20, 2**20, bias=False) for _ in range(4)))
instance, number = Tiny(), 3
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(MODEL_SOURCE)
    return tmp_path


def load_model(text, **options):
    return load_module(resolve_model(text, **options))


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    "text", ["nets.py:Tiny", "./nets.py:Tiny()", "nets:Tiny", "nets.py:instance"]
)
def test_each_load_returns_a_new_module(text):
    first, second = load_model(text), load_model(text)
    assert first[0].weight.shape == (2, 4) and first[0].weight is not second[0].weight


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nets.py:tinny", "nets.py has no 'tinny'. Did you mean 'Tiny'"),
        ("nets.py", "Add the class or factory name"),
        ("nets.py:Tiny(3)", "as --arg key=value"),
        ("net.py:Tiny", "no file net.py"),
        ("no_such_package.models:Tiny", "no Python module 'no_such_package'"),
        ("torch.nn:Linaer", "Did you mean 'Linear'"),
        ("nets.py:with_depth", r"missing a required argument: 'depth'.*--arg"),
        ("nets.py:return_none", "returned a NoneType"),
        ("nets.py:number", "is a int"),
        (
            "nets.py:divide_by_zero",
            r'(?s)raised:\n  File "[^"]*nets.py", line 10.*ZeroDivisionError',
        ),
        ("nets.py:huge", "would take 16,384.0 GiB"),
        (".", "is a directory"),
        (nn.Linear, "is a class"),
    ],
)
def test_invalid_model_is_rejected_with_the_cause(text, message):
    with pytest.raises(InputError, match=message) as error_info:
        load_model(text)
    assert "scnnbench/models" not in str(error_info.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent_library", "(?s)line 1.*No module named 'absent_library'"),
        ("def f(:", "(?s)line 1.*SyntaxError"),
        ("import sys; sys.exit(3)", "__main__"),
    ],
)
def test_import_error_is_reported(directory, code, message):
    write_files(directory, {"script.py": code})
    with pytest.raises(InputError, match=message):
        load_model("script.py:Net")


def test_model_larger_than_memory_is_counted_but_not_built(directory):
    assert analyze("nets.py:huge", (1, 2**20)).params == 2**42
    write_files(directory, {"wide.toml": 'layers = [{ type = "dense", units = 10_000_000_000 }]'})
    with pytest.raises(InputError, match="wide would take"):
        load_model("wide.toml")
    with pytest.raises(InputError, match=r"The input \S+ would take"):
        make_example_inputs(resolve_model("scnnb", batch=10**10))


def test_same_named_modules_and_quick_edits_are_reimported(directory):
    net = "from torch import nn\nfrom blocks import WIDTH\ndef net(): return nn.Linear(1, WIDTH)"
    write_files(directory, {"a/net.py": net, "a/blocks.py": "WIDTH = 2"})
    write_files(directory, {"b/net.py": net, "b/blocks.py": "WIDTH = 3"})
    assert [load_model(f"{name}/net.py:net").out_features for name in "aba"] == [2, 3, 2]
    original_digest = compute_model_digest(resolve_model("a/net.py:net"))
    write_files(directory, {"a/blocks.py": "WIDTH = 4"})
    assert load_model("a/net.py:net").out_features == 4
    assert compute_model_digest(resolve_model("a/net.py:net")) != original_digest


def test_source_files_include_package_imports_and_data(directory):
    required_files = {
        "zoo/nets/net.py": "from torch import nn\nfrom ..sizes import IN\nfrom zoo.cfg import OUT\n"
        "def net(): return nn.Linear(IN, OUT)",
        "zoo/__init__.py": "",
        "zoo/nets/__init__.py": "",
        "zoo/sizes.py": "IN = 2",
        "zoo/cfg.py": "import pathlib\n"
        "OUT = int(pathlib.Path(__file__).with_name('out.json').read_text())",
        "zoo/out.json": "5",
    }
    write_files(directory, {**required_files, "zoo/unrelated.py": ""})
    model = resolve_model("zoo/nets/net.py:net")
    assert load_module(model).weight.shape == (5, 2)
    assert list_source_files(model)[0] == model.path
    assert sorted(list_source_files(model)) == sorted(directory / name for name in required_files)


def add_prefix(prefix, weights):
    return OrderedDict((prefix + name, value) for name, value in weights.items())


CHECKPOINT_WRITERS = {
    "plain": torch.save,
    "safetensors, misnamed": save_file,
    "data parallel": lambda weights, path: torch.save(add_prefix("module.", weights), path),
    "compiled": lambda weights, path: torch.save(add_prefix("_orig_mod.", weights), path),
    "lightning": lambda weights, path: torch.save(
        {"state_dict": add_prefix("net.", weights), "epoch": 1}, path
    ),
    "script": lambda weights, path: torch.save(
        {
            "model": weights,
            "ema": {"a": torch.ones(1)},
            "best": np.float64(1),
            "o": argparse.Namespace(),
        },
        path,
    ),
}


@pytest.mark.parametrize("checkpoint_format", CHECKPOINT_WRITERS)
def test_checkpoint_formats_load(directory, checkpoint_format):
    weights = load_model("nets.py:Tiny").state_dict()
    CHECKPOINT_WRITERS[checkpoint_format](weights, directory / "w.pth")
    assert torch.equal(load_model("nets.py:Tiny", weights="w.pth")[0].weight, weights["0.weight"])
    with pytest.raises(InputError, match=r"weights only.*nets.py:MyNet --weights w.pth"):
        resolve_model("w.pth")


def test_tied_weights_stored_once_load():
    save_model(saved_module := load_model("nets.py:tied"), "w.safetensors")
    assert torch.equal(
        load_model("nets.py:tied", weights="w.safetensors")[1].weight, saved_module[0].weight
    )


def test_loading_weights_does_not_modify_a_live_module():
    live_module = nn.Linear(2, 2, bias=False)
    torch.save({"weight": torch.zeros(2, 2)}, "w.pt")
    assert not load_model(live_module, weights="w.pt").weight.any() and live_module.weight.all()


class FileCreatingPickle:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    ("build_checkpoint", "message"),
    [
        (
            lambda: load_model("nets.py:Tiny", args={"width": 3}).state_dict(),
            "0.weight is 3×4 in the fi",
        ),
        (
            lambda: nn.Linear(4, 2).state_dict(),
            "lacks 0.weight and 5 more; the model has no weight",
        ),
        (
            lambda: {"g": {"w": torch.ones(1)}, "d": {"w": torch.ones(1)}},
            r"several state dicts.*\(g, d\)",
        ),
        (lambda: torch.ones(3), "no state dict"),
        (lambda: nn.Linear(4, 2), "is a pickled model"),
        (lambda: {"w": FileCreatingPickle()}, "objects other than tensors"),
    ],
)
def test_invalid_checkpoint_is_rejected(directory, build_checkpoint, message):
    torch.save(build_checkpoint(), "w.pt")
    with pytest.raises(InputError, match=message):
        load_model("nets.py:Tiny", weights="w.pt")
    assert not (directory / "touched").exists()


def write_truncated_checkpoint(path):
    torch.save({"w": torch.ones(999)}, path)
    path.write_bytes(path.read_bytes()[:500])


INVALID_FILE_WRITERS = {
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html>"),
    "is empty": lambda path: path.touch(),
    "truncated": write_truncated_checkpoint,
    "pickled model": lambda path: path.write_bytes(pickle.dumps(nn.ReLU())),
    "TorchScript archive": lambda path: torchscript.script(nn.ReLU()).save(path),
}


@pytest.mark.parametrize("message", INVALID_FILE_WRITERS)
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.pt"])
def test_error_names_the_detected_file_format(directory, name, message):
    INVALID_FILE_WRITERS[message](directory / name)
    with pytest.raises(InputError, match=message):
        analyze(name)
    with pytest.raises(InputError, match=message):
        load_model("nets.py:Tiny", weights=name)


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.txt"])
def test_plain_text_is_rejected(directory, name):
    write_files(directory, {name: "hello, this is text"})
    with pytest.raises(InputError, match=f"{name} is not a"):
        analyze(name)


def test_annotations_may_contain_undefined_names(directory):
    source = """
from torch import nn
class Typed(nn.Linear):
    def __init__(self, width: Width = 2) -> None:
        super().__init__(4, width)
    def forward(self, x: typing_only.Batch) -> Logits:
        return super().forward(x)
"""
    (directory / "typed.py").write_text(source)
    assert analyze("typed.py:Typed", (1, 4)).macs == 8


def test_suggested_legacy_checkpoint_conversion_works(directory):
    weights = load_model("nets.py:Tiny").state_dict()
    torch.save(weights, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"format from before PyTorch 1\.6"):
        load_model("nets.py:Tiny", weights="old.pth")
    torch.save(torch.load("old.pth", weights_only=False), "new.pth")
    assert torch.equal(load_model("nets.py:Tiny", weights="new.pth")[0].weight, weights["0.weight"])


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="needs torch 2.15 or older")
def test_suggested_torchscript_command_works():
    torchscript.script(nn.Linear(4, 2)).save("m.pt")
    model = resolve_model("torch.jit:load", args={"f": "m.pt"}, inputs=[InputSpec((1, 4))])
    assert analyze(model).macs == 8
