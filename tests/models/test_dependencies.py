"""A Python model's digest covers what building it reads."""

import json
import sys
from importlib import metadata

import numpy as np
import pytest

from scnnbench.errors import InputError
from scnnbench.models.dependencies import find_dependencies
from scnnbench.models.identity import compute_model_digest, compute_static_digest, list_source_files
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.system.digest import compute_digest, compute_file_digest

MODEL = """
import importlib, sys
from pathlib import Path
import safetensors, torch
from on_pythonpath import WIDTH

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "vendor"))
importlib.import_module("in" + "serted")
DEPTH = int((ROOT / "settings" / "depth").read_text())

def net():
    with safetensors.safe_open(ROOT / "settings" / "start.st", "pt"):
        (ROOT / "log").open("a").write("built")
    return torch.nn.Linear(WIDTH, DEPTH)

def import_lazily():
    import lazy
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_previous_model_does_not_change_the_dependencies(tmp_path):
    source = "import os, torch, sizes\ndef net():\n    return torch.nn.Linear(sizes.WIDTH, 2)\n"
    for name, width in (("first", 3), ("second", 4)):
        write_files(tmp_path / name, {"nets.py": source, "sizes.py": f"WIDTH = {width}"})
    load_module(resolve_model(f"{tmp_path}/first/nets.py:net"))
    files = list_source_files(resolve_model(f"{tmp_path}/second/nets.py:net"))
    assert {path.parent.name for path in files} == {"second"}


def test_shadowed_modules_are_not_dependencies(tmp_path, monkeypatch):
    source = (
        "import os, sizes, torch\n"
        "def net():\n    return torch.nn.Linear(sizes.WIDTH, 2)\n"
        "def import_lazily():\n    import lazy, namespace.part\n"
    )
    imported = {"src/net.py": source, "src/sizes.py": "WIDTH = 3", "first/lazy.py": ""}
    imported |= {"last/namespace/part.py": ""}
    shadowed = ["first/sizes.py", "last/lazy/__init__.py", "first/namespace/unused.py"]
    write_files(tmp_path, imported | dict.fromkeys([*shadowed, "last/sizes.py"], ""))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), *sys.path, str(tmp_path / "last")])
    files = list_source_files(resolve_model(f"{tmp_path}/src/net.py:net"))
    assert set(files) == {tmp_path / name for name in imported}


def test_imports_and_opened_files_are_found(tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    files = {"src/net.py": MODEL, "lib/on_pythonpath.py": "WIDTH = 4", "lib/lazy.py": ""}
    files |= {"vendor/inserted.py": "", "settings/depth": "2"}
    write_files(tmp_path, files | {"lib/unused.py": ""})
    save_file({"a": np.zeros(1)}, tmp_path / "settings/start.st")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "lib"), *sys.path])
    model = resolve_model(f"{tmp_path}/src/net.py:net")
    expected = [tmp_path / name for name in (*files, "settings/start.st")]
    assert sorted(list_source_files(model)) == sorted(expected)
    assert find_dependencies(model).packages == {"safetensors": metadata.version("safetensors")}
    original_digest = compute_model_digest(model)
    assert load_module(model).weight.shape == (2, 4)
    assert compute_model_digest(model) == original_digest
    write_files(tmp_path, {"settings/depth": "3"})
    assert compute_model_digest(model) != original_digest
    assert load_module(model).weight.shape == (3, 4)
    write_files(tmp_path, {"lib/on_pythonpath.py": "WIDTH = 5"})
    assert load_module(model).weight.shape == (3, 5)


@pytest.mark.parametrize("loader", ["", "import json; json.load(open('width.json'))"])
def test_digest_equals_version_1_if_tracing_finds_no_other_file(tmp_path, monkeypatch, loader):
    source = f"import torch, blocks\n{loader}\ndef net(): return torch.nn.Linear(blocks.WIDTH, 2)"
    write_files(tmp_path, {"net.py": source, "blocks.py": "WIDTH = 4", "width.json": "4"})
    monkeypatch.chdir(tmp_path)
    names = ["net.py", "blocks.py"] + ["width.json"] * bool(loader)
    expected = compute_digest(
        "python", "net", {}, [compute_file_digest(tmp_path / name) for name in names]
    )
    assert compute_model_digest(resolve_model("net.py:net")) == expected


def test_a_model_that_no_longer_builds_matches_no_stored_digest(tmp_path):
    write_files(tmp_path, {"net.py": "from deleted_helper import net"})
    model = resolve_model(f"{tmp_path}/net.py:net")
    assert compute_model_digest(model) != compute_static_digest(model)


def test_run_counts_again_after_a_helper_or_package_changes(cli, tmp_path):
    source = "import rich, torch, helper\ndef net(): return torch.nn.Linear(4, helper.WIDTH)"
    suite = '[suites.mine]\nmodels = ["net.py:net"]\ninput = "1x4"\njobs = ["count"]'
    write_files(tmp_path, {"net.py": source, "lib/helper.py": "WIDTH = 2", "bench.toml": suite})

    def run_suite(*options):
        path = f"{tmp_path / 'lib'}:{':'.join(sys.path)}"
        (row,) = cli.run_json("run", "mine", *options, env={"PYTHONPATH": path})
        return row["status"], row.get("macs")

    assert run_suite() == ("done", 8)
    assert run_suite("--dry-run") == ("skipped", 8)
    (record,) = (tmp_path / "results").glob("*.json")
    original = record.read_text()
    record.write_text(
        record.read_text().replace(f'"rich":"{metadata.version("rich")}', '"rich":"1')
    )
    assert run_suite("--dry-run") == ("to do", None)
    record.write_text(original)
    write_files(tmp_path, {"lib/helper.py": "WIDTH = 30"})
    assert run_suite() == ("done", 120)


def test_run_ids_of_both_digest_versions_resolve(tmp_path, monkeypatch):
    import scnnbench

    source = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))"
    write_files(tmp_path, {"net.py": f"open('notes').close()\n{source}", "notes": "one"})
    images = np.random.default_rng(0).integers(0, 256, (40, 4, 4), np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(40) % 2)
    monkeypatch.chdir(tmp_path)
    run_id = scnnbench.train("net.py:net", "data.npz", epochs=1, device="cpu").id
    model = resolve_model(run_id)
    write_files(tmp_path, {"notes": "two"})
    with pytest.raises(InputError, match="has changed since run"):
        resolve_model(run_id)
    path = tmp_path / "results" / f"{run_id}.json"
    fields = json.loads(path.read_text())
    del fields["model"]["digest_version"]
    fields["model"]["digest"] = compute_static_digest(model)
    path.write_text(json.dumps(fields))
    assert resolve_model(run_id) == model
