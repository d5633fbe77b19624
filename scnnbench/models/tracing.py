"""The subprocess of `find_dependencies`: builds a pickled `ModelSpec` and logs file reads."""

import os
import pickle
import secrets
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors

from scnnbench.models.dependencies import Dependencies
from scnnbench.models.python_files import (
    is_file,
    is_user_file,
    list_imported_names,
    list_local_files,
)
from scnnbench.models.spec import ModelSpec

_RECORDED_PACKAGES = frozenset({"torch", "numpy", "scnnbench"})  # in every record's `versions`
_READER_NAMES = ("open", "load", "read", "file", "__init__")
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")


class _Tracer:
    def __init__(self) -> None:
        self.read_paths: set[str] = set()
        self.written_paths: set[str] = set()
        self.executed_paths: set[str] = set()
        self.is_active = True

    def on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_active:
            return
        if event == "exec":  # also for a module that is loaded from cached bytecode
            self._add_path(self.executed_paths, getattr(args[0], "co_filename", None))
        elif event == "open" and args[2] & (os.O_WRONLY | os.O_CREAT):
            self._add_path(self.written_paths, args[0])
        elif event in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
            self._add_path(
                self.read_paths, None if _is_library_import(sys._getframe(1)) else args[0]
            )

    def on_call(self, frame: FrameType, event: str, callee: Any) -> None:
        """Record the paths that user code passes to a library function or a native function.

        Native code opens files without an audit event. Its arguments are not visible, so the
        caller's local variables are recorded instead.
        """
        caller = frame.f_back if event == "call" else frame if event == "c_call" else None
        if caller is None or not is_user_file(caller.f_code.co_filename):
            return
        function_name = frame.f_code.co_name if event == "call" else callee.__name__
        is_conversion = function_name in ("__fspath__", "__str__")
        if not is_conversion and not any(part in function_name for part in _READER_NAMES):
            return
        for name, value in list(frame.f_locals.items()):
            is_text = type(value) is str and not name.startswith("__")
            if (is_text or (is_conversion and isinstance(value, Path))) and is_file(Path(value)):
                self._add_path(self.read_paths, value)

    def wrap_safe_open(self) -> None:
        """Trace this native reader, which transformers and other libraries call internally."""
        safe_open = safetensors.safe_open

        def traced_safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
            self._add_path(self.read_paths, filename)
            return safe_open(filename, *args, **kwargs)

        vars(safetensors)["safe_open"] = traced_safe_open

    @staticmethod
    def _add_path(paths: set[str], path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            paths.add(str(Path(os.fsdecode(path)).absolute()))


def _is_library_import(frame: FrameType | None) -> bool:
    """Test whether a file is read by a library's import-time code, not by the user's code."""
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__") != "__main__"
        frame = frame.f_back
    return False


def trace_build(model: ModelSpec) -> Dependencies:
    """Build the model and return what it read. The audit hook stays installed afterwards."""
    tracer, failure_id = _Tracer(), None
    tracer.wrap_safe_open()
    from scnnbench.models.pytorch.loading import load_module_or_meta

    preloaded_names = set(sys.modules)
    is_user_file(__file__)  # initializes sysconfig, which is not reentrant, before the hooks do
    sys.addaudithook(tracer.on_audit_event)
    sys.setprofile(tracer.on_call)
    try:
        load_module_or_meta(model)
    except Exception:  # the job itself reports the error
        failure_id = secrets.token_hex()
    sys.setprofile(None)
    tracer.is_active = False
    modules = [sys.modules[name] for name in sys.modules.keys() - preloaded_names]
    module_files = {getattr(module, "__dict__", {}).get("__file__") or "" for module in modules}
    code_paths = _select_user_paths(tracer.executed_paths | module_files) - _select_user_paths(
        tracer.written_paths
    )
    # An import inside `forward` has not run yet.
    roots = [Path(entry).absolute() for entry in sys.path if is_user_file(os.fspath(entry))]
    sources = {path for path in code_paths if path.suffix.lower() == ".py" and is_file(path)}
    sources |= {file for path in sources for file in list_local_files(path, roots)}
    paths = code_paths | sources | _select_user_paths(tracer.read_paths - tracer.written_paths)
    files = sorted(filter(is_file, paths))
    return Dependencies(files, _find_packages(sources), sorted(paths - set(files)), failure_id)


def _select_user_paths(names: set[str]) -> set[Path]:
    return {
        Path(os.path.normpath(name))
        for name in names
        if is_user_file(name) and not name.startswith(_SYSTEM_DIRECTORIES)
        if "__pycache__" not in name and ".egg-info" not in name and ".dist-info" not in name
    }


def _find_packages(sources: set[Path]) -> dict[str, str]:
    """Return the versions of the installed distributions that `sources` import."""
    names = {name for path in sources if path.suffix == ".py" for name in list_imported_names(path)}
    names -= _RECORDED_PACKAGES | sys.stdlib_module_names
    distributions = metadata.packages_distributions() if names else {}
    return {
        distribution: metadata.version(distribution)
        for name in sorted(names)
        for distribution in distributions.get(name, ())
    }


if __name__ == "__main__":
    output = Path(sys.argv[1])
    result = trace_build(pickle.load(sys.stdin.buffer))
    with suppress(FileNotFoundError):  # the caller has exited
        output.write_bytes(pickle.dumps(result))
    os._exit(0)  # skip torch's teardown, and any thread that the model started
