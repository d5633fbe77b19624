"""Peak private memory of `scnnbench.evaluate` on a dataset that is decoded to disk.

    python benchmarks/large_dataset.py [--images 100000] [--directory DIRECTORY] [--quick]

It writes distinct 224×224 JPEG files, and scores a small model on them in a fresh process with an
empty cache. DIRECTORY needs 160 kB per image, and must be on a disk. Linux only.

Private memory is RssAnon plus RssShmem, summed over the process tree every 200 ms. It excludes
mapped files, whose pages the kernel can evict. The exit status is 1 if the peak reaches 3 GB, or if
the accuracy differs from the known one.
"""

import argparse
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from benchmark_output import print_table, save_results
from PIL import Image

MAX_PRIVATE_BYTES = 3 * 10**9
CLASSES = ("0-red", "1-green", "2-blue")
MISLABELLED_PERIOD = 10  # one image in this many is in another class's directory
MODEL_SOURCE = """
import torch
from torch import nn

def build_model():
    # Each logit is the mean of one color channel.
    convolution = nn.Conv2d(3, 3, 3, stride=2, bias=False)
    convolution.weight.data = torch.eye(3)[:, :, None, None].repeat(1, 1, 3, 3) / 9
    return nn.Sequential(convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
EVALUATION_SCRIPT = f"""
import scnnbench
from color_model import build_model

table = scnnbench.evaluate(
    build_model(), "images", inputs="1x3x224x224", mean=0, std=1, classes={list(CLASSES)}
)
table.iloc[0][["image_count", "accuracy"]].to_json("result.json")
"""


def write_images(directory: Path, image_count: int) -> float:
    """Write images whose brightest channel is their class, and return the expected accuracy."""
    generator, templates = np.random.default_rng(0), []
    for channel, name in enumerate(CLASSES):
        (directory / name).mkdir(parents=True)
        pixels = generator.integers(0, 100, (7, 7, 3), np.uint8)
        pixels[..., channel] += 150
        Image.fromarray(pixels).resize((224, 224)).save(buffer := io.BytesIO(), "JPEG")
        templates.append(bytearray(buffer.getvalue()))
    for index in range(image_count):
        # Changing the quantization table gives other pixels without encoding again.
        content = templates[index % 3]
        start = content.index(b"\xff\xdb") + 6  # the first AC coefficient
        content[start : start + 5] = bytes(1 + index // 3 // 16**digit % 16 for digit in range(5))
        label = (index + (index % MISLABELLED_PERIOD == 0)) % 3
        (directory / CLASSES[label] / f"{index}.jpg").write_bytes(content)
    return 1 - len(range(0, image_count, MISLABELLED_PERIOD)) / image_count


def read_private_bytes(process: psutil.Process) -> int:
    """Return the resident private memory of `process` and its descendants."""
    kibibytes = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(OSError):  # it has exited
            status = Path(f"/proc/{member.pid}/status").read_text()
            kibibytes += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
    return 1024 * kibibytes


def measure_evaluation(directory: Path) -> dict[str, float]:
    (directory / "color_model.py").write_text(MODEL_SOURCE)
    environment = os.environ | {"SCNNBENCH_CACHE": str(directory / "cache")}
    argv, peak_bytes, start = [sys.executable, "-c", EVALUATION_SCRIPT], 0, time.perf_counter()
    with subprocess.Popen(argv, cwd=directory, env=environment) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, read_private_bytes(psutil.Process(process.pid)))
            time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "scnnbench.evaluate")
    return json.loads((directory / "result.json").read_text()) | {
        "seconds": round(time.perf_counter() - start, 1),
        "cache_bytes": sum(path.stat().st_size for path in directory.glob("cache/datasets/*")),
        "peak_private_bytes": peak_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--directory", type=Path, default=Path(), help="for temporary files")
    parser.add_argument("--quick", action="store_true", help="nothing is stored")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        directory = Path(temporary_directory).resolve()
        expected_accuracy = write_images(directory / "images", arguments.images)
        result = measure_evaluation(directory)
    print_table([{name: f"{value:,}" for name, value in result.items()}])
    is_complete = result["image_count"] == arguments.images
    if not is_complete or abs(result["accuracy"] - expected_accuracy) > 1e-9:
        sys.exit(f"Expected accuracy {expected_accuracy} on {arguments.images:,} images.")
    if not arguments.quick:
        save_results("large_dataset", result)
    if result["peak_private_bytes"] >= MAX_PRIVATE_BYTES:
        sys.exit(f"The peak private memory exceeds {MAX_PRIVATE_BYTES:,} bytes.")


if __name__ == "__main__":
    main()
