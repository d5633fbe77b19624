"""Compares an engine's logits, gradients, statistics and updates with float64 autograd."""

import copy

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from scnnbench.errors import InputError
from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.layers.to_torch import build_module
from scnnbench.system.torch_settings import apply_training_settings
from scnnbench.trainer.engines.cpu.engine import CpuEngine
from scnnbench.trainer.engines.fused.patterns import EpilogueSpec
from scnnbench.trainer.recipes import Recipe

CLASS_COUNT = 5
RELU, NORM, POOL = {"type": "relu"}, {"type": "batch_norm"}, {"type": "max_pool"}
RELU6, GLOBAL_AVG_POOL = {"type": "relu6"}, {"type": "global_avg_pool"}
DROPOUT, HEAD = {"type": "dropout", "rate": 0.4}, {"type": "dense", "units": "classes"}


def make_conv(filters, **options):
    return {"type": "conv", "filters": filters, **options}


def make_dense(units, **options):
    return {"type": "dense", "units": units, **options}


class EngineHarness:
    """An engine, and a float64 copy of its module that uses the same dropout masks."""

    device = "cpu"

    def __init__(self, layers, image_shape, dtype=torch.float32, init_weights=None, **changes):
        if isinstance(layers, list):
            layers = parse_layer_list({"layers": layers}, "test")
        torch.manual_seed(0)
        module = build_module(layers, image_shape, CLASS_COUNT)
        with torch.no_grad():
            for layer in module:
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                    layer.weight.normal_()  # half of the scales are negative
                    layer.bias.normal_(std=0.3)
            if init_weights:
                init_weights(module)
        self.image_shape, self.reference = image_shape, copy.deepcopy(module).double()
        self.recipe = Recipe(**{"weight_decay": 0.0, "label_smoothing": 0.1} | changes)
        resolved = layers.infer_shapes(image_shape, CLASS_COUNT)
        self.engine = self.create_engine(module.to(self.device), resolved, self.recipe, dtype)
        self.engine.begin_epoch(0)

    def list_stage_names(self):
        return [type(stage).__name__ for stage in self.engine.stages]

    def make_batch(self, batch_size):
        return torch.randn(batch_size, *self.image_shape), torch.randint(CLASS_COUNT, (batch_size,))

    def run_step(self, images, labels, learning_rate):
        return self.engine.step(images, labels, learning_rate)

    def run_inference(self, images):
        return self.engine.infer(images)

    def run_reference(self, images, labels):
        """Compute the reference's gradients, and return its logits."""
        self.reference.train().zero_grad()
        x = images.double()
        for layer in self.reference:
            if isinstance(layer, nn.Dropout):
                keep_mask = self.pop_keep_mask(x.movedim(1, -1).shape, layer.p).movedim(-1, 1)
                x = x * keep_mask / (1 - layer.p)
            else:
                x = layer(x)
        cross_entropy(x, labels, label_smoothing=self.recipe.label_smoothing).backward()
        return x.detach()

    def check_step(self, images, labels, tolerance=2e-4):
        """With learning rate 1 and a zero momentum buffer, the update equals the gradient."""
        logits = self.run_step(images, labels, 1.0)
        assert_close(logits, self.run_reference(images, labels), tolerance)
        state_dict = self.engine.get_module().state_dict()
        trained = {name: value.cpu() for name, value in state_dict.items()}
        max_grad_norm = max(parameter.grad.norm() for parameter in self.reference.parameters())
        for name, parameter in self.reference.named_parameters():
            # A bias before batch norm has zero gradient, so its error is relative to the others'.
            min_norm = (0.05 if parameter.grad.norm() < 1e-9 else 1e-2) * max_grad_norm
            assert_close(parameter - trained[name], parameter.grad, tolerance, min_norm, name)
        for name, statistic in self.reference.named_buffers():
            assert_close(trained[name], statistic.double(), tolerance, name=name)
        self.reference.load_state_dict(trained)
        assert_close(self.run_inference(images), self.reference.eval()(images.double()), tolerance)


