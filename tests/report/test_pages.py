"""Which records each page combines, and what it shows."""

from itertools import pairwise

import pytest

from scnnbench.report.document import BulletList
from scnnbench.trainer.recipes import Recipe


def test_each_machine_has_a_table_of_its_latest_profiles(records):
    records.add_profile("net", 9.0)
    records.add_profile("net", 5.0, machine="two")
    records.add_profile("net", 1.0)
    assert records.select_columns("inference-a-cpu", "median_ms", "cpu") == [(1.0, "CPU one")]
    assert records.select_columns("inference-b-cpu", "median_ms", "cpu") == [(5.0, "CPU two")]


def test_models_with_the_same_name_are_distinguished(records):
    for fields in ({"digest": "aaaaaaaa"}, {"digest": "bbbbbbbb"}):
        records.add_profile("net", model=fields)
        records.add_run("net", model=fields)
    records.add_profile("net", model={"digest": "aaaaaaaa", "run_id": "train-net-1234"})
    names = ["net (aaaaaa)", "net (aaaaaa) (run 1234)", "net (bbbbbb)"]
    assert [row["model"] for row in records.list_rows("inference-a-cpu")] == names
    assert records.select_columns("accuracy-mnist", "model", "seeds") == [
        (names[0], 1),
        (names[2], 1),
    ]


def test_only_seeds_of_one_experiment_are_averaged(records):
    records.add_run(accuracy=0.90, seed=0)
    records.add_run(accuracy=0.92, seed=1)
    records.add_run(accuracy=0.99, seed=1)
    records.add_run(accuracy=0.80, seed=2, changes={"learning_rate": 1})
    records.add_run(accuracy=0.70, seed=3, precision="bf16")
    rows = records.list_rows("accuracy-mnist")
    assert [row["test_accuracy"] for row in rows] == pytest.approx([0.91, 0.8, 0.7])
    assert records.select_columns("accuracy-mnist", "seeds", "changed") == [
        (2, ""),
        (1, "learning_rate=1"),
        (1, ""),
    ]
    assert len(records.list_rows("runs")) == 5


@pytest.mark.parametrize(
    ("later_setting", "expected_seed_counts"),
    [({"fan_in_limit": 0}, [2]), ({"fan_in_limit": 128}, [1, 1]), ({"unknown_setting": 0}, [1, 1])],
)
def test_later_setting_at_its_default_does_not_separate_seeds(
    records, later_setting, expected_seed_counts
):
    version_1_settings = Recipe(epochs=1).select_key_fields()
    assert "fan_in_limit" not in version_1_settings
    records.add_run("scnnb", seed=0, settings=version_1_settings)
    records.add_run("scnnb", seed=1, settings=version_1_settings | later_setting)
    tables = records.build_tables()
    assert [row["seeds"] for row in tables["accuracy-mnist"].rows] == expected_seed_counts
    assert tables["paper-accuracy"].rows[0]["seeds"] == expected_seed_counts[0]


def test_future_setting_at_its_default_does_not_separate_seeds(records, monkeypatch):
    class MixupRecipe(Recipe):
        mixup: float = 0.0

    monkeypatch.setattr("scnnbench.report.seed_groups.Recipe", MixupRecipe)
    records.add_run(seed=0, settings=dict(Recipe(epochs=1)))
    records.add_run(seed=1, settings=dict(MixupRecipe(epochs=1)))
    assert records.select_columns("accuracy-mnist", "seeds") == [(2,)]


def test_datasets_with_the_same_name_are_distinguished(records):
    records.add_run(dataset="pets", dataset_fields={"digest": "aaaaaaaa"})
    records.add_run(dataset="pets", dataset_fields={"digest": "bbbbbbbb"}, seed=1)
    assert [row["dataset"] for row in records.list_rows("runs")] == [
        "pets (aaaaaa)",
        "pets (bbbbbb)",
    ]


def test_run_row_has_hardware_and_contention(records):
    records.add_run(seed=0, threads=2, cores_taken=0.05)
    records.add_run(seed=1, threads=1, cores_taken=0.9)
    records.add_run(seed=2, threads=2, cores_taken=0.9, machine="two")
    records.add_run(seed=3, epochs_by_hardware={"X, 2 threads": 1, "Y, 8 threads": 2})
    assert records.select_columns("runs", "hardware", "threads", "remarks") == [
        ("machine A, CPU one", 2, ""),
        ("machine A, CPU one", 1, ""),
        ("machine B, CPU two", 2, "CPU contention: 1.1 free cores for 2 threads"),
        ("resumed: 1 epoch on X, 2 threads; 2 epochs on Y, 8 threads", 2, ""),
    ]


def test_latency_finding_names_the_input_shape(records):
    records.add_profile("scnnb", image_shape=(3, 32, 32))
    assert "of scnnb on 3×32×32 inputs at batch 1" in records.build_pages()["latency"].findings[0]


def test_latency_figure_names_the_run_only_if_a_model_has_several(records):
    for name, median_ms, run_id in (("a", 1, "train-1"), ("b", 2, "train-2"), ("b", 3, "train-3")):
        records.add_profile(name, median_ms, model={"run_id": run_id})
    (plot,) = records.list_plots("latency")
    assert plot.draw.keywords["row_labels"] == ["a", "b (run 2)", "b (run 3)"]


def test_contention_is_marked_in_the_row_and_findings(records):
    records.add_profile(background_load=1.0)
    assert records.list_rows("inference-a-cpu")[0]["remarks"] == "background load of 1.0 cores"
    assert "1 of 1 timing had fewer free cores" in records.build_pages()["latency"].findings[-1]


