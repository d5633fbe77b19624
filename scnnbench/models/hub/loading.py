"""Building `hf:` and `timm:` models."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from scnnbench.models.hub.libraries import require_library
from scnnbench.models.hub.resolve import open_model_repository
from scnnbench.models.spec import ModelSpec
from scnnbench.models.user_errors import wrap_user_errors


def create_hub_builder(model: ModelSpec, load_checkpoint: bool) -> Callable[[], nn.Module]:
    """Import the model's library, preserving torch's RNG state, and return its constructor."""
    with torch.random.fork_rng(devices=[]):
        build = _import_builder(model, load_checkpoint)
    return wrap_user_errors()(build)


def _import_builder(model: ModelSpec, load_checkpoint: bool) -> Callable[[], nn.Module]:
    if model.kind == "timm":
        require_library("timm", f"timm:{model.target}")
        from scnnbench.models.hub.timm_models import build_architecture

        return partial(build_architecture, model)
    repository = open_model_repository(model)
    if load_checkpoint:
        repository.download_weights()
    if repository.library == "timm":
        from scnnbench.models.hub.timm_models import build_model
    else:
        from scnnbench.models.hub.transformers_config import get_model_class
        from scnnbench.models.hub.transformers_models import build_model

        get_model_class(repository)  # transformers imports a model's module on first access
    return partial(build_model, repository, model, load_checkpoint)
