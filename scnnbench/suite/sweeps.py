"""Expands the sweeps over a model's arguments and over the resolution."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.errors import InputError
from scnnbench.models.preprocessing import read_class_names
from scnnbench.models.spec import ModelSpec
from scnnbench.suite.config import ConfigFile
from scnnbench.suite.schema import ModelEntry, Resolution


@dataclass(frozen=True)
class ModelVariant:
    """A model at one point of its entry's `sweep`."""

    model: ModelSpec
    swept_args: dict[str, Any]
    has_explicit_input: bool
    preprocessing: PreprocessingOptions

    @property
    def attributes(self) -> dict[str, Any]:
        """The values that identify the variant in the job table."""
        return {"model": self.model.name} | ({"sweep": self.swept_args} if self.swept_args else {})


def expand_sweep(
    model: ModelSpec, entry: ModelEntry, config_file: ConfigFile
) -> list[ModelVariant]:
    """Return a variant of the entry's `model` for each combination of the values in its `sweep`."""
    sweep = entry.sweep
    if sweep and not (model.is_python_source or model.is_library_model):
        raise InputError(f"'sweep' needs a Python class or factory, and {model.name} is not one.")
    if sweep and model.is_pretrained:
        raise InputError(f"'sweep' changes the architecture of {model.name}, which has weights.")
    if repeated_names := sweep.keys() & model.args.keys():
        raise InputError(f"The argument '{min(repeated_names)}' is in both 'args' and 'sweep'.")
    combinations = (dict(zip(sweep, values, strict=True)) for values in product(*sweep.values()))
    options = dict(entry)
    if isinstance(entry.classes, str):  # read now, so that a cluster's hosts need no file
        options["classes"] = read_class_names(config_file.resolve_path(entry.classes))
    preprocessing = PreprocessingOptions.from_options(options)
    return [
        ModelVariant(replace(model, args=model.args | args), args, bool(entry.input), preprocessing)
        for args in combinations
    ]


def apply_resolution(model: ModelSpec, resolution: Resolution) -> ModelSpec:
    """Return `model` with the height and width of its image input set to `resolution`."""
    if len(model.inputs) != 1 or len(model.inputs[0].shape) != 4:
        raise InputError(
            f"'resolutions' needs one batch×channels×height×width input for {model.name}. "
            'Set it, as in input = "1x3x32x32".'
        )
    (image_input,) = model.inputs
    shape = (*image_input.shape[:2], *resolution)
    return replace(model, inputs=(replace(image_input, shape=shape),))
