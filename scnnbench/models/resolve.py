"""Resolving a MODEL argument to a `ModelSpec`, without importing the user's code.

Only a timm architecture and a transformers repository import torch, to find their input shape.
"""

import ast
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError, format_suggestion, read_toml
from scnnbench.models.file_formats import check_file_format
from scnnbench.models.inputs import FLOAT_DTYPES, InputSpec, parse_input
from scnnbench.models.layers.parser import (
    BUILTIN_MODELS,
    parse_layer_list,
    read_builtin,
    read_layer_file,
)
from scnnbench.models.layers.types import InputSizeError, LayerList, Shape, format_shape
from scnnbench.models.python_files import is_file
from scnnbench.models.spec import ModelSpec
from scnnbench.system.files import StrPath

_MODEL_SUFFIXES = (".toml", ".onnx", ".pt2", ".py", ".pt", ".pth", ".ckpt", ".safetensors")


def resolve_model(
    model: Any,
    *,
    inputs: Sequence[InputSpec] = (),
    batch: int | None = None,
    dataset_shape: tuple[Shape, int] | None = None,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
    config: StrPath = "bench.toml",
) -> ModelSpec:
    """Resolve a model and apply the options that modify it.

    Relative paths are resolved against the working directory.

    Args:
        model: Any form in docs/models.md, or a `ModelSpec`.
        inputs: The inputs, which override the model's own and those from `dataset_shape`.
        batch: The first dimension of each input.
        dataset_shape: One image's shape, and the class count.
        args: Keyword arguments for a Python class or factory.
        weights: A checkpoint or safetensors file.
        results: The directory in which a run id is looked up.
        config: The file in which a `[models.NAME]` table is looked up.

    Returns:
        The model's description.

    Raises:
        InputError: The model is unknown, or an option does not apply to it.

    Example:
        >>> resolve_model("scnnb", batch=8).inputs[0].shape
        (8, 1, 28, 28)
    """
    spec = _parse_model(model, Path(results), Path(config))
    if args:
        if not (spec.is_python_source or spec.is_library_model):
            raise InputError(f"--arg needs a Python class or factory, and {spec.name} is not one.")
        spec = replace(spec, args=spec.args | args)
    if weights is not None:
        if not spec.runs_in_torch:
            raise InputError("An ONNX file contains its weights. Omit --weights.")
        weights_path = _require_file(Path(weights))
        check_file_format(weights_path, "weights", "safetensors")
        spec = replace(spec, weights=weights_path, run_id=None)
        if not isinstance(model, ModelSpec):
            spec = _apply_trained_shape(spec, weights_path)
    if dataset_shape is not None:
        image_shape, classes = dataset_shape
        spec = replace(spec, inputs=(InputSpec((1, *image_shape)),), classes=classes)
    if inputs:
        names = [input_spec.name for input_spec in inputs if input_spec.name]
        if len(set(names)) < len(names):
            raise InputError(f"The input '{max(names, key=names.count)}' is given twice.")
        spec = replace(spec, inputs=tuple(inputs))
    if spec.is_library_model:
        from scnnbench.models.hub.resolve import apply_hub_defaults, open_model_repository

        spec = apply_hub_defaults(spec)
        if spec.has_hub_weights:  # here, so that a worker's timeout does not apply to the download
            open_model_repository(spec).download_weights()
    if batch is not None:
        spec = spec.with_batch(batch)
    if spec.layers is not None:
        spec = replace(
            spec, inputs=tuple(replace(input_spec, name=None) for input_spec in spec.inputs)
        )
        _check_layer_input(spec)
        try:
            spec.infer_shapes()
        except InputSizeError:
            if (
                inputs or dataset_shape
            ):  # otherwise a dataset may still override the list's input size
                raise
    return spec


