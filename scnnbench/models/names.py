"""Distinguishing models that have the same name."""

from collections.abc import Sequence
from dataclasses import replace

from scnnbench.models.spec import ModelSpec


def qualify_names(models: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Add its source to the name of each `hf:` or `timm:` model that shares it with another."""
    return [
        replace(model, name=_get_qualified_name(model, models))
        if model.is_library_model and model.run_id is None
        else model
        for model in models
    ]


def _get_qualified_name(model: ModelSpec, models: Sequence[ModelSpec]) -> str:
    conflicts = [
        other
        for other in models
        if other.name == model.name
        and (other.kind, other.target, other.revision) != (model.kind, model.target, model.revision)
    ]
    if not conflicts:
        return model.name
    if model.kind == "timm":
        return f"timm:{model.target}"
    if any(other.target == model.target for other in conflicts):
        return f"{model.target}@{model.revision:.7}"
    return str(model.target)
