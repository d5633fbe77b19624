"""Describing a timm repository from its config.json, without importing timm."""

import math
from collections.abc import Mapping
from typing import Any

from scnnbench.models.class_names import parse_class_names
from scnnbench.models.hub.description import Description
from scnnbench.models.hub.imagenet import list_imagenet_classes
from scnnbench.models.hub.repository import Repository

_DEFAULTS = {  # of timm.models.PretrainedCfg
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "num_classes": 1000,
}
_LABEL_KEYS = ("num_classes", "label_names")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")


def get_pretrained_config(repository: Repository) -> dict[str, Any]:
    """Return the checkpoint's `pretrained_cfg`, with timm's defaults for missing keys."""
    config = repository.config
    values = config.get("pretrained_cfg", config)  # older repositories do not nest it
    values = values | {key: config[key] for key in _LABEL_KEYS if key in config}
    return _DEFAULTS | {key: value for key, value in values.items() if value is not None}


def get_image_shape(input_size: Any, args: Mapping[str, Any]) -> tuple[int, ...]:
    """Apply timm's arguments `in_chans` and `img_size` to a default `input_size`."""
    size = args.get("img_size") or input_size[1:]
    height_and_width = size if isinstance(size, tuple | list) else (size, size)
    return args.get("in_chans") or input_size[0], *height_and_width


def describe_model(repository: Repository, args: Mapping[str, Any]) -> Description:
    """Describe the model as `timm.data.create_transform` does for evaluation."""
    config = get_pretrained_config(repository)
    args = {**(repository.config.get("model_args") or {}), **args}
    image_shape = get_image_shape(config["input_size"], args)
    class_count = args.get("num_classes", config["num_classes"])
    if len(config["mean"]) not in (1, image_shape[0]):
        return Description(image_shape, class_count or None)
    crop_fraction, crop_mode = config["crop_pct"], config["crop_mode"]
    is_stretched = crop_mode == "squash" and crop_fraction == 1
    is_cropped = crop_mode == "center" and crop_fraction <= 1 and image_shape[1] == image_shape[2]
    has_interpolation = config["interpolation"] in _INTERPOLATIONS
    preprocessing = {
        "image_shape": image_shape,
        "mean": list(config["mean"]) * (image_shape[0] // len(config["mean"])),
        "std": list(config["std"]) * (image_shape[0] // len(config["std"])),
        "resize": math.floor(image_shape[1] / crop_fraction) if is_cropped else None,
        "crop_fraction": crop_fraction,
        "classes": _list_classes(repository) if class_count == config["num_classes"] else None,
    }
    if has_interpolation:
        preprocessing["interpolation"] = config["interpolation"]
    reason = None
    if not (has_interpolation and (is_stretched or is_cropped)):
        keys = ("crop_mode", "crop_pct", "input_size", "interpolation")
        reason = "it has " + ", ".join(f"{key}={config[key]}" for key in keys)
    return Description(image_shape, class_count or None, preprocessing, reason)


def _list_classes(repository: Repository) -> list[str] | None:
    config = get_pretrained_config(repository)
    labels = config.get("label_names") or config.get("labels")
    if not labels:
        return list_imagenet_classes(config["num_classes"])
    names = parse_class_names(labels, f"label_names of hf:{repository.id}")
    return names if len(names) == config["num_classes"] else None
