"""Behavior specific to the CPU engine, compared with float64 autograd."""

import pytest
import torch
from engine_harness import (
    DROPOUT,
    GLOBAL_AVG_POOL,
    HEAD,
    NORM,
    POOL,
    RELU,
    CpuHarness,
    check_model_case,
    make_conv,
    make_dense,
    model_cases,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from scnnbench.models.layers.parser import BUILTIN_MODELS, read_builtin
from scnnbench.trainer.engines.cpu.epilogue import CpuDropoutRng
from scnnbench.trainer.engines.cpu.kernels import sparse


def spy_on_sparse_kernel(monkeypatch, name):
    calls, kernel = [], getattr(sparse, name)
    monkeypatch.setattr(sparse, name, lambda *args: calls.append(kernel(*args)))
    return calls


@pytest.mark.parametrize("name", BUILTIN_MODELS)
@pytest.mark.parametrize("image_shape", [(1, 28, 28), (3, 23, 26)])
@pytest.mark.parametrize("use_sparse", [True, False])
def test_builtin_models_match_reference(name, image_shape, use_sparse):
    harness = CpuHarness(read_builtin(name), image_shape, use_sparse=use_sparse)
    harness.check_step(*harness.make_batch(3))


@pytest.mark.parametrize(
    ("name", "conv2_stage", "block3_stage"),
    [
        ("scnnb", "WinogradConv", "CpuDense"),
        ("scnnb-b", "SparseConv", "CpuDense"),
        ("scnnb-gap", "WinogradConv", "ConvReluAvgPool"),
    ],
)
def test_planner_selects_stages(name, conv2_stage, block3_stage):
    assert CpuHarness(read_builtin(name), (1, 28, 28)).list_stage_names() == [
        *("CpuDirectConv", "CpuEpilogue", conv2_stage, "CpuEpilogue"),
        *(block3_stage, "CpuEpilogue", "CpuDense"),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"kernel": [2, 4], "padding": "same", "bias": False},
        {"stride": 2, "padding": [0, 1]},
        {"dilation": 2, "padding": 2},
    ],
)
def test_sparse_conv_backward_before_max_pool(options):
    """The feature maps have odd dimensions, and more pixels than one block of the kernel."""
    layers = [make_conv(16), RELU, make_conv(32, **options), RELU, POOL, DROPOUT, HEAD]
    harness = CpuHarness(layers, (1, 39, 37), use_sparse=True, momentum=0.0)
    assert "SparseConv" in harness.list_stage_names()
    for batch_size in (5, 1):
        harness.check_step(*harness.make_batch(batch_size))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("epilogue", [[DROPOUT], []])
@pytest.mark.parametrize("use_sparse", [True, False])
@pytest.mark.parametrize("kernel", [1, 3])
def test_conv_relu_global_avg_pool_fusion(bias, epilogue, use_sparse, kernel):
    layers = [
        make_conv(16),
        RELU,
        make_conv(40, kernel=kernel, bias=bias),
        RELU,
        GLOBAL_AVG_POOL,
        *epilogue,
        HEAD,
    ]
    harness = CpuHarness(layers, (1, 21, 19), use_sparse=use_sparse)
    assert "ConvReluAvgPool" in harness.list_stage_names()
    harness.check_step(*harness.make_batch(5))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("shift", "expect_sparse"), [(-0.5, True), (-9, True), (2, False)])
def test_dense_forward_is_sparse_only_at_low_density(monkeypatch, bias, shift, expect_sparse):
    """Neither the unit count nor the input count is a multiple of the kernel's tile size."""
    unit_count = 128 * torch.get_num_threads() + 7
    harness = CpuHarness([RELU, make_dense(unit_count, bias=bias), HEAD], (2, 11, 10))
    calls = spy_on_sparse_kernel(monkeypatch, "dense_forward")
    images, labels = harness.make_batch(67)
    harness.check_step(images + shift, labels)
    assert bool(calls) == expect_sparse


@pytest.mark.parametrize(("bias", "expect_sparse"), [(-0.5, True), (9, False)])
def test_conv_backward_is_sparse_only_at_low_density(monkeypatch, bias, expect_sparse):
    layers = [make_conv(32), make_conv(64), RELU, POOL, HEAD]
    harness = CpuHarness(
        layers, (1, 12, 12), init_weights=lambda module: module.conv2.bias.fill_(bias)
    )
    calls = spy_on_sparse_kernel(monkeypatch, "conv_backward")
    harness.check_step(*harness.make_batch(4))
    assert bool(calls) == expect_sparse


def test_compile_kernels_runs_both_paths_and_preserves_state(monkeypatch):
    harness = CpuHarness([make_conv(32), NORM, make_conv(64), RELU, POOL, HEAD], (1, 12, 12))
    calls = spy_on_sparse_kernel(monkeypatch, "conv_backward")
    harness.engine.compile_kernels(harness.make_batch(2)[0])
    assert len(calls) == 1 and harness.engine.sparsity.override is None
    harness.check_step(*harness.make_batch(4))


def test_dropout_noise_is_uniform_and_seeded():
    rng = CpuDropoutRng()
    rng.seed(1)
    noise = rng.generate_noise(400_000)
    assert (noise / 2**16 + 0.5 < 0.4).mean() == pytest.approx(0.4, abs=0.003)
    assert (rng.generate_noise(400_000) != noise).mean() > 0.99
    rng.seed(1)
    assert (rng.generate_noise(400_000) == noise).all()


@settings(max_examples=120)
@given(model_cases, st.booleans())
def test_random_layer_lists_match_reference(case, use_sparse):
    check_model_case(CpuHarness, *case, use_sparse=use_sparse)
