"""The flat weights and their optimizer update on the CPU."""

import torch
from torch import nn

from scnnbench.trainer.engines.cpu.arrays import as_array
from scnnbench.trainer.engines.cpu.kernels.update import Hyperparameters, update_weights
from scnnbench.trainer.engines.fused.weights import FlatWeights
from scnnbench.trainer.recipes import Recipe


class CpuWeights(FlatWeights):
    """Set `learning_rate` before each backward pass, and call `finish_step` after it."""

    def __init__(self, module: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        super().__init__(module, recipe, dtype)
        self.state_arrays = as_array(self.state), as_array(self._bf16_weights)
        self.learning_rate = 0.0

    def get_hyperparameters(self, rate_scale: float) -> Hyperparameters:
        """Return the current step's hyperparameters for a parameter with `rate_scale`."""
        return self.learning_rate * rate_scale, self.recipe.momentum, self.recipe.weight_decay

    def finish_step(self) -> None:
        """Update the parameters that were not updated during the backward pass."""
        gradients = as_array(self._gradients)
        for start, end, rate_scale in self._segments:
            hyperparameters = self.get_hyperparameters(rate_scale)
            update_weights(*self.state_arrays, gradients, start, end, hyperparameters)
