"""The batch sizes that an exported file accepts, and the errors for unexportable models."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import nn

from scnnbench.backends.onnxruntime.model import create_session, run_session
from scnnbench.backends.workers.config import ModelPayload, Reference, ReferenceFile, write_pickle
from scnnbench.backends.workers.serialization import serialize_module
from scnnbench.errors import JobError
from scnnbench.exporter.onnx_export import write_onnx
from scnnbench.exporter.quantization import quantize_model
from scnnbench.models.inputs import InputSpec
from scnnbench.models.resolve import resolve_model


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export_with_head(head, batch_size, directory):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), head).eval()
    serialize_module(module, directory / "module.pickle")
    model = resolve_model(module, inputs=[InputSpec((batch_size, 3, 7, 7))])
    reason = write_onnx(ModelPayload(model, directory / "module.pickle"), directory / "model.onnx")
    return module, reason, create_session(directory / "model.onnx", 1)


def assert_equal_outputs(module, session, batch_size):
    images = torch.randn(batch_size, 3, 7, 7)
    (actual,) = run_session(session, [images.numpy()])
    np.testing.assert_allclose(actual, module(images).detach().numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "expected_reason"),
    [
        (lambda x: torch.cat([chunk.relu() for chunk in x.split(16)]), "batch <= 16"),
        (lambda x: -x if x.shape[0] == 100 else x, "batch != 100"),
        (lambda x: x.clamp(max=1000) if x.shape[0] == 1 else x, "at batch 1"),
        (lambda x: x.mean((2, 3), keepdim=True).squeeze().softmax(1), "at batch 1"),
    ],
    ids=["chunks", "one size", "branch with equal outputs", "squeeze"],
)
def test_batch_dependent_model_gets_a_static_batch(tmp_path, function, expected_reason):
    module, reason, session = export_with_head(FunctionLayer(function), 4, tmp_path)
    assert expected_reason in reason
    assert_equal_outputs(module, session, 4)
    for batch_size in (1, 40):
        with pytest.raises(InvalidArgument):
            assert_equal_outputs(module, session, batch_size)


def test_reshaping_model_keeps_its_dynamic_batch(tmp_path):
    head = FunctionLayer(lambda x: x.view(-1, 100)[:, :5].reshape(x.shape[0], -1))
    module, reason, session = export_with_head(head, 1, tmp_path)
    assert reason is None
    for batch_size in (1, 2, 40):
        assert_equal_outputs(module, session, batch_size)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (nn.AdaptiveMaxPool2d(3), r"layer '1' \(AdaptiveMaxPool2d\).* divides the input size"),
        (
            FunctionLayer(lambda x: x if x.sum() > 0 else -x),
            r"layer '1' \(FunctionLayer\).* tensor values.*where",
        ),
    ],
    ids=["no translation", "data-dependent branch"],
)
def test_export_error_names_the_layer_and_a_fix(tmp_path, head, message):
    with pytest.raises(JobError, match=message):
        export_with_head(head, 1, tmp_path)


def test_percentile_calibration_is_selected_for_inputs_with_an_outlier(tmp_path):
    graph = """<ir_version: 9, opset_import: ["" : 20]>
        g (float[batch, 4096] x) => (float[batch, 1] y) { p = MatMul(x, w) y = Tanh(p) }"""
    model, generator = onnx.parser.parse_model(graph), np.random.default_rng(0)
    weight = generator.standard_normal((4096, 1), "f") / 64
    weight[0] = 0
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "fp32.onnx")
    samples = generator.standard_normal((64, 4096), "f")
    samples[0, 0] = 200
    np.save(tmp_path / "samples.npy", samples)
    write_pickle(Reference([samples[:1]], [], "unused"), tmp_path / "reference")
    paths = tmp_path / "fp32.onnx", tmp_path / "int8.onnx"
    payload = ModelPayload(resolve_model(paths[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", None)  # quantize_model changes it for its worker
        result = quantize_model(
            *paths, payload, ReferenceFile(tmp_path / "reference", 1), tmp_path / "samples.npy", 1
        )
    expected, actual = (run_session(create_session(path, 1), [samples])[0] for path in paths)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert result.method == "Percentile" and result.error == pytest.approx(error) and error < 0.05
