"""Precision labels and flags, and ONNX files of unusual form."""

import json
import platform

import ml_dtypes
import numpy as np
import onnx

MODELS_SOURCE = """
import torch
from torch import nn

torch.set_float32_matmul_precision("medium")


class SetsFlagsOnImport(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)


class SetsFlagsInForward(SetsFlagsOnImport):
    def forward(self, x):
        torch.set_float32_matmul_precision("medium")
        return super().forward(x)


class Autocasts(SetsFlagsOnImport):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)
"""


def write_model(path, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> graph {graph}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path


def test_onnx_file_label_has_stored_and_compute_precision(cli, short_timing_options):
    kernel = np.random.default_rng(0).integers(-7, 8, (8, 4, 3, 3))
    format_signature = "({0}[1, 4, 8, 8] x) => ({0}[1, 8, 6, 6] y)".format
    dequantized = format_signature("float") + "{ d = DequantizeLinear(w, scale) y = Conv(x, d) }"
    graphs = {
        "fp16": (format_signature("float16") + "{ y = Conv(x, w) }", np.float16),
        "int4": (dequantized, ml_dtypes.int4),
        "fp8": (dequantized, ml_dtypes.float8_e4m3fn),
        "int8": (dequantized, np.int8),
    }
    paths = [
        write_model(
            cli.directory / f"{name}.onnx", graph, w=kernel.astype(dtype), scale=np.float32(1)
        )
        for name, (graph, dtype) in graphs.items()
    ]
    graph = "(double[1, 8] x) => (double[1, 4] y) { y = MatMul(x, w) }"
    paths.append(write_model(cli.directory / "fp64.onnx", graph, w=np.ones((8, 4))))
    rows = cli.run_json("profile", *paths, *short_timing_options)
    assert [row["stored_precision"] for row in rows] == [*graphs, "fp64"]
    labels = [row["precision"] for row in rows]
    assert labels[1:] == ["int4 (run as fp32)", "fp8 (run as fp32)", "int8 (run as fp32)", "fp64"]
    if platform.machine() == "x86_64":  # ONNX Runtime has fp16 convolutions on aarch64
        assert labels[0] == "fp16 (run as fp32)"


def test_unnamed_nodes_get_one_row_each_and_scalar_inputs_are_supported(cli, short_timing_options):
    graph = """(float[1, 64] x, float temperature) => (float[1, 10] y) {
        a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) y = Div(c, temperature) }"""
    weights = {"w1": np.ones((64, 64), "f"), "w2": np.ones((64, 10), "f")}
    path = write_model(cli.directory / "unnamed.onnx", graph, **weights)
    rows = cli.run_json(
        "profile", path, "--layers", "--precision", "fp32,int8", *short_timing_options
    )
    assert [row["precision"] for row in rows] == ["fp32", "int8"]
    for row in rows:
        assert [layer["macs"] for layer in row["layers"] if layer["kind"] == "dense"] == [4096, 640]


def test_precision_flags_are_set_after_the_import_and_read_back(cli, short_timing_options):
    (cli.directory / "flags.py").write_text(MODELS_SOURCE)
    models = [
        f"flags.py:{name}" for name in ("SetsFlagsOnImport", "SetsFlagsInForward", "Autocasts")
    ]
    process = cli(
        "profile", *models, "--input", "64x64", *short_timing_options, "--format", "json", status=1
    )
    on_import, autocasts = json.loads(process.stdout)
    assert (on_import["precision"], on_import["flags"]["matmul_fp32_precision"]) == ("fp32", "ieee")
    assert autocasts["precision"] == "fp32 (run as bf16)"
    assert "Failed: SetsFlagsInForward" in process.stderr and "mkldnn.matmul" in process.stderr
