"""Resolving `hf:OWNER/NAME[@REVISION]` and `timm:ARCHITECTURE`."""

import re
from dataclasses import replace
from importlib import metadata

from scnnbench.errors import InputError
from scnnbench.models.hub import timm_config
from scnnbench.models.hub.description import Description
from scnnbench.models.hub.libraries import require_library
from scnnbench.models.hub.repository import Repository, open_repository
from scnnbench.models.inputs import InputSpec
from scnnbench.models.spec import ModelSpec

_REPOSITORY_PATTERN = re.compile(r"([\w.-]+/([\w.-]+))(?:@(\S+))?")
# These arguments would load weights that the digest does not cover, possibly from a pickle.
_WEIGHTS_ARGUMENTS = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")


def parse_repository(text: str) -> ModelSpec:
    """Describe the text after `hf:` as a model, at the commit that its revision names now."""
    match = _REPOSITORY_PATTERN.fullmatch(text)
    if match is None:
        raise InputError(
            f"Expected OWNER/NAME after 'hf:', as in hf:timm/resnet18.a1_in1k, not '{text}'."
        )
    repository_id, name, revision = match.groups()
    commit = open_repository(repository_id, revision).commit
    return ModelSpec(name, "hub", target=repository_id, revision=commit)


def parse_architecture(text: str) -> ModelSpec:
    """Describe the text after `timm:` as a model."""
    architecture, _, tag = text.partition(".")
    if tag or "/" in text:
        raise InputError(
            f"timm:{text} names weights, but timm:ARCHITECTURE has random weights. For the "
            f"pretrained model, pass hf:{text if '/' in text else f'timm/{text}'}."
        )
    require_library("timm", f"timm:{text}")
    return ModelSpec(architecture, "timm", target=architecture)


def apply_hub_defaults(model: ModelSpec) -> ModelSpec:
    """Validate `model.args`, and set the input and class count where `model` has none."""
    if reserved := [key for key in _WEIGHTS_ARGUMENTS if key in model.args]:
        raise InputError(
            f"--arg {reserved[0]} does not apply to {model.name}. For pretrained weights, pass a "
            "repository, as in hf:timm/resnet18.a1_in1k, or a file as --weights."
        )
    for key, minimum in (("in_chans", 1), ("num_classes", 0), ("img_size", 1)):
        value = model.args.get(key, minimum)
        sizes = value if key == "img_size" and isinstance(value, tuple | list) else [value]
        if not all(type(size) is int and size >= minimum for size in sizes):
            raise InputError(f"--arg {key} takes an integer of {minimum} or more, not {value!r}.")
    if model.inputs and model.classes:
        return model
    description = describe_hub_model(model)
    default_inputs = (InputSpec((1, *description.image_shape)),) if description.image_shape else ()
    return replace(
        model,
        inputs=model.inputs or default_inputs,
        classes=model.classes or description.class_count,
    )


def describe_hub_model(model: ModelSpec) -> Description:
    """Return the defaults of a repository or a timm architecture, after `model.args`."""
    if model.kind == "timm":
        from scnnbench.models.hub.timm_models import get_default_config

        config = get_default_config(str(model.target))
        image_shape = timm_config.get_image_shape(config.input_size, model.args)
        return Description(image_shape, model.args.get("num_classes", config.num_classes) or None)
    repository = open_model_repository(model)
    if repository.library == "timm":
        return timm_config.describe_model(repository, model.args)
    from scnnbench.models.hub import transformers_config

    return transformers_config.describe_model(repository, model.args)


def open_model_repository(model: ModelSpec) -> Repository:
    """Return the repository of an `hf:` model, at the model's commit."""
    return open_repository(str(model.target), model.revision)


def get_library_versions(model: ModelSpec) -> dict[str, str]:
    """Return the version of the package that builds the model, by name."""
    library = "timm" if model.kind == "timm" else open_model_repository(model).library
    require_library(library, model.name)
    return {library: metadata.version(library)}
