"""The command line, the Python API and bench.toml offer the same options for each job."""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import scnnbench
from scnnbench.backends.option_lists import parse_integers, parse_list
from scnnbench.backends.preprocessing_options import OPTION_NAMES as PREPROCESSING_OPTIONS
from scnnbench.cli import main
from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.config import ProfileConfig
from scnnbench.suite.api import plan_suite_run
from scnnbench.suite.schema import TIMING_KEYS, TRAINING_KEYS, Grid, ModelEntry
from scnnbench.suite.selection import Selection
from scnnbench.trainer.job import TrainConfig
from scnnbench.trainer.recipes import Recipe

# A value that is not the default for each option: command line, Python, bench.toml.
TIMING_OPTIONS = {
    "device": ("--device cuda", "cuda", 'devices = "cuda"'),
    "backend": ("--backend torch,compile", "torch,compile", 'backends = ["torch", "compile"]'),
    "mode": ("--mode train", "train", 'modes = "train"'),
    "batch": ("--batch 2,4", [2, 4], "batch_sizes = [2, 4]"),
    "threads": ("--threads 3", 3, "threads = 3"),
    "precision": ("--precision bf16", "bf16", 'precisions = "bf16"'),
    "layers": ("--layers", True, "layers = true"),
    "budget_s": ("--budget 1.5", 1.5, "budget = 1.5"),
    "target": ("--target 5%", 0.05, 'target = "5%"'),
    "allocator": ("--allocator system", "system", 'allocator = "system"'),
    "timeout_s": ("--timeout 20", 20, "timeout = 20"),
}
TRAINING_OPTIONS = {
    "recipe": ("--recipe fast", "fast", 'recipes = "fast"'),
    "epochs": ("--epochs 2", 2, "changes = { epochs = 2 }"),
    "seed": ("--seed 3", 3, "seeds = 3"),
    "device": ("--device cpu", "cpu", 'train_device = "cpu"'),
    "precision": ("--precision fp32", "fp32", 'train_precision = "fp32"'),
    "threads": ("--threads 3", 3, "train_threads = 3"),
    "engine": ("--engine stock", "stock", 'engine = "stock"'),
}
# bench.toml gives these in `datasets` and `data_dirs`.
DATASET_OPTIONS = {"dataset", "data_dir"}
MODEL_OPTIONS = {"args", "weights", "results"}


class InterceptedCall(Exception):
    """Carries the positional arguments of the call that would start the job."""


def raise_intercepted_call(*args, **kwargs):
    raise InterceptedCall(*args)


def capture_arguments(function, *args, **kwargs):
    with pytest.raises(InterceptedCall) as exception_info:
        function(*args, **kwargs)
    return exception_info.value.args


def list_parameters(function):
    return set(inspect.signature(function).parameters)


def list_command_parameters(name):
    command = import_module(f"scnnbench.cli.{name}").command
    return list_parameters(command) - {"context", "output_format"}


def split_options(options):
    """Return the options as command-line arguments, Python keywords and TOML text."""
    flags, values, lines = zip(*options.values(), strict=True)
    return " ".join(flags).split(), dict(zip(options, values, strict=True)), "\n".join(lines)


def plan_jobs(suite_text):
    Path("bench.toml").write_text(f"[suites.s]\nmodels = 'lenet5'\n{suite_text}")
    plan = plan_suite_run(None, None, Selection(), Path("results"), [], True, dry_run=True)
    return [entry.job for entry in plan.jobs]


def test_timing_option_names_match():
    expected = set(ProfileConfig.list_option_names())
    assert set(TIMING_OPTIONS) == {*TIMING_KEYS, "device"} == expected - DATASET_OPTIONS
    expected |= MODEL_OPTIONS | {"inputs", *PREPROCESSING_OPTIONS}
    assert list_parameters(scnnbench.profile) == expected | {"model"}
    assert list_command_parameters("profile") == expected | {"models"}
    expected |= {"baseline", "candidate"}
    assert list_parameters(scnnbench.compare) == expected
    assert list_command_parameters("compare") == expected | {"fail_if_slower", "candidate_args"}


def test_evaluation_option_names_match():
    expected = list_parameters(scnnbench.evaluate) - {"model"}
    assert list_command_parameters("evaluate") == expected | {"models"}
    assert set(PREPROCESSING_OPTIONS) <= expected & set(ModelEntry.model_fields)


