"""Closed-form counts of ONNX operators, with output shapes checked against real execution."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from scnnbench import analyze

pytestmark = pytest.mark.filterwarnings("ignore")


def create_bytes(*shape):
    return np.ones(shape, np.uint8)


def run_graph(path, runtime=ort.InferenceSession):
    inputs = {
        info.name: np.ones([dim.dim_value for dim in info.type.tensor_type.shape.dim], "f")
        for info in onnx.load(path).graph.input
    }
    return runtime(str(path)).run(None, inputs)


IMAGE, TOKENS = "float[1, 2, 10, 10] x", "float[2, 5, 8] x, float[2, 5, 4] k, float[2, 5, 6] v"
WINDOW = "kernel_shape = [2, 2], strides = [2, 2]"
INDICES = np.zeros((1, 2, 10, 10), np.int64)
HEADS = 'q_num_heads = 4, kv_num_heads = 2, update_rule = "%s"'
CACHE = "float[1, 1, 32] x, float[1, 2, 1024, 16] past"
GQA = "GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, past, past, used, total)"
# Each case: inputs, nodes that compute y, initializers, MACs, parameters.
RUNTIME_CASES = {
    "MaxUnpool": (IMAGE, f"y = MaxUnpool<{WINDOW}>(x, i)", {"i": INDICES}, 0, 0),
    "MaxUnpool with output_shape": (
        IMAGE,
        f"y = MaxUnpool<{WINDOW}>(x, i, s)",
        {"i": INDICES, "s": np.array([1, 2, 21, 21])},
        0,
        0,
    ),
    "CropAndResize": (
        IMAGE,
        "y = com.microsoft.CropAndResize(x, boxes, i, s)",
        {"boxes": (3, 4), "i": np.zeros(3, "i"), "s": np.array([4, 5], "i")},
        0,
        0,
    ),
    "ExpandDims": (IMAGE, "y = com.microsoft.ExpandDims(x, a)", {"a": np.array(-2, "i")}, 0, 0),
    "UnfoldTensor": (IMAGE, "y = com.microsoft.UnfoldTensor<size = 3, step = 2>(x)", {}, 0, 0),
    "QLinearWhere": (
        "float[1, 4] x",
        "q = QuantizeLinear(x, s, z) w = com.microsoft.QLinearWhere(c, q, s, z, q, s, z, s, z) "
        "y = DequantizeLinear(w, s, z)",
        {"c": np.ones((3, 1), bool), "s": (), "z": create_bytes()},
        0,
        0,
    ),
    "GatedRMSNorm": (IMAGE, "y = com.microsoft.GatedRMSNorm(x, w, x)", {"w": (10,)}, 0, 10),
    "CDist": ("float[3, 4] x", "y = com.microsoft.CDist(x, w)", {"w": (5, 4)}, 60, 20),
    "ConvTransposeWithDynamicPads": (
        IMAGE,
        "y = com.microsoft.ConvTransposeWithDynamicPads<strides = [2, 2]>(x, w, p)",
        {"w": (2, 3, 3, 3), "p": np.array([1, 0, 1, 2])},
        100 * 54,
        54,
    ),
    "CausalConvWithState": (
        "float[2, 4, 7] x",
        "a, s = com.microsoft.CausalConvWithState(x, w, b) y = Concat<axis = 2>(a, s)",
        {"w": (4, 1, 3), "b": (4,)},
        2 * 7 * 12,
        16,
    ),
    "CausalConvWithState, channels last": (
        "float[2, 7, 4] x",
        "y, s = com.microsoft.CausalConvWithState<channels_last = 1>(x, w)",
        {"w": (4, 1, 3)},
        2 * 7 * 12,
        12,
    ),
    "LinearAttention": (
        TOKENS,
        f"y, s = com.microsoft.LinearAttention<{HEADS % 'linear'}>(x, k, v)",
        {},
        10 * (2 + 4) * 2 * 3,
        0,
    ),
    "MoE": (
        "float[2, 3, 8] x, float[6, 4] r",
        "y = com.microsoft.MoE<k = 2>(x, r, up, bias, down)",
        {"up": (4, 16, 8), "bias": (4, 16), "down": (4, 8, 16)},
        6 * 2 * (128 + 128),
        4 * (256 + 16),
    ),
    "QMoE": (
        "float[6, 32] x, float[6, 4] r",
        'y = com.microsoft.QMoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1>'
        "(x, r, up, a, , down, b)",
        {"up": create_bytes(4, 128, 16), "a": (4, 128), "down": create_bytes(4, 32, 32)}
        | {"b": (4, 32)},
        6 * 2 * 3 * 64 * 32,
        4 * 3 * 64 * 32,
    ),
    "GroupQueryAttention, preallocated cache": (
        CACHE,
        f"y, a, b = com.microsoft.{GQA}",
        {"used": np.array([3], "i"), "total": np.array(4, "i")},
        2 * 4 * 32,
        0,
    ),
    "GroupQueryAttention, growing cache": (
        CACHE,
        f"a, y, b = com.microsoft.{GQA}",
        {"used": np.array([1024], "i"), "total": np.array(1025, "i")},
        2 * 1025 * 32,
        0,
    ),
    "DecoderMaskedMultiHeadAttention": (
        CACHE,
        "y, a, b = com.microsoft.DecoderMaskedMultiHeadAttention"
        "<num_heads = 2, past_present_share_buffer = 1>(x, x, x, , , past, past, used)",
        {"used": np.array([3], "i")},
        2 * 4 * 32,
        0,
    ),
}
# ONNX Runtime has no kernel for these, so ONNX's reference implementation runs them.
REFERENCE_CASES = {
    "SwiGLU": (IMAGE, "y = SwiGLU(x, x)", {}, 0, 0),
    "GeGLU": (IMAGE, "y = GeGLU(x, x)", {}, 0, 0),
    "GroupedMatMul": (
        "float[5, 4] x",
        "y = GroupedMatMul<transB = 1>(x, w, i, b)",
        {"w": (3, 6, 4), "i": np.zeros((5, 2), np.int64), "b": (3, 6)},
        5 * 2 * 24,
        90,
    ),
    "LinearAttention, delta rule": (
        f"{TOKENS}, float[2, 5, 2] beta",
        f"y, s = LinearAttention<{HEADS % 'delta'}>(x, k, v, , , beta)",
        {},
        10 * (2 + 2 + 4) * 2 * 3,
        0,
    ),
    "FlexAttention": (
        "float[2, 4, 5, 8] x, float[2, 2, 7, 8] k, float[2, 2, 7, 6] v",
        "y = ai.onnx.preview.FlexAttention(x, k, v)",
        {},
        8 * 35 * 14,
        0,
    ),
}


@pytest.mark.parametrize("name", RUNTIME_CASES | REFERENCE_CASES)
def test_count_and_output_shape(write_graph, name):
    inputs, nodes, initializers, macs, params = (RUNTIME_CASES | REFERENCE_CASES)[name]
    opset, runtime = (
        (21, ort.InferenceSession) if name in RUNTIME_CASES else (29, ReferenceEvaluator)
    )
    path = write_graph(
        f"g ({inputs}) => (float[] z1) {{ {nodes} z1 = Relu(y) }}", opset, **initializers
    )
    counts = analyze(path)
    assert (counts.macs, counts.params, counts.uncounted, counts.notes) == (macs, params, [], [])
    assert counts.layers[-1].output_shape == run_graph(path, runtime)[0].shape


@pytest.mark.parametrize("scale", ["", ", scale = [4, 5]"])
def test_convolution_after_crop(write_graph, scale):
    nodes = f"c = Crop<border = [1, 2, 3, 0]{scale}>(x) y = Conv(c, w)"
    path = write_graph(f"g ({IMAGE}) => (float[] y) {{ {nodes} }}", 9, w=(3, 2, 1, 1))
    assert analyze(path).macs == 2 * run_graph(path)[0].size


@pytest.mark.parametrize(
    ("opset", "node"),
    [(9, "Upsample(x, s)"), (10, "Resize(x, s)"), (18, "Resize<axes = [0, 1, 3, 2]>(x, , s)")],
)
def test_resize_rounding_matches_onnxruntime(write_graph, opset, node):
    rng = np.random.default_rng(0)
    for tenths in [(7, 9), *rng.integers(1, 30, (12, 2))]:
        scales = np.array([10, 10, *np.add(tenths, 10 * (opset == 9))], "f") / 10
        path = write_graph(
            f"g (float[1, 1, 10, 30] x) => (float[] y) {{ y = {node} }}", opset, s=scales
        )
        assert analyze(path).layers[0].output_shape == run_graph(path)[0].shape, scales


@pytest.mark.parametrize(("present", "key_count"), [("", 1024), ("1, 2, 1025, 16", 1025)])
def test_cache_length_from_an_input_has_a_note(write_graph, present, key_count):
    text = f"""g ({CACHE}, int32[1] used, int32 total) => (float[] y, float[{present}] a) {{
        y, a, b = com.microsoft.{GQA}
    }}"""
    counts = analyze(write_graph(text))
    assert counts.macs == 2 * key_count * 32
    assert "depends on the data" in counts.notes[0]


def test_flex_attention_with_a_matmul_in_its_modifier_is_uncounted(write_graph):
    text = """g (float[1, 1, 4, 4] x) => (float[] y) { y = ai.onnx.preview.FlexAttention<
        score_mod = m (float[] s) => (float[] t) { t = %s(s, s) }>(x, x, x) }"""
    assert analyze(write_graph(text % "Add", 26)).macs == 128
    assert analyze(write_graph(text % "MatMul", 26)).uncounted == ["ai.onnx.preview::FlexAttention"]


@pytest.mark.parametrize(
    ("node", "column_count"),
    [
        ("MatMulNBitsMlp<K = 32, N = 4>(x, , , a, s, , b, s)", 8),
        ("MatMulNBitsQkv<K = 32, Nq = 4, Nkv = 4>(x, , , a, s, , b, s, , c, s)", 12),
        ("MatMulBlockQuantizedFp4Weight(x, a, s, s)", 4),
        ("MatMulFpQ4(x, a, shape)", 4),
    ],
)
def test_packed_matrices(write_graph, node, column_count):
    path = write_graph(
        f"g (float[3, 32] x) => (float[] y) {{ y = com.microsoft.{node} }}",
        **{name: create_bytes(4, 16) for name in "abc"},
        s=(4,),
        shape=np.array([32, 4]),
    )
    counts = analyze(path)
    assert (counts.macs, counts.params) == (3 * 32 * column_count, 32 * column_count)
