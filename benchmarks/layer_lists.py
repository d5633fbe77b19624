"""Time random layer lists, for the report's fit of latency to MACs and to the roofline.

python benchmarks/layer_lists.py [--results reports/results] [--quick]
"""

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from scnnbench.analyzer.job import count_model
from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler.cases import TimingConfig, compute_case_key, list_failures, plan_cases
from scnnbench.profiler.measure import measure_cases
from scnnbench.report.api import load_tables
from scnnbench.report.pages.predictors import PREDICTOR_COLUMNS
from scnnbench.results.store import Store
from scnnbench.tables.table import Table, to_markdown

MODEL_COUNT = 32
BATCH_SIZES = (1, 32)
MAC_RANGE = (2e5, 6e7)  # per image; the upper limit keeps the run within minutes
MAX_PARAMS = 8e6


def generate_layers(rng):
    """Plain, separable and grouped convolutions, with three kinds of downsampling and two heads."""
    layers, width = [], rng.choice([8, 16, 24, 32, 48])
    family = rng.choice(["plain", "plain", "separable", "grouped"])
    norm_and_activation = [{"type": "batch_norm"}] * (rng.random() < 0.6)
    norm_and_activation += [{"type": rng.choice(["relu", "relu", "relu6", "silu"])}]
    channels = None

    def make_conv(filters, kernel, **options):
        return [{"type": "conv", "filters": filters, "kernel": kernel, "padding": "same"} | options]

    for _ in range(rng.choice([1, 1, 2, 2, 3, 4])):
        for _ in range(rng.randint(1, 2)):
            kernel = rng.choice([1, 3, 3, 3, 5])
            if channels and family == "separable":
                layers += (
                    make_conv(channels, max(kernel, 3), groups=channels)
                    + norm_and_activation
                    + make_conv(width, 1)
                )
            else:
                layers += make_conv(
                    width, kernel, groups=4 if channels and family == "grouped" else 1
                )
            layers += norm_and_activation
            channels = width
        downsampling = rng.choice(["max_pool", "max_pool", "avg_pool", "stride"])
        layers += (
            make_conv(width, 3, stride=2) + norm_and_activation
            if downsampling == "stride"
            else [{"type": downsampling}]
        )
        width *= rng.choice([1, 2, 2])
    if rng.random() < 0.25:
        layers.append({"type": "global_avg_pool"})
    for _ in range(rng.choice([0, 1, 1, 2])):
        layers += [{"type": "dense", "units": rng.choice([128, 512, 1024])}, {"type": "relu"}]
    return [*layers, {"type": "dense", "units": "classes"}]


def generate_models():
    """Yield models that are selected by their counts, never by their latency."""
    for seed in count():
        rng = random.Random(seed)
        shape = rng.choice([(1, 28, 28), (3, 32, 32), (3, 48, 48), (3, 64, 64)])
        layers = parse_layer_list({"layers": generate_layers(rng)}, f"seed {seed}")
        model = ModelSpec("", "layers", (InputSpec((1, *shape)),), classes=10, layers=layers)
        try:
            counts = count_model(model)
        except InputError:  # the input is too small for this many stages
            continue
        if MAC_RANGE[0] <= counts.macs <= MAC_RANGE[1] and counts.params <= MAX_PARAMS:
            yield replace(model, name=f"varied-{seed:02}")


def profile_models(results, models):
    store, config = Store(results), TimingConfig(budget_s=0.4)
    cases = plan_cases(models, backends=["torch", "onnx"], batches=BATCH_SIZES, threads=[1]).cases
    stored_keys = {record.key for record in store.read_all()[0]}
    cases = [case for case in cases if compute_case_key(case, config) not in stored_keys]
    failures = list_failures(measure_cases(cases, store, config))
    if failures:
        sys.exit("\n".join(map(str, failures)))
    print(f"Timed {len(cases)} cases of {len(models)} layer lists.", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("reports/results"))
    parser.add_argument("--quick", action="store_true", help="time two lists, and store nothing")
    options = parser.parse_args()
    if options.quick:
        with tempfile.TemporaryDirectory() as directory:
            return profile_models(directory, list(islice(generate_models(), 2)))
    profile_models(options.results, list(islice(generate_models(), MODEL_COUNT)))
    rows = load_tables(options.results)["predictors"].to_dict("records")
    print(to_markdown(Table(PREDICTOR_COLUMNS, rows)))


if __name__ == "__main__":
    main()
