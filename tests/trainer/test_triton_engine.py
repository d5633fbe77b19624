"""Behavior specific to the Triton engine. Without a GPU, kernels run in Triton's interpreter."""

import copy

import pytest
import torch
from engine_harness import (
    DROPOUT,
    HEAD,
    NORM,
    POOL,
    RELU,
    TritonHarness,
    assert_close,
    check_model_case,
    make_conv,
    make_dense,
    model_cases,
)
from hypothesis import given, settings

from scnnbench.models.layers.parser import BUILTIN_MODELS, read_builtin
from scnnbench.system.torch_settings import apply_training_settings
from scnnbench.trainer.checkpoint import CheckpointMetadata, restore_checkpoint, write_checkpoint
from scnnbench.trainer.engines.cuda_graph import CudaGraphEngine
from scnnbench.trainer.engines.eager import EagerEngine

pytestmark = pytest.mark.triton


@pytest.mark.cuda
@pytest.mark.parametrize("name", BUILTIN_MODELS)
@pytest.mark.parametrize(
    ("image_shape", "dtype", "tolerance"),
    [((3, 23, 26), torch.float32, 0.02), ((1, 28, 28), torch.bfloat16, 0.2)],
)
def test_builtin_models_match_reference_at_batch_size_128(name, image_shape, dtype, tolerance):
    """The tolerance is high because rounding flips the sign of a few ReLU inputs."""
    harness = TritonHarness(read_builtin(name), image_shape, dtype)
    harness.check_step(*harness.make_batch(128), tolerance)


@pytest.mark.parametrize("name", ["scnnb", "icnn", "lenet5"])
def test_builtin_models_match_reference(name):
    harness = TritonHarness(read_builtin(name), (1, 22, 22))
    harness.check_step(*harness.make_batch(3))


def test_planner_selects_stages():
    assert TritonHarness(read_builtin("scnnb"), (1, 28, 28)).list_stage_names() == [
        *("TritonDirectConv", "TritonEpilogue", "SideStreamConv", "TritonEpilogue"),
        *("SideStreamDense", "TritonEpilogue", "TritonHead"),
    ]


def test_accumulators_are_zeroed_between_steps():
    """The channels span several programs, and the last batch is smaller."""
    layers = [make_conv(72), RELU, NORM, POOL, make_conv(8), NORM, RELU, DROPOUT, HEAD]
    harness = TritonHarness(layers, (2, 11, 9), momentum=0.0)
    for batch_size in (5, 5, 2):
        harness.check_step(*harness.make_batch(batch_size), tolerance=1e-3)


def test_dropout_masks_match_rate_and_are_independent():
    harness = TritonHarness([DROPOUT, make_conv(4), DROPOUT, HEAD], (1, 5, 5))
    masks = []
    for _ in range(2):
        harness.run_step(*harness.make_batch(2), 0.1)
        masks += [harness.pop_keep_mask(torch.Size([20_000]), 0.4) for _ in range(2)]
    masks = torch.stack(masks).double()
    assert masks.mean(1).tolist() == pytest.approx([0.6] * 4, abs=0.012)
    assert (masks.corrcoef() - torch.eye(4)).abs().max() < 0.03


@pytest.mark.cuda
def test_graph_replay_uses_a_new_dropout_mask_per_step():
    harness = TritonHarness([make_conv(16), DROPOUT, HEAD], (1, 8, 8))
    images, labels = (tensor.cuda() for tensor in harness.make_batch(4))
    engine = CudaGraphEngine("triton", harness.engine, images)
    zero_rates = torch.zeros(40, dtype=torch.float64, device="cuda")

    def run_epoch(seed):
        engine.begin_epoch(seed)
        return engine.run_steps(images.repeat(40, 1, 1, 1), labels.repeat(40), [4] * 40, zero_rates)

    logits, reseeded_logits, repeated_logits = run_epoch(1), run_epoch(2), run_epoch(1)
    assert len(torch.cat([logits, reseeded_logits]).view(80, -1).unique(dim=0)) == 80
    assert torch.equal(logits, repeated_logits)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("to_eager", [True, False])
def test_checkpoint_is_compatible_with_eager_engine(tmp_path, optimizer, to_eager):
    """No bias precedes batch norm: its gradient is only rounding error, which Adam amplifies."""
    layers = [make_conv(8, bias=False), NORM, RELU, POOL, make_conv(8), make_dense(9), HEAD]
    harness = TritonHarness(layers, (2, 10, 12), optimizer=optimizer)
    images, labels = (tensor.to(harness.device) for tensor in harness.make_batch(4))
    module = copy.deepcopy(harness.engine.get_module())
    eager_engine = EagerEngine(module, images, harness.recipe, torch.float32)
    source, target = (harness.engine, eager_engine) if to_eager else (eager_engine, harness.engine)
    with apply_training_settings(harness.device, 1):
        eager_engine.begin_epoch(0)
        source.step(images, labels, 1e-3)
        write_checkpoint(tmp_path / "checkpoint", source.get_state(), CheckpointMetadata(key="run"))
        restore_checkpoint(tmp_path / "checkpoint", target.get_state(), "run")
        for engine in (source, target):
            engine.step(images.flip(3), labels, 1e-3)
    actual = target.get_module().state_dict()
    for name, expected in source.get_module().state_dict().items():
        assert_close(actual[name], expected.cpu().double(), 1e-4, name=name)


@pytest.mark.filterwarnings("ignore:invalid value")  # from the interpreter
def test_nan_propagates_to_logits():
    harness = TritonHarness([make_conv(16), RELU, POOL, HEAD], (1, 8, 8))
    images, labels = harness.make_batch(2)
    images[0, 0, 3, 3] = torch.nan
    assert harness.run_step(images, labels, 0.1).isnan().any(1).tolist() == [True, False]


# On a GPU, compiling the kernels takes seconds per example.
@settings(max_examples=4 if torch.cuda.is_available() else 8)
@given(model_cases)
def test_random_layer_lists_match_reference(case):
    check_model_case(TritonHarness, *case)
