"""The training step for layer lists on the CPU."""

import numba
import torch
from torch import Tensor, nn

from scnnbench.models.layers.types import ResolvedLayer
from scnnbench.trainer.engines.cpu.epilogue import CpuDropoutRng
from scnnbench.trainer.engines.cpu.plan import plan_cpu_stages
from scnnbench.trainer.engines.cpu.sparsity import SparsityPolicy
from scnnbench.trainer.engines.cpu.weights import CpuWeights
from scnnbench.trainer.engines.fused.stage import run_forward
from scnnbench.trainer.engines.protocol import Engine, preserve_engine_state
from scnnbench.trainer.logits import compute_loss_gradient
from scnnbench.trainer.recipes import Recipe


class CpuEngine(Engine):
    """Trains `module`, which was built from `layers`, with fused numba kernels."""

    name = layout = "tuned"

    def __init__(
        self, module: nn.Module, layers: list[ResolvedLayer], recipe: Recipe, dtype: torch.dtype
    ) -> None:
        self._module, self._label_smoothing = module, recipe.label_smoothing
        self._weights = CpuWeights(module, recipe, dtype)
        self.dropout_rng, self.sparsity = CpuDropoutRng(), SparsityPolicy()
        self.stages, self._first_trainable_index = plan_cpu_stages(
            layers, self._weights, self.dropout_rng, self.sparsity
        )
        self._weights.sync_bf16_weights()
        # Numba shares torch's OpenMP pool, and resets the pool's size on initialization.
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(thread_count)

    def compile_kernels(self, images: Tensor) -> None:
        """Compile both the sparse and the dense path, so that no epoch's time includes that."""
        with preserve_engine_state(self):
            for use_sparse_kernels in (True, False):
                self.sparsity.override = use_sparse_kernels
                self.step(images, torch.zeros(len(images), dtype=torch.int64), 0.0)
        self.sparsity.override = None

    def begin_epoch(self, seed: int) -> None:
        self.dropout_rng.seed(seed)
        self._weights.sync_bf16_weights()

    def step(self, images: Tensor, labels: Tensor, learning_rate: float | Tensor) -> Tensor:
        logits = run_forward(self.stages, images, training=True).view(len(images), -1)
        gradient = compute_loss_gradient(logits, labels, self._label_smoothing)[:, None, None]
        self._weights.learning_rate = float(learning_rate)
        for stage in reversed(self.stages[self._first_trainable_index :]):
            gradient = stage.backward(gradient)
        self._weights.finish_step()
        return logits

    def infer(self, images: Tensor) -> Tensor:
        return run_forward(self.stages, images, training=False).view(len(images), -1)

    def get_module(self) -> nn.Module:
        self._weights.write_to_module()
        return self._module

    def get_state(self) -> dict[str, Tensor]:
        return {"flat": self._weights.state, **dict(self._module.named_buffers())}
