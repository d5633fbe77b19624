"""Counting, side by side with fvcore, torch's flop_counter, ultralytics-thop and onnx-tool.

    pip install torchvision ultralytics-thop onnx-tool
    python benchmarks/counting.py [--quick]

In process, each counter gets the same live module, warmed up, and calls are interleaved.
Commands run in fresh processes. Every value is a median, or one run where that takes over 5 s.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
from benchmark_output import print_table, save_results
from onnx import helper, numpy_helper
from torch.utils.flop_counter import FlopCounterMode

import scnnbench
from scnnbench.analyzer.check import import_fvcore_analysis
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model

FlopCountAnalysis = import_fvcore_analysis()
MAX_SECONDS_PER_CALL = 5
FVCORE_SCRIPT = """
import torch
torch.jit.script = lambda function: function  # fvcore's import calls it, and torch 2.16 has none
from fvcore.nn import FlopCountAnalysis, flop_count_table
from torch import nn
def block(a, b):
    return nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)
head = nn.Flatten(), nn.Linear(3136, 1280), nn.ReLU(), nn.Dropout(), nn.Linear(1280, 10)
model = nn.Sequential(*block(1, 32), *block(32, 64), *head).eval()
print(flop_count_table(FlopCountAnalysis(model, torch.ones(1, 1, 28, 28))))
"""
ONNX_TOOL_SCRIPT = """
import sys, onnx_tool
graph = onnx_tool.Model(sys.argv[1]).graph
graph.shape_infer()
graph.profile()
graph.print_node_map()
"""
# A child inherits its parent's ru_maxrss, so a small process starts each command.
MEASUREMENT_SCRIPT = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)]))
"""


def count_with_fvcore(module, x):
    analysis = FlopCountAnalysis(module, x).tracer_warnings("none")
    by_operator = analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    mac_operators = ("conv", "linear", "addmm", "bmm", "matmul", "einsum")
    return int(sum(by_operator.by_operator()[name] for name in mac_operators))


def count_with_flop_counter(module, x):
    with FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops() // 2


def create_counters(module, x):
    """Return a callable for each tool. Peers run without gradients, which is fastest."""
    import thop  # not in the dev extra

    meta_module = copy.deepcopy(module).to("meta")
    peers = {
        "fvcore": partial(count_with_fvcore, module, x),
        "flop_counter": partial(count_with_flop_counter, module, x),
        "thop": lambda: int(thop.profile(module, (x,), verbose=False)[0]),
        "flop_counter on meta": partial(count_with_flop_counter, meta_module, x.to("meta")),
    }
    scnnbench_call = {"scnnbench": lambda: scnnbench.analyze(module, x).macs}
    return scnnbench_call | {name: torch.no_grad()(call) for name, call in peers.items()}


def time_interleaved(calls, round_count):
    """Return each call's times in seconds, and its last result."""
    times, results = {name: [] for name in calls}, {}
    for _ in range(round_count):
        for name, call in calls.items():
            if sum(times[name]) < MAX_SECONDS_PER_CALL:
                start = time.perf_counter()
                results[name] = call()
                times[name].append(time.perf_counter() - start)
    return times, results


def measure_in_process(name, module, image_shape, batch_sizes, round_count):
    module.eval()
    time_interleaved(create_counters(module, torch.randn(1, *image_shape)), 1)
    for batch in batch_sizes:
        times, macs = time_interleaved(
            create_counters(module, torch.randn(batch, *image_shape)), round_count
        )
        yield {"model": name, "batch": batch, "seconds": times, "macs": macs}


def measure_commands(job, commands, round_count):
    def run_command(argv):
        process = subprocess.run(
            [sys.executable, "-c", MEASUREMENT_SCRIPT, *argv], capture_output=True
        )
        if process.returncode:
            raise RuntimeError(process.stderr.decode())
        return json.loads(process.stdout)

    runs = {name: [] for name in commands}
    for _ in range(round_count + 1):  # the first fills the disk cache
        for name, argv in commands.items():
            runs[name].append(run_command(argv))
    return {"job": job, "runs": {name: samples[1:] for name, samples in runs.items()}}


def write_onnx_chain(path, node_count):
    """Write a graph of `node_count` alternating MatMul and Relu nodes."""
    nodes = [
        helper.make_node(
            *(("Relu", [f"v{n}"]) if n % 2 else ("MatMul", [f"v{n}", f"w{n}"])), [f"v{n + 1}"]
        )
        for n in range(node_count)
    ]
    weights = [
        numpy_helper.from_array(np.ones((4, 4), "f"), f"w{n}") for n in range(0, node_count, 2)
    ]
    first, last = (helper.make_tensor_value_info(f"v{n}", 1, [1, 4]) for n in (0, node_count))
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights)), path)
    return path


