import pytest

pytestmark = pytest.mark.cuda


def test_every_torch_backend_mode_and_precision(cli, short_timing_options):
    sweep = "--backend", "torch,cuda-graph", "--mode", "inference,train"
    precisions = "--precision", "fp32,tf32,bf16,fp16"
    rows = cli.run_json(
        "profile", "scnnb", "--device", "cuda", *sweep, *precisions, *short_timing_options
    )
    assert len(rows) >= 8  # older GPUs have no tf32 and no bf16
    for row in rows:
        flags = row["flags"]["matmul_fp32_precision"], row["flags"]["conv_fp32_precision"]
        assert flags == (("tf32",) * 2 if row["precision"] == "tf32" else ("ieee",) * 2)
        assert row["peak_memory_bytes"] > 8e6
        assert row["precision"] != "fp32" or row["output_error"] < 1e-5


def test_time_includes_gpu_execution(cli):
    options = "--backend", "torch,compile", "--batch", 8192, "--layers"
    rows = cli.run_json("profile", "scnnb", "--device", "cuda", *options)
    # Without synchronization, the time would be far below the lower bound of the roofline.
    assert all(0 < row["roofline_share"] < 1.5 for row in rows)
    assert 0.5 < rows[0]["layers_share"] < 1.5


def test_onnx_runtime_runs_on_its_cuda_provider(cli, short_timing_options):
    from scnnbench.backends.onnxruntime.runner import CUDA_PROVIDER, has_cuda_provider

    if not has_cuda_provider():
        pytest.skip("needs onnxruntime-gpu")
    options = "--backend", "onnx", "--precision", "fp32,fp16"
    rows = cli.run_json("profile", "scnnb", "--device", "cuda", *options, *short_timing_options)
    assert [(row["provider"], row["flags"]["on_cpu"]) for row in rows] == [(CUDA_PROVIDER, [])] * 2
    assert rows[0]["flags"]["use_tf32"] == "0" and rows[0]["output_error"] < 1e-5
