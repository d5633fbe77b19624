"""Keeping `sys.modules` consistent with the files that a model's digest covers.

Python imports a module once, but the digest is computed from the files on disk. Without these
checks, a record could pair the code from before an edit with the digest from after it.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil

from scnnbench.errors import InputError
from scnnbench.models.dependencies import (
    FileSignature,
    find_dependencies,
    get_traced_files,
    read_signature,
)
from scnnbench.models.python_files import is_user_file, list_local_files
from scnnbench.models.spec import ModelSpec

_CLOCK_MARGIN_S = 2  # process start times and file timestamps are coarse


class _Snapshot(NamedTuple):
    time_ns: int  # just before the import
    signatures: dict[Path, FileSignature]  # of the user's files that were known at that time


# For each top-level package that scnnbench imported.
_snapshots: WeakKeyDictionary[ModuleType, _Snapshot] = WeakKeyDictionary()
_installed_signatures: dict[Path, tuple[int, ...]] = {}


def find_stale_packages(model: ModelSpec, ignored: Collection[str]) -> set[str]:
    """Return the user's top-level packages that must be imported again to build `model`.

    If one of the model's files may have changed since an import, that is all of the model's
    packages: an unchanged one can hold objects from a changed one.
    """
    files_by_package = {
        package: files for package, files in _list_user_files().items() if package not in ignored
    }
    known_files = set(get_traced_files(model)).union(*files_by_package.values())
    signatures = {path: read_signature(path) for path in known_files}
    if not any(_list_changed_files(package, signatures) for package in files_by_package):
        return set()
    model_files = find_dependencies(model).files + (
        list_local_files(model.path) if model.path else []
    )
    signatures = {path: read_signature(path) for path in model_files}
    real_paths = {path.resolve() for path in model_files}
    packages = {
        package
        for package, files in files_by_package.items()
        if any(path.resolve() in real_paths for path in files)
    }
    native_packages = {package for package in packages if has_extension_module(package)}
    for package in native_packages:
        own_signatures = {path: read_signature(path) for path in files_by_package[package]}
        if changed_files := _list_changed_files(package, own_signatures):
            raise _build_restart_error(changed_files[0], package)
    packages -= native_packages
    is_stale = any(_list_changed_files(package, signatures) for package in packages)
    return packages if is_stale else set()


@contextmanager
def unload_packages(packages: set[str], model: ModelSpec) -> Iterator[set[str]]:
    """Remove `packages` from `sys.modules`, and take a snapshot for those that the block imports.

    Yield the packages that the caller imported. They are restored on exit, because pickle and
    `importlib.reload` require the module object in `sys.modules` to be the caller's.
    """
    caller_packages = {package for package in packages if sys.modules[package] not in _snapshots}
    for package in packages:
        _delete_bytecode(package)
    caller_modules = remove_packages(caller_packages)
    remove_packages(packages)
    importlib.invalidate_caches()
    previous_names, import_time_ns = set(sys.modules), time.time_ns()
    try:
        yield caller_packages
    finally:
        files_by_package = _list_user_files()
        paths = set(get_traced_files(model)).union(*files_by_package.values())
        snapshot = _Snapshot(import_time_ns, {path: read_signature(path) for path in paths})
        for package in files_by_package.keys() - previous_names:
            _snapshots[sys.modules[package]] = snapshot
        remove_packages(caller_packages)
        sys.modules.update(caller_modules)


def check_installed_package(package: str) -> None:
    """Raise InputError if a loaded file of an installed package has changed since the last call."""
    if package not in sys.modules or is_user_package(package):
        return
    for path in list_module_files(package):
        # Exclude ctime, which changes when an installer hard-links the file elsewhere.
        signature = (read_signature(path) or ())[:2]
        if _installed_signatures.setdefault(path, signature) != signature:
            raise _build_restart_error(path, package)


def remove_packages(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove top-level packages and their submodules from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def is_user_package(package: str) -> bool:
    """Test whether a loaded top-level module is outside the Python installation."""
    attributes = getattr(sys.modules[package], "__dict__", {})
    locations = attributes.get("__path__") or [attributes.get("__file__") or ""]
    return any(map(is_user_file, locations))


def has_extension_module(package: str) -> bool:
    """Test for a loaded extension module, which prevents a second import of the package."""
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return any(path.name.endswith(suffixes) for path in list_module_files(package))


def list_module_files(package: str) -> list[Path]:
    """Return the files of a top-level package's loaded modules."""
    # Read `__dict__`, because attribute access can make a lazy module import its submodules.
    files = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
    )
    return [Path(file) for file in files if isinstance(file, str)]


def _list_user_files() -> dict[str, list[Path]]:
    """Return the loaded files of each of the user's top-level packages, except `__main__`."""
    return {
        name: list_module_files(name)
        for name, module in list(sys.modules.items())
        if "." not in name and not name.startswith("__") and name not in sys.stdlib_module_names
        if isinstance(module, ModuleType) and is_user_package(name)
    }


def _list_changed_files(package: str, signatures: dict[Path, FileSignature]) -> list[Path]:
    """Return the files that may have changed since `package` was imported.

    Without a snapshot, the import may have happened at any time since the process started.
    """
    start_ns = int((psutil.Process().create_time() - _CLOCK_MARGIN_S) * 1e9)
    snapshot = _snapshots.get(sys.modules[package], _Snapshot(start_ns, {}))

    def has_changed(path: Path, signature: FileSignature) -> bool:
        if path in snapshot.signatures:
            return signature != snapshot.signatures[path]
        return signature is None or max(signature[1:]) > snapshot.time_ns

    return [path for path, signature in signatures.items() if has_changed(path, signature)]


def _delete_bytecode(package: str) -> None:
    """Python validates bytecode by size and mtime in seconds, which can miss a quick edit."""
    for path in list_module_files(package):
        if path.suffix == ".py":
            with suppress(OSError):
                Path(importlib.util.cache_from_source(path)).unlink()


def _build_restart_error(path: Path, package: str) -> InputError:
    return InputError(
        f"{path} has changed since this Python process started, and the package '{package}' "
        "cannot be imported twice. Restart Python, so that results match the code on disk."
    )