def test_training_option_names_match():
    expected = set(TrainConfig.list_option_names())
    grid_options = expected - DATASET_OPTIONS - {"image_shape", "changes"}
    assert set(TRAINING_OPTIONS) - {"epochs"} == {*TRAINING_KEYS, "recipe", "seed"} == grid_options
    expected |= MODEL_OPTIONS | {"model"}
    assert list_parameters(scnnbench.train) == expected | {"on_progress"}
    assert list_command_parameters("train") == expected - {"changes"} | set(Recipe.model_fields)


def test_every_grid_key_is_an_option_or_an_axis():
    axes = {"models", "jobs", "input", "datasets", "recipes", "seeds", "epochs", "changes"}
    axes |= {"resolutions"}
    options = {*TIMING_KEYS.values(), *TRAINING_KEYS.values(), "devices"}
    assert set(Grid.model_fields) == axes | options


def test_run_option_names_match():
    assert list_command_parameters("run") == list_parameters(scnnbench.run) | {"report"}


@pytest.mark.parametrize("options", [TIMING_OPTIONS, {}], ids=["custom", "default"])
def test_front_ends_build_equal_timing_jobs(tmp_path, monkeypatch, options):
    flags, keywords, suite_text = split_options(options) if options else ([], {}, "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scnnbench.profiler.api.measure_cases", raise_intercepted_call)
    monkeypatch.setattr("scnnbench.profiler.measure.measure_cases", raise_intercepted_call)
    monkeypatch.setattr(sys, "argv", ["scnnbench", "profile", "lenet5", *flags])

    cases, _, config = capture_arguments(scnnbench.profile, "lenet5", **keywords)
    assert len(cases) == (4 if options else 1)
    assert capture_arguments(main)[::2] == (cases, config)
    jobs = plan_jobs(f"jobs = 'profile'\n{suite_text}")
    assert [(job.case, job.config) for job in jobs] == [(case, config) for case in cases]


@pytest.mark.parametrize("options", [TRAINING_OPTIONS, {}], ids=["custom", "default"])
def test_front_ends_build_equal_training_jobs(tmp_path, monkeypatch, options):
    flags, keywords, suite_text = split_options(options) if options else ([], {}, "")
    monkeypatch.chdir(tmp_path)
    dataset = str(tmp_path / "data.npz")
    images = np.random.default_rng(0).integers(0, 256, (40, 32, 32), np.uint8)
    np.savez(dataset, x=images, y=np.arange(40) % 2)
    monkeypatch.setattr("scnnbench.trainer.api.run_training", raise_intercepted_call)
    monkeypatch.setattr("scnnbench.trainer.run.run_training", raise_intercepted_call)
    flags += ["--dataset", dataset, "--image-shape", "1x28x28"]
    monkeypatch.setattr(sys, "argv", ["scnnbench", "train", "lenet5", *flags])

    expected, *_ = capture_arguments(
        scnnbench.train, "lenet5", dataset, image_shape=(1, 28, 28), **keywords
    )
    assert expected.engine == ("stock" if options else "auto")
    assert capture_arguments(main)[0] == expected
    [job] = plan_jobs(
        "jobs = 'train'\ndatasets = { source = 'data.npz', image_shape = '1x28x28' }\n" + suite_text
    )
    # The planner has already set the model's class count.
    assert job.with_model(resolve_model("lenet5")).config == expected


@pytest.mark.parametrize(
    ("value", "separators", "expected"),
    [
        (None, ",", []),
        (3, ",", [3]),
        (Path("a,b"), ",", [Path("a,b")]),
        ({"source": "a"}, "", [{"source": "a"}]),
        ("a,b", "", ["a,b"]),
        (["a b, c,", "d"], ",", ["a b", "c", "d"]),
        ("a b,c", ", ", ["a", "b", "c"]),
        ("", ",", [""]),
    ],
)
def test_parse_list(value, separators, expected):
    assert parse_list(value, separators) == expected


@pytest.mark.parametrize("value", ["1,many", "", 1.5])
def test_parse_integers_rejects_other_values(value):
    with pytest.raises(scnnbench.InputError, match="batch takes"):
        parse_integers(value, "batch")


@pytest.mark.parametrize("command", ["--help", "complexity lenet5"])
def test_quick_commands_import_no_heavy_library(tmp_path, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "scnnbench", *command.split()]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in modules and not modules & {"torch", "pandas", "numpy"}
