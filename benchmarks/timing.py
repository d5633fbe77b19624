"""scnnbench's timings beside torch.utils.benchmark's. Run it on a quiet machine.

    python benchmarks/timing.py [quiet] [neighbour] [medians] [command] [--quick]

Each part is stored as results/timing-PART.json. docs/timing-method.md describes the method.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
from benchmark_output import print_table, save_results

from scnnbench.backends.workers.config import ModelPayload
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.types import Activation, Conv, Dense, LayerList
from scnnbench.models.resolve import create_layer_list_spec, resolve_model
from scnnbench.profiler.cases import Case, TimingConfig
from scnnbench.profiler.measure import measure_cases, measure_pairs
from scnnbench.profiler.statistics import MIN_DIFFERENCE
from scnnbench.results.store import Store
from scnnbench.system.machine import get_usable_cpu_count

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TRIALS_PER_BLOCK = 10  # the tools alternate in blocks, so that drift affects both alike


def build_block_model(block_count):
    """Equal blocks, so that 21 of them are 5% more work than 20."""
    block = Conv(16, padding="same"), Activation("relu")
    return create_layer_list_spec(
        f"{block_count} blocks", LayerList(block * block_count, input=(16, 28, 28))
    )


def measure_peer_median_ms(model, threads, seconds, disable_trim):
    """In a fresh process, with the peer's defaults for all else."""
    import torch
    from torch.utils.benchmark import Timer

    from scnnbench.backends.pytorch.model import load_payload
    from scnnbench.system.allocator import disable_malloc_trim

    if disable_trim:
        disable_malloc_trim()
    torch.set_grad_enabled(False)
    loaded = load_payload(ModelPayload(model))
    names = {"module": loaded.module, "x": loaded.inputs[0][0]}
    timer = Timer("module(x)", globals=names, num_threads=threads)
    return 1000 * timer.blocked_autorange(min_run_time=seconds).median


@contextmanager
def start_peer():
    imports = ["timing", "torch.utils.benchmark", "scnnbench.backends.pytorch.model"]
    with WorkerPool({"peer": imports}, TimingConfig.timeout_s) as pool:
        pool.run("peer", "os:getpid")  # its imports end before anything is timed
        yield lambda *args: pool.run("peer", "timing:measure_peer_median_ms", *args)


