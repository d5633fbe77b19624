"""Importing the user's Python code."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from scnnbench.errors import InputError
from scnnbench.models.dependencies import (
    FileSignature,
    get_caller_search_path,
    get_traced_files,
    model_path_entries,
    read_signature,
)
from scnnbench.models.python_files import (
    find_package_root,
    list_import_roots,
    list_local_files,
)
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stale_modules import (
    check_installed_package,
    find_stale_packages,
    has_extension_module,
    is_user_package,
    list_module_files,
    remove_packages,
    unload_packages,
)
from scnnbench.models.user_errors import wrap_user_errors
from scnnbench.system.digest import compute_digest, compute_file_digest

_SYNTHETIC_PACKAGE = "scnnbench_model"


@dataclass
class _FileImport:
    """What the last import of a model file added to `sys.path` and `sys.modules`.

    Two models may each have a `blocks.py`, so these additions are removed before another file, or
    an edited version of the same file, is imported.
    """

    key: str = ""
    module: ModuleType | None = None
    packages: set[str] = field(default_factory=set)  # top-level names
    signatures: dict[Path, FileSignature] = field(default_factory=dict)  # of those packages' files


_last_import = _FileImport()


@contextmanager
def use_current_sources(model: ModelSpec) -> Iterator[None]:
    """Make the imports in the block load the model's files as they are now on disk.

    Raises:
        InputError: A package has changed and cannot be imported twice.
    """
    if not model.is_python_source:
        yield
        return
    target_package = "" if model.path else str(model.target).partition(":")[0].partition(".")[0]
    check_installed_package(target_package)
    # `_import_file` detects changes to the packages that it imported.
    stale_packages = find_stale_packages(model, _last_import.packages if model.path else ())
    if stale_packages:  # the last model file may hold objects from them
        _last_import.key = ""
    with unload_packages(stale_packages, model) as caller_packages:
        try:
            yield
        finally:
            _last_import.packages -= caller_packages
    check_installed_package(target_package)


def import_model_module(model: ModelSpec) -> ModuleType:
    """Import the module that defines the model's class or factory."""
    if model.path:
        return _import_file(model.path, model)
    return _import_by_name(str(model.target).rpartition(":")[0])


def _import_by_name(name: str) -> ModuleType:
    with wrap_user_errors():
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"There is no Python module '{error.name}'. Check its spelling, install it, or "
                "pass a file, as in nets.py:MyNet."
            ) from None


def _import_file(path: Path, model: ModelSpec) -> ModuleType:
    files = [file for file in list_local_files(path) if file.suffix.lower() == ".py"]
    data_files = [file for file in get_traced_files(model) if file.suffix.lower() != ".py"]
    key = compute_digest(
        str(path), list(map(compute_file_digest, files)), list(map(read_signature, data_files))
    )
    is_edited = any(
        read_signature(file) != signature for file, signature in _last_import.signatures.items()
    )
    if key != _last_import.key or is_edited or _last_import.module is None:
        _unload_last_import()
        with _track_file_import(path), wrap_user_errors():
            _last_import.module = _execute_file(path)
        _last_import.key = key
    return _last_import.module


def _unload_last_import() -> None:
    remove_packages(_last_import.packages)
    sys.path[:] = get_caller_search_path()
    model_path_entries.clear()
    _last_import.module, _last_import.packages = None, set()


@contextmanager
def _track_file_import(path: Path) -> Iterator[None]:
    original_path = set(sys.path)
    sys.path[:0] = [str(root) for root in list_import_roots(path) if str(root) not in sys.path]
    importlib.invalidate_caches()
    previous_names, previous_setting = set(sys.modules), sys.dont_write_bytecode
    # Cached bytecode is validated by size and mtime in seconds, which can miss a quick edit.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_setting
        model_path_entries[:] = [entry for entry in sys.path if entry not in original_path]
        _last_import.packages = {
            name
            for name in sys.modules.keys() - previous_names
            if "." not in name and (name == _SYNTHETIC_PACKAGE or is_user_package(name))
            if not has_extension_module(name)
        }
        paths = [file for package in _last_import.packages for file in list_module_files(package)]
        _last_import.signatures = {file: read_signature(file) for file in paths}


def _execute_file(path: Path) -> ModuleType:
    """Import the file as a member of its package.

    A standalone file gets a synthetic package, so that relative imports work and its name does not
    shadow an installed module.
    """
    root = find_package_root(path)
    parent = ".".join(path.parent.relative_to(root).parts)
    loaded_package = sys.modules.get(parent.partition(".")[0])
    loaded_path = Path(getattr(loaded_package, "__dict__", {}).get("__file__") or "")
    has_name_conflict = loaded_package is not None and not loaded_path.is_relative_to(root)
    if not parent or has_name_conflict or "." in str(path.parent.relative_to(root)):
        parent = _SYNTHETIC_PACKAGE
        sys.modules[parent] = ModuleType(parent)
        sys.modules[parent].__path__ = [str(path.parent)]
    importlib.import_module(parent)
    name = parent if path.stem == "__init__" else f"{parent}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return sys.modules[name]
