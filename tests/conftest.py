import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from scnnbench.models.importing import _unload_last_import

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library is imported
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("triton"):
        pytest.importorskip("triton")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep tests away from the user's cache, datasets and timing lock, and from downloads."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCNNBENCH_CACHE", str(directory))
        patch.setenv("SCNNBENCH_TIMING_LOCK", str(directory / "timing.lock"))
        patch.setenv("KERAS_HOME", str(directory / "keras"))
        patch.setenv("SCNNBENCH_MIRROR", "none")
        patch.delenv("SCNNBENCH_DATA_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def unload_model_file():
    """Remove the last model file from sys.path, where `monkeypatch` could make it permanent."""
    yield
    _unload_last_import()


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED_DIRECTORY


class CommandLine:
    """Runs the real command in a temporary directory."""

    def __init__(self, directory):
        self.directory = directory

    def build_command(self, *args):
        return [sys.executable, "-m", "scnnbench", *map(str, args)]

    def __call__(self, *args, status=0, env=None):
        process = subprocess.run(
            self.build_command(*args),
            cwd=self.directory,
            env={**os.environ, "COLUMNS": "80", **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process

    def run_json(self, *args, **options):
        return json.loads(self(*args, "--format", "json", **options).stdout)

    def get_error_message(self, *args, **options):
        """Run a command that must exit with status 2 and no traceback, and return its stderr."""
        message = self(*args, status=2, **options).stderr
        assert "Traceback" not in message
        return message


@pytest.fixture
def cli(tmp_path):
    return CommandLine(tmp_path)
