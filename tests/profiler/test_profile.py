import json

import pytest

from scnnbench.cli.timing_tables import build_profile_tables, collect_notes
from scnnbench.results.store import Store

INPUT_OPTION = "--input", "1x3x16x16"


def load_records(cli):
    records, corrupt_files = Store(cli.directory / "results").read_all()
    assert not corrupt_files
    return records


def test_sweep_stores_complete_records(cli, short_timing_options):
    sweep = "--backend", "torch,onnx", "--mode", "inference,train", "--precision", "fp32,bf16,int8"
    process = cli(
        "profile",
        "lenet5",
        *sweep,
        "--batch",
        4,
        "--layers",
        *short_timing_options,
        "--format",
        "json",
    )
    assert "ONNX Runtime cannot train" in process.stderr
    rows = {
        (row["backend"], row["mode"], row["precision"]): row for row in json.loads(process.stdout)
    }
    assert len(rows) == 6
    counts = cli.run_json("complexity", "lenet5", "--batch", 4)[0]
    for (backend, mode, precision), row in rows.items():
        settings = row["model"], row["device"], row["batch"], row["threads"]
        assert settings == ("lenet5", "cpu", 4, 1)
        assert 0 < row["ci_low_ms"] <= row["median_ms"] <= row["ci_high_ms"]
        assert row["images_per_s"] == pytest.approx(4000 / row["median_ms"])
        macs = counts["train_macs" if mode == "train" else "macs"]
        assert row["achieved_flops_per_s"] == pytest.approx(2000 * macs / row["median_ms"])
        assert counts["params"] < row["peak_memory_bytes"] < 30 * 2**20
        assert (row["output_error"] < 1e-5) == (precision == "fp32")
        assert (row["backward_ms"] is not None) == (mode == "train")
        assert (row["export_ms"] is not None) == (backend == "onnx")
        assert row["provider"] == {"torch": "aten", "onnx": "CPUExecutionProvider"}[backend]
        if mode == "inference":
            for key in ("conv_macs", "macs"):
                assert sum(layer[key] or 0 for layer in row["layers"]) == counts[key]
    records = load_records(cli)
    assert {record.id for record in records} == {row["id"] for row in rows.values()}
    assert len({record.group for record in records}) == 1
    assert all(len(record.conditions.cores) == 1 for record in records)
    assert all(record.conditions.allocator == "held" for record in records)

    titles = [
        table.title for table in build_profile_tables(list(rows.values())) if table.format_cells()
    ]
    assert titles[1:4] == ["Training step", "Efficiency", "Check and one-off costs"]
    assert "onnx, inference, int8: int8 was calibrated on random inputs." in collect_notes(
        list(rows.values())
    )


def test_output_mismatch_fails_only_its_case(cli, models_file, short_timing_options):
    models = "nets.py:ExportMismatch", "nets.py:Tiny"
    options = "--backend", "torch,onnx", "--layers", "--format", "json"
    process = cli("profile", *models, *INPUT_OPTION, *options, *short_timing_options, status=1)
    assert (
        "Failed: ExportMismatch (onnx" in process.stderr
        and "relative error of 0.01" in process.stderr
    )
    rows = json.loads(process.stdout)
    assert [(row["model"], row["backend"]) for row in rows] == [
        ("ExportMismatch", "torch"),
        ("Tiny", "torch"),
        ("Tiny", "onnx"),
    ]
    for row in rows:
        convolutions = [layer for layer in row["layers"] if layer["kind"] == "conv"]
        assert [(layer["name"][:10], layer["conv_macs"]) for layer in convolutions] == [
            ("features.0", 3 * 9 * 8 * 14 * 14)
        ]


def test_peak_memory_is_per_case_and_allocator_is_recorded(cli, models_file, short_timing_options):
    options = "--batch", "2,1", "--allocator", "system"
    rows = cli.run_json(
        "profile", "nets.py:LargeActivation", *INPUT_OPTION, *options, *short_timing_options
    )
    assert [row["peak_memory_bytes"] / 2**20 for row in rows] == pytest.approx([64, 32], abs=2)
    assert {row["allocator"] for row in rows} == {"system"}


def test_compile_backend_captures_a_graph(cli, models_file, short_timing_options):
    (models_file.parent / "linear.py").write_text(
        "from torch import nn\nNet = nn.Linear(8, 4, bias=False)"
    )
    (row,) = cli.run_json(
        "profile", "linear.py:Net", "--input", "2x8", "--backend", "compile", *short_timing_options
    )
    assert (row["provider"], row["flags"]["graphs"]) == ("inductor", 1)
    assert row["compile_ms"] > 0 and row["output_error"] < 1e-5


def test_onnx_files_are_timed_without_conversion(cli, shared_directory, short_timing_options):
    names = "dynamic_batch", "quant_qdq", "ort_fused"
    files = [shared_directory / "cases" / "onnx" / f"{name}.onnx" for name in names]
    rows = cli.run_json("profile", *files, "--layers", *short_timing_options)
    assert [(row["backend"], row["precision"]) for row in rows] == [
        ("onnx", "fp32"),
        ("onnx", "int8"),
        ("onnx", "fp32"),
    ]
    for row, counts in zip(rows, cli.run_json("complexity", *files), strict=True):
        assert sum(layer["macs"] or 0 for layer in row["layers"]) == counts["macs"]
    assert "taken as 1" in " ".join(rows[0]["notes"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "onnx", "--mode", "train"], "cannot train"),
        (["--backend", "cuda-graph"], "needs --device cuda"),
        (["--backend", "onxx"], "Did you mean 'onnx'"),
        (["--batch", "0"], "1 or more"),
        (["--batch", "1,many"], "whole numbers"),
        (["--threads", "100000"], "fewer threads"),
        (["--budget", "0"], "above 0"),
    ],
)
def test_invalid_options_are_rejected(cli, options, cause):
    assert cause in cli.get_error_message("profile", "scnnb", *options)


def test_missing_gpu_does_not_fall_back_to_the_cpu(cli):
    message = cli.get_error_message("profile", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA is not available" in message and not load_records(cli)


def test_shape_error_names_the_layer(cli, models_file):
    assert "features.0" in cli.get_error_message("profile", "nets.py:Tiny", "--input", "1x5x16x16")


def test_fail_if_slower_fails_only_for_a_slower_model(cli, models_file, short_timing_options):
    arguments = (
        "nets.py:Delayed",
        "nets.py:Delayed",
        *INPUT_OPTION,
        *short_timing_options,
        "--fail-if-slower",
        "5%",
    )
    process = cli("compare", *arguments, "--arg-b", "seconds=0.02", "--format", "json", status=1)
    (row,) = json.loads(process.stdout)
    assert row["verdict"] == "slower" and 1 < row["ratio_low"] <= row["ratio"] <= row["ratio_high"]
    assert "over the limit of 5%" in process.stderr
    baseline, candidate = sorted(
        load_records(cli), key=lambda record: record.comparison is not None
    )
    assert candidate.comparison.baseline_id == baseline.id == row["baseline_id"]
    process = cli("compare", *arguments, "--arg", "seconds=0.02", "--arg-b", "seconds=0")
    assert "faster" in process.stdout
