"""A subprocess that runs job batches, so that a crash fails only the current batch.

It does not use multiprocessing, which would re-run the caller's script and is unavailable in a
Dask worker. The subprocess exits when its standard input is closed.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from scnnbench.suite.jobs.base import JobResult, ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch

SHUTDOWN_TIMEOUT_S = 3.0  # between SIGINT and SIGKILL
PROGRESS_INTERVAL_S = 0.5
START_EVENT = ProgressEvent("starting")


class JobProcess:
    """The parent's handle of the subprocess.

    Args:
        argv: The command line that the records name.
        environment: Variables to add to the parent's environment.
        working_directory: Default: the parent's.
        import_directories: Searched before the parent's `sys.path`.
    """

    def __init__(
        self,
        argv: list[str],
        environment: Mapping[str, str] | None = None,
        working_directory: Path | None = None,
        import_directories: Sequence[Path] = (),
    ) -> None:
        self.connection, child_connection = Pipe()
        search_path = [*import_directories, *map(Path, sys.path)]
        python_path = os.pathsep.join(str(directory.absolute()) for directory in search_path)
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_connection.fileno()), *argv],
                stdin=subprocess.PIPE,
                stdout=2,  # keep a model's output out of the command's results
                pass_fds=[child_connection.fileno()],
                env={**os.environ, "PYTHONPATH": python_path, **(environment or {})},
                cwd=working_directory,
                start_new_session=True,
            )
        self._batch: JobBatch | None = None
        self.progress = START_EVENT

    def start(self, batch: JobBatch) -> None:
        self._batch, self.progress = batch, START_EVENT
        with suppress(OSError):  # the process has exited, which `poll` reports
            self.connection.send(batch)

    def poll(self, timeout_s: float = 0) -> list[JobResult] | None:
        """Update `progress`, and return the batch's results if it has finished."""
        assert self._batch is not None
        results = None
        try:
            if self.connection.poll(timeout_s):
                message = self.connection.recv()
                if isinstance(message, ProgressEvent):
                    self.progress = message
                else:
                    results = message
            elif self._process.poll() is not None and not self.connection.poll():
                raise EOFError  # it has exited, but one of its children keeps the pipe open
        except (EOFError, OSError):
            results = self._batch.create_failures(_describe_exit(self._process.wait()))
        if results is not None:
            self._batch = None
        return results

    def interrupt(self) -> None:
        """Ask the process to exit, without waiting."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        """Interrupt the process, then kill its process group."""
        self.interrupt()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SHUTDOWN_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.connection.close()


def _describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"The worker process exited with status {return_code}."
    signal_number = -return_code
    hint = ", possibly because memory ran out" if signal_number == signal.SIGKILL else ""
    description = signal.strsignal(signal_number)
    return f"The worker process was terminated by signal {signal_number} ({description}){hint}."


def _serve_batches(connection: Connection) -> None:
    last_sent_time = 0.0

    def send_progress(event: ProgressEvent) -> None:
        nonlocal last_sent_time
        is_due = time.monotonic() - last_sent_time > PROGRESS_INTERVAL_S
        if is_due or event.fraction == 0 or event.is_blocked:
            last_sent_time = time.monotonic()
            connection.send(event)

    while True:
        batch: JobBatch = connection.recv()
        connection.send(batch.run(send_progress))


def _exit_on_eof(descriptor: int) -> None:
    """On EOF, send SIGINT to the main thread, and later SIGKILL to the process group."""
    os.read(descriptor, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    connection, sys.argv = Connection(int(sys.argv[1])), sys.argv[2:] or [""]
    stdin_descriptor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # input() in a model raises instead of blocking
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        threading.Thread(target=_exit_on_eof, args=[stdin_descriptor], daemon=True).start()
        _serve_batches(connection)
    sys.stdout.flush()
    os._exit(0)  # skip torch's teardown, which takes half a second


if __name__ == "__main__":
    _main()
