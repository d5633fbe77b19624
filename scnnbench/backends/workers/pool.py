"""The parent's side of worker processes: starting, calling, suspending and terminating them."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Concatenate, Self

import psutil

from scnnbench.backends.durations import DEFAULT_TIMEOUT_S
from scnnbench.errors import InputError, JobError
from scnnbench.system.machine import require_posix

IDLE_TIMEOUT_S = 30  # a worker that uses no CPU time for this long is assumed deadlocked
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle thread pool would be forked, and would spin
    "ORT_DISABLE_TELEMETRY": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # no compiler processes remain during timing
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # an import that looks for a GPU must not initialize CUDA
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}
# These would silently override a case's thread count, affinity, precision or backend.
_EXCLUDED_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_DYNAMIC"),
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS"),
)
_SERVER_SCRIPT = (
    "import sys; sys.path += sys.argv[2:]; "
    "from scnnbench.backends.workers.fork_server import serve_requests; "
    "serve_requests(int(sys.argv[1]))"
)


class ForkServer:
    """Starts a fork server that imports `modules`, and sends it requests."""

    def __init__(self, modules: Sequence[str], log_directory: Path) -> None:
        self.log_directory = log_directory
        self._log_path = log_directory / "fork-server.log"
        self._control_conn, child_conn = Pipe()
        environment = {
            name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES
        }
        arguments = [str(child_conn.fileno()), *map(str, sys.path)]
        with child_conn, self._log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVER_SCRIPT, *arguments],
                env=environment | _WORKER_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[child_conn.fileno()],
                process_group=0,  # Ctrl-C reaches only the parent, which terminates this group
            )
        self._control_conn.send((modules, sys.path, log_directory))

    def fork_worker(self) -> tuple[int, Connection]:
        """Return a new worker's pid and a connection to it."""
        parent_conn, child_conn = Pipe()
        with (
            child_conn,
            self._translate_disconnect(),
            socket.socket(fileno=os.dup(self._control_conn.fileno())) as control_socket,
        ):
            control_socket.setblocking(True)  # overrides the caller's socket.setdefaulttimeout
            self._control_conn.send(("fork", None))
            socket.send_fds(control_socket, [b"."], [child_conn.fileno()])
            return self._control_conn.recv(), parent_conn

    def reap_worker(self, pid: int) -> int:
        """Return the worker's exit status. Until this call, `pid` cannot be reused."""
        with self._translate_disconnect():
            self._control_conn.send(("wait", pid))
            exit_status: int = self._control_conn.recv()
            return exit_status

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control_conn.close()

    @contextmanager
    def _translate_disconnect(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            log_tail = _read_log_tail(self._log_path)
            raise JobError(f"Cannot start a worker: the fork server exited.{log_tail}") from None


class Worker:
    """A process that is suspended between calls, so that its threads cannot spin during another
    case's samples. A call raises the worker's error, or JobError if it dies or times out."""

    def __init__(self, server: ForkServer, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self.pid, self._connection = server.fork_worker()
        self._process = psutil.Process(self.pid)
        self._cpu_time_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def call_function(self, reference: str, *args: Any) -> Any:
        """Call the `module:function` that `reference` names."""
        return self._send_request("function", reference, args)

    def create_instance(self, reference: str, *args: Any) -> None:
        """Instantiate the `module:Class` that `reference` names, for `call_method`."""
        self._send_request("instance", reference, args)

    def call_method[**P, R](
        self, method: Callable[Concatenate[Any, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call the instance's override of `method`, which is given as in `Runner.warm_up`."""
        assert not kwargs, "worker calls take positional arguments only"
        result: R = self._send_request("method", method.__name__, args)
        return result

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def get_cpu_time_s(self) -> float:
        if not self.is_closed:
            with suppress(psutil.Error):
                self._cpu_time_s = sum(self._process.cpu_times()[:4])
        return self._cpu_time_s

    def close(self) -> int | None:
        """Kill the process. Return its exit status, or None if it was closed already."""
        if self.is_closed:
            return None
        self.get_cpu_time_s()  # caches the final value
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self._connection.close()
        return self._server.reap_worker(self.pid)

    def _send_request(self, kind: str, name: str, args: tuple[Any, ...]) -> Any:
        try:
            # First, since sending blocks until the worker reads what exceeds the socket's buffer.
            os.kill(self.pid, signal.SIGCONT)
            self._connection.send((kind, name, args))
            self._wait_for_reply(name.rpartition(":")[2])
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise JobError(self._describe_exit()) from None
        os.kill(self.pid, signal.SIGSTOP)
        if isinstance(reply, InputError | JobError):
            raise reply
        return reply

    def _wait_for_reply(self, call_name: str) -> None:
        idle_since = start = time.monotonic()
        previous_cpu_s = -math.inf
        while not self._connection.poll(min(2, self._timeout_s)):
            # A surviving child of the worker can keep the pipe open.
            if self._process.status() == psutil.STATUS_ZOMBIE:
                raise EOFError
            now, cpu_s = time.monotonic(), self._get_process_tree_cpu_s()
            if abs(cpu_s - previous_cpu_s) > 0.1:
                idle_since, previous_cpu_s = now, cpu_s
            if now - start >= self._timeout_s:
                raise JobError(
                    f"The worker timed out after {self._timeout_s:g} s in `{call_name}`. If the "
                    "model needs longer, raise --timeout."
                )
            if now - idle_since >= IDLE_TIMEOUT_S * max(1, self._timeout_s / DEFAULT_TIMEOUT_S):
                raise JobError(
                    f"The worker used no CPU time for {now - idle_since:.0f} s in `{call_name}` "
                    "and is assumed deadlocked."
                )

    def _get_process_tree_cpu_s(self) -> float:
        total_s = self.get_cpu_time_s()
        with suppress(psutil.Error):  # a child, such as a compiler, can exit during the loop
            for child in self._process.children(recursive=True):
                total_s += sum(child.cpu_times()[:4])
        return total_s

    def _describe_exit(self) -> str:
        exit_status = self.close() or 0
        if exit_status == -signal.SIGKILL:
            return "The worker was killed (SIGKILL), most likely for running out of memory."
        if exit_status < 0:
            signal_name = signal.Signals(-exit_status).name
            cause = f"crashed with {signal_name} ({signal.strsignal(-exit_status)})"
        else:
            cause = f"exited with status {exit_status}"
        log_tail = _read_log_tail(self._server.log_directory / f"{self.pid}.log")
        return f"The worker {cause}.{log_tail}"


class WorkerPool:
    """A fork server for each library, and a scratch directory that all workers share."""

    def __init__(self, preload_modules: dict[str, list[str]], timeout_s: float) -> None:
        self._preload_modules, self._timeout_s = preload_modules, timeout_s
        self._servers: dict[str, ForkServer] = {}
        self._workers: list[Worker] = []
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        require_posix("profile")
        directory = tempfile.TemporaryDirectory(prefix="scnnbench-", ignore_cleanup_errors=True)
        self.scratch_directory = Path(self._exit_stack.enter_context(directory))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def start_server(self, library: str) -> ForkServer:
        """Start the library's fork server if necessary, without waiting for its imports."""
        if library not in self._servers:
            server = ForkServer(self._preload_modules[library], self.scratch_directory)
            self._servers[library] = server
            self._exit_stack.callback(server.close)
        return self._servers[library]

    def start_worker(self, library: str) -> Worker:
        self._workers = [worker for worker in self._workers if not worker.is_closed]
        self._workers.append(worker := Worker(self.start_server(library), self._timeout_s))
        return worker

    def get_cpu_time_s(self) -> float:
        """Return the workers' total CPU time. Starting a worker drops the closed ones from it."""
        return sum(worker.get_cpu_time_s() for worker in self._workers)

    def run(self, library: str, function: str, *args: Any) -> Any:
        """Call `module:function` in a new worker, and terminate the worker."""
        with self.start_worker(library) as worker:
            return worker.call_function(function, *args)


def _read_log_tail(log_path: Path) -> str:
    """Return a sentence with the innermost frame of a crash report, or else the last line."""
    with log_path.open("rb") as file:
        file.seek(max(0, log_path.stat().st_size - 16_000))
        text = file.read().decode(errors="replace")
    crash_frames = text.partition("Current thread")[2].splitlines()[1:2]
    lines = crash_frames or text.strip().splitlines()[-1:]
    return f" Last output: {lines[0].strip()[:300]}" if lines else ""
