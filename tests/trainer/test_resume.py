"""Repeating an interrupted call must produce the history of an uninterrupted run."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import scnnbench
from scnnbench.errors import InputError, JobError

OPTIONS = {"epochs": 4, "batch_size": 32, "learning_rate": 0.01, "threads": 1, "device": "cpu"}


@pytest.fixture
def run_job(train_model, tmp_path, model_path, monkeypatch):
    """Return a function that trains, and returns the run and the epoch count it resumed from."""
    monkeypatch.setattr("scnnbench.trainer.run.CHECKPOINT_INTERVAL_S", 0)

    def train_with_progress(results="results", interrupt_at=None, **options):
        completed_epochs = []

        def record_progress(progress):
            completed_epochs.append(progress.done)
            if interrupt_at and progress.done >= interrupt_at:
                raise KeyboardInterrupt

        options = OPTIONS | options | {"results": tmp_path / results}
        run = train_model(model_path, on_progress=record_progress, **options)
        return run, completed_epochs[0]

    return train_with_progress


def drop_timings(history):
    return [{key: value for key, value in epoch.items() if key != "seconds"} for epoch in history]


def interrupt_job(run_job, **options):
    with pytest.raises(KeyboardInterrupt):
        run_job(interrupt_at=2.5, **options)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_resumed_run_matches_uninterrupted_run(run_job, tmp_path, engine, optimizer):
    options = {"engine": engine, "optimizer": optimizer, "flip": True}
    interrupt_job(run_job, **options)
    resumed, resumed_epochs = run_job(**options)
    assert resumed_epochs == 2
    assert drop_timings(resumed.history) == drop_timings(
        run_job("uninterrupted", **options)[0].history
    )
    assert not list(tmp_path.glob("results/checkpoints/*.safetensors"))


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("engine", ["auto", "triton"])
def test_cuda_run_resumes(run_job, engine, optimizer):
    """The comparison is approximate, since the order of GPU reductions is nondeterministic."""
    options = {"device": "cuda", "precision": "fp32", "optimizer": optimizer, "learning_rate": 3e-4}
    options["engine"] = engine
    interrupt_job(run_job, **options)
    (resumed, resumed_epochs), (uninterrupted, _) = (
        run_job(**options),
        run_job("uninterrupted", **options),
    )
    assert resumed_epochs == 2
    for actual, expected in zip(
        drop_timings(resumed.history), drop_timings(uninterrupted.history), strict=True
    ):
        assert actual["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-2)


def test_sparse_kernels_are_deterministic(run_job, edit_model):
    """Kernels are selected per step, and threads split the reductions. Most are fp32 only."""
    wide_layers = '{ type = "max_pool" }, { type = "dense", units = 256 }'
    edit_model('{ type = "dense", units = 32 }', wide_layers)
    options = {"threads": 2, "batch_size": 128, "precision": "fp32"}
    interrupt_job(run_job, **options)
    resumed, uninterrupted = run_job(**options)[0], run_job("uninterrupted", **options)[0]
    assert drop_timings(resumed.history) == drop_timings(uninterrupted.history)


@pytest.mark.parametrize("change", [{"seed": 1}, {"epochs": 5}, {"engine": "stock"}, {"shift": 3}])
def test_different_job_does_not_resume(run_job, change):
    interrupt_job(run_job)
    assert run_job(**change)[1] == 0
    assert run_job()[1] == 2


def test_run_resumes_with_the_defaults_that_it_started_with(
    model_path, dataset_path, tmp_path, monkeypatch
):
    """The default recipe of a user's model was `fast` in version 0.2.1."""
    monkeypatch.setattr("scnnbench.trainer.run.CHECKPOINT_INTERVAL_S", 0)
    options = {"epochs": 3, "threads": 1, "device": "cpu", "results": tmp_path / "results"}

    def interrupt_in_second_epoch(progress):
        if progress.done > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scnnbench.train(
            model_path,
            dataset_path,
            recipe="fast",
            on_progress=interrupt_in_second_epoch,
            **options,
        )
    events = []
    run = scnnbench.train(model_path, dataset_path, on_progress=events.append, **options)
    assert (run.recipe, events[0].done) == ("fast", 1)
    assert scnnbench.train(model_path, dataset_path, **options).recipe == "default"


def test_edited_model_does_not_resume(run_job, edit_model):
    interrupt_job(run_job)
    edit_model("0.2", "0.3")
    assert run_job()[1] == 0


def test_resuming_on_other_hardware_is_recorded(run_job):
    interrupt_job(run_job)
    assert list(run_job(threads=2)[0].record.epochs_by_hardware.values()) == [2, 2]


def test_corrupt_checkpoint_error_names_the_file(run_job, tmp_path):
    interrupt_job(run_job)
    (checkpoint_path,) = tmp_path.glob("results/checkpoints/*.safetensors")
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{checkpoint_path.name}.*Delete it"):
        run_job()


def test_newer_checkpoint_is_not_reported_as_corrupt(run_job, tmp_path):
    interrupt_job(run_job)
    (checkpoint_path,) = tmp_path.glob("results/checkpoints/*.safetensors")
    newer_content = checkpoint_path.read_bytes().replace(
        rb"format_version\":1", rb"format_version\":2"
    )
    checkpoint_path.write_bytes(newer_content)
    with pytest.raises(InputError, match=r"needs a newer scnnbench\.$"):
        run_job()
    assert checkpoint_path.read_bytes() == newer_content


def test_full_disk_preserves_the_last_checkpoint(run_job, monkeypatch):
    interrupt_job(run_job)
    original_write = Path.write_bytes

    def write_half(path, content):
        original_write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(JobError, match="No space left"):
        patch.setattr(Path, "write_bytes", write_half)
        run_job()
    resumed, resumed_epochs = run_job()
    assert resumed_epochs == 2
    assert drop_timings(resumed.history) == drop_timings(run_job("uninterrupted")[0].history)


# Runs the command line, and sends a signal to itself after its second checkpoint.
SIGNAL_SCRIPT = """
import os, sys
from scnnbench.cli import main
from scnnbench.trainer import checkpoint, run
run.CHECKPOINT_INTERVAL_S = 0
original_write, signal_number = checkpoint.write_checkpoint, int(sys.argv.pop(1))
def write_then_signal(path, state, metadata):
    original_write(path, state, metadata)
    if len(metadata.history) == 2:
        os.kill(os.getpid(), signal_number)
checkpoint.write_checkpoint = write_then_signal
main()
"""


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)]
)
def test_command_resumes_after_signal(
    run_job, tmp_path, model_path, dataset_path, signal_number, exit_code
):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()]
    command = [
        sys.executable,
        "-c",
        SIGNAL_SCRIPT,
        str(signal_number.value),
        "train",
        model_path,
        "--dataset",
        dataset_path,
    ]
    process = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == exit_code
    assert "Traceback" not in process.stderr
    resumed, resumed_epochs = run_job()
    assert resumed_epochs == 2
    assert drop_timings(resumed.history) == drop_timings(run_job("uninterrupted")[0].history)
