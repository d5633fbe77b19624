import json
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.errors import JobError

INPUT_OPTION = "--input", "1x3x16x16"


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_worker_exit_fails_only_its_case_and_reports_the_cause(
    cli, models_file, short_timing_options
):
    options = "--batch", "1,2,3,4,5,6", "--format", "json"
    process = cli(
        "profile", "nets.py:Crashing", *INPUT_OPTION, *options, *short_timing_options, status=1
    )
    assert [row["batch"] for row in json.loads(process.stdout)] == [1, 6]
    failures = process.stderr.split("Failed: ")[1:]
    causes = "SIGSEGV", "SIGKILL", "out of memory", "status 7"
    assert [cause in message for cause, message in zip(causes, failures, strict=True)] == [True] * 4
    assert "nets.py" in failures[0]


def test_call_times_out():
    with (
        WorkerPool({"stdlib": []}, timeout_s=0.2) as pool,
        pytest.raises(JobError, match="timed out"),
    ):
        pool.run("stdlib", "signal:pause")


def test_idle_worker_is_terminated_before_the_timeout(monkeypatch):
    monkeypatch.setattr("scnnbench.backends.workers.pool.IDLE_TIMEOUT_S", 1)
    with (
        WorkerPool({"stdlib": []}, timeout_s=300) as pool,
        pytest.raises(JobError, match="used no CPU time"),
    ):
        pool.run("stdlib", "signal:pause")


def test_onnx_worker_has_no_torch_and_is_suspended_between_calls():
    with WorkerPool({"onnx": ["scnnbench.backends.onnxruntime.runner"]}, timeout_s=60) as pool:
        worker = pool.start_worker("onnx")
        assert not worker.call_function("sys:modules.__contains__", "torch")
        process = psutil.Process(worker.pid)
        assert wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        assert process.parent().num_threads() == 1
    assert wait_until(lambda: has_exited(worker.pid))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_terminated_job_leaves_no_process_or_file(cli, models_file, signal_number):
    (temporary_directory := cli.directory / "tmp").mkdir()
    job = subprocess.Popen(
        cli.build_command("profile", "nets.py:Blocking", *INPUT_OPTION),
        cwd=cli.directory,
        env={**os.environ, "TMPDIR": str(temporary_directory)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    assert wait_until((cli.directory / "pids").exists)
    job.send_signal(signal_number)
    assert "Traceback" not in job.communicate(timeout=60)[1]
    pids = [int(pid) for pid in (cli.directory / "pids").read_text().split()]
    assert wait_until(lambda: all(map(has_exited, pids)))
    assert not list(temporary_directory.glob("scnnbench-*"))


def test_suspended_worker_receives_a_request_larger_than_the_socket_buffer():
    with WorkerPool({"plain": []}, timeout_s=60) as pool, pool.start_worker("plain") as worker:
        worker.call_function("os:getpid")  # the worker is suspended after each call
        watchdog = threading.Timer(60, os.kill, (worker.pid, signal.SIGKILL))
        watchdog.start()
        try:
            assert worker.call_function("builtins:len", bytes(2**24)) == 2**24
        finally:
            watchdog.cancel()
