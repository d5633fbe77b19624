"""The process that workers are forked from, and the request loop of each worker.

The server imports its library but no user code, and starts no thread and no CUDA context. Every
worker therefore starts within milliseconds, from the same state.
"""

import gc
import os
import pickle
import pkgutil
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError, JobError
from scnnbench.system.process_memory import release_freed_memory

_OUT_OF_MEMORY_MARKERS = ("out of memory", "allocate memory", "bad_alloc", "unable to allocate")


def serve_requests(descriptor: int) -> None:
    """Serve fork and wait requests on `descriptor`. On EOF, send SIGKILL to the process group."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the parent's death must not skip the cleanup
    control_conn = Connection(descriptor)
    modules, search_path, scratch_directory = control_conn.recv()
    try:
        for module in modules:
            import_module(module)
        sys.path[:] = search_path
        gc.freeze()  # otherwise each worker's collector would copy every page of the imports
        release_freed_memory()
        while True:
            request, pid = control_conn.recv()
            if request == "fork":
                control_conn.send(_fork_worker(control_conn, scratch_directory))
            else:
                control_conn.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except (EOFError, ConnectionError):  # the parent was killed before its own cleanup
        shutil.rmtree(scratch_directory, ignore_errors=True)
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)


def _fork_worker(control_conn: Connection, log_directory: Path) -> int:
    with socket.socket(fileno=os.dup(control_conn.fileno())) as control_socket:
        (descriptor,) = socket.recv_fds(control_socket, 1, 1)[1]
    if pid := os.fork():
        os.close(descriptor)
        return pid
    # Open until exit: on an earlier EOF, the parent's SIGKILL would replace the exit status.
    connection, exit_status = Connection(descriptor), 1
    try:
        control_conn.close()
        os.set_inheritable(descriptor, False)
        log_path = log_directory / f"{os.getpid()}.log"
        log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log_descriptor, 1)
        os.dup2(log_descriptor, 2)
        with suppress(OSError):  # the OOM killer should select a worker before the parent
            Path("/proc/self/oom_score_adj").write_text("1000")
        _serve_calls(connection)
    except SystemExit as exit_request:
        exit_status = exit_request.code if isinstance(exit_request.code, int) else 1
    finally:
        os._exit(exit_status)


def _serve_calls(connection: Connection) -> None:
    """Serve the "function", "instance" and "method" requests of `Worker`."""
    instance: Any = None
    while True:
        request = connection.recv_bytes()
        try:
            kind, name, args = pickle.loads(request)
            function = getattr(instance, name) if kind == "method" else pkgutil.resolve_name(name)
            result = function(*args)
            if kind == "instance":
                instance, result = result, None
        except Exception as error:
            result = _to_picklable_error(error)
        connection.send(result)


def _to_picklable_error(error: Exception) -> InputError | JobError:
    """Convert `error` to a type that the parent can unpickle without importing a library."""
    cause = error.__cause__ or error
    message = str(cause).lower()
    if isinstance(cause, MemoryError) or any(text in message for text in _OUT_OF_MEMORY_MARKERS):
        return JobError("The worker ran out of memory. Use a smaller batch size.")
    if isinstance(error, InputError | JobError):
        return error
    return JobError(f"{type(error).__name__}: {str(error).strip()[:600]}")
