import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn

from scnnbench import InputError, analyze, register_formula
from scnnbench.analyzer.custom import CUSTOM_FORMULAS
from scnnbench.models.identity import compute_model_digest, list_source_files
from scnnbench.models.resolve import resolve_model

pytestmark = pytest.mark.filterwarnings("ignore")


def get_totals(counts):
    return counts.conv_macs, counts.macs, counts.params, counts.uncounted


def test_reference_cases(shared_directory):
    cases = json.loads((shared_directory / "cases/onnx_expected.json").read_text())
    counts_by_file = {
        case["file"]: analyze(shared_directory / "cases" / case["file"]) for case in cases
    }
    for case in cases:
        counts = counts_by_file[case["file"]]
        assert get_totals(counts)[:2] == (case["conv_macs"], case["macs"]), case["file"]
        assert counts.uncounted == []
    # Six variants of one network. The exporter folded its batch norm into the convolution.
    assert {counts.params for counts in counts_by_file.values() if counts.macs == 1522944} == {
        25482 - 64
    }


def test_dynamic_dimensions_propagate_between_inputs_and_through_shape_arithmetic(write_graph):
    path = write_graph(
        """g (float[batch, n, 8] x, float[batch, n] mask) => (float[?, ?] y) {
            shape = Shape(mask)
            rows = ReduceProd(shape)
            width = Constant<value_ints = [8]>()
            flat = Concat<axis = 0>(rows, width)
            matrix = Reshape(x, flat)
            y = MatMul(matrix, w)
        }""",
        w=(8, 3),
    )
    assert get_totals(analyze(path, (2, 5, 8))) == (0, 240, 24, [])
    assert analyze(path, {"mask": (2, 5)}, batch=4).macs == 480
    with pytest.raises(InputError, match=r"dynamic dimensions \(batch×n×8\).*--input x=1x128x8"):
        analyze(path)
    with pytest.raises(InputError, match=r"expects batch×n×8, not 5×8\. Add the batch dimension"):
        analyze(path, (5, 8))
    with pytest.raises(InputError, match=r"no input 'masks'\. Did you mean 'mask'"):
        analyze(path, {"masks": (2, 5)})


def test_dynamic_and_fixed_batch_sizes(write_graph):
    text = "g (float[%s, 3, 6, 6] x) => (float[?, ?, ?, ?] y) { y = Conv(x, w) }"
    dynamic = analyze(write_graph(text % "N", w=(2, 3, 3, 3)))
    assert dynamic.macs == 864 and "taken as 1" in dynamic.notes[0]
    assert analyze(write_graph(text % "N", w=(2, 3, 3, 3)), batch=3).notes == []
    fixed = analyze(write_graph(text % 2, w=(2, 3, 3, 3)), batch=6)
    assert (fixed.macs, fixed.inputs) == (6 * 864, ["x=6x3x6x6"]) and "3 runs" in fixed.notes[0]
    with pytest.raises(InputError, match="expects 2×3×6×6, not 3×3×6×6"):
        analyze(write_graph(text % 2, w=(2, 3, 3, 3)), batch=3)


def test_shape_error_names_the_node_and_both_shapes(write_graph):
    path = write_graph(
        "g (float[N, C, 6, 6] x) => (float[] y) { [stem] y = Conv(x, w) }", w=(2, 3, 3, 3)
    )
    with pytest.raises(InputError, match=r"stem \(Conv\) failed on 1×4×6×6 and 2×3×3×3"):
        analyze(path, (1, 4, 6, 6))


@pytest.mark.parametrize("opset", [1, 6, 7, 9, 11, 13, 22])
def test_old_opsets(write_graph, opset):
    reshape = "Reshape<shape = [1, -1]>(c)" if opset < 5 else "Reshape(c, flat)"
    path = write_graph(
        f"""g (float[1, 2, 9, 9] x, float[4, 2, 3, 3] w) => (float[?, ?] y) {{
            a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = {reshape}
            y = Gemm<transB = 1>(d, dense, bias)
        }}""",
        opset,
        w=(4, 2, 3, 3),
        dense=(1, 16),
        bias=(1,),
        flat=np.array([1, -1]),
    )
    assert get_totals(analyze(path)) == (1800, 1816, 72 + 17, [])


