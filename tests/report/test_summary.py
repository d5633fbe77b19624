"""The summary table, and how evaluations are joined to counts and timings."""

import pytest

import scnnbench
from scnnbench.tables.table import format_with_error, format_with_prefix, to_latex, to_markdown

ONNX_INT8 = {"backend": "onnx", "precision": "int8"}


def get_cells(records, name="summary"):
    """Return each row's cells by column title."""
    table = records.build_tables()[name]
    titles = [column.title for column in table.columns]
    return [dict(zip(titles, cells, strict=True)) for cells in table.format_cells()]


def test_latex_has_units_spread_and_bold_but_no_run_id(records):
    for name, params, median_ms, accuracies in (
        ("a_b", 11_279_000, 2.0, (0.90, 0.92)),
        ("small", 61_706, 0.5, (0.80, 0.81)),
    ):
        counts = {"params": params, "weight_bytes": 4 * params}
        for seed, accuracy in enumerate(accuracies):
            run = records.add_run(name, accuracy=accuracy, seed=seed, counts=counts)
        records.add_profile(name, median_ms, model={"run_id": run.id}, counts=counts)
    table = records.build_tables()["summary"]
    lines = to_latex(table).splitlines()
    assert lines[2:6] == [
        r"Model & Input & Parameters & MACs & File size & Latency (ms) & Accuracy (\%) \\",
        r"\midrule",
        r"a\_b & 1$\times$28$\times$28 & 11.3 M & 417 k & 45.1 MB & 2.00 $\pm$ 0.02 & "
        r"\textbf{91.00 $\pm$ 1.41} \\",
        r"small & 1$\times$28$\times$28 & \textbf{61.7 k} & 417 k & \textbf{247 kB} & "
        r"\textbf{0.500 $\pm$ 0.005} & 80.50 $\pm$ 0.71 \\",
    ]
    assert all(line.startswith(r"\multicolumn{7}") for line in lines[7:-1])
    assert "over 2 seeds" in table.notes[0] and "batch 1, 2 threads, machine A" in table.notes[0]
    assert "| **61.7 k** |" in to_markdown(table)


@pytest.mark.parametrize(
    "other_setting", [{"machine": "two"}, {"threads": 1}, {"batch": 8}, {"backend": "onnx"}]
)
def test_latency_column_has_one_setting(records, other_setting):
    for name in "abc":
        records.add_run(name)
    records.add_profile("a", 1.0)
    records.add_profile("b", 2.0)
    records.add_profile("c", 3.0, **other_setting)
    tables = records.build_tables()
    main_rows, other_rows = (table.rows for name, table in tables.items() if "summary" in name)
    assert [row["median_ms"] for row in main_rows] == [1.0, 2.0, None]
    assert [(row["model"], row["median_ms"]) for row in other_rows] == [("c", 3.0)]


def test_differing_training_and_datasets_are_columns(records):
    records.add_run("a", accuracy=0.9)
    records.add_run("b", accuracy=0.8, recipe="fine-tune", curve=[0.5])
    records.add_run("a", "pets", accuracy=0.6)
    records.add_run("b", "pets", accuracy=0.7)
    assert [(row["Dataset"], row["Training"]) for row in get_cells(records)[:2]] == [
        ("mnist", "paper recipe, 1 epoch"),
        ("mnist", "fine-tune recipe, 2 epochs"),
    ]
    table = records.build_tables()["summary"]
    assert table.bold_cells == {(0, "test_accuracy"), (3, "test_accuracy")}
    assert to_latex(table).count(r"\midrule") == 2


def test_lower_bound_is_never_the_best(records):
    records.add_count("a", counts={"macs": 10, "uncounted": ["my::op"]})
    records.add_count("b")
    table = records.build_tables()["summary"]
    assert get_cells(records)[0]["MACs"] == "≥ 10" and not table.bold_cells


def test_evaluations_are_joined_to_timings_of_their_precision(records):
    weights = {"weights": "w.pt", "weights_digest": "a" * 64}
    records.add_evaluation(accuracy=0.5, model=weights)  # superseded
    records.add_evaluation(accuracy=0.9, model=weights)
    records.add_evaluation(accuracy=0.85, model=weights, file_bytes=70_000, **ONNX_INT8)
    records.add_profile("net", 2.0, backend="onnx")
    records.add_profile("net", 1.0, model=weights, **ONNX_INT8)
    records.add_profile("net", 0.1, model=weights, machine="two", **ONNX_INT8)
    keys = ("Precision", "File size", "Latency (ms)", "Accuracy (%)")
    assert [tuple(map(row.get, keys)) for row in get_cells(records)] == [
        ("fp32", "247 kB†", "2.00 ± 0.02", "90.00"),
        ("int8", "70.0 kB", "1.00 ± 0.01", "85.00"),
    ]
    assert get_cells(records, "summary-b-cpu-onnx-batch-1-threads-2")[0].get("Accuracy (%)") is None
    assert records.select_columns("pareto-latency-1", "median_ms", "test_accuracy") == [
        (1.0, 0.85),
        (2.0, 0.9),
    ]
    assert records.select_columns("pareto-macs-mnist", "macs", "test_accuracy") == [(416_520, 0.9)]


