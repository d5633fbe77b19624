"""A layer list, its nn.Module and its ONNX graph have equal counts and outputs."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from scnnbench import InputError, analyze
from scnnbench.analyzer.check import check_with_fvcore
from scnnbench.analyzer.job import MAX_RECORD_LAYERS, compute_record_counts
from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.layers.to_onnx import build_onnx
from scnnbench.models.layers.types import ACTIVATIONS
from scnnbench.models.pytorch.loading import load_module, make_example_inputs
from scnnbench.models.resolve import create_layer_list_spec, resolve_model


def integer_pairs(min_value, max_value):
    return st.lists(st.integers(min_value, max_value), min_size=2, max_size=2)


def layer_tables(*types, **fields):
    return st.fixed_dictionaries({"type": st.sampled_from(types), **fields})


SHAPE_PRESERVING = layer_tables("batch_norm") | layer_tables(*ACTIVATIONS) | layer_tables("dropout")
CONV = layer_tables(
    "conv",
    filters=st.sampled_from([4, 8]),
    kernel=integer_pairs(1, 4),
    stride=integer_pairs(1, 2),
    padding=st.just("same") | integer_pairs(0, 2),
    dilation=integer_pairs(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    bias=st.booleans(),
)
POOL = layer_tables(
    "max_pool",
    "avg_pool",
    size=integer_pairs(2, 3),
    stride=integer_pairs(1, 3),
    padding=integer_pairs(0, 1),
)
DENSE = layer_tables("dense", units=st.integers(1, 9) | st.just("classes"), bias=st.booleans())
LAYER_LISTS = st.tuples(
    st.lists(CONV, min_size=1, max_size=1),
    st.lists(CONV | POOL | SHAPE_PRESERVING, max_size=5),
    st.lists(layer_tables("global_avg_pool", "global_max_pool"), max_size=1),
    st.lists(DENSE | SHAPE_PRESERVING, max_size=4),
).map(lambda sections: [layer for section in sections for layer in section])


def get_comparable_counts(counts):
    fields = ("conv_macs", "macs", "params", "train_macs", "weight_bytes", "uncounted")
    weighted_layers = [
        (layer.name, layer.eq3, layer.macs, layer.params, layer.other_ops, layer.output_shape)
        for layer in counts.layers
        if layer.params
    ]
    return [getattr(counts, key) for key in fields], weighted_layers


@settings(max_examples=60)
@given(layers=LAYER_LISTS, image=integer_pairs(6, 20), batch=st.integers(1, 3))
def test_random_layer_lists(layers, image, batch, tmp_path_factory):
    spec = create_layer_list_spec("random", parse_layer_list({"layers": layers}, "random"))
    try:
        model = resolve_model(spec, inputs=[InputSpec((batch, 4, *image))])
    except InputError:  # the image is too small for these layers
        assume(False)
    torch.manual_seed(0)
    module, path = load_module(model).eval(), tmp_path_factory.getbasetemp() / "random.onnx"
    weights = module.state_dict()
    for name, value in weights.items():
        if name.startswith("bn") and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    onnx_model = build_onnx(model, {name: value.numpy() for name, value in weights.items()})
    path.write_bytes(onnx_model.SerializeToString())

    expected = analyze(model)
    assert get_comparable_counts(analyze(module, (batch, 4, *image))) == get_comparable_counts(
        expected
    )
    assert get_comparable_counts(analyze(path, batch=batch)) == get_comparable_counts(expected)
    assert expected.params == sum(parameter.numel() for parameter in module.parameters())
    assert check_with_fvcore(model, expected)["agrees"]

    (x,), _ = make_example_inputs(model)
    (logits,) = ort.InferenceSession(path).run(None, {"input": x.numpy()})
    np.testing.assert_allclose(logits, module(x).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "dataset", "expected"),
    [
        ("scnnb", None, (3_838_464, 7_865_344, 4_047_178)),
        ("scnnb", "cifar10", (5_603_328, 10_859_008, 5_276_554)),
        ("icnn", "mnist", (9_705_600, 9_970_304, 330_154)),
    ],
)
def test_paper_model_counts(name, dataset, expected):
    counts = analyze(name, dataset=dataset)
    assert (counts.conv_macs, counts.macs, counts.params) == expected
    assert counts.flops == 2 * counts.macs


def test_layer_list_and_module_have_equal_memory_counts():
    list_counts, module_counts = (
        analyze("icnn"),
        analyze(load_module(resolve_model("icnn")), (1, 1, 28, 28)),
    )
    for key in ("other_ops", "bytes_moved", "peak_activation_bytes"):
        assert getattr(list_counts, key) == getattr(module_counts, key), key


def test_truncated_layers_sum_to_the_totals():
    layers = [{"type": "dense", "units": 1 + index % 7} for index in range(1000)]
    counts = compute_record_counts(
        create_layer_list_spec("deep", parse_layer_list({"layers": layers}, "deep"))
    )
    assert len(counts["layers"]) == MAX_RECORD_LAYERS
    for key in ("macs", "params", "train_macs"):
        assert sum(layer[key] for layer in counts["layers"]) == counts[key]
