"""Which accuracy a report shows for a model, and which dataset it prefers."""

import pytest

CIFAR_INPUT = {"image_shape": (3, 32, 32)}
COLLAPSED_CONFUSION = [[1000] + [0] * 9] * 10


def add_run_profile(records, run, ms, measured_accuracy=None, **fields):
    accuracy = {"dataset": run.dataset, "test_accuracy": measured_accuracy or run.test_accuracy}
    records.add_profile(run.model.name, ms, model={"run_id": run.id}, accuracy=accuracy, **fields)


def test_weights_are_identified_by_content(records):
    for name, digest, seed, accuracy in [
        ("best.pt", "a" * 64, 0, 0.9),
        ("best.pt", "b" * 64, 0, 0.6),
        ("copy.pt", "a" * 64, 1, 0.8),
    ]:
        model = {"weights": name, "weights_digest": digest}
        records.add_run(model=model, seed=seed, accuracy=accuracy)
        records.add_profile(model=model)
    labels = ["net (best.pt, aaaaaaaa)", "net (best.pt, bbbbbbbb)"]
    assert records.select_columns("accuracy-mnist", "model", "seeds", "test_accuracy") == [
        (labels[0], 2, pytest.approx(0.85)),
        (labels[1], 1, pytest.approx(0.6)),
    ]
    assert [row["model"] for row in records.list_rows("inference-a-cpu")] == labels


def test_weights_without_a_digest_are_identified_by_the_job_key(records):
    for key, accuracy in (("one", 0.9), ("two", 0.6), ("one", 0.9)):
        records.add_run(model={"weights": "best.pt"}, key=key, accuracy=accuracy)
    assert records.select_columns("accuracy-mnist", "test_accuracy") == [(0.9,), (0.6,)]


def test_both_fronts_use_the_mean_over_seeds(records):
    for name, ms, accuracies in (("a", 1, (0.80, 0.90)), ("b", 2, (0.86, 0.82))):
        for seed, accuracy in enumerate(accuracies):
            add_run_profile(records, records.add_run(name, accuracy=accuracy, seed=seed), ms)
    expected = [("a", pytest.approx(0.85), True), ("b", pytest.approx(0.84), True)]
    for table in ("pareto-macs-mnist", "pareto-latency-1"):
        assert records.select_columns(table, "model", "test_accuracy", "pareto_front") == expected


def test_measured_quantization_change_is_added_to_the_mean(records):
    run = records.add_run(accuracy=0.8)
    records.add_run(accuracy=0.9, seed=1)
    add_run_profile(records, run, 1, measured_accuracy=0.79, backend="onnx", precision="int8")
    assert records.list_rows("pareto-latency-1")[0]["test_accuracy"] == pytest.approx(0.84)


@pytest.mark.parametrize(
    ("accuracy", "ms", "expected"), [(0.898, 2, True), (0.8, 1.01, True), (0.8, 2, False)]
)
def test_point_within_the_intervals_stays_on_the_front(records, accuracy, ms, expected):
    add_run_profile(records, records.add_run("a", accuracy=0.9), 1)
    add_run_profile(records, records.add_run("b", accuracy=accuracy), ms)
    assert records.select_columns("pareto-latency-1", "pareto_front") == [(True,), (expected,)]


def test_slower_backend_of_the_same_model_is_dominated(records):
    run = records.add_run()
    add_run_profile(records, run, 1, backend="onnx")
    add_run_profile(records, run, 2)
    assert records.select_columns("pareto-latency-1", "pareto_front") == [(True,), (False,)]


def test_collapsed_run_is_marked_and_excluded_from_fronts(records):
    run = records.add_run("tiny", accuracy=0.1, confusion=COLLAPSED_CONFUSION, counts={"macs": 1})
    add_run_profile(records, run, 0.1)
    add_run_profile(records, run, 0.05, backend="onnx", precision="int8")
    records.add_profile("tiny", 0.2, backend="onnx")
    add_run_profile(records, records.add_run("net"), 1)
    tables = records.build_tables()
    for name in ("pareto-macs-mnist", "pareto-latency-1"):
        assert [row["model"] for row in tables[name].rows if row["pareto_front"]] == ["net"]
    for name in ("accuracy-mnist", "runs", "pareto-macs-mnist", "pareto-latency-1"):
        for row in tables[name].rows:
            assert ("predicts one class" in row["remarks"]) == (row["model"] == "tiny")
    assert "predicts one class" in records.build_pages()["training"].findings[-1]


def test_each_claim_prefers_cifar10_to_its_jpeg_copy(records):
    for model, accuracy in (("scnnb", 0.84), ("scnnb-a", 0.80), ("scnnb-b", 0.79)):
        records.add_run(model, "cifar10-jpeg", accuracy, **CIFAR_INPUT)
    records.add_run("scnnb", "cifar10", 0.87, **CIFAR_INPUT)
    records.add_run("scnnb-a", "cifar10", 0.82, **CIFAR_INPUT)
    claims = [row for row in records.list_rows("claims") if "cifar" in row["claim"]]
    assert [(row["claim"].split()[-1], row["verdict"]) for row in claims] == [
        ("cifar10", "reproduced"),
        ("cifar10", "reproduced"),
        ("cifar10-jpeg", "not comparable"),
        ("cifar10", "reproduced"),
        ("cifar10-jpeg", "not comparable"),
        ("cifar10-jpeg", "not comparable"),
    ]
    assert claims[4]["ours"].startswith("+5.00 points")  # +8.00 would mix the two datasets
    pages = records.build_pages()
    plot_names = {plot.name for plot in records.list_plots("README")}
    assert plot_names == {"paper-cifar10", "pareto-macs-cifar10", "curves-cifar10"} | {
        name for name in plot_names if "cifar" not in name
    }
    assert "jpeg" not in pages["reproduction"].findings[1]
    assert pages["training"].findings[0].startswith("On cifar10,")


def test_variants_on_different_datasets_are_not_compared(records):
    records.add_run("scnnb", "cifar10", 0.87, **CIFAR_INPUT)
    records.add_run("scnnb-b", "cifar10-jpeg", 0.5, **CIFAR_INPUT)
    claims = [row["claim"] for row in records.list_rows("claims")]
    assert claims and not any("scnnb-b" in claim for claim in claims)