def generate_load():
    """Arithmetic and memory traffic on every core, in bursts and pauses of 0.05 to 1 s."""

    def load_core(square, stream, end):
        while time.monotonic() < end:
            square @ square
            stream += 1

    arrays = [
        (np.ones((256, 256), "f"), np.ones(2**22, "f")) for _ in range(get_usable_cpu_count())
    ]
    rng, parent = random.Random(0), os.getppid()
    while os.getppid() == parent:
        end = time.monotonic() + rng.uniform(0.05, 1)
        threads = [
            threading.Thread(target=load_core, args=(*arguments, end)) for arguments in arrays
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        time.sleep(rng.uniform(0.05, 1))


@contextmanager
def run_background_load():
    argv = [sys.executable, "-c", "import timing; timing.generate_load()"]
    process = subprocess.Popen(
        argv, cwd=BENCHMARK_DIRECTORY, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    try:
        yield
    finally:
        process.kill()
        process.wait()


def measure_verdicts(options, directory, has_background_load):
    scnnb = resolve_model("scnnb", batch=8)
    comparisons = {
        "itself": (scnnb, scnnb),
        "5% more work": (build_block_model(20), build_block_model(21)),
    }
    trials = {name: [] for name in comparisons}
    config = TimingConfig(budget_s=options.budget)
    with (
        start_peer() as measure_peer_ms,
        run_background_load() if has_background_load else nullcontext(),
    ):
        for trial_index in range(0, options.trials, TRIALS_PER_BLOCK):
            names = list(comparisons) * min(TRIALS_PER_BLOCK, options.trials - trial_index)
            pairs = [[Case(m, threads=options.threads) for m in comparisons[n]] for n in names]
            measured = measure_pairs(pairs, Store(directory), config)
            for name, (a, b) in zip(names, measured, strict=True):
                seconds = (a.sampling_s + b.sampling_s) / 2
                first, second = (
                    measure_peer_ms(model, options.threads, seconds, False)
                    for model in comparisons[name]
                )
                trials[name].append(
                    b.comparison.model_dump(exclude={"baseline_id"})
                    | {"peer_ratio": second / first, "seconds_a_side": seconds}
                    | {"cores_taken": b.conditions.cores_taken, "disturbed": b.conditions.disturbed}
                )
    rows = [
        row
        for name, comparison_trials in trials.items()
        for row in summarize_trials(name, comparison_trials)
    ]
    return {"threads": options.threads, "budget_s": options.budget, "trials": trials}, rows


def summarize_trials(name, trials):
    def classify_peer_ratio(ratio):
        """Apply scnnbench's threshold, since the peer gives no verdict."""
        if ratio > MIN_DIFFERENCE:
            return "slower"
        return "faster" if ratio < 1 / MIN_DIFFERENCE else "same"

    true_ratio = 1 if name == "itself" else 1.05
    tools = {
        "scnnbench": [(trial["ratio"], trial["verdict"]) for trial in trials],
        "torch.utils.benchmark": [
            (r := trial["peer_ratio"], classify_peer_ratio(r)) for trial in trials
        ],
    }
    for tool, outcomes in tools.items():
        ratios, verdicts = (
            np.array([ratio for ratio, _ in outcomes]),
            [verdict for _, verdict in outcomes],
        )
        yield {
            "comparison": name,
            "tool": tool,
            "trials": len(outcomes),
            "seconds a side": f"{np.mean([trial['seconds_a_side'] for trial in trials]):.2f}",
            "median ratio": f"{np.median(ratios):.3f}",
            "error, 90th percentile": f"{np.quantile(abs(ratios / true_ratio - 1), 0.9):.1%}",
            **{
                verdict: verdicts.count(verdict)
                for verdict in ("faster", "slower", "same", "unclear")
            },
        }


def measure_medians(options, directory):
    tiny = LayerList((Conv(4), Activation("relu"), Dense(10)), input=(1, 28, 28))
    models = [
        create_layer_list_spec("one convolution", tiny),
        resolve_model("lenet5"),
        resolve_model("scnnb"),
        resolve_model("scnnb", batch=128),
        resolve_model(
            f"{BENCHMARK_DIRECTORY / 'timing_models.py'}:resnet50",
            inputs=[InputSpec((1, 3, 224, 224))],
        ),
    ]
    cases = [Case(model, threads=options.threads) for model in models]
    times: list[dict] = [
        {"model": f"{m.name}, {m.inputs[0]}", "ours_ms": [], "peer_ms": []} for m in models
    ]
    with start_peer() as measure_peer_ms:
        for _ in range(1 if options.quick else 5):
            records = measure_cases(cases, Store(directory), TimingConfig(budget_s=options.budget))
            for model, record, model_times in zip(models, records, times, strict=True):
                model_times["ours_ms"].append(record.median_ms)
                model_times["peer_ms"].append(
                    measure_peer_ms(model, options.threads, record.sampling_s, True)
                )
    rows = []
    for model_times in times:
        scnnbench_ms, peer_median = (
            np.median(model_times["ours_ms"]),
            np.median(model_times["peer_ms"]),
        )
        rows.append(
            {
                "model": model_times["model"],
                "scnnbench, ms": f"{scnnbench_ms:.3g}",
                "torch.utils.benchmark, ms": f"{peer_median:.3g}",
                "difference": f"{scnnbench_ms / peer_median - 1:+.1%}",
            }
        )
    return {"threads": options.threads, "budget_s": options.budget, "times": times}, rows


def measure_commands(options, directory):
    """Time whole commands. The first also runs the roofline microbenchmarks."""
    batches = ",".join(map(str, range(1, 3 if options.quick else 26)))
    calls = {
        "profile scnnb, first on a machine": ["scnnb"],
        "profile scnnb": ["scnnb"],
        "fifty cases": ["lenet5", "--backend", "torch,onnx", "--batch", batches, "--budget", "0.1"],
    }
    rows = []
    for name, argv in calls.items():
        start, max_process_count, max_memory_bytes = time.perf_counter(), 0, 0
        job = psutil.Popen(
            [sys.executable, "-m", "scnnbench", "profile", *argv],
            cwd=directory,
            env=os.environ | {"SCNNBENCH_CACHE": str(directory / "cache")},
            stdout=subprocess.DEVNULL,
        )
        while (status := job.poll()) is None:
            with suppress(psutil.Error):
                processes = [job, *job.children(recursive=True)]
                max_process_count = max(max_process_count, len(processes))
                max_memory_bytes = max(
                    max_memory_bytes, sum(process.memory_full_info().pss for process in processes)
                )
            with suppress(psutil.TimeoutExpired):
                job.wait(1)
        assert not status, f"{name} failed"
        seconds = round(time.perf_counter() - start, 1)
        peaks = {"most processes": max_process_count, "most MiB": max_memory_bytes >> 20}
        rows.append({"command": name, "seconds": seconds, **peaks})
    return {}, rows


PARTS = {
    "quiet": lambda options, directory: measure_verdicts(
        options, directory, has_background_load=False
    ),
    "neighbour": lambda options, directory: measure_verdicts(
        options, directory, has_background_load=True
    ),
    "medians": measure_medians,
    "command": measure_commands,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--trials", type=int, help="of each comparison: 40, or 1 with --quick")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds of sampling a side")
    parser.add_argument("--threads", type=int, default=1, help="1 is the peer's default")
    parser.add_argument("--quick", action="store_true", help="a short run that stores nothing")
    options = parser.parse_args()
    options.trials = options.trials or (1 if options.quick else 40)
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            results, rows = PARTS[part](options, Path(directory))
        print(f"{part}\n")
        print_table(rows)
        if not options.quick:
            threads = f"-{options.threads}-threads" * (options.threads > 1)
            save_results(f"timing-{part}{threads}", results | {"table": rows})


if __name__ == "__main__":
    main()