class CpuHarness(EngineHarness):
    create_engine = CpuEngine

    def __init__(self, *args, use_sparse=None, **options):
        super().__init__(*args, **options)
        self.engine.sparsity.override = use_sparse
        self.noise_queue, generate_noise = [], self.engine.dropout_rng.generate_noise

        def record_noise(count):
            self.noise_queue.append(generate_noise(count))
            return self.noise_queue[-1]

        self.engine.dropout_rng.generate_noise = record_noise

    def pop_keep_mask(self, shape, rate):
        noise = torch.from_numpy(self.noise_queue.pop(0)[: shape.numel()])
        return noise.view(shape) / 2**16 + 0.5 >= rate


class TritonHarness(EngineHarness):
    """Runs on a GPU if one is available, else in Triton's interpreter."""

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def create_engine(self, *args):
        from scnnbench.trainer.engines.triton.engine import TritonEngine

        return TritonEngine(*args)

    def run_step(self, images, labels, learning_rate):
        epilogues = (stage for stage in self.engine.stages if hasattr(stage, "seed_offset"))
        self.seed_offsets = [stage.seed_offset for stage in epilogues if stage._spec.dropout_rate]
        with apply_training_settings(self.device, 1):
            return super().run_step(images.to(self.device), labels.to(self.device), learning_rate)

    def run_inference(self, images):
        with apply_training_settings(self.device, 1):
            return super().run_inference(images.to(self.device))

    def pop_keep_mask(self, shape, rate):
        """Recompute the next dropout stage's mask, by applying its seed to a tensor of ones."""
        from scnnbench.trainer.engines.triton.epilogue import TritonEpilogue

        engine, ones = self.engine, torch.ones(1, 1, shape.numel(), 1, device=self.device)
        spec, seed_offset = EpilogueSpec(dropout_rate=rate), self.seed_offsets.pop(0)
        dropout = TritonEpilogue(spec, (1,), engine._weights, engine.dropout_rng, seed_offset)
        return dropout.forward(ones, training=True).view(shape).cpu() > 0


def assert_close(actual, expected, tolerance, min_norm=1e-6, name="logits"):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).norm() <= tolerance * max(expected.norm(), min_norm), name


conv_layers = st.builds(
    make_conv,
    st.sampled_from([16, 20, 32]),
    kernel=st.just(3) | st.lists(st.integers(1, 4), min_size=2, max_size=2),
    stride=st.sampled_from([1, 1, 2]),
    dilation=st.sampled_from([1, 1, 2]),
    padding=st.sampled_from(["same", "valid", 2, [0, 1]]),
    groups=st.sampled_from([1, 1, 4]),
    bias=st.booleans(),
)
non_conv_layers = st.sampled_from(
    [
        *(RELU, NORM, POOL, DROPOUT, RELU6, {"type": "gelu"}, {"type": "avg_pool"}),
        {"type": "max_pool", "size": 3, "stride": 2, "padding": 1},
    ]
)
classifier_heads = st.sampled_from(
    [
        [HEAD],
        [GLOBAL_AVG_POOL, HEAD],
        [make_conv(24, kernel=1), RELU, GLOBAL_AVG_POOL, DROPOUT, HEAD],
        [make_conv("classes", kernel=1, bias=False), GLOBAL_AVG_POOL],
        [{"type": "flatten"}, NORM, make_dense(17, bias=False), NORM, RELU, HEAD],
        [make_dense(32), RELU, DROPOUT, HEAD],
    ]
)
# (layers, image shape)
model_cases = st.tuples(
    st.builds(
        lambda stem, body, head: [stem | {"groups": 1}, *body, *head],
        *(conv_layers, st.lists(conv_layers | non_conv_layers, max_size=6), classifier_heads),
    ),
    st.tuples(st.integers(1, 3), *[st.integers(8, 17)] * 2),
)


def check_model_case(harness_class, layers, image_shape, **options):
    try:
        harness = harness_class(layers, image_shape, **options)
    except InputError as error:
        assume("input is too small" not in str(error))
        raise
    harness.check_step(*harness.make_batch(6), tolerance=1e-3)
