import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import scnnbench
from scnnbench.results.store import Store
from scnnbench.suite.executors import local
from scnnbench.system import machine

# Planning imports the file too, in a tracing process, so it blocks only in a job's worker.
BLOCKING_SOURCE = """
import sys, time
if sys.modules["__main__"].__spec__.name.endswith("local_worker"):
    open("started", "w").close()
    time.sleep(600)
"""


def test_suite_counts_trains_times_and_reports(cli, write_config, write_model, monkeypatch):
    write_model()
    write_config("""
        [suites.s]
        models = "nets.py:Net"
        datasets = "shades.npz"
        changes = { epochs = 3, batch_size = 8 }
        budget = 0.05
        threads = 1
        """)
    rows = cli.run_json("run")
    statuses = [(row["kind"], row["status"]) for row in rows]
    assert statuses == [("count", "done"), ("train", "done"), ("profile", "done")]
    count, run, timing = Store("results").read_all()[0]
    assert [row["id"] for row in rows] == [count.id, run.id, timing.id]
    assert rows[0]["macs"] == 64 * 4 + 4 * 2 and rows[1]["test_accuracy"] == 1
    assert timing.model.run_id == run.id and run.command == "scnnbench run --format json"
    assert "Net" in Path("report/README.md").read_text()

    rerun = scnnbench.run(out=None)
    assert set(rerun.status) == {"skipped"} and list(rerun.id) == [row["id"] for row in rows]
    assert list(scnnbench.run(dry_run=True, retime=True).status) == ["skipped", "skipped", "to do"]
    monkeypatch.setattr(machine.platform, "node", lambda: "another host")
    assert list(scnnbench.run(dry_run=True).status) == ["skipped", "skipped", "to do"]
    Store("results").get_weights_path(run.id).unlink()
    assert list(scnnbench.run(dry_run=True).status) == ["skipped", "skipped", "left out"]


@pytest.mark.parametrize(
    ("stored_device", "requested_device", "gpus", "expected_status"),
    [
        ("cpu", "auto", (), "skipped"),
        ("cpu", "auto", ("a GPU",), "to do"),
        ("auto", "cpu", (), "skipped"),
        ("auto", "cuda", (), "to do"),
    ],
)
def test_auto_device_is_equivalent_to_the_selected_device(
    write_config, write_model, monkeypatch, stored_device, requested_device, gpus, expected_status
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(machine, "_list_gpu_names", lambda: gpus)
    write_model()
    scnnbench.train("nets.py:Net", "shades.npz", epochs=1, device=stored_device)
    write_config(f"""
        [suites.s]
        jobs = "train"
        models = "nets.py:Net"
        datasets = "shades.npz"
        changes = {{ epochs = 1 }}
        train_device = "{requested_device}"
        """)
    (row,) = scnnbench.run(dry_run=True).to_dict("records")
    assert row["status"] == expected_status
    assert (row.get("test_accuracy") is not None) == (expected_status == "skipped")


def test_crash_or_exception_fails_only_its_job(cli, write_config, write_model):
    write_model()
    write_config("""
        [suites.s]
        jobs = "count"
        input = [1, 1, 8, 8]
        models = [
            { source = "nets.py:Net", name = "crashes", args = { failure = "crash" } },
            { source = "nets.py:Net", name = "raises", args = { failure = "raise" } },
            "tiny",
        ]
        [[suites.s.grids]]
        [[suites.s.grids]]
        """)
    process = cli("run", "--no-report", "--format", "json", status=1)
    crashed, raised, succeeded = json.loads(process.stdout)
    assert "signal 6" in crashed["cause"] and "no such layer" in raised["cause"]
    assert succeeded["status"] == "done" and "2 of 3 jobs failed" in process.stderr


def test_unavailable_dataset_fails_only_its_jobs(write_config, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_CACHE", "empty")
    write_config("[suites.s]\nmodels = 'tiny'\ndatasets = 'cifar10'")
    with pytest.warns(UserWarning, match=r"Put cifar-10-python\.tar\.gz"):
        assert list(scnnbench.run(out=None).status) == ["done", "failed", "left out"]


@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_signal_stops_worker_and_keeps_finished_jobs(
    cli, write_config, wait_until, signal_number, exit_status
):
    Path("slow.py").write_text(BLOCKING_SOURCE)
    write_config("[suites.s]\nmodels = ['tiny', 'slow.py:Net']\njobs = 'count'\ninput = '1x1x8x8'")
    with subprocess.Popen(cli.build_command("run"), stderr=subprocess.PIPE, text=True) as process:
        wait_until(Path("started").exists)
        [worker] = psutil.Process(process.pid).children(recursive=True)
        assert all(connection.status != "LISTEN" for connection in worker.net_connections())
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1] and process.returncode == exit_status
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert list(scnnbench.run(dry_run=True).status) == ["skipped", "to do"]


def test_training_runs_on_all_gpus_concurrently(write_config, write_model, monkeypatch):
    """The GPUs are fake, so torch uses the CPU. Each job blocks until both GPUs have one."""
    monkeypatch.setattr(local, "list_assignable_gpus", lambda: ["GPU-a", "GPU-b"])
    write_model(
        "os.makedirs('gpus/' + os.environ['CUDA_VISIBLE_DEVICES'], exist_ok=True);"
        "assert any(len(os.listdir('gpus')) == 2 or time.sleep(0.1) for _ in range(3000))"
    )
    write_config("[suites.s]\nmodels = 'nets.py:Net'\ndatasets = 'shades.npz'\nepochs = 1")
    frame = scnnbench.run(jobs="train", min_seeds=3, out=None)
    assert list(frame.status) == ["done"] * 3
    assert sorted(path.name for path in Path("gpus").iterdir()) == ["GPU-a", "GPU-b"]


@pytest.mark.cuda
def test_suite_runs_on_cuda(write_config):
    write_config("[suites.s]\nmodels = 'tiny'\ndatasets = 'shades.npz'\nepochs = 1\nbudget = 0.05")
    assert set(scnnbench.run(device="cuda", out=None).status) == {"done"}
    assert [record.device for record in Store("results").read_all()[0][1:]] == ["cuda", "cuda"]
