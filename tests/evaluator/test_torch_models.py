import shutil

import pytest
import torch
from torch import nn

import scnnbench

FACTORY_SOURCE = """
import torch
from torch import nn

def build_random():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 7, bias=False))

def build_trained():
    module = build_random()
    module[1].weight.data = torch.tensor({weight}).T
    return module
"""


class StridedLinear(nn.Module):
    """Reads the input's storage directly, so channels-last inputs give incorrect outputs."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(weight))

    def forward(self, x):
        flat = x.as_strided((len(x), 192), (192, 1))
        return {"features": flat, "logits": flat @ self.weight}


def test_module_is_scored_on_standardized_tensors(tmp_path, linear_model, expected):
    paths, true_outputs, logits = expected
    dataset = torch.from_numpy(linear_model.load_inputs(paths)), torch.from_numpy(true_outputs)
    with pytest.warns(UserWarning, match="read as output indices|standardized already"):
        frame = scnnbench.evaluate(
            StridedLinear(linear_model.weight), dataset, batch=20, threads=1, results=tmp_path
        )
    assert frame["accuracy"].tolist() == [(logits.argmax(1) == true_outputs).mean()]


def test_only_a_factory_with_trained_weights_is_scored(tmp_path, linear_model, photos, expected):
    _, true_outputs, logits = expected
    (path := tmp_path / "nets.py").write_text(
        FACTORY_SOURCE.format(weight=linear_model.weight.tolist())
    )
    options = {**linear_model.preprocessing, "classes": linear_model.classes}
    models = [f"{path}:build_trained", f"{path}:build_random"]
    with pytest.warns(UserWarning, match="build_random has randomly initialized weights"):
        frame = scnnbench.evaluate(models, photos, threads=1, results=tmp_path, **options)
    assert frame["accuracy"].tolist() == [(logits.argmax(1) == true_outputs).mean()]


def test_training_images_are_not_scored(tmp_path, photos):
    photos = shutil.copytree(photos, tmp_path / "photos")
    (model := tmp_path / "dense.toml").write_text('layers = [{type = "dense", units = "classes"}]')
    options = {"threads": 1, "results": tmp_path / "results"}
    run = scnnbench.train(model, photos, image_shape=(3, 8, 8), epochs=2, engine="stock", **options)
    scnnbench.export(run, tmp_path / "run.onnx", results=options["results"])

    with pytest.warns(UserWarning, match="only the 9 images that training held out"):
        (row,) = scnnbench.evaluate(tmp_path / "run.onnx", photos, **options).itertuples()
    assert (row.image_count, row.accuracy, row.confusion) == (9, run.test_accuracy, run.confusion)
    (photos / "ant" / "00.png").unlink()
    with pytest.raises(scnnbench.InputError, match="held-out images cannot be identified"):
        scnnbench.evaluate(tmp_path / "run.onnx", photos, **options)
