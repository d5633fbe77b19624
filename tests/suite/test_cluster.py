"""A real scheduler and two workers on loopback, each with its own directory and cache."""

import errno
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import scnnbench
from scnnbench import InputError
from scnnbench.data.preprocessing import load_run_dataset
from scnnbench.results.store import Store

distributed = pytest.importorskip("distributed")

WORKER_SCRIPT = """
import asyncio, sys
from distributed import Worker

async def serve():
    async with Worker(sys.argv[1], host="127.0.0.1", nthreads=2, dashboard=False,
                      dashboard_address="127.0.0.1:0", local_directory=".") as worker:
        await worker.finished()

asyncio.run(serve())
"""


@pytest.fixture
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    options["scheduler_kwargs"] = {"dashboard": False}
    with distributed.LocalCluster(n_workers=0, **options) as local_cluster:
        workers = []
        for directory in (tmp_path_factory.mktemp("host"), tmp_path_factory.mktemp("host")):
            command = [sys.executable, "-c", WORKER_SCRIPT, local_cluster.scheduler_address]
            env = os.environ | {"SCNNBENCH_CACHE": str(directory / "cache")}
            workers.append(
                subprocess.Popen(command, cwd=directory, env=env, stderr=subprocess.DEVNULL)
            )
        try:
            yield local_cluster.scheduler_address, workers, local_cluster
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def build_blocking_statement(flag_directory):
    """Return a statement that creates a file for its Dask worker, then waits for `resume`."""
    return (
        f"open(f'{flag_directory}/{{os.getppid()}}', 'w').close();"
        # The job must use the host's copies of the model and the dataset.
        f"assert '/cluster/' in __file__ and os.path.isdir('shades.' + 'npz');"
        f"assert any(os.path.exists('{flag_directory}/resume') or time.sleep(0.1)"
        " for _ in range(3000))"
    )


def test_job_of_killed_worker_is_reassigned(
    cli, write_config, write_model, cluster, wait_until, tmp_path_factory
):
    (address, workers, _), flag_directory = cluster, tmp_path_factory.mktemp("flags")
    write_model(build_blocking_statement(flag_directory))
    write_config("""
        [suites.s]
        jobs = ["train", "profile"]
        models = "nets.py:Net"
        datasets = "shades.npz"
        seeds = [0, 1]
        changes = { epochs = 3, batch_size = 8 }
        backends = "torch"
        batch_sizes = [1, 2]
        threads = 1
        budget = 0.05
        """)
    command = cli.build_command("run", "--cluster", address, "--no-report", "--format", "json")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            wait_until(
                lambda: len(list(flag_directory.iterdir())) == 2 or process.poll() is not None
            )
            workers[0].kill()
            (flag_directory / "resume").touch()
            rows = json.loads(process.communicate(timeout=600)[0])
        finally:
            process.kill()
    assert [row["status"] for row in rows] == ["done"] * 4, rows
    records = Store("results").read_all()[0]
    assert sorted(record.id for record in records) == sorted(row["id"] for row in rows)
    records_by_id = {record.id: record for record in records}
    run, timing = records_by_id[rows[0]["id"]], records_by_id[rows[2]["id"]]
    assert (run.model.path, run.command[:14]) == ("../nets.py", "scnnbench run ")
    assert load_run_dataset(run, Path("results")).info == run.dataset
    assert Store("results").get_weights_path(run.id).is_file()
    assert (
        timing.model.run_id == run.id and timing.to_summary()["test_accuracy"] == run.test_accuracy
    )
    # The workers computed the same keys as the local planner.
    assert set(scnnbench.run(out=None).status) == {"skipped"}
    assert set(scnnbench.run(cluster=address, out=None).status) == {"skipped"}
    assert len(Store("results").read_all()[0]) == 4


@pytest.mark.parametrize(("cause", "exit_status"), [("Ctrl-C", 130), ("scheduler exit", 1)])
def test_interruption_stops_remote_job(
    cli, write_config, cluster, wait_until, tmp_path, cause, exit_status
):
    address, workers, scheduler = cluster
    flag_path = tmp_path / "started"
    # Planning imports the file too, so only the host's copy blocks.
    statement = f"open('{flag_path}', 'w').close(); time.sleep(600)"
    Path("slow.py").write_text(f"import time\nif '/cluster/' in __file__: {statement}\n")
    write_config("[suites.s]\nmodels = 'slow.py:Net'\njobs = 'count'\ninput = '1x1x8x8'")
    command = cli.build_command("run", "--cluster", address)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: flag_path.exists() or process.poll() is not None)
        [job_process] = [
            child for worker in workers for child in psutil.Process(worker.pid).children()
        ]
        if cause == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            scheduler.close()
        assert "Traceback" not in process.communicate()[1] and process.returncode == exit_status
    wait_until(lambda: not job_process.is_running() or job_process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("address", ["", "bogus://127.0.0.1:1", "tcp://127.0.0.1", ":1"])
def test_malformed_address_is_rejected(write_config, address):
    with pytest.raises(InputError, match="Cannot connect to a Dask scheduler"):
        scnnbench.run(cluster=address, jobs="count")


def test_unreachable_scheduler_is_rejected(write_config, monkeypatch):
    monkeypatch.setattr("scnnbench.suite.executors.dask.CONNECT_TIMEOUT_S", 0.1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Cannot connect to a Dask scheduler"):
            scnnbench.run(cluster=f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}")


TRAIN_SUITE = """
    [suites.s]
    jobs = "train"
    models = "nets.py:Net"
    datasets = "shades.npz"
    changes = { epochs = 1, batch_size = 64, learning_rate = 1e-6 }
    """


def copy_throttled(source, target, bytes_per_s):
    with suppress(OSError):
        while chunk := source.recv(2**16):
            target.sendall(chunk)
            time.sleep(len(chunk) / bytes_per_s)
        target.shutdown(socket.SHUT_WR)


@pytest.fixture
def throttled_address(cluster):
    """The address of a proxy to the scheduler that forwards 2.5 MB/s."""
    scheduler = distributed.comm.get_address_host_port(cluster[0])

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(scheduler) as upstream:
                arguments = (self.request, upstream, 2.5e6)
                threading.Thread(target=copy_throttled, args=arguments, daemon=True).start()
                copy_throttled(upstream, self.request, 2.5e6)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"tcp://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


def list_worker_records(workers):
    directories = [Path(psutil.Process(worker.pid).cwd()) for worker in workers]
    return [path.stem for directory in directories for path in directory.rglob("train-*.json")]


def test_large_result_is_downloaded_over_slow_link(
    cli, write_config, write_model, cluster, throttled_address
):
    write_model(width=62_000)
    write_config(TRAIN_SUITE)
    [row] = cli.run_json("run", "--cluster", throttled_address, "--no-report")
    assert row["status"] == "done"
    assert Store("results").get_weights_path(row["id"]).stat().st_size > 16e6
    assert list_worker_records(cluster[1]) == []


def test_worker_keeps_result_until_it_is_stored(write_config, write_model, cluster, monkeypatch):
    address, (worker, spare_worker), _ = cluster
    spare_worker.kill()
    write_model()
    write_config(TRAIN_SUITE)

    def raise_disk_full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("scnnbench.suite.executors.dask.write_atomically", raise_disk_full)
        scnnbench.run(cluster=address, out=None)
    [record_id] = list_worker_records([worker])
    [row] = scnnbench.run(cluster=address, out=None).to_dict("records")
    assert (row["id"], row["status"]) == (record_id, "done")  # not trained again
    assert Store("results").get_weights_path(record_id).is_file()
    assert list_worker_records([worker]) == []


def test_worker_imports_module_from_callers_python_path(
    write_config, write_model, cluster, monkeypatch, tmp_path_factory
):
    write_model()
    library_directory = tmp_path_factory.mktemp("library")
    Path("sizes.py").rename(library_directory / "sizes.py")
    monkeypatch.syspath_prepend(library_directory)  # the workers have already started
    write_config("[suites.s]\nmodels = 'nets.py:Net'\njobs = 'count'\ninput = '1x1x8x8'")
    assert list(scnnbench.run(cluster=cluster[0], out=None).status) == ["done"]
    assert list(scnnbench.run(dry_run=True).status) == ["skipped"]
