"""The training step for layer lists in Triton."""

import torch
from torch import Tensor, nn

from scnnbench.models.layers.types import ResolvedLayer
from scnnbench.trainer.engines.eager import INITIAL_ADAM_STEP
from scnnbench.trainer.engines.fused.stage import run_forward
from scnnbench.trainer.engines.protocol import MultiStepEngine, seed_torch
from scnnbench.trainer.engines.triton.epilogue import TritonDropoutRng
from scnnbench.trainer.engines.triton.plan import plan_triton_stages
from scnnbench.trainer.engines.triton.stages import TritonHead
from scnnbench.trainer.engines.triton.weights import TritonWeights
from scnnbench.trainer.logits import compute_loss_gradient
from scnnbench.trainer.recipes import Recipe


class TritonEngine(MultiStepEngine):
    """Trains `module`, which was built from `layers`, with fused Triton kernels."""

    name, layout = "triton", "stock"

    def __init__(
        self, module: nn.Module, layers: list[ResolvedLayer], recipe: Recipe, dtype: torch.dtype
    ) -> None:
        self._module, self._recipe = module, recipe
        self._weights, self.dropout_rng = TritonWeights(module, recipe, dtype), TritonDropoutRng()
        self.stages, self._first_trainable_index = plan_triton_stages(
            layers, self._weights, self.dropout_rng
        )
        self._weights.sync_bf16_weights()

    def begin_epoch(self, seed: int) -> None:
        seed_torch(seed, self._weights.state.device.type)
        self._weights.sync_bf16_weights()

    def run_steps(
        self, images: Tensor, labels: Tensor, batch_sizes: list[int], learning_rates: Tensor
    ) -> Tensor:
        # One kernel launch generates the seeds of all steps.
        seeds = torch.randint(2**62, (len(batch_sizes),), device=images.device)
        batches = zip(
            images.split(batch_sizes), labels.split(batch_sizes), learning_rates, seeds, strict=True
        )
        return torch.cat([self._run_step(*batch) for batch in batches])

    def _run_step(
        self, images: Tensor, labels: Tensor, learning_rate: Tensor, seed: Tensor
    ) -> Tensor:
        self._weights.learning_rate, self.dropout_rng.seed = learning_rate, seed
        *backbone, last_stage = self.stages
        if isinstance(last_stage, TritonHead):
            logits, gradient = last_stage.forward_backward(
                run_forward(backbone, images, training=True), labels
            )
        else:
            backbone = self.stages
            logits = run_forward(backbone, images, training=True).view(len(images), -1)
            gradient = compute_loss_gradient(logits, labels, self._recipe.label_smoothing)
            gradient = gradient[:, None, None]
        for stage in reversed(backbone[self._first_trainable_index :]):
            gradient = stage.backward(gradient)
        self._weights.finish_step()
        return logits

    def infer(self, images: Tensor) -> Tensor:
        return run_forward(self.stages, images, training=False).view(len(images), -1)

    def get_module(self) -> nn.Module:
        self._weights.write_to_module()
        return self._module

    def get_state(self) -> dict[str, Tensor]:
        """Use EagerEngine's names, so that a checkpoint survives a change in what `auto` means."""
        weights, is_adam = self._weights, self._recipe.optimizer == "adam"
        state = {f"module.{name}": value for name, value in self._module.named_buffers()}
        for index, (name, _) in enumerate(self._module.named_parameters()):
            state[f"module.{name}"] = weights.get_state_view(name)
            for row, key in enumerate(
                ("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",)
            ):
                state[f"optimizer.{index}.{key}"] = weights.get_state_view(name, 1 + row)
            if is_adam:
                state[f"optimizer.{index}.step"] = torch.tensor(INITIAL_ADAM_STEP)
        return state