def parse_args(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `--arg` values.

    Args:
        pairs: Strings of the form `key=value`.

    Returns:
        The values by key: a Python literal where the text is one, or else a string.

    Example:
        >>> parse_args(["width=8", "bias=false", "act=relu"])
        {'width': 8, 'bias': False, 'act': 'relu'}
    """
    args = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise InputError(f"--arg takes key=value, not '{pair}'.")
        literal = text.title() if text.lower() in ("true", "false", "none") else text
        try:
            args[key.strip()] = ast.literal_eval(literal)
        except (ValueError, SyntaxError):
            args[key.strip()] = text
    return args


def create_layer_list_spec(name: str, layers: LayerList, builtin: bool = False) -> ModelSpec:
    """Describe a layer list as a model.

    Args:
        name: The model's name.
        layers: The layer list.
        builtin: Whether it ships with scnnbench.

    Returns:
        A model with the list's default input size and class count, and batch size 1.

    Example:
        >>> create_layer_list_spec("mine", read_builtin("lenet5")).classes
        10
    """
    inputs = (InputSpec((1, *layers.input)),)
    return ModelSpec(name, "layers", inputs, classes=layers.classes, layers=layers, builtin=builtin)


def _apply_trained_shape(model: ModelSpec, weights: Path) -> ModelSpec:
    """Set the input and the class count to those that scnnbench trained `weights` with."""
    from scnnbench.models.stored_preprocessing import read_weights_fields

    fields = read_weights_fields(weights)
    if model.is_exported_graph or "image_shape" not in fields:
        return model
    classes = len(fields["classes"]) if fields["classes"] else model.classes
    return replace(model, inputs=(InputSpec((1, *fields["image_shape"])),), classes=classes)


def _parse_model(model: Any, results: Path, config: Path) -> ModelSpec:
    model = getattr(model, "trained_model", model)  # a `Run` from scnnbench.train
    if isinstance(model, ModelSpec):
        return model
    if not isinstance(model, str | os.PathLike):
        if type(model).__name__ == "ExportedProgram":
            from scnnbench.models.pytorch.programs import build_program_module

            model = build_program_module(model)
        if isinstance(model, type) or not hasattr(model, "named_modules"):
            raise InputError(_describe_invalid_model(model))
        unwrapped = getattr(model, "_orig_mod", model)  # unwrap torch.compile
        return ModelSpec(
            getattr(unwrapped, "original_name", type(unwrapped).__name__), "live", live=model
        )
    text = os.fspath(model).strip()
    builtin = text.lower().replace("_", "-")
    if builtin in BUILTIN_MODELS:
        return create_layer_list_spec(builtin, read_builtin(builtin), builtin=True)
    path = Path(text).expanduser()
    source, colon, target = text.rpartition(":")
    source, target = source.rstrip(": "), target.strip().removesuffix("()")
    if colon and not is_file(path):
        spec = _resolve_library_model(text) or _resolve_python_source(source, target)
        if spec is not None:
            return spec
    if path.suffix.lower() in _MODEL_SUFFIXES or is_file(path):
        return _resolve_file(_require_file(path))
    if text.startswith("train-"):
        return _resolve_run(text, results)
    tables = _read_config_models(config)
    for name, table in tables.items():
        if name.lower() == text.lower():
            return create_layer_list_spec(
                name, parse_layer_list(table, f"{config} [models.{name}]")
            )
    if os.path.isdir(path) and text:  # noqa: PTH112 (it never raises)
        raise InputError(f"{text} is a directory. Pass the model's file.")
    raise InputError(
        f"Unknown model '{text}'. {format_suggestion(text, [*BUILTIN_MODELS, *tables])}"
    )


def _describe_invalid_model(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__name__} is a class. Pass an instance of it."
    if isinstance(value, dict):
        return "A dict, such as a state dict, has no architecture. Pass the nn.Module itself."
    return f"A model is a name, a path or an nn.Module, not a {type(value).__name__}."


def _resolve_library_model(text: str) -> ModelSpec | None:
    prefix, _, name = (part.strip() for part in text.partition(":"))
    if prefix.lower() not in ("hf", "hf-hub", "hf_hub", "timm"):
        return None
    from scnnbench.models.hub.resolve import parse_architecture, parse_repository

    is_local_module = is_file(Path(f"{prefix}.py")) or is_file(Path(prefix, "__init__.py"))
    if is_local_module and "/" not in name:
        return None
    if prefix.lower() != "timm":
        return parse_repository(name)
    is_attribute = name.removesuffix("()") == "create_model" or name.startswith("models.")
    return None if is_attribute else parse_architecture(name)


def _resolve_python_source(source: str, target: str) -> ModelSpec | None:
    is_dotted = all(part.isidentifier() for part in source.split("."))
    if not source.lower().endswith(".py") and not is_dotted:
        return None
    if not all(part.isidentifier() for part in target.split(".")):
        if len(source) == 1:  # a Windows drive
            return None
        raise InputError(
            f"Expected a class or function name after '{source}:', not '{target}'. "
            "Pass its arguments as --arg key=value."
        )
    if source.lower().endswith(".py"):
        path = _require_file(Path(source))
        check_file_format(path, "empty")
        return ModelSpec(target, "python", path=path, target=target)
    module_path = Path(*source.split("."))  # like `python -m`, try the working directory first
    for path in (module_path.with_suffix(".py"), module_path / "__init__.py"):
        if is_file(path):
            return ModelSpec(target, "python", path=_require_file(path), target=target)
    return ModelSpec(target, "python", target=f"{source}:{target}")


def _read_config_models(config: Path) -> dict[str, Any]:
    tables = read_toml(config) if config.is_file() else {}
    models: Any = next((value for key, value in tables.items() if key.lower() == "models"), {})
    return models if isinstance(models, dict) else {}


def _resolve_file(path: Path) -> ModelSpec:
    suffix = path.suffix.lower().removeprefix(".")
    if check_file_format(path, suffix) == "unknown" and suffix == "pt2":
        raise InputError(f"{path.name} is not an exported program. Use torch.export.save.")
    match path.suffix.lower():
        case ".toml":
            return create_layer_list_spec(path.stem, read_layer_file(path))
        case ".onnx":
            return ModelSpec(path.stem, "onnx", path=path)
        case ".pt2":
            return ModelSpec(path.stem, "pt2", path=path)
        case ".py":
            raise InputError(f"Add the class or factory name, as in {path.name}:MyNet.")
    raise InputError(f"{path} is not a .toml, .onnx or .pt2 model, nor file.py:Name.")


def _resolve_run(run_id: str, results: Path) -> ModelSpec:
    from scnnbench.models.dependencies import find_dependencies
    from scnnbench.models.identity import compute_model_digest, compute_static_digest
    from scnnbench.results.store import Store

    store = Store(results)
    info = store.load_training_run(run_id).model
    weights = store.get_weights_path(run_id)
    if not weights.is_file():
        raise InputError(f"The weights of run {run_id} are missing: {weights} does not exist.")
    if info.kind == "live":
        raise InputError(f"Run {run_id} trained a live module. Pass it with weights='{weights}'.")
    spec = ModelSpec(
        info.name,
        info.kind,
        inputs=tuple(map(parse_input, info.inputs)),
        classes=info.classes,
        layers=parse_layer_list(info.layer_list, run_id) if info.layer_list else None,
        builtin=info.builtin,
        path=_require_file(store.decode_path(info.path)) if info.path else None,
        target=info.target,
        revision=info.revision,
        args=store.load_args(info),
        weights=weights.absolute(),
        run_id=run_id,
    )
    digest_function = compute_static_digest if info.digest_version == 1 else compute_model_digest
    # An upgrade of an installed package does not invalidate a run's id.
    has_user_files = spec.path or find_dependencies(spec).files
    if has_user_files and digest_function(spec) != info.digest:
        source = f"{spec.path.name}:{spec.target}" if spec.path else spec.target
        raise InputError(
            f"{spec.path or spec.target} has changed since run {run_id}, or a file that it "
            "imports or opens has. If the weights are still compatible, pass "
            f"{source} --weights {weights}."
        )
    return spec


def _require_file(path: Path) -> Path:
    """Return the absolute path of an existing file, or raise InputError."""
    path = path.expanduser()
    if not is_file(path):
        raise InputError(f"There is no file {path}.")
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def _check_layer_input(model: ModelSpec) -> None:
    if len(model.inputs) > 1:
        raise InputError(f"{model.name} takes one input, not {len(model.inputs)}.")
    shape = model.inputs[0].shape
    if model.inputs[0].dtype not in (None, *FLOAT_DTYPES):
        raise InputError(f"{model.name} takes floating-point images, not {model.inputs[0].dtype}.")
    if len(shape) != 4:
        hint = (
            f"Add the batch dimension: 1×{format_shape(shape)}."
            if len(shape) == 3
            else "Try 1x1x28x28."
        )
        raise InputError(
            f"{model.name} takes batch×channels×height×width, not {format_shape(shape)}. {hint}"
        )