def test_function_attributes_resolve_from_the_call(write_graph):
    path = write_graph(
        """g (float[1, 2, 8, 8] x) => (float[] y) {
            a = my.Block<step = [2, 2]>(x, w)
            y = my.Block<step = [1, 1]>(a, w)
        }
        <domain: "my", opset_import: ["": 17]>
        Block <step> (x, w) => (y) { c = Conv<strides: ints = @step>(x, w) y = Relu(c) }""",
        w=(2, 2, 2, 2),
    )
    counts = analyze(path)
    assert get_totals(counts) == (16 * (16 + 9), 16 * (16 + 9), 16, [])
    assert [layer.name for layer in counts.layers if layer.macs] == ["Block/Conv", "Block#2/Conv"]


IF_GRAPH = """g (float[1, 4] x, bool given) => (float[] y) {
    size = Size(x)
    four = Constant<value_int = 4>()
    known = Equal(size, four)
    y = If<
        then_branch = a () => (float[] p) { p = MatMul(x, wide) },
        else_branch = b () => (float[] q) { q = MatMul(x, %s) }
    >(%s)
}"""


def test_if_branches(write_graph):
    weights = {"wide": (4, 9), "narrow": (4, 2), "twin": (4, 9)}
    assert get_totals(analyze(write_graph(IF_GRAPH % ("narrow", "known"), **weights)))[1::2] == (
        36,
        [],
    )
    assert get_totals(analyze(write_graph(IF_GRAPH % ("twin", "given"), **weights))) == (
        0,
        36,
        72,
        [],
    )
    assert get_totals(analyze(write_graph(IF_GRAPH % ("narrow", "given"), **weights))) == (
        0,
        8,
        44,
        ["If"],
    )


LOOP_GRAPH = """g (float[n, 4] x, int64 given) => (float[] y) {
    shape = Shape(x)
    zero = Constant<value_int = 0>()
    rows = Gather(shape, zero)
    last, all = Loop<body = b (int64 i, bool go, float[] h) => (bool on, float[] new, float[] out) {
        on = Identity(go)
        new = MatMul(h, w)
        out = Relu(new)
    }>(%s, , x)
    y = MatMul(all, w)
}"""


def test_loops(write_graph):
    counts = analyze(write_graph(LOOP_GRAPH % "rows", w=(4, 4)), (3, 4))
    assert get_totals(counts) == (0, 2 * 3 * 48, 16, [])
    assert counts.train_macs == 3 * counts.macs - 48
    assert get_totals(analyze(write_graph(LOOP_GRAPH % "given", w=(4, 4)), (3, 4))) == (
        0,
        0,
        16,
        ["Loop", "MatMul"],
    )


def test_scan(write_graph):
    path = write_graph(
        """g (float[1, 4] h, float[5, 1, 4] x) => (float[] y) {
            last, all = Scan<num_scan_inputs = 1,
                body = b (float[] h0, float[] x0) => (float[] h1, float[] out) {
                    sum = Add(h0, x0)
                    h1 = MatMul(sum, w)
                    out = Identity(h1)
            }>(h, x)
            y = MatMul(all, w)
        }""",
        w=(4, 4),
    )
    assert get_totals(analyze(path)) == (0, 2 * 5 * 16, 16, [])


def test_unsorted_nodes(write_graph):
    path = write_graph(
        "g (float[1, 4] x) => (float[] y) { y = MatMul(a, w) a = Relu(x) }", w=(4, 3)
    )
    assert analyze(path).macs == 12


def test_unknown_operator_is_uncounted_until_a_formula_is_registered(write_graph):
    text = "g (float[2, 4] x) => (float[2, 3] y) %s { a = my.Mix<times = 5>(x) y = MatMul(a, w) }"
    assert analyze(write_graph(text % "", w=(4, 3))).uncounted == ["my::Mix", "MatMul"]
    path = write_graph(text % "<float[2, 4] a>", w=(4, 3))
    assert get_totals(analyze(path)) == (0, 24, 12, ["my::Mix"])
    register_formula(
        "my::Mix", lambda inputs, outputs, attributes: attributes["times"] * inputs[0][1]
    )
    try:
        assert get_totals(analyze(path)) == (0, 44, 12, [])
    finally:
        CUSTOM_FORMULAS.clear()


