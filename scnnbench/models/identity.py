"""A model's source files and its digest."""

import importlib.util
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from scnnbench.models.dependencies import find_dependencies
from scnnbench.models.layers.types import Layer
from scnnbench.models.python_files import is_file, list_local_files
from scnnbench.models.spec import ModelSpec
from scnnbench.results.keys import select_key_fields
from scnnbench.system.digest import compute_digest, compute_file_digest

_VERSION_1_LAYER_FIELDS = {
    "conv": ("filters", "kernel", "stride", "padding", "dilation", "groups", "bias"),
    "batch_norm": ("momentum", "eps"),
    "max_pool": ("size", "stride", "padding"),
    "avg_pool": ("size", "stride", "padding"),
    "dropout": ("rate",),
    "dense": ("units", "bias"),
}


def compute_model_digest(model: ModelSpec) -> str:
    """Hash a model's architecture and arguments, but not its name, inputs or `weights` file.

    Args:
        model: The model.

    Returns:
        The digest that records and job keys store.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> compute_model_digest(resolve_model("scnnb"))
        '0a17dcc3b18ca7974151'
    """
    if model.layers is not None:
        return compute_digest(
            list(map(_select_layer_fields, model.layers.layers)), model.layers.init
        )
    if model.is_library_model:  # the record lists the library's version
        return compute_digest(model.kind, model.target, model.revision, model.args)
    if model.is_live:
        from scnnbench.models.pytorch.live_digest import compute_live_digest

        return compute_live_digest(model.live)
    static_digest, traced_files = compute_static_digest(model), _list_traced_files(model)
    failure_id = find_dependencies(model).failure_id
    if not traced_files and failure_id is None:
        return static_digest
    file_digests = [(path.name, compute_file_digest(path)) for path in traced_files]
    return compute_digest(static_digest, file_digests, failure_id)


def compute_static_digest(model: ModelSpec) -> str:
    """Compute digest version 1, which covers the files that are found without running code."""
    file_digests = [compute_file_digest(path) for path in _list_static_files(model)]
    return compute_digest(model.kind, model.target, model.args, file_digests)


def _list_static_files(model: ModelSpec) -> list[Path]:
    argument_paths = [Path(value) for value in model.args.values() if isinstance(value, str | Path)]
    return [
        *(_list_local_files(model) or _list_package_files(model)),
        *filter(is_file, argument_paths),
    ]


def _list_traced_files(model: ModelSpec) -> list[Path]:
    """Return the files that the model's build reads and the static digest does not cover."""
    files = find_dependencies(model).files
    static_files = {path.resolve() for path in _list_static_files(model)} if files else set()
    return [path for path in files if path.resolve() not in static_files]


def _select_layer_fields(layer: Layer) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(layer)}
    version_1_fields = _VERSION_1_LAYER_FIELDS.get(layer.type, ())
    return select_key_fields(asdict(layer), defaults, version_1_fields) | {"type": layer.type}


def list_source_files(model: ModelSpec) -> list[Path]:
    """List the files that another machine needs to build the model.

    Args:
        model: The model.

    Returns:
        `model.path`, followed by the imported modules and data files of Python source, or the
        external data of an ONNX file. They may be outside the directory of `model.path`. Empty if
        the model has no path.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> list_source_files(resolve_model("scnnb"))
        []
    """
    return _list_local_files(model) + (_list_traced_files(model) if model.path else [])


def _list_local_files(model: ModelSpec) -> list[Path]:
    if model.path is None:
        return []
    if model.is_python_source:
        return list_local_files(model.path)
    if model.kind == "onnx":
        from scnnbench.models.onnx.file import list_external_files

        return [model.path, *list_external_files(model.path)]
    return [model.path]


def _list_package_files(model: ModelSpec) -> list[Path]:
    """Return the sources of the top-level package of `package.module:name`, without importing."""
    assert model.target is not None
    try:
        spec = importlib.util.find_spec(model.target.partition(":")[0].partition(".")[0])
    except ValueError:  # __main__
        spec = None
    if spec is None:
        return []
    if spec.submodule_search_locations:
        directories = spec.submodule_search_locations
        return sorted(path for directory in directories for path in Path(directory).rglob("*.py"))
    return list_local_files(Path(spec.origin)) if spec.has_location and spec.origin else []
