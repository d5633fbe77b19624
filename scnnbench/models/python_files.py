"""Static analysis of a model's Python file: its imports and the data files that it names."""

import ast
import importlib.util
import os
import site
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

_DATA_SUFFIXES = (
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".npy", ".npz", ".pkl"),
    *(".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors"),
)


def list_import_roots(path: Path) -> list[Path]:
    """Return the directories that are searched for the file's imports, in order.

    These are the file's directory, as with `python file.py`; the parent of its outermost package;
    and the working directory, if it contains the file.
    """
    roots = [path.parent, find_package_root(path)]
    if path.is_relative_to(Path.cwd()):
        roots.append(Path.cwd())
    return list(dict.fromkeys(roots))


def find_package_root(path: Path) -> Path:
    """Return the nearest ancestor directory that is not a package."""
    return next(
        directory for directory in path.parents if not (directory / "__init__.py").is_file()
    )


@cache
def is_user_file(filename: str) -> bool:
    """Test for a path outside the standard library, site-packages and scnnbench."""
    if not filename or filename.startswith("<"):  # such as "<frozen os>"
        return False
    return not (os.path.realpath(filename) + os.sep).startswith(_list_library_directories())


@cache
def _list_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])]
    directories += [entry for entry in site.getsitepackages() if entry.endswith("-packages")]
    directories += [site.getusersitepackages(), str(Path(sysconfig.get_path("stdlib"), "../DLLs"))]
    return tuple(os.path.realpath(directory) + os.sep for directory in directories)


def is_installed_module(name: str) -> bool:
    """Test whether the top-level module `name` is in site-packages or the standard library."""
    spec = importlib.util.find_spec(name)
    locations = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return not any(map(is_user_file, locations))


def walk_source(path: Path) -> Iterator[ast.AST]:
    """Yield all syntax nodes of a Python file, or none if it cannot be parsed."""
    with suppress(SyntaxError, ValueError):  # reported when the model is imported
        yield from ast.walk(ast.parse(path.read_bytes()))


def list_imported_names(path: Path) -> set[str]:
    """Return the top-level modules of the file's absolute imports."""
    names: list[str] = []
    for node in walk_source(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def list_local_files(entry_file: Path, import_path: Sequence[Path] | None = None) -> list[Path]:
    """Return `entry_file`, its transitive local imports, and the data files that they name.

    With `import_path`, return only Python files: those in these directories that this process
    would import, and not those that an earlier entry of `sys.path` shadows.
    """
    roots = list_import_roots(entry_file) if import_path is None else list(import_path)
    packages = entry_file.parents[: entry_file.parents.index(find_package_root(entry_file))]
    files = list(
        dict.fromkeys([entry_file, *(directory / "__init__.py" for directory in packages)])
    )
    visited = set(files)
    for path in files:  # the list grows during iteration
        if path.suffix.lower() != ".py":
            continue
        for candidate in _iterate_referenced_paths(path, roots, import_path is not None):
            if candidate not in visited and is_file(candidate):
                files.append(candidate)
            visited.add(candidate)
    return [path for path in files if import_path is None or path.suffix.lower() == ".py"]


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but return False for an invalid path, such as one that is too long."""
    with suppress(OSError):
        return path.is_file()
    return False


def _iterate_referenced_paths(path: Path, roots: list[Path], skip_shadowed: bool) -> Iterator[Path]:
    for node in walk_source(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for root in path.parents[level - 1 : level] if level else roots:
                for alias in node.names:
                    name = f"{package}.{alias.name}".lstrip(".")
                    if level or not skip_shadowed or _is_imported_from(name, root):
                        yield from _iterate_module_paths(root, name)
        elif isinstance(node, ast.Constant) and str(node.value).endswith(_DATA_SUFFIXES):
            data_path = Path(str(node.value))
            if not data_path.anchor and ".." not in data_path.parts:
                yield from (root / data_path for root in (path.parent, *roots))


def _is_imported_from(module_name: str, root: Path) -> bool:
    """Test whether this process finds the top-level package of `module_name` in `root`."""
    try:
        spec = importlib.util.find_spec(module_name.partition(".")[0])
    except ValueError:  # a module that was created without a spec
        return False
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(Path(location).parent.resolve() == root.resolve() for location in locations)


def _iterate_module_paths(directory: Path, module_name: str) -> Iterator[Path]:
    for part in filter(None, module_name.split(".")):
        yield directory / f"{part}.py"
        directory /= part
        yield directory / "__init__.py"
