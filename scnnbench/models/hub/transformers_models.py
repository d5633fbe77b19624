"""Building transformers image classifiers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from scnnbench.errors import InputError
from scnnbench.models.hub.repository import Repository
from scnnbench.models.hub.transformers_config import get_model_class, load_config
from scnnbench.models.spec import ModelSpec


def build_model(repository: Repository, model: ModelSpec, load_checkpoint: bool) -> nn.Module:
    """Build a repository's model in fp32, with the checkpoint's head. It returns the logits."""
    model_class, config = get_model_class(repository), load_config(repository, model.args)
    module: nn.Module
    if load_checkpoint:
        with _suppress_logging():
            module, report = model_class.from_pretrained(
                repository.directory,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        _check_loaded_weights(report, repository, model)
    else:
        module = model_class(config)
    # A hook keeps transformers' layer names and state dict keys, which a wrapper would prefix.
    module.register_forward_hook(_select_logits)
    return module.train()


def _select_logits(module: nn.Module, inputs: Any, output: Any) -> torch.Tensor:
    logits: torch.Tensor = output[0] if isinstance(output, tuple) else output.logits
    return logits


def _check_loaded_weights(report: dict[str, Any], repository: Repository, model: ModelSpec) -> None:
    """Reject tensors that transformers initialized randomly, except a head resized by `--arg`."""
    class_count = model.args.get("num_classes", model.args.get("num_labels"))
    keys = [
        *(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")),
        *(key for key, _, shape in report["mismatched_keys"] if shape[0] != class_count),
    ]
    if keys:
        raise InputError(
            f"The checkpoint of hf:{repository.id} has no matching values for {len(keys)} of the "
            f"model's tensors, such as {min(keys)}."
            + (" Check the --arg values." if model.args else "")
        )


@contextmanager
def _suppress_logging() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
