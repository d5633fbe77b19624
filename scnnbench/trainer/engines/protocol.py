"""The interface between the training loop and an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

STATE_LAYOUTS = ("tuned", "stock", "cuda-graph")  # the values of Engine.layout


class Engine(Protocol):
    """A module, its optimizer and an implementation of the training step.

    Attributes:
        name: The value of a training record's `engine` key.
        layout: The format of `get_state`. It is hashed into the checkpoint's file name.
    """

    name: str
    layout: str

    def begin_epoch(self, seed: int) -> None:
        """Reseed dropout, so that an epoch is the same whether or not the run was resumed."""

    def step(self, images: Tensor, labels: Tensor, learning_rate: float | Tensor) -> Tensor:
        """Train on one NCHW batch, and return its logits."""

    def run_steps(
        self, images: Tensor, labels: Tensor, batch_sizes: list[int], learning_rates: Tensor
    ) -> Tensor:
        """Train on consecutive batches, each at its learning rate, and return all their logits."""
        batches = zip(
            images.split(batch_sizes), labels.split(batch_sizes), learning_rates, strict=True
        )
        return torch.cat([self.step(*batch) for batch in batches])

    def infer(self, images: Tensor) -> Tensor:
        """Return the logits of `images` in eval mode."""

    def get_module(self) -> nn.Module:
        """Return the module that the engine was constructed with, holding the current weights."""

    def get_state(self) -> dict[str, Tensor]:
        """Return views of the weights, buffers and optimizer state. Write to them to restore."""


class MultiStepEngine(Engine):
    """The base of an engine that overrides `run_steps`, from which `step` is derived."""

    def step(self, images: Tensor, labels: Tensor, learning_rate: float | Tensor) -> Tensor:
        rates = torch.as_tensor(learning_rate, dtype=torch.float64, device=images.device).view(1)
        return self.run_steps(images, labels, [len(images)], rates)


@contextmanager
def preserve_engine_state(engine: Engine) -> Iterator[None]:
    """Undo the block's training steps on exit. Dropout is left seeded with 0."""
    snapshot = {name: value.clone() for name, value in engine.get_state().items()}
    engine.begin_epoch(0)
    yield
    for name, value in engine.get_state().items():
        value.copy_(snapshot[name])
    engine.begin_epoch(0)


def seed_torch(seed: int, device: str) -> None:
    """Seed the CPU and the current `device`. torch.manual_seed would reseed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)
