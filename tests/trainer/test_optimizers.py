"""AdamW, the cosine schedule and the head's learning rate."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from scnnbench.errors import InputError
from scnnbench.trainer.engines.eager import EagerEngine
from scnnbench.trainer.recipes import Recipe


def test_adamw_equals_torch():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3))
    reference = copy.deepcopy(module)
    # With gradients this small, the placement of epsilon changes the update.
    images, labels = torch.randn(6, 1, 4, 4) * 1e-5, torch.arange(6) % 3
    recipe = Recipe(optimizer="adamw", learning_rate=0.01, weight_decay=0.5, head_rate_factor=3)
    engine = EagerEngine(module, images, recipe, torch.float32, ["3.weight", "3.bias"])
    groups = [
        {"params": reference[1].parameters(), "lr": 0.01},
        {"params": reference[3].parameters(), "lr": 0.03},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.5)
    engine.begin_epoch(0)
    for learning_rate in recipe.compute_step_rates(1, 5):
        engine.step(images, labels, learning_rate)
        optimizer.zero_grad()
        cross_entropy(reference(images), labels).backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=2e-5, rtol=0)


def test_cosine_schedule_warms_up_then_decays():
    recipe = Recipe(epochs=10, schedule="cosine", warmup=0.2, learning_rate=1, optimizer="adamw")
    rates = np.concatenate([recipe.compute_step_rates(epoch, 100) for epoch in range(1, 11)])
    expected = [0, 0.5, 1, 0.854, 0.5, 0]
    assert rates[[0, 99, 200, 399, 599, 999]] == pytest.approx(expected, abs=0.005)
    assert rates.min() > 0


@pytest.mark.parametrize(
    "changes", [{"optimizer": "adamw"}, {"freeze": "conv1"}, {"head_rate_factor": 2}]
)
def test_update_without_fused_kernels_uses_the_stock_engine(train_model, model_path, changes):
    assert train_model(model_path, recipe="default", **changes).engine == "stock"
    with pytest.raises(InputError, match="triton engine needs the optimizer sgd or adam"):
        train_model(model_path, recipe="default", engine="triton", **changes)
