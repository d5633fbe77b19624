"""Commands, the timing lock and CPU pinning on other platforms, with mocked system calls."""

import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest

from scnnbench.errors import InputError
from scnnbench.system import affinity, process_memory
from scnnbench.system.lock import acquire_timing_lock

WITHOUT_POSIX = """
import multiprocessing.connection, os, random, runpy, signal, subprocess, sys
import concurrent.futures.thread, logging, psutil, uuid

sys.modules["resource"] = sys.modules["fcntl"] = None
del os.fork, os.killpg, os.sched_getaffinity, os.sched_setaffinity
del signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGHUP, signal.pthread_kill
runpy.run_module("scnnbench", run_name="__main__")
"""


def run_without_posix(directory, command):
    arguments = [sys.executable, "-c", WITHOUT_POSIX, *command.split()]
    return subprocess.run(arguments, cwd=directory, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "command",
    [
        "profile lenet5",
        "compare lenet5 scnnb",
        "export lenet5 -o model.onnx",
        "run --jobs count",
    ],
)
def test_command_is_rejected_on_windows(tmp_path, command):
    process = run_without_posix(tmp_path, command)
    assert process.returncode == 2 and "WSL" in process.stderr, process.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("command", ["--help", "complexity lenet5", "run --jobs count --dry-run"])
def test_command_works_on_windows(tmp_path, command):
    process = run_without_posix(tmp_path, command)
    assert process.returncode == 0 and process.stdout, process.stderr


def test_doctor_skips_worker_checks_on_windows(tmp_path):
    rows = json.loads(run_without_posix(tmp_path, "doctor --format json").stdout)
    assert [row["status"] for row in rows] == ["passed"] * 3 + ["skipped"]
    assert "WSL" in rows[-1]["detail"]


@pytest.fixture
def nfs_lock_path(tmp_path, monkeypatch):
    """NFS emulates flock with a byte-range lock, which needs a descriptor open for writing."""
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    monkeypatch.setenv("SCNNBENCH_TIMING_LOCK", str(tmp_path / "lock"))
    return tmp_path / "lock"


def test_timing_lock_on_nfs(nfs_lock_path):
    for _ in range(2):  # a new file, then an existing one
        with acquire_timing_lock(lambda: pytest.fail("the lock is free")):
            assert nfs_lock_path.stat().st_mode & 0o777 == 0o666


def test_unusable_timing_lock_names_the_setting(nfs_lock_path, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_TIMING_LOCK", str(nfs_lock_path / "missing" / "lock"))
    with (
        pytest.raises(InputError, match="SCNNBENCH_TIMING_LOCK"),
        acquire_timing_lock(print),
    ):
        pass


def test_no_cores_are_pinned_where_pinning_is_unavailable(monkeypatch):
    def raise_permission_error(pid, cores):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", raise_permission_error, raising=False)
    assert affinity.rank_cores() == []
    monkeypatch.delattr(os, "sched_setaffinity")
    assert affinity.rank_cores() == []


def test_peak_memory_is_unknown_without_procfs(tmp_path, monkeypatch):
    monkeypatch.setattr(process_memory, "_STATUS_PATH", tmp_path / "missing")
    assert process_memory.measure_peak_growth(lambda: bytes(2**20)) is None
