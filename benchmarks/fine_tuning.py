"""Fine-tuning a hub ResNet-18 with scnnbench's defaults, beside a hand-written AdamW script.

    python benchmarks/fine_tuning.py [--data-dir DIR] [--device cuda] [--seeds 3] [--quick]
    python benchmarks/fine_tuning.py --validate learning_rate=0.001 [--size 64]

Each method trains for 3 epochs on 1,000 CIFAR-10 images of 5 classes, and is scored on 1,000 test
images. `--validate` instead scores one variant of the recipe on the last 1,000 training images of
those classes, and appends it to benchmarks/results/fine_tuning_trials.jsonl.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import timm
import torch
from benchmark_output import print_table, save_results
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision import transforms

import scnnbench
from scnnbench.data.loading import load_dataset
from scnnbench.models.resolve import parse_args

REPOSITORY = "timm/resnet18.a1_in1k"
CLASS_COUNT, IMAGE_COUNT, EPOCHS = 5, 1000, 3
SCRIPT_SETTINGS = {"learning_rate": 1e-3, "batch_size": 32}
TRIALS_PATH = Path(__file__).parent / "results" / "fine_tuning_trials.jsonl"

Arrays = dict[str, np.ndarray]
Result = dict[str, Any]


def load_arrays(args: argparse.Namespace) -> Arrays:
    """Return the NHWC images and the labels of both splits, with equally frequent classes."""
    dataset, arrays = load_dataset("cifar10", args.data_dir), {}
    count = (20 if args.quick else IMAGE_COUNT) // CLASS_COUNT
    parts = {"train": (dataset.train, slice(count)), "test": (dataset.test, slice(count))}
    if args.validate is not None:
        parts["test"] = dataset.train, slice(-count, None)
    for name, (split, part) in parts.items():
        indices = np.concatenate(
            [np.flatnonzero(split.labels == label)[part] for label in range(CLASS_COUNT)]
        )
        arrays[f"x_{name}"] = split.images[indices].transpose(0, 2, 3, 1)
        arrays[f"y_{name}"] = split.labels[indices]
    return arrays


def run_script(arrays: Arrays, args: argparse.Namespace, seed: int) -> Result:
    """Fine-tune as a user would without scnnbench."""
    torch.manual_seed(seed)
    model = timm.create_model(f"hf-hub:{REPOSITORY}", pretrained=True, num_classes=CLASS_COUNT)
    model.to(args.device)
    transform = transforms.Compose(
        [
            transforms.Resize(args.size, transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    train_loader, test_loader = (
        torch.utils.data.DataLoader(
            [
                (transform(Image.fromarray(image)), label)
                for image, label in zip(arrays[f"x_{name}"], arrays[f"y_{name}"], strict=True)
            ],
            SCRIPT_SETTINGS["batch_size"],
            shuffle=name == "train",
        )
        for name in ("train", "test")
    )
    optimizer = torch.optim.AdamW(model.parameters(), SCRIPT_SETTINGS["learning_rate"])
    start_time = time.perf_counter()
    for _ in range(args.epochs):
        for images, labels in train_loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(images.to(args.device)), labels.to(args.device))
            loss.backward()
            optimizer.step()
    loss.item()  # waits for the GPU
    train_seconds = time.perf_counter() - start_time
    model.eval()
    with torch.no_grad():
        logits = torch.cat([model(images.to(args.device)).cpu() for images, _ in test_loader])
    accuracy = float((logits.argmax(1).numpy() == arrays["y_test"]).mean())
    return {"accuracy": accuracy, "train_seconds": train_seconds}


def run_scnnbench(arrays: Arrays, args: argparse.Namespace, seed: int, **changes: Any) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        run = scnnbench.train(
            f"hf:{REPOSITORY}",
            {name: (arrays[f"x_{name}"], arrays[f"y_{name}"]) for name in ("train", "test")},
            image_shape=(3, args.size, args.size),
            epochs=args.epochs,
            seed=seed,
            device=args.device,
            results=directory,
            **changes,
        )
    return {
        "accuracy": run.test_accuracy,
        "train_seconds": run.train_seconds,
        "precision": run.precision,
        "settings": run.record.settings,
    }


METHODS: dict[str, Callable[..., Result]] = {
    "script": run_script,
    "scnnbench": run_scnnbench,
    "scnnbench --freeze backbone": partial(run_scnnbench, freeze="backbone"),
}


def validate_recipe(arrays: Arrays, args: argparse.Namespace) -> None:
    if args.validate == ["script"]:
        result = run_script(arrays, args, 0) | {"settings": {"script": SCRIPT_SETTINGS}}
    else:
        result = run_scnnbench(arrays, args, 0, **parse_args(args.validate))
    trial = {"size": args.size, "accuracy": result["accuracy"], "settings": result["settings"]}
    if not args.quick:
        with TRIALS_PATH.open("a") as file:
            file.write(json.dumps(trial) + "\n")
    print(f"Validation accuracy: {result['accuracy']:.1%}")


def compare_methods(arrays: Arrays, args: argparse.Namespace) -> None:
    trials: dict[str, list[Result]] = {name: [] for name in METHODS}
    for seed in range(args.seeds):  # interleaved, so that drift affects all methods alike
        for name, run_method in METHODS.items():
            start_time = time.perf_counter()
            result = run_method(arrays, args, seed)
            total_seconds = time.perf_counter() - start_time
            trials[name].append({"seed": seed, "total_seconds": total_seconds} | result)

    def collect_values(name: str, key: str) -> list[float]:
        return [trial[key] for trial in trials[name]]

    rows = [
        {
            "method": name,
            "accuracy": f"{fmean(collect_values(name, 'accuracy')):.1%}",
            "by seed": ", ".join(f"{value:.1%}" for value in collect_values(name, "accuracy")),
            "training s": f"{median(collect_values(name, 'train_seconds')):.1f}",
            "total s": f"{median(collect_values(name, 'total_seconds')):.1f}",
        }
        for name in METHODS
    ]
    print_table(rows)
    _, full_name, frozen_name = METHODS
    speedups = {
        key: median(collect_values(full_name, key)) / median(collect_values(frozen_name, key))
        for key in ("train_seconds", "total_seconds")
    }
    print(
        f"Speedup of a frozen backbone: {speedups['train_seconds']:.2f}x in training steps, "
        f"{speedups['total_seconds']:.2f}x with loading and evaluation."
    )
    if not args.quick:
        options = {"size": args.size, "device": args.device, "threads": torch.get_num_threads()}
        results = {"script": SCRIPT_SETTINGS, "frozen_speedup": speedups, "trials": trials}
        save_results("fine_tuning", options | results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--size", type=int, default=96, help="height and width of the input")
    parser.add_argument(
        "--validate", nargs="*", metavar="KEY=VALUE", help="recipe values, or `script`"
    )
    parser.add_argument("--quick", action="store_true", help="20 images, 1 epoch; stores nothing")
    args = parser.parse_args()
    args.epochs, args.seeds = (1, 1) if args.quick else (EPOCHS, args.seeds)
    run_benchmark = compare_methods if args.validate is None else validate_recipe
    run_benchmark(load_arrays(args), args)


if __name__ == "__main__":
    main()
