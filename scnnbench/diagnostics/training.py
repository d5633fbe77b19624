"""Worker-side checks of the torch build, and of a training engine against float64 autograd."""

import copy

import torch
from torch import Tensor, nn

from scnnbench.diagnostics.model import BATCH_SIZE, make_layer_model
from scnnbench.diagnostics.result import Verdict
from scnnbench.errors import InputError
from scnnbench.system.machine import get_machine_info
from scnnbench.system.torch_settings import apply_training_settings
from scnnbench.trainer.engines.selection import create_engine, select_precision
from scnnbench.trainer.recipes import Recipe

# The second step depends on the first one's update and momentum.
STEP_COUNT = 2
# Relative errors. bf16 rounding moves some activations across a ReLU, which changes gradients.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.3}
RECIPE = Recipe(batch_size=BATCH_SIZE, learning_rate=0.01, weight_decay=0.01, label_smoothing=0.1)


def check_torch_build(device: str) -> Verdict:
    if torch.version.cuda is not None:
        return "passed", f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    detail = f"torch {torch.__version__} is a CPU build."
    if device == "cuda" or get_machine_info().gpus:
        detail += " To use the GPU, install a CUDA build: https://pytorch.org/get-started/locally/"
    return "failed" if device == "cuda" else "passed", detail


def check_engine(requested_engine: str, device: str, precision: str, thread_count: int) -> Verdict:
    model, generator = make_layer_model(), torch.Generator().manual_seed(0)
    image_count = STEP_COUNT * BATCH_SIZE
    images = torch.randn(image_count, *model.inputs[0].shape[1:], generator=generator)
    labels = torch.arange(image_count) % (model.classes or 1)
    learning_rates = torch.full(
        [STEP_COUNT], RECIPE.learning_rate, dtype=torch.float64, device=device
    )
    with apply_training_settings(device, thread_count):
        inputs = images.to(device)
        try:
            select_precision(precision, device)
            engine = create_engine(
                model, inputs[:BATCH_SIZE], RECIPE, precision, 0, requested_engine
            )
        except InputError as error:  # the model is valid, so the device lacks a prerequisite
            if error.__cause__ is not None:  # unless it wraps an error from the forward pass
                raise
            return "skipped", str(error)
        reference = copy.deepcopy(engine.get_module()).to("cpu", torch.float64)
        initial = copy.deepcopy(reference)
        engine.begin_epoch(0)
        logits = engine.run_steps(
            inputs, labels.to(device), [BATCH_SIZE] * STEP_COUNT, learning_rates
        )
        expected_logits = _train_reference(reference, images.double(), labels)
        errors = {
            "training logits": _compute_error(logits, expected_logits),
            "inference logits": _compute_error(
                engine.infer(inputs), reference.eval()(images.double())
            ),
        }
        errors |= _compare_updates(initial, engine.get_module(), reference)
    name, tolerance = max(errors, key=errors.__getitem__), TOLERANCES[precision]
    detail = f"{engine.name}: error {errors[name]:.1e} in {name}, tolerance {tolerance:g}."
    return "passed" if errors[name] <= tolerance else "failed", detail


def _train_reference(module: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Take the steps with autograd and torch.optim, and return their logits."""
    optimizer = torch.optim.SGD(
        module.parameters(), RECIPE.learning_rate, RECIPE.momentum, weight_decay=RECIPE.weight_decay
    )
    criterion, logits = nn.CrossEntropyLoss(label_smoothing=RECIPE.label_smoothing), []
    for batch, targets in zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
        optimizer.zero_grad()
        logits.append(module.train()(batch))
        criterion(logits[-1], targets).backward()
        optimizer.step()
    return torch.cat(logits)


def _compare_updates(
    initial: nn.Module, actual: nn.Module, expected: nn.Module
) -> dict[str, float]:
    """Return the error of the change in each layer's parameters, and in each buffer."""
    errors = {}
    for name, layer in initial.named_children():
        if list(layer.parameters()):
            # Not by tensor: a bias before batch norm has no gradient, so no relative error.
            start, trained, reference = (
                torch.cat(list(map(torch.flatten, module.get_submodule(name).parameters()))).cpu()
                for module in (initial, actual, expected)
            )
            errors[f"the update of {name}"] = _compute_error(trained - start, reference - start)
    for name, start in initial.named_buffers():
        trained, reference = actual.get_buffer(name).cpu(), expected.get_buffer(name)
        errors[name] = _compute_error(trained - start, reference - start)
    return errors


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error, with infinity for NaN."""
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
