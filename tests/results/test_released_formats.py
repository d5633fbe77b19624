"""Backward compatibility with the files of released versions. Never regenerate those files."""

import json
import shutil
from pathlib import Path

import pytest

import scnnbench
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.results.store import Store


@pytest.fixture
def results_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "results"


def load_stored_run(results_directory):
    return Store(results_directory).load_training_run(
        next(results_directory.glob("train-*.json")).stem
    )


def test_records_round_trip_without_loss(results_directory):
    records, errors = Store(results_directory).read_all()
    assert sorted(record.kind for record in records) == ["count", "profile", "train"]
    assert errors == []
    for record in records:
        expected = json.loads((results_directory / f"{record.id}.json").read_text(encoding="utf-8"))
        assert record.model_dump(mode="json", exclude_unset=True) == expected


def test_weights_load_by_run_id(results_directory):
    module = load_module(resolve_model(load_stored_run(results_directory).id))
    assert module.bn1.num_batches_tracked == 16


@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_checkpoints_resume(results_directory, engine):
    expected, events = load_stored_run(results_directory).history[-1].train_loss, []
    options = {"epochs": 4, "batch_size": 8, "learning_rate": 0.01, "precision": "fp32"}
    run = scnnbench.train(
        "net.toml", "halves.npz", device="cpu", engine=engine, on_progress=events.append, **options
    )
    assert events[0].done == 2
    assert run.history[-1]["train_loss"] == pytest.approx(expected, rel=1e-3)
