"""The default recipe beside a grid of optimizers and learning rates, on validation images.

    python benchmarks/default_recipe.py [--device cuda] [--quick]

Every setting has the default's epochs, batch size, schedule and augmentation. Training and
validation images both come from a dataset's training split. Each trial is appended to
benchmarks/results/default_recipe.jsonl and is not repeated: delete that file to measure again.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from benchmark_output import print_table
from classifiers import CLASSIFIERS, build_classifier

from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.identity import identify_dataset
from scnnbench.data.loading import load_dataset
from scnnbench.errors import JobError
from scnnbench.models.pytorch.loading import load_module
from scnnbench.results.store import Store
from scnnbench.trainer.job import TrainConfig, adapt_model_to_dataset
from scnnbench.trainer.loop import DeviceSplit, evaluate_split
from scnnbench.trainer.recipes import resolve_recipe
from scnnbench.trainer.run import run_training

VALIDATION_SIZE = 6000
TRIALS_PATH = Path(__file__).parent / "results" / "default_recipe.jsonl"
MARGIN = 0.02
# source, class count, training images, epochs, seeds
DATASETS = {
    "cifar10, 300": ("cifar10", 3, 300, 30, 3),
    "cifar10, 3,000": ("cifar10", 10, 3000, 20, 1),
    "fashion-mnist, 54,000": ("fashion-mnist", 10, 54_000, 3, 1),
}
SGD = {"optimizer": "sgd", "weight_decay": 5e-4, "fan_in_limit": 0}
ADAM = {"optimizer": "adam", "fan_in_limit": 0}
SETTINGS = {
    "default": {},
    **{f"sgd {rate}": SGD | {"learning_rate": rate} for rate in (0.01, 0.03, 0.1)},
    **{f"adam {rate}": ADAM | {"learning_rate": rate} for rate in (0.001, 0.003, 0.01)},
}


@cache
def load_subset(name, is_quick):
    """Return a dataset to train on, and the validation split that scores the final weights."""
    source, class_count, train_size, *_ = DATASETS[name]
    train_size, validation_size = (64, 64) if is_quick else (train_size, VALIDATION_SIZE)
    dataset = load_dataset(source)
    indices = np.flatnonzero(dataset.train.labels < class_count)
    # A run scores its test split after every epoch, so that split is a token one.
    train, token, validation = (
        Split(dataset.train.images[part], dataset.train.labels[part])
        for part in (indices[:train_size], indices[-2:], indices[-validation_size:])
    )
    contents = RawDataset({"train": train, "test": token}, dataset.info.classes[:class_count])
    return identify_dataset(contents, "subset"), validation


def run_trial(job, dataset, validation):
    """Return the validation accuracy after the last epoch (None if the loss diverged)."""
    with tempfile.TemporaryDirectory() as directory:
        store = Store(directory)
        try:
            record = run_training(job, store, dataset=dataset)
        except JobError as error:
            if "NaN" not in str(error):
                raise
            return {"accuracy": None}
        model = replace(
            adapt_model_to_dataset(job, dataset.info), weights=store.get_weights_path(record.id)
        )
        module = load_module(model).eval()
    metrics, _ = evaluate_split(module, DeviceSplit(validation, record.scaling, "cpu"), 256)
    return {"accuracy": metrics.accuracy, "hardware": "; ".join(record.epochs_by_hardware)}


def measure_accuracy(dataset_name, classifier, setting, args, stored_trials):
    """Return the mean over seeds. A diverged run counts as chance."""
    _, class_count, _, epochs, seed_count = DATASETS[dataset_name]
    dataset, validation = load_subset(dataset_name, args.quick)
    changes = {"epochs": 1 if args.quick else epochs} | SETTINGS[setting]
    accuracies = []
    for seed in range(seed_count):
        model = build_classifier(classifier, dataset.info.image_shape, class_count, seed)
        settings = resolve_recipe(model, dataset.info, "default", changes).values.model_dump()
        key = {"dataset": dataset_name, "model": classifier, "seed": seed, "settings": settings}
        trial = next((trial for trial in stored_trials if key.items() <= trial.items()), None)
        if trial is None:
            options = {"seed": seed, "device": args.device, "precision": "fp32", "threads": 1}
            job = TrainConfig(model, "subset", recipe="default", changes=changes, **options)
            trial = key | run_trial(job, dataset, validation)
            if not args.quick:
                with TRIALS_PATH.open("a") as file:
                    file.write(json.dumps(trial) + "\n")
        accuracies.append(1 / class_count if trial["accuracy"] is None else trial["accuracy"])
    return fmean(accuracies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="one small cell; stores nothing")
    args = parser.parse_args()
    lines = TRIALS_PATH.read_text().splitlines() if TRIALS_PATH.exists() else []
    stored_trials, rows = list(map(json.loads, lines)), []
    for dataset, classifier in list(product(DATASETS, CLASSIFIERS))[-1 if args.quick else 0 :]:
        accuracies = {
            setting: measure_accuracy(dataset, classifier, setting, args, stored_trials)
            for setting in SETTINGS
        }
        default = accuracies.pop("default")
        best = max(accuracies, key=accuracies.get)
        rows.append(
            {
                "dataset": dataset,
                "model": classifier,
                "default": f"{default:.1%}",
                "best of grid": f"{accuracies[best]:.1%} ({best})",
                "worst of grid": f"{min(accuracies.values()):.1%}",
                "within 2 points": "yes" if default >= accuracies[best] - MARGIN else "no",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