def test_speedup_is_reported_only_for_disjoint_intervals(records):
    records.add_profile(median_ms=1.0, relative_error=0.1)
    records.add_profile(median_ms=0.9, relative_error=0.1, backend="onnx")
    assert "as fast as" not in records.build_pages()["latency"].findings[0]
    records.add_profile(median_ms=0.25, backend="onnx")
    assert "4.0× as fast as torch fp32" in records.build_pages()["latency"].findings[0]


def test_incomplete_count_is_a_lower_bound_and_excluded_from_fronts(records):
    records.add_run(counts={"uncounted": ["my::op"]})
    tables = records.build_tables()
    assert {"≥ 416,520", "my::op"} <= set(tables["counts"].format_cells()[0])
    assert "pareto-macs-mnist" not in tables


def test_count_notes_are_in_the_table(records):
    records.add_count(counts={"notes": ["The count depends on the input values."]})
    assert (
        "The count depends on the input values."
        in records.build_tables()["counts"].format_cells()[0]
    )


def test_index_shows_the_front_of_the_dataset_with_most_models(records):
    for dataset, names in (("cifar10", "ab"), ("mnist", "abc")):
        for name in names:
            records.add_run(name, dataset)
    plot_names = [plot.name for plot in records.list_plots("README")]
    assert [name for name in plot_names if name.startswith("pareto")] == ["pareto-macs-mnist"]


def test_lower_precision_requires_a_measured_accuracy(records):
    run = records.add_run("net", accuracy=0.9)
    records.add_run("slow", accuracy=0.8)
    records.add_profile("net", 1.0)
    records.add_profile("slow", 2.0)
    records.add_profile("net", 0.1, backend="onnx", precision="int8")
    records.add_profile("net", 0.1, image_shape=(1, 32, 32))
    records.add_profile("net", 0.1, model={"weights": "unknown.pt"})
    accuracy = {"dataset": records.build_dataset_info("mnist"), "test_accuracy": 0.85}
    records.add_profile("net", 0.5, precision="bf16", model={"run_id": run.id}, accuracy=accuracy)
    keys = ("engine", "median_ms", "test_accuracy", "pareto_front")
    assert records.select_columns("pareto-latency-1", *keys) == [
        ("torch bf16", 0.5, 0.85, True),
        ("torch fp32", 1.0, 0.9, True),
        ("torch fp32", 2.0, 0.8, False),
    ]


def test_trained_profile_supersedes_the_untrained_profile(records):
    run = records.add_run("net", accuracy=0.9)
    records.add_profile("net", 1.0)
    records.add_profile("net", 0.5, backend="onnx")
    records.add_profile("net", 1.1, model={"run_id": run.id})
    assert records.select_columns("pareto-latency-1", "engine", "median_ms", "accuracy_from") == [
        ("onnx fp32", 0.5, "training runs"),
        ("torch fp32", 1.1, "training runs"),
    ]


def test_predictors_require_30_architectures_under_equal_conditions(records):
    def add_model(index, name=None, **fields):
        counts = {"macs": 1000 * (index + 1), "conv_macs": 1 + index * 7 % 11}
        records.add_profile(name or f"net{index}", (index + 1) ** 0.5, counts=counts, **fields)

    for index in range(29):
        add_model(index)
    add_model(29, machine="two")
    add_model(3, "duplicate", model={"digest": "of net3"})
    assert "predictors" not in records.build_tables()
    add_model(29)
    conv_fit, macs_fit = records.list_rows("predictors")
    assert (macs_fit["models"], macs_fit["slope"], macs_fit["r_squared"]) == pytest.approx(
        (30, 0.5, 1)
    )
    assert conv_fit["r_squared"] < 0.1 and conv_fit["median_error"] > 1.2


def test_sources_list_machines_versions_and_commands_by_table(records):
    records.add_profile("net")
    records.add_run("other", machine="two", versions={"torch": "2.11.0"})
    blocks = records.build_pages()["sources"].blocks
    sources = {
        heading.text: block.items
        for heading, block in pairwise(blocks)
        if isinstance(block, BulletList)
    }
    assert sources["inference-a-cpu"] == ["1 record from machine A, version set 1: scnnbench net"]
    assert sources["runs"] == ["1 record from machine B, version set 2: scnnbench other"]
    assert records.list_rows("versions")[1]["versions"] == "torch 2.11.0"


def test_figure_limit_is_applied_with_a_notice(records):
    for machine in range(9):
        records.add_profile(machine=str(machine))
    blocks = records.build_pages()["latency"].blocks
    assert len(records.list_plots("latency")) == 4
    assert blocks[0].startswith("Shown: 4 of 9")
    assert sum(name.startswith("inference-") for name in records.build_tables()) == 9


def test_seeds_on_different_hardware_are_not_averaged(records):
    for seed, machine, accuracy in ((0, "one", 0.9), (1, "one", 0.92), (2, "two", 0.5)):
        records.add_run("net", seed=seed, machine=machine, accuracy=accuracy)
    rows = records.select_columns("accuracy-mnist", "seeds", "test_accuracy")
    assert rows == [(2, pytest.approx(0.91)), (1, 0.5)]


def test_model_limit_applies_per_thread_count(records):
    for index in range(21):  # exceeds Catalog.max_plotted_models
        for batch in (1, 2):
            records.add_profile(f"common{index}", batch=batch, threads=2)
    records.add_profile("rare", threads=1)
    plots = records.list_plots("latency")
    (single_thread_plot,) = (plot for plot in plots if plot.name.endswith("threads-1"))
    assert single_thread_plot.draw.keywords["row_labels"] == ["rare"]
