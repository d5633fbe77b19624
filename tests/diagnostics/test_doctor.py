import json
import os
import re
from pathlib import Path

import pynvml
import pytest
import torch

import scnnbench
from scnnbench.diagnostics import environment, training
from scnnbench.diagnostics.result import run_check
from scnnbench.trainer.engines.eager import EagerEngine

# Imported by every process of the command, through PYTHONPATH.
FAULT_INJECTION_SOURCE = """
import os, sys

if "fork_server" in " ".join(sys.orig_argv):
    from scnnbench.backends import runner

    check_outputs = runner.check_outputs

    def check_faulty_outputs(outputs, reference, precision, *args, **kwargs):
        if precision == "bf16":
            os.abort()
        scale = 2 if precision == "fp16" else 1
        outputs = [scale * output for output in outputs]
        return check_outputs(outputs, reference, precision, *args, **kwargs)

    runner.check_outputs = check_faulty_outputs
"""


def index_by_check(rows):
    return {row["check"]: (row["status"], row["detail"]) for row in rows}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_installation_passes(device):
    rows = scnnbench.doctor(device).to_dict("records")
    assert [row for row in rows if row["status"] == "failed"] == []
    passed = {row["check"] for row in rows if row["status"] == "passed"}
    assert passed >= {"backend torch fp32", "backend compile fp32", "engine stock fp32"}
    if device == "cpu":
        assert passed >= {"backend onnx fp32", "backend onnx int8", "onnx export"}
        assert index_by_check(rows)["engine auto fp32"][1].startswith("tuned:")
    assert all(row["detail"] for row in rows)


def test_failures_and_crashes_do_not_hide_other_checks(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION_SOURCE)
    search_path = os.pathsep.join([str(tmp_path), str(Path(scnnbench.__file__).parents[1])])
    env = {"PYTHONPATH": search_path, "CXX": str(tmp_path / "missing-c++")}
    output = cli("doctor", "--format", "json", status=1, env=env).stdout
    results = index_by_check(json.loads(output))
    failures = {name: detail for name, (status, detail) in results.items() if status == "failed"}
    assert list(failures) == ["compiler", "backend torch bf16", "backend torch fp16"]
    assert "missing-c++ was not found" in failures["compiler"]
    assert "SIGABRT" in failures["backend torch bf16"]
    assert "mismatch" in failures["backend torch fp16"]
    assert results["backend compile fp32"][0] == "skipped"
    assert results["backend onnx fp32"][0] == results["engine stock fp32"][0] == "passed"
    assert str(tmp_path) not in output


def test_missing_gpu_does_not_fall_back_to_the_cpu(cli):
    rows = cli.run_json("doctor", "--device", "cuda", status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    status, detail = index_by_check(rows)["cuda device"]
    assert status == "failed" and "CUDA is not available" in detail
    assert {row["status"] for row in rows if re.match("backend|engine", row["check"])} == {
        "skipped"
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("rate_factor", "expected"), [(1, "passed"), (0.5, "failed"), (torch.nan, "failed")]
)
def test_engine_check_detects_a_wrong_update(monkeypatch, precision, rate_factor, expected):
    step = EagerEngine.step
    monkeypatch.setattr(training, "select_precision", lambda *args: None)  # allow emulated bf16
    monkeypatch.setattr(EagerEngine, "step", lambda *args: step(*args[:3], args[3] * rate_factor))
    assert training.check_engine("stock", "cpu", precision, 1)[0] == expected


def test_cpu_build_of_torch_is_reported(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    status, detail = training.check_torch_build("cuda")
    assert status == "failed" and "CPU build" in detail
    assert training.check_torch_build("cpu")[0] == "passed"


def test_conflicting_onnxruntime_packages_are_reported(monkeypatch):
    versions = {"onnxruntime": "1", "onnxruntime-gpu": "1"}
    monkeypatch.setattr(environment, "get_library_versions", lambda: versions)
    status, detail = environment.check_onnxruntime_packages()
    assert status == "failed" and "pip install onnxruntime-gpu" in detail


@pytest.mark.parametrize(
    ("uuid", "expected"), [("GPU-0", "passed"), ("GPU-1", "failed"), (None, "failed")]
)
def test_exclusive_process_mode_is_reported(monkeypatch, uuid, expected):
    modes = [pynvml.NVML_COMPUTEMODE_DEFAULT, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS]
    nvml_stubs = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(modes),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid[-1]),
        "nvmlDeviceGetComputeMode": modes.__getitem__,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
    }
    for name, function in nvml_stubs.items():
        monkeypatch.setattr(pynvml, name, function)
    assert environment.check_compute_mode(uuid)[0] == expected


def test_error_messages_are_redacted(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("platform.node", lambda: "lab-7")

    def raise_error():
        raise OSError("ada@lab-7: '/home/Ada Lovelace/env/a.so' needs /tmp/inductor_ada/x/b.so")

    assert run_check("name", raise_error).detail == "OSError: …@…: '…/a.so' needs …/b.so"
