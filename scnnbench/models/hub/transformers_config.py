"""Describing a transformers repository, from its configuration and its image processor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from PIL import Image

from scnnbench.data.decoding.resizing import resize_image
from scnnbench.data.geometry import Geometry
from scnnbench.data.preprocessing import scale_images
from scnnbench.errors import InputError, format_suggestion
from scnnbench.models.hub.description import Description
from scnnbench.models.hub.repository import Repository
from scnnbench.results.training import Scaling

_PROBE_TOLERANCE = 1e-4


def get_model_class(repository: Repository) -> Any:
    """Return the transformers class of an image classifier that needs no remote code."""
    config = repository.config
    class_name = str((config.get("architectures") or ["model without `architectures`"])[0])
    if "ForImageClassification" not in class_name:
        raise InputError(
            f"hf:{repository.id} is a {class_name}, not an image classifier. Build it in a Python "
            "factory, and pass that, as in nets.py:build."
        )
    # An implementation named owner/name is a kernel repository, and the other keys select loaders.
    has_remote_code = config.keys() & {"quantization_config", "transformers_weights"} or any(
        "_implementation" in key and "/" in str(value) for key, value in config.items()
    )
    has_custom_class = "AutoModelForImageClassification" in config.get("auto_map", {})
    if has_remote_code or has_custom_class or not hasattr(transformers, class_name):
        raise InputError(
            f"hf:{repository.id} needs code outside transformers {transformers.__version__}, and "
            "scnnbench runs no remote code. Upgrade transformers, or if you trust the repository, "
            "load it in a Python factory and pass that, as in nets.py:build."
        )
    return getattr(transformers, class_name)


def load_config(repository: Repository, args: Mapping[str, Any]) -> Any:
    """Return the model's configuration, with the attributes that `args` set."""
    config = get_model_class(repository).config_class.from_pretrained(repository.directory)
    names = ["num_classes", "num_labels", *(key for key in config.to_dict() if key[0] != "_")]
    for key, value in args.items():
        if key not in names:
            raise InputError(
                f"The configuration of hf:{repository.id} has no '{key}'. "
                f"{format_suggestion(key, names)}"
            )
        try:
            setattr(config, "num_labels" if key == "num_classes" else key, value)
        except Exception as error:  # the validators raise errors of several types
            raise InputError(f"Invalid --arg {key}: {' '.join(str(error).split())}") from None
    return config


def describe_model(repository: Repository, args: Mapping[str, Any]) -> Description:
    """Describe the model, and verify the description against its processor's output."""
    config = load_config(repository, args)
    if repository.download_file("preprocessor_config.json") is None:
        return Description(None, config.num_labels)
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 120, 3), dtype="u1"))
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            repository.directory, trust_remote_code=False, backend="pil"
        )
        expected = processor(probe, return_tensors="np")["pixel_values"][0]
    except Exception as error:  # such as a processor that is remote code
        cause = str(error).strip().partition("\n")[0][:200]
        return Description(None, config.num_labels, unsupported_reason=cause)
    names = [config.id2label[index] for index in range(config.num_labels)]
    has_names = names != [f"LABEL_{index}" for index in range(config.num_labels)]
    resample = 2 if processor.resample is None else processor.resample
    fields = _get_normalization(processor) | {
        "image_shape": expected.shape,
        "resize": _get_resize(processor),
        "interpolation": Image.Resampling(resample).name.lower(),
        "crop_rounding": "down",
        "classes": names if has_names else None,
    }
    if _is_equivalent(fields, probe, expected):
        return Description(expected.shape, config.num_labels, fields)
    reason = f"its {type(processor).__name__} does more than resize, crop and normalize"
    return Description(expected.shape, config.num_labels, {"classes": fields["classes"]}, reason)


def _get_normalization(processor: Any) -> dict[str, Any]:
    """Return the mean and std for pixels scaled to 0..1, whatever the processor scales them by."""
    scale = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 12)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        "mean": (np.broadcast_to(mean, 3) / scale).tolist(),
        "std": (np.broadcast_to(std, 3) / scale).tolist(),
    }


def _get_resize(processor: Any) -> int | None:
    length: int | None = processor.size.get("shortest_edge") if processor.size else None
    if length and type(processor).__name__.startswith("ConvNext"):  # also ResNet's processor
        return int(length / processor.crop_pct) if length < 384 else None
    return length


def _is_equivalent(fields: Mapping[str, Any], image: Image.Image, expected: np.ndarray) -> bool:
    """Test whether scnnbench's decoder and `fields` turn `image` into `expected`."""
    if len(expected) != 3 or fields["interpolation"] in ("box", "hamming"):
        return False
    geometry = Geometry(
        fields["image_shape"],
        fields["resize"],
        fields["interpolation"],
        crop_rounding=fields["crop_rounding"],
    )
    scaling = Scaling(mean=fields["mean"], std=fields["std"])
    actual = scale_images(resize_image(image, geometry)[None], scaling)[0]
    return np.allclose(actual, expected, rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE)
