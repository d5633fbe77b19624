"""The files and installed packages that building a Python model reads."""

import ast
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from scnnbench.models.python_files import (
    is_installed_module,
    list_import_roots,
    list_imported_names,
    list_local_files,
    walk_source,
)
from scnnbench.models.spec import ModelSpec
from scnnbench.system.digest import compute_digest

# A model that imports only these, and uses no name in _IO_NAMES, reads no file while it is built.
_PURE_MODULES = frozenset(
    {"torch", "numpy", "math", "random", "time", "copy", "enum", "abc", "typing", "warnings"}
    | {"collections", "dataclasses", "functools", "itertools", "operator", "__future__"}
)
_IO_NAMES = ("open", "load", "read", "file", "txt", "memmap", "hub", "import", "exec", "getattr")
_TRACE_TIMEOUT_S = 600

# The entries that the last imported model file added to sys.path.
model_path_entries: list[str] = []

FileSignature = tuple[int, int, int] | None  # size, mtime and ctime in ns; None if missing


@dataclass(frozen=True)
class Dependencies:
    files: list[Path] = field(default_factory=list)  # outside the Python installation
    packages: dict[str, str] = field(default_factory=dict)  # version by distribution name
    probed_paths: list[Path] = field(default_factory=list)  # listed directories, missing files
    failure_id: str | None = None  # random if the build failed, so that no stored key matches


_trace_cache: dict[str, tuple[str, Dependencies]] = {}  # trace key -> (state digest, result)


def find_dependencies(model: ModelSpec) -> Dependencies:
    """Trace the model's build in a subprocess, unless its source shows that it reads no file.

    The subprocess has imported nothing yet, so the result does not depend on the caller's
    `sys.modules`, and a crash in the model does not terminate the caller.

    Args:
        model: Any model. Only Python source has files.

    Returns:
        The dependencies, which are cached until one of them changes.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> find_dependencies(resolve_model("scnnb")).files
        []
    """
    if model.is_library_model:
        from scnnbench.models.hub.resolve import get_library_versions

        return Dependencies(packages=get_library_versions(model))
    if not model.is_python_source or not _needs_trace(model):
        return Dependencies()
    key = _compute_trace_key(model)
    state_digest, dependencies = _trace_cache.get(key, ("", Dependencies()))
    if state_digest != _compute_state_digest(model, dependencies):
        dependencies = _run_trace(model)
        _trace_cache[key] = _compute_state_digest(model, dependencies), dependencies
    return dependencies


def get_traced_files(model: ModelSpec) -> list[Path]:
    """Return the files from the model's last trace in this process, without starting a trace."""
    return _trace_cache.get(_compute_trace_key(model), ("", Dependencies()))[1].files


def get_caller_search_path() -> list[str]:
    """Return sys.path without the entries that belong to the last imported model."""
    return [entry for entry in sys.path if entry not in model_path_entries]


def _compute_trace_key(model: ModelSpec) -> str:
    return compute_digest(model.path, model.target, repr(model.args))


def _needs_trace(model: ModelSpec) -> bool:
    if model.path is None:
        package = str(model.target).partition(":")[0].partition(".")[0]
        has_string_argument = any(
            not isinstance(value, int | float | None) for value in model.args.values()
        )
        return package != "__main__" and (has_string_argument or not is_installed_module(package))
    sources = [path for path in list_local_files(model.path) if path.suffix.lower() == ".py"]
    local_names = {
        path.relative_to(root).parts[0].removesuffix(".py")
        for path in sources
        for root in list_import_roots(model.path)
        if path.is_relative_to(root)
    }
    return any(
        not list_imported_names(path) <= _PURE_MODULES | local_names
        or any(map(_may_read_files, walk_source(path)))
        for path in sources
    )


def _may_read_files(node: ast.AST) -> bool:
    if isinstance(node, ast.Name) and node.id == "eval":
        return True
    names = (getattr(node, key, None) or "" for key in ("id", "attr", "name", "module"))
    return any(part in str(name).lower() for name in names for part in _IO_NAMES)


def _compute_state_digest(model: ModelSpec, dependencies: Dependencies) -> str:
    """Hash everything that can change which files the model's next build reads."""
    paths = [*filter(None, [model.path]), *dependencies.files, *dependencies.probed_paths]
    signatures = list(map(read_signature, paths))
    return compute_digest(Path.cwd(), get_caller_search_path(), dict(os.environ), signatures)


def read_signature(path: Path) -> FileSignature:
    """Return a value that changes with a file's content or a directory's listing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _run_trace(model: ModelSpec) -> Dependencies:
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in get_caller_search_path())
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "dependencies.pickle")
        try:
            subprocess.run(
                [sys.executable, "-P", "-B", "-m", "scnnbench.models.tracing", output],
                input=pickle.dumps(replace(model, weights=None)),
                env=os.environ | {"PYTHONPATH": search_path},
                capture_output=True,
                timeout=_TRACE_TIMEOUT_S,
            )
            dependencies: Dependencies = pickle.loads(output.read_bytes())
        except (OSError, subprocess.TimeoutExpired, pickle.PicklingError, AttributeError):
            return Dependencies(failure_id=secrets.token_hex())
    return dependencies
