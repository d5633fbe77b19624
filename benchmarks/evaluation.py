"""`scnnbench evaluate` against hand-written timm scripts: equal results, and the wall time.

    python benchmarks/evaluation.py [--images 600] [--repeats 3] [--data-dir DIRECTORY] [--quick]
    python benchmarks/evaluation.py --dataset imagenette2/val

Each contestant scores resnet18.a1_in1k in a fresh process, and scnnbench starts with an empty cache
of decoded images. The default dataset is CIFAR-10 test images of six classes, enlarged to 500×375
JPEG files, in directories that are named after similar ImageNet synsets. Its accuracy is low, and
only shows equality. `--dataset` takes any directory with one subdirectory per synset id.

The exit status is 1 if a result differs, or if scnnbench is slower than the fastest plain script.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from benchmark_output import print_table, save_results
from PIL import Image

from scnnbench.data.loading import load_dataset
from scnnbench.system.machine import get_usable_cpu_count

REPOSITORY = "timm/resnet18.a1_in1k"
SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
PHOTO_SIZE = (500, 375)
SYNSETS_BY_CLASS = {
    "airplane": "n02690373",  # airliner
    "cat": "n02123045",  # tabby
    "frog": "n01644900",  # tailed frog
    "horse": "n02389026",  # sorrel
    "ship": "n03095699",  # container ship
    "truck": "n03796401",  # moving van
}
SCRIPT = """
import json, sys
import timm, torch
from torchvision import datasets, transforms

repository, directory, variant, worker_count = sys.argv[1:]
model = timm.create_model(f"hf-hub:{repository}", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
transform = timm.data.create_transform(**config)
if variant == "torchvision":
    size, interpolation = config["input_size"][1], transforms.InterpolationMode.BICUBIC
    transform = transforms.Compose([
        transforms.Resize(int(size / config["crop_pct"]), interpolation),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(config["mean"], config["std"]),
    ])
memory_format = torch.channels_last if variant == "channels-last" else torch.contiguous_format
model = model.to(memory_format=memory_format)
dataset = datasets.ImageFolder(directory, transform)
synsets = timm.data.ImageNetInfo().label_names()
labels = torch.tensor([synsets.index(name) for name in dataset.classes])[dataset.targets]
loader = torch.utils.data.DataLoader(dataset, 32, num_workers=int(worker_count))
with torch.inference_mode():
    logits = torch.cat([model(images.to(memory_format=memory_format)) for images, _ in loader])
is_match = logits.topk(5).indices == labels[:, None]
print(json.dumps({
    "mistakes": (~is_match[:, 0]).nonzero().flatten().tolist(),
    "top5_count": int(is_match.sum()),
    "predictions": logits.argmax(1).tolist(),
}))
"""
PLAIN_SCRIPTS = ("timm script", "torchvision script")


def write_photos(directory, image_count, data_dir):
    dataset = load_dataset("cifar10", data_dir)
    for name, synset in SYNSETS_BY_CLASS.items():
        (directory / synset).mkdir(parents=True)
        indices = np.flatnonzero(dataset.test.labels == dataset.info.classes.index(name))
        for index in indices[: max(1, image_count // len(SYNSETS_BY_CLASS))]:
            image = Image.fromarray(dataset.test.images[index].transpose(1, 2, 0))
            image = image.resize(PHOTO_SIZE, Image.Resampling.BICUBIC)
            image.save(directory / synset / f"{index:05}.jpg", quality=90)
    return directory


def run_python(*arguments):
    """Return the JSON output and the wall time of a process with an empty scnnbench cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"SCNNBENCH_CACHE": cache_directory}
        environment.pop("OMP_NUM_THREADS", None)  # scnnbench's workers ignore it
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment)
        return json.loads(output), time.perf_counter() - start


def run_script(dataset, variant):
    worker_count = min(get_usable_cpu_count() - 1, 4)
    return run_python("-c", SCRIPT, REPOSITORY, dataset, variant, worker_count)


def run_command(name, *arguments):
    return run_python("-m", "scnnbench", name, f"hf:{REPOSITORY}", *arguments, "--format", "json")


def run_scnnbench(dataset, results):
    (row,), seconds = run_command("evaluate", "--dataset", dataset, "--results", results)
    record = json.loads((results / f"{row['id']}.json").read_text())
    top5_count = round(row["top5_accuracy"] * row["image_count"])
    return {"mistakes": record["mistakes"], "top5_count": top5_count}, seconds


def measure_contestants(dataset, results, repeat_count):
    """Return a row for each contestant. Their runs alternate, so that load affects all alike."""
    contestants = {
        "timm script": lambda: run_script(dataset, "timm"),
        "torchvision script": lambda: run_script(dataset, "torchvision"),
        "timm script, channels-last": lambda: run_script(dataset, "channels-last"),
        "scnnbench evaluate": lambda: run_scnnbench(dataset, results),
    }
    # This also downloads the model, and loads the libraries into the page cache.
    predictions = [row["index"] for row in run_command("predict", dataset)[0]]
    outputs, seconds = {}, {name: [] for name in contestants}
    for _ in range(repeat_count):
        for name, run in contestants.items():
            outputs[name], elapsed_s = run()
            seconds[name].append(round(elapsed_s, 2))
    outputs["scnnbench evaluate"]["predictions"] = predictions
    image_count = len(predictions)
    return [
        {
            "contestant": name,
            "images": image_count,
            "top-1 correct": image_count - len(output["mistakes"]),
            "top-5 correct": output["top5_count"],
            "equals timm on every image": output == outputs["timm script"],
            "median s": statistics.median(seconds[name]),
            "range s": f"{min(seconds[name])} to {max(seconds[name])}",
        }
        for name, output in outputs.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dataset", type=Path, help="a directory of images by synset id")
    parser.add_argument("--data-dir", type=Path, help="a directory that contains CIFAR-10")
    parser.add_argument("--quick", action="store_true", help="12 images; checks only equality")
    args = parser.parse_args()
    if args.quick:
        args.images, args.repeats = 12, 1
    with tempfile.TemporaryDirectory() as name:
        data_dir = args.data_dir or [SHARED_DATA_DIRECTORY]
        dataset = args.dataset or write_photos(Path(name, "photos"), args.images, data_dir)
        rows = measure_contestants(dataset, Path(name, "results"), args.repeats)
    print_table(rows)
    if not rows[-1]["equals timm on every image"]:
        sys.exit("The results of scnnbench differ from those of the timm script.")
    if args.quick:
        return
    save_results("evaluation", {"model": REPOSITORY, "dataset": dataset.name, "rows": rows})
    script_s = min(row["median s"] for row in rows if row["contestant"] in PLAIN_SCRIPTS)
    if rows[-1]["median s"] > script_s:
        sys.exit(f"scnnbench is slower than the script, which takes {script_s} s.")


if __name__ == "__main__":
    main()