def test_evaluations_of_runs_extend_their_seed_group(records):
    runs = [records.add_run(accuracy=0.8 + seed / 10, seed=seed) for seed in (0, 1)]
    records.add_evaluation(accuracy=0.78, model={"run_id": runs[0].id}, **ONNX_INT8)
    assert [row["Accuracy (%)"] for row in get_cells(records)] == ["85.00 ± 7.07", "83.00‡"]
    records.add_evaluation(accuracy=0.9, model={"run_id": runs[1].id}, **ONNX_INT8)
    assert [row["Accuracy (%)"] for row in get_cells(records)] == ["85.00 ± 7.07", "84.00 ± 8.49"]
    records.add_evaluation(accuracy=0.3, model={"run_id": runs[1].id}, mean=0.5, **ONNX_INT8)
    assert [row["Accuracy (%)"] for row in get_cells(records)][1:] == ["84.00 ± 8.49", "30.00"]


def test_preprocessing_distinguishes_evaluations(records):
    records.add_evaluation(accuracy=0.9)
    records.add_evaluation(accuracy=0.4, mean=0.5)
    expected = [("net, mean 0 std 1", 0.9), ("net, mean 0.5 std 1", 0.4)]
    for name in ("summary", "evaluation-mnist"):
        assert records.select_columns(name, "model", "test_accuracy") == expected


def test_timing_of_another_head_is_not_joined(records):
    records.add_run(counts={"params": 100})
    records.add_profile(counts={"params": 200})
    assert records.select_columns("summary", "params", "median_ms") == [(100, None)]


def test_evaluation_has_per_class_accuracy_and_loads_as_dataframes(records):
    records.add_evaluation(
        accuracy=0.85, notes=["Read /home/alice/a."], calibration="/home/alice/a"
    )
    row = scnnbench.load_results(records.results_directory).iloc[0]
    assert list(row[["kind", "accuracy", "macs"]]) == ["evaluate", 0.85, 416_520]
    assert row["calibration"] == "…/a"
    tables = scnnbench.load_tables(records.results_directory)
    assert "alice" not in tables["evaluation-mnist"]["remarks"][0]
    (classes,) = (table for name, table in tables.items() if name.startswith("confusion"))
    assert list(classes["accuracy"][:3]) == [0, 0.5, 1]
    assert list(classes.loc[1, ["most_mistaken_for", "predicted_other"]]) == ["(other)", 500]


def test_rows_are_labeled_by_the_arguments_that_vary(records):
    for width, digest in ((16, "bbbbbbbb"), (8, "aaaaaaaa"), (16, "cccccccc")):
        model = {"digest": digest, "args": {"width": width, "depth": 2}}
        records.add_count(model=model, counts={"params": width})
    assert records.select_columns("summary", "model", "args.width") == [
        ("net (width=8)", 8),
        ("net (width=16, bbbbbb)", 16),
        ("net (width=16, cccccc)", 16),
    ]


@pytest.mark.parametrize(("train_size", "expected_count"), [(60_000, 1), (50_000, 2)])
def test_resolutions_of_one_dataset_are_compared(records, train_size, expected_count):
    records.add_run(dataset="pets")
    fields = {"digest": "resized", "image_shape": (1, 32, 32), "train_size": train_size}
    records.add_run(dataset="pets", dataset_fields=fields, image_shape=(1, 32, 32))
    assert len(set(records.select_columns("summary", "dataset"))) == expected_count
    assert ("sweeps" in records.build_pages()) == (expected_count == 1)


def test_samples_of_the_latency_fit_do_not_lead(records):
    for index in range(30):
        records.add_profile(f"generated{index}")
    records.add_count("studied")
    assert records.select_columns("summary", "model") == [("studied",)]
    assert records.list_rows("counts")[0]["model"] == "studied"
    assert records.list_plots("counts")[0].draw.keywords["row_labels"] == ["studied"]


def test_number_formats():
    counts = [0, 999, 999_499, 999_500, 1_820_000_000]
    assert list(map(format_with_prefix, counts)) == ["0", "999", "999 k", "1.00 M", "1.82 G"]
    assert format_with_error(1234.5, 0.2) == "1,234 ± 1"
    assert format_with_error(0.04, 0.3) == "0.04 ± 0.30"
