"""The trainer's epoch beside a plain PyTorch loop and the best stock one, in alternating rounds.

    python benchmarks/training.py [--device cuda] [--precision fp32] [--quick] [MODEL...]

Every loop shuffles, uses the same augmentation, and has glibc's allocator holding freed memory.
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from benchmark_output import print_table, save_results
from torch.nn.functional import cross_entropy

from scnnbench.data.dataset import Split
from scnnbench.data.preprocessing import fit_scaling
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.system.allocator import disable_malloc_trim
from scnnbench.trainer import checkpoint
from scnnbench.trainer.augment import augment_images, sample_augmentation
from scnnbench.trainer.engines.cuda_graph import CudaGraphEngine
from scnnbench.trainer.engines.eager import EagerEngine
from scnnbench.trainer.engines.selection import create_engine, select_precision
from scnnbench.trainer.job import TrainConfig, adapt_model_to_dataset, load_job_dataset
from scnnbench.trainer.loop import DeviceSplit, train_epoch
from scnnbench.trainer.recipes import resolve_recipe

MODEL_DIRECTORY = Path(__file__).parent / "models"
CASES = {
    "scnnb": ("scnnb", None),
    "icnn": ("icnn", None),
    "scnnb-b": ("scnnb-b", None),
    "icnn-base": ("icnn-base", None),
    "scnnb at 3×32×32": ("scnnb", (3, 32, 32)),
    "scnnb-gap": ("scnnb-gap", None),
    "lenet5": ("lenet5", None),
    "vgg-like": (MODEL_DIRECTORY / "vgg-like.toml", None),
    "separable": (MODEL_DIRECTORY / "separable.toml", None),
}
GEMM_OPERATORS = ("mm", "addmm", "bmm", "mkldnn_convolution", "convolution_backward")


def create_eager_loop(model, data, recipe, fast=False, bf16=False, compiled=False):
    """With no option, the plain loop. `fast` is channels-last with a fused optimizer."""
    layout = torch.channels_last if fast else torch.contiguous_format
    module = load_module(model).to(data.device, memory_format=layout)
    options = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    options["fused"] = fast or None
    if recipe.optimizer == "adam":
        optimizer = torch.optim.Adam(module.parameters(), **options)
    else:
        optimizer = torch.optim.SGD(module.parameters(), momentum=recipe.momentum, **options)
    forward = torch.compile(module, dynamic=False) if compiled else module
    rng = np.random.default_rng(0)

    def run_epoch():
        order = torch.randperm(len(data), device=data.device)
        augmentation = sample_augmentation(recipe, data.pixels.shape, rng, data.device)
        for start in range(0, len(data), recipe.batch_size):
            batch_slice = slice(start, start + recipe.batch_size)
            images = data.scale_pixels(
                augment_images(
                    data.pixels[order[batch_slice]], augmentation, batch_slice, recipe.shift
                )
            )
            optimizer.zero_grad()
            with torch.autocast(data.device, torch.bfloat16, bf16):
                logits = forward(images.to(memory_format=layout))
                loss = cross_entropy(logits, data.labels[order[batch_slice]])
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the GPU

    return run_epoch


def create_cuda_graph_loop(model, example, data, recipe, bf16, compiled):
    """Stock kernels with no launch cost: our loop, and whole steps replayed as CUDA graphs."""
    module = load_module(model).cuda()
    engine = EagerEngine(module, example, recipe, torch.bfloat16 if bf16 else torch.float32)
    if compiled:
        module.compile(dynamic=False)
    return create_scnnbench_loop(CudaGraphEngine("stock", engine, example), data, recipe)


def create_scnnbench_loop(engine, data, recipe):
    return partial(train_epoch, engine, data, recipe, 0, 1, lambda score: None)


def create_baseline_loops(model, example, data, recipe, has_bf16):
    torch.compiler.reset()
    loops = {"plain": create_eager_loop(model, data, recipe)}
    is_cuda = data.device == "cuda"
    for bf16, compiled in product({has_bf16 and is_cuda, has_bf16}, (False, True)):
        label = "channels-last, fused" + ", bf16" * bf16 + ", compiled" * compiled
        if is_cuda:
            loops[f"{label}, CUDA graph"] = create_cuda_graph_loop(
                model, example, data, recipe, bf16, compiled
            )
        if not (is_cuda and compiled):
            loops[label] = create_eager_loop(model, data, recipe, True, bf16, compiled)
    return loops


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_gemm_fraction(run_epoch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        total_seconds = measure_seconds(run_epoch)
    events = (event for event in profile.key_averages() if event.key[6:] in GEMM_OPERATORS)
    return sum(event.self_cpu_time_total for event in events) / 1e6 / total_seconds


def measure_case(name, images, round_count, device, precision):
    source, shape = CASES[name]
    job = TrainConfig(resolve_model(source), "fashion-mnist", recipe="paper", image_shape=shape)
    dataset = load_job_dataset(job)
    model = adapt_model_to_dataset(job, dataset.info)
    recipe = resolve_recipe(model, dataset.info, "paper", {}).values
    split = Split(dataset.train.images[:images], dataset.train.labels[:images])
    data = DeviceSplit(split, fit_scaling(split.images, recipe.scaling), device)
    example = data.scale_pixels(data.pixels[: recipe.batch_size])
    engine_name = "triton" if device == "cuda" else "auto"
    engine = create_engine(model, example, recipe, precision, 0, engine_name)
    loops = {"scnnbench": create_scnnbench_loop(engine, data, recipe)}
    loops |= create_baseline_loops(model, example, data, recipe, precision == "bf16")
    times = {label: [] for label in loops}
    for _ in range(1 + round_count):
        for label, loop in loops.items():
            times[label].append(measure_seconds(loop))
    with tempfile.TemporaryDirectory() as directory:
        metadata = checkpoint.CheckpointMetadata(key="")
        save = partial(
            checkpoint.write_checkpoint, Path(directory, "a"), engine.get_state(), metadata
        )
        checkpoint_seconds = median(measure_seconds(save) for _ in range(3))
    return {
        "case": name,
        "images": images,
        "steps": images // recipe.batch_size,
        "epoch_seconds": {label: values[1:] for label, values in times.items()},  # after warm-up
        "product_share": measure_gemm_fraction(loops["scnnbench"]) if device == "cpu" else None,
        "checkpoint_seconds": checkpoint_seconds,
    }


def summarize_case(case):
    steps = {
        key: 1e3 * median(value) / case["steps"] for key, value in case["epoch_seconds"].items()
    }
    scnnbench_ms, plain = steps.pop("scnnbench"), steps["plain"]
    best = min(steps, key=steps.get)
    return {
        "model": case["case"],
        "scnnbench, ms per step": f"{scnnbench_ms:.3g}",
        "plain": f"{plain:.3g}",
        "best stock": f"{steps[best]:.3g} ({best})",
        "against plain": f"{plain / scnnbench_ms:.2f}×",
        "against best stock": f"{steps[best] / scnnbench_ms:.2f}×",
        "library GEMM time": f"{case['product_share']:.0%}" if case["product_share"] else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="MODEL")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--quick", action="store_true", help="a short run that stores nothing")
    args = parser.parse_args()
    precision = select_precision(args.precision, args.device)
    images = (24_576 if args.device == "cuda" else 3840) // (6 if args.quick else 1)
    disable_malloc_trim()
    torch.backends.cudnn.benchmark = True
    round_count = 2 if args.quick else 3
    cases = [
        measure_case(name, images, round_count, args.device, precision)
        for name in args.cases or CASES
    ]
    print_table([summarize_case(case) for case in cases])
    print(
        "Seconds for a checkpoint:",
        {case["case"]: round(case["checkpoint_seconds"], 3) for case in cases},
    )
    if not args.quick and (not args.cases or args.device == "cuda"):
        results = {"threads": torch.get_num_threads(), "cases": cases}
        save_results(f"training-{args.device}-{precision}", results)


if __name__ == "__main__":
    main()
