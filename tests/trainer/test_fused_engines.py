"""Edge cases for both the CPU engine and the Triton engine."""

import pytest
import torch
from engine_harness import (
    DROPOUT,
    HEAD,
    NORM,
    POOL,
    RELU,
    RELU6,
    CpuHarness,
    TritonHarness,
    assert_close,
    make_conv,
    make_dense,
)


@pytest.fixture(params=[CpuHarness, pytest.param(TritonHarness, marks=pytest.mark.triton)])
def harness_class(request):
    return request.param


@pytest.mark.parametrize("epilogue", [[NORM, RELU, POOL], [RELU, NORM, POOL], [RELU, POOL], [POOL]])
def test_max_pool_ties_select_lowest_index(harness_class, epilogue):
    """Integer activations tie exactly, and the weight gradient depends on the argmax."""

    def set_integer_weights(module):
        module.conv1.weight.copy_(torch.randint_like(module.conv1.weight, -1, 2))
        module.conv1.bias.fill_(0.5)

    harness = harness_class(
        [make_conv(16), *epilogue, HEAD], (1, 11, 10), init_weights=set_integer_weights
    )
    images, labels = harness.make_batch(4)
    harness.check_step((images > 0).float(), labels)


@pytest.mark.parametrize("epilogue", [[NORM, RELU6, POOL, DROPOUT], [RELU6, NORM], [POOL, RELU6]])
def test_relu6_saturates(harness_class, epilogue):
    def scale_weights(module):
        for weight in list(module.parameters())[:-2]:
            weight.mul_(8)

    harness = harness_class([make_conv(16), *epilogue, HEAD], (1, 9, 9), init_weights=scale_weights)
    harness.check_step(*harness.make_batch(4))


def test_zero_batch_norm_scale_ties_every_window(harness_class):
    layers = [make_conv(16), NORM, POOL, HEAD]
    harness = harness_class(
        layers, (1, 9, 9), init_weights=lambda module: module.bn1.weight[::2].zero_()
    )
    harness.check_step(*harness.make_batch(4))


def test_variance_is_accurate_with_large_mean(harness_class):
    """E[x²] - E[x]² in fp32 would lose the variance to cancellation."""
    harness = harness_class([NORM, POOL, HEAD], (16, 12, 12))
    images, labels = harness.make_batch(8)
    harness.check_step(images + 3000, labels, tolerance=1e-3)


@pytest.mark.parametrize(("optimizer", "fan_in_limit"), [("sgd", 0), ("adam", 0), ("adam", 24)])
def test_updates_match_torch_optim_with_partial_batch(harness_class, optimizer, fan_in_limit):
    layers = [make_conv(16), RELU, POOL, make_dense(48), RELU, DROPOUT, HEAD]
    changes = {"weight_decay": 0.01, "learning_rate": 0.01, "fan_in_limit": fan_in_limit}
    harness = harness_class(layers, (1, 10, 10), optimizer=optimizer, **changes)
    parameters = list(harness.reference.parameters())
    sgd = torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=0.01)
    scales = [1, 1, (24 / 256) ** 0.5, 1, (24 / 48) ** 0.5, 1] if fan_in_limit else [1] * 6
    groups = [
        {"params": parameter, "lr": 0.01 * scale}
        for parameter, scale in zip(parameters, scales, strict=True)
    ]
    adam = torch.optim.Adam(groups, weight_decay=0.01)
    for step, (batch_size, learning_rate) in enumerate(
        zip([8, 8, 3, 8], harness.recipe.compute_step_rates(1, 4), strict=True)
    ):
        batch = harness.make_batch(batch_size)
        harness.run_step(*batch, learning_rate)
        harness.run_reference(*batch)
        for group in adam.param_groups:
            group["eps"] = 1e-7 / (1 - 0.999 ** (step + 1)) ** 0.5  # Keras's epsilon
        (sgd if optimizer == "sgd" else adam).step()
    for actual, expected in zip(harness.engine.get_module().parameters(), parameters, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        [make_conv(16), NORM, RELU, make_conv(32), RELU, make_dense(32), RELU, DROPOUT, HEAD],
        [make_conv(16), RELU, NORM, POOL, DROPOUT, make_conv(16, padding="same", stride=2), HEAD],
    ],
)
def test_bf16_matches_reference_within_rounding_error(harness_class, layers):
    if harness_class is TritonHarness and not torch.cuda.is_available():
        pytest.skip("Triton's interpreter has no bf16")
    harness = harness_class(layers, (1, 12, 12), torch.bfloat16)
    harness.check_step(*harness.make_batch(32), tolerance=0.15)
