"""Decoding in worker processes, for images so small that threads mostly wait for the GIL.

multiprocessing is not used: its workers would import, and so run again, an unguarded user script.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

import numpy as np

from scnnbench.data.decoding.image_file import Findings, Settings, decode_chunk, raise_pixel_limit
from scnnbench.data.source import SourceFile

ChunkDecoder = Callable[[list[SourceFile], Settings], tuple[np.ndarray, Findings]]


@contextmanager
def start_workers(worker_count: int) -> Iterator[ChunkDecoder]:
    """Yield a thread-safe `decode_chunk` that runs in the first idle worker."""
    idle_workers: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def decode_in_worker(
        files: list[SourceFile], settings: Settings
    ) -> tuple[np.ndarray, Findings]:
        worker = idle_workers.get()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((files, settings), worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            _stop_worker(worker)  # its later requests fail too, on the closed pipe
            return decode_chunk(files, settings)
        finally:
            idle_workers.put(worker)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        for _ in range(worker_count):
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl+C is the parent's to handle
            )
            stack.callback(_stop_worker, worker)
            idle_workers.put(worker)
        yield decode_in_worker


def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), worker:  # closes the pipes and waits
        worker.kill()


def _serve_requests() -> None:
    with raise_pixel_limit(), suppress(EOFError, BrokenPipeError):  # the parent has exited
        while True:
            pickle.dump(decode_chunk(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_requests()