def test_params_exclude_other_constants(write_graph):
    path = write_graph(
        """g (float[1, 3, 2, 2] x) => (float[] y) {
            a = Sub(x, mean)
            b = BatchNormalization(a, gamma, beta, average, variance)
            c = Resize(b, , scales)
            d = Reshape(c, flat)
            e = Mul(d, half)
            t = Transpose(w)
            f = MatMul(e, t)
            y = Add(f, bias)
        }""",
        mean=(3, 1, 1),
        **dict.fromkeys(("gamma", "beta", "average", "variance"), (3,)),
        scales=np.array([1, 1, 2, 2], "f"),
        flat=np.array([1, -1]),
        half=(),
        w=(1, 48),
        bias=(1,),
        unused=(9, 9),
    )
    assert get_totals(analyze(path)) == (0, 48, 6 + 48 + 1, [])


# Each case: inputs, node, initializers, MACs.
RUNTIME_CASES = {
    "Attention": (
        "float[2, 5, 8] x",
        "com.microsoft.Attention<num_heads = 2>(x, a, b)",
        {"a": (8, 24), "b": (24,)},
        10 * 192 + 2 * 2 * 25 * 8,
    ),
    "MultiHeadAttention": (
        "float[2, 5, 8] x, float[2, 7, 8] k, float[2, 7, 4] v",
        "com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, v)",
        {},
        2 * 35 * (8 + 4),
    ),
    "standard Attention": (
        "float[2, 4, 5, 8] x, float[2, 2, 7, 8] k, float[2, 2, 7, 6] v",
        "Attention(x, k, v)",
        {},
        8 * 35 * 14,
    ),
    "FusedMatMul": (
        "float[3, 4, 5] x, float[3, 6, 4] k",
        "com.microsoft.FusedMatMul<transA = 1, transB = 1>(x, k)",
        {},
        3 * 5 * 4 * 6,
    ),
    "FusedGemm": (
        "float[3, 4] x",
        'com.microsoft.FusedGemm<transB = 1, activation = "Relu">(x, a, b)',
        {"a": (5, 4), "b": (5,)},
        60,
    ),
    "MatMulNBits": (
        "float[3, 32] x",
        "com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, a, b)",
        {"a": np.ones((4, 1, 16), np.uint8), "b": (4,)},
        3 * 128,
    ),
    "ConvTranspose": (
        "float[1, 4, 5, 5] x",
        "ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>"
        "(x, a)",
        {"a": (4, 3, 3, 3)},
        100 * 27,
    ),
    "ceil_mode": (
        "float[1, 1, 5, 6] x",
        "MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(x)",
        {},
        0,
    ),
    "GRU": (
        "float[5, 2, 3] x",
        'GRU<hidden_size = 4, direction = "bidirectional">(x, a, b)',
        {"a": (2, 12, 3), "b": (2, 12, 4)},
        10 * 2 * 12 * 7,
    ),
    "Einsum": ("float[2, 3, 4] x", 'Einsum<equation = "...j,kj">(x, a)', {"a": (5, 4)}, 120),
}


@pytest.mark.parametrize("name", RUNTIME_CASES)
def test_operator_macs_and_output_shape(name, write_graph):
    inputs, node, weights, macs = RUNTIME_CASES[name]
    path = write_graph(f"g ({inputs}) => (float[] y) {{ y = {node} }}", 23, **weights)
    session = ort.InferenceSession(path)
    result = session.run(
        None, {info.name: np.ones(info.shape, "f") for info in session.get_inputs()}
    )
    counts = analyze(path)
    assert (counts.macs, counts.uncounted) == (macs, [])
    assert counts.layers[0].output_shape == result[0].shape


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.depthwise(x).sigmoid()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class BilinearNet(ConvNet):
    def __init__(self):
        super().__init__()
        self.pair = nn.Bilinear(5, 5, 3)

    def forward(self, x):
        x = super().forward(x)
        return self.pair(x, x.tanh())


class SequenceNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(3, 8, 2, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        x = nn.functional.interpolate(x.flatten(2)[..., 1 : x.shape[3] // 2], scale_factor=2)
        return self.lstm(self.encoder(self.up(x).transpose(1, 2)))[0]


def export_module(module, path, dynamo=False):
    example = (torch.ones(2, 3, 8, 8),)
    options = {} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module.eval(), example, path, input_names=["x"], dynamo=dynamo, **options)
    return path


@pytest.mark.parametrize(
    ("module_class", "dynamo"), [(ConvNet, False), (SequenceNet, False), (BilinearNet, True)]
)
def test_export_matches_module(module_class, dynamo, tmp_path):
    module = module_class()
    onnx_counts = analyze(export_module(module, tmp_path / "m.onnx", dynamo), batch=6)
    torch_counts = analyze(module, (6, 3, 8, 8))
    assert (
        get_totals(onnx_counts)[:2] == get_totals(torch_counts)[:2] and onnx_counts.uncounted == []
    )
    if module_class is ConvNet:
        assert (onnx_counts.params, onnx_counts.train_macs) == (
            torch_counts.params,
            torch_counts.train_macs,
        )


class RandomCalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": np.random.default_rng(0).random((2, 3, 8, 8), "f")}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "float"])
def test_quantized_and_fused_graphs_match_the_original(form, tmp_path):
    original_path, converted_path = (
        export_module(ConvNet(), tmp_path / "plain.onnx"),
        tmp_path / "changed.onnx",
    )
    if form == "dynamic":
        quantization.quantize_dynamic(
            original_path, converted_path, weight_type=quantization.QuantType.QUInt8
        )
    elif form == "float":
        shutil.copy(original_path, converted_path)
    else:
        quantization.quantize_static(
            original_path,
            converted_path,
            RandomCalibrationReader(),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    # Keep the channels-last rewrite, but not the blocked layout, which pads the channels.
    ort.InferenceSession(converted_path, options, disabled_optimizers=["NchwcTransformer"])
    expected = get_totals(analyze(original_path))
    assert (
        get_totals(analyze(converted_path))
        == get_totals(analyze(tmp_path / "fused.onnx"))
        == expected
    )


def test_channels_last_graph(write_graph):
    path = write_graph(
        """g (float[N, 8, 8, 3] x) => (float[] y) {
            first = Transpose<perm = [0, 3, 1, 2]>(x)
            kernel = Transpose<perm = [3, 2, 0, 1]>(w)
            c = Conv(first, kernel)
            last = Transpose<perm = [0, 2, 3, 1]>(c)
            y = com.microsoft.NhwcConv(last, v)
        }""",
        w=(3, 3, 3, 4),
        v=(5, 2, 2, 4),
    )
    assert get_totals(analyze(path)) == (108 * 36 + 80 * 25, 108 * 36 + 80 * 25, 188, [])


def test_weights_are_never_read_and_torch_is_never_imported(write_graph):
    path = write_graph("g (float[1, 2048] x) => (float[] y) { y = MatMul(x, w) }", w=(2048, 2048))
    tracemalloc.start()
    counts, peak = analyze(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts.weight_bytes == 2**24 and peak < 2**22
    code = "import sys, scnnbench; scnnbench.analyze(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "numpy" in modules and not {"torch", "onnx"} & set(modules)


def test_external_data_is_hashed_but_not_required(write_graph, tmp_path):
    path = write_graph("g (float[1, 64] x) => (float[] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    model, data_path = resolve_model(path), tmp_path / "w.bin"
    original_digest = compute_model_digest(model)
    assert list_source_files(model) == [path, data_path]
    data_path.write_bytes(bytes(4 * 4096))
    assert compute_model_digest(model) != original_digest
    data_path.unlink()
    assert get_totals(analyze(path)) == (0, 4096, 4096, [])


def test_external_data_outside_the_model_directory_is_ignored(write_graph, tmp_path):
    model = onnx.load(write_graph("g (float[1] x) => (float[] y) { y = Add(x, w) }", w=(1,)))
    model.graph.initializer[0].external_data.add(key="location", value="../graph.onnx")
    (tmp_path / "inner").mkdir()
    (path := tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    assert list_source_files(resolve_model(path)) == [path]


@pytest.mark.parametrize("length_fraction", [0.1, 0.5, 0.99])
def test_truncated_file_is_rejected(write_graph, length_fraction):
    path = write_graph("g (float[1, 64] x) => (float[] y) { y = MatMul(x, w) }", w=(64, 64))
    path.write_bytes(path.read_bytes()[: int(length_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="not an ONNX model, or is truncated"):
        analyze(path)


def test_long_graph(tmp_path):
    nodes = [
        helper.make_node("MatMul", [f"v{index}", "w"], [f"v{index + 1}"]) for index in range(3000)
    ]
    graph_input, graph_output = (
        helper.make_tensor_value_info(name, 1, [1, 2]) for name in ("v0", "v3000")
    )
    weight = numpy_helper.from_array(np.ones((2, 2), "f"), "w")
    model = helper.make_model(
        helper.make_graph(nodes, "g", [graph_input], [graph_output], [weight])
    )
    onnx.save(model, tmp_path / "long.onnx")
    counts = analyze(tmp_path / "long.onnx")
    assert get_totals(counts) == (0, 12000, 4, [])
    assert len({layer.name for layer in counts.layers}) == 3000
