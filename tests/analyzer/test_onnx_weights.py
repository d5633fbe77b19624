"""Parameter counts do not depend on where an exporter stores the weights."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from scnnbench import analyze

pytestmark = pytest.mark.filterwarnings("ignore")

NETWORK = """g (int64[1, 5] x) => (float[] y) {
    a = Gather(table, x)
    b = LayerNormalization(a, gamma, beta)
    c = MatMul(b, matrix)
    d = Add(c, bias)
    e = PRelu(d, slope)
    f = Conv(e, kernel)
    g = Mul(f, scale)
    h = Conv(g, filter)
    y = Add(h, offset)
}"""
SHAPES = {
    **{"table": (50, 8), "gamma": (8,), "beta": (8,), "matrix": (8, 6), "bias": (6,)},
    **{"slope": (1,), "kernel": (4, 5, 3), "scale": (4, 1), "filter": (1, 4, 2)},
    "offset": (1, 1, 1),
}


def move_to_constant_nodes(path, names):
    model = onnx.load(path)
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in names]:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        model.graph.initializer.remove(tensor)
    onnx.save(model, path)
    return path


def test_any_subset_of_weights_may_be_in_constant_nodes(write_graph):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}
    expected = analyze(write_graph(NETWORK, **weights))
    assert expected.params == sum(weight.size for weight in weights.values())
    subsets = [[name for name in SHAPES if rng.random() < 0.5] for _ in range(20)]
    for names in [*subsets, *itertools.combinations(SHAPES, 1), SHAPES]:
        counts = analyze(move_to_constant_nodes(write_graph(NETWORK, **weights), names))
        assert (counts.params, counts.train_macs) == (expected.params, expected.train_macs), names
        assert counts.notes == []


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_single_value_bias(write_graph, shape):
    text = "g (float[1, 3, 8, 8] x) => (float[] y) { c = Conv(x, w) a = Add(c, b) y = %s }"
    for tail in ("Relu(a)", "Add(a, constant)", "Mul(a, constant)"):
        assert (
            analyze(write_graph(text % tail, w=(1, 3, 3, 3), b=shape, constant=shape)).params == 28
        )


def test_constant_of_shape_weights():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
    counts = analyze(path)
    assert (counts.params, counts.macs) == (25_557_032, 4_089_184_256)  # as in torchvision
    assert "ConstantOfShape" in counts.notes[0]


@pytest.mark.parametrize("shape", ["Shape(x)", "Constant<value_ints = [2, 4]>()"])
def test_zero_state_is_not_a_weight(write_graph, shape):
    text = f"""g (float[2, 4] x) => (float[] y) {{
        s = {shape} zeros = ConstantOfShape(s) h = MatMul(zeros, w) y = Add(x, h)
    }}"""
    assert analyze(write_graph(text, w=(4, 4))).params == 16


def test_weights_in_a_function_or_loop_count_once(write_graph):
    path = write_graph(
        """g (float[1, 2] x) => (float[] y) {
            a = my.Block(x)
            b = my.Block(a)
            y = Loop<body = l (int64 i, bool go, float[] h) => (bool on, float[] next) {
                on = Identity(go)
                s = Constant<value_ints = [2, 2]>()
                v = ConstantOfShape(s)
                next = MatMul(h, v)
            }>(trips, , b)
        }
        <domain: "my", opset_import: ["": 17]>
        Block (x) => (y) { w = Constant<value = float[2, 2] {1, 2, 3, 4}>() y = MatMul(x, w) }""",
        trips=np.array(3),
    )
    counts = analyze(path)
    assert (counts.params, counts.macs) == (8, 20)


def test_exporter_constants_are_not_weights(create_module, tmp_path):
    def forward(self, x):
        return self.norm(self.dense(x) + torch.ones(3, 1200).triu()) * 0.5 + 1

    module = create_module(forward, dense=nn.Linear(4, 1200), norm=nn.LayerNorm(1200, 1e-5, False))
    torch.onnx.export(module, (torch.ones(3, 4),), tmp_path / "model.onnx", dynamo=False)
    counts = analyze(tmp_path / "model.onnx")
    assert counts.params == 6000
    assert "params excludes" in counts.notes[0]


@pytest.mark.parametrize(("bits", "width"), [(4, 32), (8, 64)])
def test_packed_embedding(write_graph, bits, width):
    node = f"com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 32>(table, x, scales)"
    path = write_graph(
        f"g (int64[3] x) => (float[] y) {{ y = {node} }}",
        table=np.ones((100, width), np.uint8),
        scales=(100, 2),
    )
    counts = analyze(path)
    assert (counts.params, counts.weight_bytes) == (6400, 100 * width)
    assert counts.layers[0].output_shape == (3, 64)


def test_unpacked_matrix(write_graph):
    text = """g (float[1, 32] x) => (float[] y) {
        w = DequantizePacked<format = "gguf:q4_0", shape = [32, 32]>(packed) y = MatMul(x, w)
    }"""
    counts = analyze(write_graph(text, 29, packed=np.zeros(32 * 18, np.uint8)))
    assert (counts.params, counts.weight_bytes, counts.macs) == (1024, 32 * 18, 1024)
