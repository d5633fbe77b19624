from collections import OrderedDict

import pytest
import torch
from sample_models import build_conv_model
from torch import nn

from scnnbench.errors import InputError
from scnnbench.trainer.freezing import freeze_layers
from scnnbench.trainer.recipes import Recipe


def list_changed_tensors(module, trained_module):
    state = trained_module.state_dict()
    return {name for name, value in module.state_dict().items() if not value.equal(state[name])}


@pytest.mark.parametrize("affine", [True, False])
def test_frozen_backbone_keeps_weights_and_statistics(train_model, affine):
    module = build_conv_model()
    module.features[1] = nn.BatchNorm2d(4, affine=affine)
    run = train_model(module, freeze="backbone", recipe="fine-tune", epochs=2)
    assert list_changed_tensors(module, run.module()) == {"head.weight", "head.bias"}
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert run.changed["freeze"] == "backbone"


def test_batch_norm_outside_the_pattern_is_trained(train_model):
    module = build_conv_model()
    changed = list_changed_tensors(module, train_model(module, freeze="features.0").module())
    assert changed == module.state_dict().keys() - {"features.0.weight", "features.0.bias"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layer1", {"layer1.weight", "layer1.bias"}),
        ("layer1?", {"layer10.weight", "layer10.bias"}),
        ("backbone", {"backbone.weight", "backbone.bias"}),
        (["layer*.bias", "backbone.weight"], {"layer1.bias", "layer10.bias", "backbone.weight"}),
    ],
)
def test_patterns_match_whole_names(patterns, expected):
    names = ("backbone", "layer1", "layer10")
    module = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in names))
    freeze_layers(module, Recipe(freeze=patterns).freeze, ["layer10.weight", "layer10.bias"])
    parameters = module.named_parameters()
    assert {name for name, value in parameters if not value.requires_grad} == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("features,haed", "'haed' matches no parameter.*features, head"), ("*", "no trainable")],
)
def test_invalid_pattern_is_rejected(train_model, patterns, message):
    with pytest.raises(InputError, match=message):
        train_model(build_conv_model(), freeze=patterns)


def test_frozen_backbone_saves_no_activations_for_backward():
    module, shapes = build_conv_model(), []
    freeze_layers(module, "backbone", ["head.weight", "head.bias"])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        module.train()(torch.zeros(2, 1, 16, 16))
    assert shapes and all(len(shape) == 2 for shape in shapes)
