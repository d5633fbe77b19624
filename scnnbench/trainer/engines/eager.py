"""The `stock` engine: any nn.Module in eager mode, channels-last, with a fused optimizer."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from scnnbench.models.user_errors import wrap_user_errors
from scnnbench.trainer.checkpoint import get_module_tensors
from scnnbench.trainer.engines.protocol import Engine, seed_torch
from scnnbench.trainer.logits import compute_loss_gradient, extract_logits
from scnnbench.trainer.recipes import ADAM_BETA2, ADAM_EPSILON, Recipe

# At this step count torch's bias correction is 1. The learning rate includes it, as in Keras.
INITIAL_ADAM_STEP = 1e6


class EagerEngine(Engine):
    """Trains `module` with autograd, under autocast if `dtype` is bf16.

    `example` is a batch of inputs, on the training device. `head` names the parameters to which
    the recipe's `head_rate_factor` applies.
    """

    name = layout = "stock"

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        recipe: Recipe,
        dtype: torch.dtype,
        head: Collection[str] = (),
    ) -> None:
        self._module, self._label_smoothing, self._dtype = module, recipe.label_smoothing, dtype
        self._device = example.device
        self._memory_format = _convert_memory_format(module, example[:2])
        self._optimizer = _create_optimizer(module, recipe, self._device, head)

    def begin_epoch(self, seed: int) -> None:
        seed_torch(seed, self._device.type)
        self._module.train()

    def step(self, images: Tensor, labels: Tensor, learning_rate: float | Tensor) -> Tensor:
        for group in self._optimizer.param_groups:
            group["lr"].fill_(learning_rate * group["rate_scale"])
        self._optimizer.zero_grad()
        with wrap_user_errors():
            logits = self._forward(images)
            logits.backward(compute_loss_gradient(logits.detach(), labels, self._label_smoothing))
        self._optimizer.step()
        return logits.detach().clone()  # the module may reuse its output buffer

    @torch.no_grad()
    def infer(self, images: Tensor) -> Tensor:
        self._module.eval()
        return self._forward(images)

    def _forward(self, images: Tensor) -> Tensor:
        use_autocast = self._dtype == torch.bfloat16
        with torch.autocast(self._device.type, torch.bfloat16, use_autocast, cache_enabled=False):
            return extract_logits(self._module(images.to(memory_format=self._memory_format)))

    def get_module(self) -> nn.Module:
        return self._module

    def get_state(self) -> dict[str, Tensor]:
        tensors = get_module_tensors(self._module)
        state = {f"module.{name}": value for name, value in tensors.items()}
        for index, parameter_state in enumerate(self._optimizer.state.values()):
            state |= {f"optimizer.{index}.{name}": value for name, value in parameter_state.items()}
        return state


@torch.no_grad()
def _convert_memory_format(module: nn.Module, example: Tensor) -> torch.memory_format:
    """Convert `module` to channels-last if it runs in that format. Return the format in use."""
    try:
        module.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        module(example.to(memory_format=torch.channels_last))
    except RuntimeError:  # the common `x.view(len(x), -1)` fails on a channels-last tensor
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last


def _create_optimizer(
    module: nn.Module, recipe: Recipe, device: torch.device, head: Collection[str]
) -> torch.optim.Optimizer:
    """Allocate the optimizer's state eagerly: checkpoint restore and graph capture both need it."""
    trainable = []
    parameters_by_scale = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            factor = recipe.head_rate_factor if name in head else 1
            parameters_by_scale[factor * recipe.get_rate_scale(parameter.shape)].append(parameter)
            trainable.append(parameter)
    groups = [
        # "lr" is a tensor because a CUDA graph would capture a float by value.
        {"params": parameters, "lr": torch.zeros((), device=device), "rate_scale": rate_scale}
        for rate_scale, parameters in parameters_by_scale.items()
    ]
    options: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": True}
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=recipe.momentum, **options)
        for parameter in trainable:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    options |= {"betas": (recipe.momentum, ADAM_BETA2), "capturable": device.type == "cuda"}
    if recipe.optimizer == "adamw":
        optimizer, initial_step = torch.optim.AdamW(groups, **options), 0.0
    else:
        optimizer = torch.optim.Adam(groups, eps=ADAM_EPSILON, **options)
        initial_step = INITIAL_ADAM_STEP
    for parameter in trainable:
        optimizer.state[parameter] = {
            "step": torch.tensor(initial_step, dtype=torch.float32, device=device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer
