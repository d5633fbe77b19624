import json
import subprocess
import sys
import warnings

import pytest
import torch
import torchscript
from torch import nn

import scnnbench

SHORT_TIMING_OPTIONS = {"threads": 1, "budget_s": 0.01}

UNGUARDED_SCRIPT = """
import torch
import torchvision
from torch import nn

import scnnbench

print("ran", flush=True)


class ScriptModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 6, 3))
        self.activation = lambda x: x.tanh()

    def forward(self, image, tokens, gain=1):
        with torch.backends.cudnn.flags(enabled=False):
            features = self.conv(image.mul_(0.999)).mean((2, 3)) + self.embedding(tokens).sum(1)
        features = torchvision.ops.stochastic_depth(features, 0.0, "row")
        return {"scores": self.activation(features) * gain, "best": features.argmax(1)}


model = ScriptModel()
rng_state, weights = torch.get_rng_state(), model.embedding.weight.clone()
inputs = {"tokens": torch.tensor([[3, 19]]), "image": torch.ones(1, 3, 8, 8), "gain": 2}
frame = scnnbench.profile(
    model, inputs, backend=["torch", "onnx"], mode="inference,train", batch=[1, 3], threads=1,
    budget_s=0.01,
)
assert model.training and model.embedding.weight.equal(weights)
assert model.embedding.weight.grad is None
assert torch.get_rng_state().equal(rng_state) and inputs["image"].eq(1).all()
print(frame.to_json(orient="records"))
"""


def test_live_module_in_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    start_marker, json_output = process.stdout.splitlines()
    rows = json.loads(json_output)
    assert (start_marker, len(rows)) == ("ran", 6), process.stderr
    assert all(row["output_error"] < 1e-5 and row["achieved_flops_per_s"] > 0 for row in rows)


class RandomOutput(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn(4)


class CreatesFloat32(nn.Linear):
    def forward(self, x):
        return super().forward(x) @ torch.ones(4, 4)


def test_exported_scripted_lazy_and_random_modules_are_timed(tmp_path):
    program = torch.export.export(nn.Sequential(nn.Linear(8, 4)), (torch.ones(2, 8),))
    torch.export.save(program, tmp_path / "program.pt2")
    with warnings.catch_warnings(action="ignore"):
        script = torchscript.trace(nn.Sequential(nn.Linear(8, 4)), torch.ones(2, 8))
    models = [tmp_path / "program.pt2", script, nn.LazyLinear(4), RandomOutput(8, 4)]
    options = {
        "backend": ["torch", "onnx"],
        "layers": True,
        "results": tmp_path,
        **SHORT_TIMING_OPTIONS,
    }
    frame = scnnbench.profile(models, (2, 8), **options)
    assert frame.attrs["failures"] == [] and len(frame) == 8
    assert list(frame.output_error.isna()) == [False] * 6 + [True] * 2
    assert "random numbers" in " ".join(frame.notes.iloc[-1])
    for layers in frame.layers:
        assert sum(layer["macs"] or 0 for layer in layers) == 2 * 8 * 4, layers


def test_compare_returns_a_frame_and_records_the_autocast_fallback(tmp_path):
    options = {"precision": "bf16", "results": tmp_path, **SHORT_TIMING_OPTIONS}
    frame = scnnbench.compare(nn.Linear(8, 4), CreatesFloat32(8, 4), torch.ones(2, 8), **options)
    (row,) = frame.to_dict("records")
    assert (row["baseline"], row["model"], row["batch"]) == ("Linear", "CreatesFloat32", 2)
    assert row["ratio_low"] <= row["ratio"] <= row["ratio_high"] and row["flags"]["autocast"]


def test_unpicklable_module_error_names_the_attribute(tmp_path):
    model = nn.Linear(8, 4)
    model.numbers = (number for number in range(3))
    with pytest.raises(scnnbench.InputError, match=r"copied to a worker.* attribute 'numbers'"):
        scnnbench.profile(model, (2, 8), results=tmp_path, **SHORT_TIMING_OPTIONS)
