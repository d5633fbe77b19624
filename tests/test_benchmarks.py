"""Smoke tests, so that a change in the package cannot break a benchmark unnoticed."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")))
def test_benchmark_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    assert Path(importlib.import_module(name).__file__).parent == BENCHMARK_DIRECTORY


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["layer_lists.py", "--quick"], "Timed 8 cases of 2 layer lists"),
        (["loading.py", "--scaling", "20"], "| pixels.csv |"),
        (["report.py", "--quick"], "| scnnbench report | 100 |"),
    ],
)
def test_benchmark_runs(arguments, expected):
    script, *options = arguments
    command = [sys.executable, BENCHMARK_DIRECTORY / script, *options]
    result = subprocess.run(command, cwd=BENCHMARK_DIRECTORY.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout + result.stderr