def measure_scaling(directory, node_count):
    layers = '{ type = "dense", units = 4 }, { type = "relu" },\n' * (node_count // 2)
    (directory / "chain.toml").write_text(f'input = "1x2x2"\nlayers = [\n{layers}]')
    pairs = ((torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(node_count // 2))
    module = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
    calls = {
        "layer list": partial(scnnbench.analyze, directory / "chain.toml"),
        "PyTorch": partial(scnnbench.analyze, module, (1, 4)),
        "ONNX": partial(scnnbench.analyze, write_onnx_chain(directory / "chain.onnx", node_count)),
    }
    times, counts = time_interleaved(calls, 3 if node_count < 100_000 else 1)
    assert {result.macs for result in counts.values()} == {16 * node_count // 2}
    return {"nodes": node_count, "seconds": times}


def print_in_process_table(rows):
    table_rows = []
    for row in rows:
        medians = {name: statistics.median(times) for name, times in row["seconds"].items()}
        cells = {"model": row["model"], "batch": row["batch"]}
        for name, seconds in medians.items():
            ratio, error = (
                seconds / medians["scnnbench"],
                row["macs"][name] / row["macs"]["scnnbench"] - 1,
            )
            cells[name] = f"{1000 * seconds:,.1f} ms"
            if name != "scnnbench":
                cells[name] += f" ({ratio:.1f}×{f', count {error:+.1%}' if error else ''})"
        table_rows.append(cells)
    print_table(table_rows)


def print_command_table(jobs):
    table_rows = []
    for job in jobs:
        medians = {name: np.median(runs, axis=0) for name, runs in job["runs"].items()}
        (seconds, peak), (peer_seconds, peer_peak) = medians.values()
        table_rows.append(
            {
                "whole command": job["job"],
                "scnnbench": f"{seconds:.3f} s, {peak:,.0f} MiB",
                "peer": f"{list(medians)[1]}: {peer_seconds:.2f} s, {peer_peak:,.0f} MiB",
                "ratio": f"time {peer_seconds / seconds:.1f}×, memory {peer_peak / peak:.1f}×",
            }
        )
    print_table(table_rows)


def print_scaling_table(rows):
    def format_time_per_node(times, nodes):
        return f"{1e6 * statistics.median(times) / nodes:.0f} µs a node"

    print_table(
        [
            {"nodes": f"{row['nodes']:,}"}
            | {
                name: format_time_per_node(times, row["nodes"])
                for name, times in row["seconds"].items()
            }
            for row in rows
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="small sizes; stores nothing")
    is_quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)  # peers do not count the fused layers
    round_count, batch_sizes = (1, [1]) if is_quick else (5, [1, 64])
    models = {
        "scnnb": (load_module(resolve_model("scnnb")), (1, 28, 28)),
        "ResNet-50": (torchvision.models.resnet50(), (3, 224, 224)),
        "ViT-B/16": (torchvision.models.vit_b_16(), (3, 224, 224)),
    }
    in_process_rows = [
        row
        for name, case in models.items()
        for row in measure_in_process(name, *case, batch_sizes, round_count)
    ]
    print_in_process_table(in_process_rows)

    scnnbench_call, python = (
        [sys.executable, "-m", "scnnbench", "complexity"],
        [sys.executable, "-c"],
    )
    layer_list_commands = {
        "scnnbench": [*scnnbench_call, "scnnb"],
        "fvcore script": [*python, FVCORE_SCRIPT],
    }
    commands = [measure_commands("scnnb", layer_list_commands, round_count)]
    with tempfile.TemporaryDirectory() as name:
        path, example = Path(name) / "vit.onnx", (torch.ones(1, 3, 224, 224),)
        # The older exporter writes one file with the weights inside, in operators that
        # onnx-tool knows.
        torch.onnx.export(models.pop("ViT-B/16")[0], example, path, dynamo=False, opset_version=17)
        onnx_commands = {
            "scnnbench": [*scnnbench_call, path],
            "onnx-tool": [*python, ONNX_TOOL_SCRIPT, path],
        }
        commands.append(measure_commands("ViT-B/16 as ONNX", onnx_commands, round_count))
        print_command_table(commands)
        sizes = (100, 1000) if is_quick else (1000, 10_000, 100_000)
        scaling = [measure_scaling(Path(name), node_count) for node_count in sizes]
        print_scaling_table(scaling)
    if not is_quick:
        peers = ("fvcore", "ultralytics-thop", "onnx-tool", "torchvision")
        results = {"in_process": in_process_rows, "commands": commands, "growth": scaling}
        environment = {"peers": {peer: metadata.version(peer) for peer in peers}}
        save_results("counting", environment | {"threads": torch.get_num_threads()} | results)


if __name__ == "__main__":
    main()
