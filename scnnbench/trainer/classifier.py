"""Construction and validation of the module that a run trains."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scnnbench.analyzer.job import compute_record_counts
from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.types import BatchNorm, format_shape
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.pytorch.python_models import copy_module
from scnnbench.models.pytorch.weights import load_weights, read_weights
from scnnbench.models.spec import ModelSpec
from scnnbench.trainer.class_matching import match_classes
from scnnbench.trainer.head import find_head, replace_head
from scnnbench.trainer.logits import compute_logits
from scnnbench.trainer.pretrained import get_pretrained_classes


def build_classifier(
    model: ModelSpec, example: Tensor, class_names: Sequence[str] | None
) -> nn.Module:
    """Build a module with its starting weights. A live module is copied.

    Args:
        model: The model, at the dataset's image shape and class count.
        example: A few scaled images, on the training device.
        class_names: The dataset's classes, if the model's head is to be adapted to them.

    Returns:
        The module, in fp32 on the device of `example`.

    Raises:
        InputError: It does not return one logit per class, or has no trainable parameters.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> images = torch.randn(2, 1, 28, 28)
        >>> build_classifier(resolve_model("lenet5"), images, None)(images).shape
        torch.Size([2, 10])
    """
    module = (
        _load_fp32_module(model, example.device)
        if class_names is None
        else _load_adapted_module(model, example, class_names)
    )
    _check_classifier(module, model, example)
    return module


def count_outputs(model: ModelSpec, image_shape: Sequence[int], device: str) -> int | None:
    """Return the number of logits with the starting weights, or None if the model fails."""
    model = replace(model, inputs=(InputSpec((1, *image_shape)),))
    example = torch.zeros(2, *image_shape, device=device)
    try:
        with torch.random.fork_rng(devices=[]):
            logits = compute_logits(_load_pretrained_module(model, example)[0], example)
    except InputError:
        return None
    return logits.shape[1] if logits.ndim == 2 else None


def count_classifier(
    model: ModelSpec, class_names: Sequence[str] | None, device: str
) -> dict[str, Any]:
    """Return the record's counts for the module that `build_classifier` returns."""
    if class_names is None or model.is_layer_list:
        return compute_record_counts(model)
    example = torch.zeros(2, *model.inputs[0].shape[1:], device=device)
    module = _load_adapted_module(model, example, class_names).cpu()
    return compute_record_counts(ModelSpec(model.name, "live", model.inputs, live=module))


def _load_fp32_module(model: ModelSpec, device: torch.device) -> nn.Module:
    module = load_module(model)
    return (copy_module(module) if module is model.live else module).to(device, torch.float32)


def _read_row_count(weights_path: Path, head: Sequence[str]) -> int | None:
    """Return the head's class count in a weights file, whose keys may have a prefix."""
    weights = read_weights(weights_path)
    keys = [key for key in weights for name in head[:1] if f".{key}".endswith(f".{name}")]
    tensor = weights[min(keys, key=len)] if keys else None
    return len(tensor) if tensor is not None and tensor.ndim else None


def _load_pretrained_module(model: ModelSpec, example: Tensor) -> tuple[nn.Module, list[str]]:
    """Return the module, with a head of its weights' class count, and the head's tensor names."""
    module = _load_fp32_module(replace(model, weights=None, run_id=None), example.device)
    head = find_head(module, example)
    if model.weights is not None:
        load_weights(module, model.weights, _read_row_count(model.weights, head))
    return module, head


def _load_adapted_module(
    model: ModelSpec, example: Tensor, class_names: Sequence[str]
) -> nn.Module:
    """Return the module with its starting weights and one output for each of `class_names`."""
    if model.is_layer_list:  # a head of a fixed size is part of the list's identity
        _check_classifier(
            _load_fp32_module(replace(model, weights=None), example.device), model, example
        )
    module, head = _load_pretrained_module(model, example)
    output_shape = compute_logits(module, example).shape[1:]
    old_names = get_pretrained_classes(model)
    if old_names is not None and (len(old_names),) != output_shape:
        old_names = None  # an argument of the model has already replaced the head
    has_same_classes = old_names in (None, class_names) and output_shape == (len(class_names),)
    if len(output_shape) == 1 and not has_same_classes:
        kept_rows = match_classes(old_names or (), class_names)
        replace_head(module, head, len(class_names), kept_rows, example)
    return module


def check_batch_size(model: ModelSpec, batch_size: int) -> None:
    """Raise InputError if a batch norm of a layer list would get one value per channel."""
    if batch_size != 1 or not model.is_layer_list:
        return
    for resolved in model.infer_shapes():
        if isinstance(resolved.layer, BatchNorm) and prod(resolved.input_shape[1:]) == 1:
            raise InputError(
                f"Layer {resolved.name} needs a batch size of at least 2: it gets one value per "
                "channel from each image."
            )


def _check_classifier(module: nn.Module, model: ModelSpec, example: Tensor) -> None:
    """Validate the output of a forward pass, which also materializes lazy layers."""
    logits = compute_logits(module, example)
    if logits.shape != (len(example), model.classes):
        if model.is_layer_list:
            hint = 'End it with { type = "dense", units = "classes" }.'
        else:
            hint = (
                f"Pass it the class count, as in --arg num_classes={model.classes}. If it loads "
                "pretrained weights itself, pass --recipe fine-tune, which replaces its head."
            )
        raise InputError(
            f"{model.name} returns {format_shape(logits.shape[1:])} values per image, but the "
            f"dataset has {model.classes} classes. {hint}"
        )
    if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5:
        raise InputError(f"{model.name} ends in a softmax. Remove it: the loss expects logits.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"{model.name} has no trainable parameters.")
