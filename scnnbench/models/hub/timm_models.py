"""Building timm models."""

from typing import Any

import timm
from torch import nn

from scnnbench.errors import InputError, format_suggestion
from scnnbench.models.hub.repository import Repository
from scnnbench.models.hub.timm_config import get_image_shape, get_pretrained_config
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stored_preprocessing import read_class_count


def get_default_config(architecture: str) -> Any:
    """Return the `PretrainedCfg` of an architecture, or raise InputError if timm has none."""
    if not timm.is_model(architecture):
        hint = format_suggestion(architecture, timm.list_models())
        raise InputError(
            f"timm {timm.__version__} has no architecture '{architecture}'. "
            + (hint if hint.endswith("?") else "timm.list_models() lists them.")
        )
    return timm.models.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()


def build_architecture(model: ModelSpec) -> nn.Module:
    """Build `timm:NAME` for the model's input. `model.weights` keep their own class count."""
    assert model.target is not None
    config = get_default_config(model.target)
    args = _get_size_arguments(model, config.input_size, config.fixed_input_size)
    if model.inputs and len(model.inputs[0].shape) == 4:
        args["in_chans"] = model.inputs[0].shape[1]
    args["num_classes"] = read_class_count(model.weights) if model.weights else model.classes
    return timm.create_model(model.target, **args | model.args)


def build_model(repository: Repository, model: ModelSpec, load_checkpoint: bool) -> nn.Module:
    """Build a repository's model, with the checkpoint's head."""
    get_default_config(repository.config["architecture"])  # raises if this timm lacks it
    config = get_pretrained_config(repository)
    input_size = get_image_shape(config["input_size"], repository.config.get("model_args") or {})
    args = _get_size_arguments(model, input_size, config.get("fixed_input_size", False))
    # timm prefers model.safetensors to any other file in the directory.
    return timm.create_model(
        f"local-dir:{repository.directory}", pretrained=load_checkpoint, **args | model.args
    )


def _get_size_arguments(model: ModelSpec, input_size: Any, is_fixed: bool) -> dict[str, Any]:
    """Return `img_size` for an architecture, such as a ViT, that is built for one input size."""
    size = model.inputs[0].shape[2:] if model.inputs else ()
    is_resized = len(size) == 2 and size != tuple(input_size[1:])
    return {"img_size": size} if is_fixed and is_resized else {}
