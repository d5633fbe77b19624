"""Entry points: those that are named by string resolve, and the light ones import no torch."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import scnnbench
from scnnbench.backends.registry import list_backends
from scnnbench.backends.runner import Runner
from scnnbench.cli import COMMANDS

ROOT = Path(__file__).parents[1]
SOURCE_FILES = [*ROOT.glob("scnnbench/**/*.py"), *ROOT.glob("benchmarks/*.py")]
REFERENCE = re.compile(r"scnnbench(\.\w+)+(:[\w.]+)?")
IMPORT_STATEMENT = re.compile(r"from (scnnbench[\w.]*) import (\w+(?:, \w+)*)")
# The check runs at exit, so it also detects imports inside functions.
TORCH_CHECK = """
import atexit, os, sys
atexit.register(lambda: "torch" in sys.modules and (os.write(2, b"torch imported"), os._exit(1)))
"""
TORCH_FREE_WORKER_MODULES = [
    "scnnbench.backends.workers.fork_server",
    "scnnbench.backends.onnxruntime.runner",
    "scnnbench.backends.onnxruntime.microbenchmarks",
    "scnnbench.exporter.conversion",
    "scnnbench.exporter.quantization",
    "scnnbench.evaluator.api",
    "scnnbench.backends.scoring.data",
]
ONNX_MODEL = """<ir_version: 9, opset_import: ["" : 20]>
    graph (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""


def list_references():
    """Return `module:name` strings, and the imports of scripts that are embedded in strings."""
    references = set()
    for path in SOURCE_FILES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if REFERENCE.fullmatch(node.value):
                    references.add(node.value)
                for module, names in IMPORT_STATEMENT.findall(node.value):
                    references.update(f"{module}:{name}" for name in names.split(", "))
    return sorted(references)


def test_references_are_found():
    assert len(list_references()) > 10


@pytest.mark.parametrize(
    "reference",
    [
        *list_references(),
        *(f"scnnbench:{name}" for name in scnnbench.__all__),
        *(f"scnnbench.cli.{name}:command" for name in COMMANDS),
    ],
)
def test_reference_resolves(reference):
    assert pkgutil.resolve_name(reference) is not None


@pytest.mark.parametrize("backend", list_backends(), ids=lambda backend: backend.name)
def test_backend_has_a_concrete_runner(backend):
    runner_class = pkgutil.resolve_name(backend.runner)
    assert issubclass(runner_class, Runner) and not runner_class.__abstractmethods__
    assert (
        not backend.supports_layer_timing or runner_class.sample_layers is not Runner.sample_layers
    )


def run_without_torch(source, *args, directory=None):
    command = [sys.executable, "-c", TORCH_CHECK + source, *args]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "arguments", ["--help", "complexity scnnb", "complexity model.onnx", "report"]
)
def test_command_does_not_import_torch(tmp_path, arguments):
    onnx.save(onnx.parser.parse_model(ONNX_MODEL), tmp_path / "model.onnx")
    shutil.copytree(ROOT / "tests/results/format-1/results", tmp_path / "results")
    source = "from scnnbench.cli import main; main()"
    run_without_torch(source, *arguments.split(), directory=tmp_path)


def test_backend_specs_import_no_runtime_library():
    run_without_torch(
        "import scnnbench.backends.registry; "
        "assert not {'numpy', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )


def test_onnx_workers_do_not_import_torch():
    run_without_torch(f"import {', '.join(TORCH_FREE_WORKER_MODULES)}")
