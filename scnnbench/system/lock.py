"""The lock with which the timing jobs of one machine exclude each other."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from scnnbench.errors import InputError

# Not under the cache directory or TMPDIR, which differ between users and jobs on one machine.
DEFAULT_LOCK_PATH = "/tmp/scnnbench-timing.lock"


@contextmanager
def acquire_timing_lock(on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the lock that serializes timing jobs on this machine.

    The kernel releases the lock when the process exits, even after a crash.

    Args:
        on_wait: Called once, before blocking, if another process holds the lock.

    Raises:
        InputError: The lock file cannot be opened or locked.

    Example:
        >>> with acquire_timing_lock(on_wait=lambda: None):
        ...     pass
    """
    import fcntl

    path = os.environ.get("SCNNBENCH_TIMING_LOCK") or DEFAULT_LOCK_PATH
    with ExitStack() as stack:
        try:
            descriptor = _open_lock_file(path)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(
                f"Cannot acquire the timing lock {path}: {error.strerror}. Set "
                "SCNNBENCH_TIMING_LOCK to a writable file on a local file system."
            ) from None
        yield


def _open_lock_file(path: str) -> int:
    """Open for writing where permitted, which an exclusive flock requires on NFS."""
    with suppress(FileExistsError):  # O_CREAT is denied on another user's file in /tmp
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # some file systems have no permission bits
            os.fchmod(descriptor, 0o666)  # writable by all users, regardless of the umask
        return descriptor
    with suppress(PermissionError):
        return os.open(path, os.O_RDWR)
    return os.open(path, os.O_RDONLY)
