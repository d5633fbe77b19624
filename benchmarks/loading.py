"""Time and memory to get a whole dataset into arrays, beside torchvision's loaders.

    python benchmarks/loading.py MNIST_DIRECTORY IMAGE_DIRECTORY [--quick]
    python benchmarks/loading.py --scaling IMAGE_COUNT
    python benchmarks/loading.py --evaluation CLASS_DIRECTORIES [--quick]

MNIST_DIRECTORY holds the four gzipped IDX files, and IMAGE_DIRECTORY has train/ and test/ with
images of one size. Each value is the median of fresh processes, without import time.
torchvision checks no content and keeps no decoded images, so its first load is like any other.

--scaling loads generated 28×28 datasets of IMAGE_COUNT images and of ten times as many.

--evaluation times a first `load_evaluation_data` with Resize(256) and CenterCrop(224), beside an
ImageFolder in a DataLoader with a worker for each core, and checks that the pixels are equal.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmark_output import print_table, save_results
from PIL import Image

MEASUREMENT_SCRIPT = """
import json, re, sys, time
{imports}
# Not ru_maxrss, which starts at the parent's.
peak = lambda: int(re.search('VmHWM:(.*)kB', open('/proc/self/status').read())[1]) / 1024
before, start = peak(), time.perf_counter()
{load}
print(json.dumps([time.perf_counter() - start, peak() - before]))
"""
SCNNBENCH_IMPORTS = "from scnnbench.data.loading import load_dataset"
TORCHVISION_IMPORTS = "import numpy as np; from torchvision import datasets"
LOAD_STATEMENTS = {
    "MNIST": (
        "load_dataset('mnist', sys.argv[1])",
        "[datasets.MNIST(sys.argv[1], train).data for train in (True, False)]",
    ),
    "image folder": (
        "load_dataset(sys.argv[1])",
        "[np.stack([np.asarray(image) for image, _ in datasets.ImageFolder(f'{sys.argv[1]}/{s}')])"
        " for s in ('train', 'test')]",
    ),
}
EVALUATION_VARIANTS = {
    "scnnbench": (
        "from scnnbench.data.evaluation import Preprocessing, load_evaluation_data",
        "crop = Preprocessing(image_shape=(3, 224, 224), mean=[0], std=[1], resize=256)\n"
        "batches = [load_evaluation_data(sys.argv[1], None, crop).test.images]",
    ),
    "torchvision": (
        "import torch; from torchvision import datasets, transforms as T\n"
        "from scnnbench.system.machine import get_usable_cpu_count",
        "crop = T.Compose([T.Resize(256), T.CenterCrop(224), T.PILToTensor()])\n"
        "loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], crop), 64,\n"
        "    num_workers=get_usable_cpu_count(), multiprocessing_context='fork')\n"
        "batches = [images.numpy().copy() for images, _ in loader]",
    ),
}
# The sum of the images' checksums, which does not depend on their order.
CHECKSUM_SCRIPT = """
import zlib
print(sum(zlib.crc32(image) for images in batches for image in images))
"""


def run_measurement(imports, load, directory, cache, epilogue=""):
    """Return the JSON value of each line that the measurement prints."""
    script = MEASUREMENT_SCRIPT.format(imports=imports, load=load) + epilogue
    env = os.environ | {"SCNNBENCH_CACHE": str(cache), "SCNNBENCH_MIRROR": "none"}
    output = subprocess.check_output([sys.executable, "-c", script, directory], env=env)
    return [json.loads(line) for line in output.splitlines()]


def measure_load(imports, load, directory, cache):
    return run_measurement(imports, load, directory, cache)[0]


def measure_evaluation_load(directory, is_quick):
    seconds, checksums = {name: [] for name in EVALUATION_VARIANTS}, set()
    for _ in range(1 if is_quick else 3):
        for name, code in EVALUATION_VARIANTS.items():
            with tempfile.TemporaryDirectory() as cache:
                (duration, _), checksum = run_measurement(*code, directory, cache, CHECKSUM_SCRIPT)
            seconds[name].append(duration)
            checksums.add(checksum)
    if len(checksums) > 1:
        sys.exit("The loaders' pixels differ.")
    print_table([{name: f"{statistics.median(values):.2f} s" for name, values in seconds.items()}])
    if not is_quick:
        save_results("evaluation_loading", {"images": directory.name, "seconds": seconds})


def write_datasets(directory, image_count):
    """Write one dataset in each format, and return the paths by format."""
    images = np.random.default_rng(0).integers(0, 256, (image_count, 28, 28), np.uint8)
    labels = np.arange(image_count) % 10
    for label in range(10):
        (directory / f"images/{label}").mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"images/{labels[index]}/{index}.bmp")
    rows = "".join(f"{index}.bmp,{label}\n" for index, label in enumerate(labels))
    (directory / "labels.csv").write_text("file,label\n" + rows)
    header = ",".join(["label", *(f"pixel{index}" for index in range(28 * 28))])
    table = np.column_stack([labels, images.reshape(image_count, -1)])
    np.savetxt(directory / "pixels.csv", table, "%d", ",", header=header, comments="")
    np.savez(directory / "arrays.npz", x=images, y=labels)
    names = ("images", "labels.csv", "pixels.csv", "arrays.npz")
    return {name: directory / name for name in names}


def measure_scaling(image_count):
    rows = {}
    for count in (image_count, 10 * image_count):
        with tempfile.TemporaryDirectory() as temporary_directory:
            for name, path in write_datasets(Path(temporary_directory), count).items():
                seconds, mebibytes = measure_load(
                    f"import pandas; {SCNNBENCH_IMPORTS}",
                    "load_dataset(sys.argv[1])",
                    path,
                    Path(temporary_directory, ".cache"),
                )
                row = rows.setdefault(name, {"dataset": name})
                row[f"{count:,} images"] = f"{seconds:.2f} s, {mebibytes:.0f} MiB"
    print_table(list(rows.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, nargs="?")
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--scaling", type=int, metavar="IMAGE_COUNT")
    parser.add_argument("--evaluation", type=Path, metavar="CLASS_DIRECTORIES")
    parser.add_argument("--quick", action="store_true", help="one round, and nothing is stored")
    arguments = parser.parse_args()
    if arguments.scaling:
        measure_scaling(arguments.scaling)
        return
    if arguments.evaluation:
        measure_evaluation_load(arguments.evaluation, arguments.quick)
        return
    if arguments.images is None:
        parser.error("pass both directories, --scaling or --evaluation")
    samples = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache, raw_directory = (
            Path(temporary_directory, "cache"),
            Path(temporary_directory, "MNIST/raw"),
        )
        raw_directory.mkdir(parents=True)
        for path in arguments.mnist.glob("*.gz"):
            (raw_directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        for name, directory in (("MNIST", temporary_directory), ("image folder", arguments.images)):
            scnnbench_statement, torchvision_statement = LOAD_STATEMENTS[name]
            variants = {
                "first": (SCNNBENCH_IMPORTS, scnnbench_statement),
                "again": (SCNNBENCH_IMPORTS, scnnbench_statement),
                "torchvision": (TORCHVISION_IMPORTS, torchvision_statement),
            }
            samples[name] = {variant: [] for variant in variants}
            for _ in range(1 if arguments.quick else 3):
                shutil.rmtree(cache, ignore_errors=True)
                for variant, code in variants.items():
                    samples[name][variant].append(measure_load(*code, directory, cache))
    rows = []
    for name, variants in samples.items():
        rows.append({"dataset": name})
        for variant, pairs in variants.items():
            seconds, mebibytes = map(statistics.median, zip(*pairs, strict=True))
            rows[-1][variant] = f"{seconds:.2f} s, {mebibytes:.0f} MiB"
    print_table(rows)
    if not arguments.quick:
        save_results("loading", {"images": arguments.images.name, "seconds_and_mib": samples})


if __name__ == "__main__":
    main()
