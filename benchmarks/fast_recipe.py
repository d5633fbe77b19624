"""One trial of the fast recipe, scored on the last 10,000 training images, not the test set.

    python benchmarks/fast_recipe.py fashion-mnist shift=1 flip=true

Appends the trial to benchmarks/results/fast_recipe.jsonl.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from scnnbench.data.preprocessing import prepare_splits
from scnnbench.models.resolve import parse_args, resolve_model
from scnnbench.results.store import Store
from scnnbench.trainer.job import TrainConfig, load_job_dataset
from scnnbench.trainer.recipes import Recipe
from scnnbench.trainer.run import run_training

VALIDATION_SIZE = 10_000


def run_trial(dataset_name, changes):
    job = TrainConfig(resolve_model("scnnb"), dataset_name, recipe="fast", changes=changes)
    dataset = load_job_dataset(job)
    split = prepare_splits(
        dataset, dict(Recipe(validation=VALIDATION_SIZE / dataset.info.train_size))
    )
    without_test_set = replace(split, test=split.validation, validation=None)
    with tempfile.TemporaryDirectory() as directory:
        record = run_training(job, Store(directory), dataset=without_test_set)
    trial = {
        "dataset": record.dataset.name,
        "settings": record.settings,
        "validation_accuracy": record.test_accuracy,
        "validation_loss": record.history[-1].test_loss,
        "train_accuracy": record.history[-1].train_accuracy,
        "hardware": "; ".join(record.epochs_by_hardware),
        "precision": record.precision,
    }
    with (Path(__file__).parent / "results" / "fast_recipe.jsonl").open("a") as trials:
        trials.write(json.dumps(trial) + "\n")
    return trial


if __name__ == "__main__":
    print(run_trial(sys.argv[1], parse_args(sys.argv[2:])))
