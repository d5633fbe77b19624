import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scnnbench
from scnnbench import InputError
from scnnbench.report.reproduction.papers import PUBLISHED_ACCURACY
from scnnbench.suite.api import plan_suite_run
from scnnbench.suite.config import find_suite
from scnnbench.suite.selection import Selection

GRID_SUITE = """
[suites.s]
models = ["tiny", "lenet5"]
datasets = ["shades.npz"]
recipes = ["paper", "fast"]
seeds = [0, 7]
backends = ["torch", "onnx"]
"""


def create_plan(suite_name=None, config_path=None, **filters):
    selection, results_directory = Selection(**filters), Path("results")
    return plan_suite_run(
        suite_name, config_path, selection, results_directory, [], on_cluster=False, dry_run=True
    )


def list_labels(**filters):
    return [entry.label for entry in create_plan(**filters).jobs]


def list_keys(*args, **kwargs):
    return [entry.key for entry in create_plan(*args, **kwargs).jobs]


def test_dry_run_without_config_lists_quick_suite_and_writes_nothing(cli):
    rows = cli.run_json("run", "--dry-run")
    assert {row["kind"] for row in rows} == {"count", "profile"}
    assert len(rows) == 7 + 7 * 2 * 2 and {row["status"] for row in rows} == {"to do"}
    assert not any(cli.directory.iterdir())


def test_notes_cover_only_selected_jobs(write_config):
    write_config(GRID_SUITE + 'precisions = ["int8"]')
    assert any("int8" in note for note in create_plan().notes)
    assert not create_plan(jobs=["train"]).notes


def test_paper_suite_covers_all_published_results():
    suite, _ = find_suite("Paper", None)
    runs = [
        (model.source, dataset.source)
        for grid in suite.grids.values()
        if grid.recipes == ["paper"] and not grid.sweeps
        for model in grid.models
        for dataset in grid.datasets
    ]
    assert runs[:2] == [("scnnb", "mnist"), ("icnn", "mnist")]
    assert len(set(runs)) == 13 and set(runs) >= set(PUBLISHED_ACCURACY)


@pytest.mark.parametrize(
    ("suite_name", "expected_counts"), [("paper", [9, 32, 72]), ("deep", [6, 0, 6])]
)
def test_builtin_suite_job_counts(write_config, monkeypatch, tmp_path, suite_name, expected_counts):
    monkeypatch.setenv("SCNNBENCH_CACHE", str(tmp_path / "cache"))
    kinds = [entry.job.kind for entry in create_plan(suite_name).jobs]
    assert [kinds.count(kind) for kind in ("count", "train", "profile")] == expected_counts


def test_init_template_is_valid_with_and_without_comments(cli, write_config, write_model):
    cli("init")
    assert "already exists" in cli.get_error_message("init")
    assert "count mynet (1x1x28x28)" in list_labels()
    path, keys = (
        Path("bench.toml"),
        ("data", "recipes", "seeds", "jobs", "changes", "threads", "modes"),
    )
    text = path.read_text().replace('["mnist"]', '["shades.npz"]')
    for key in (*keys, "devices", "layers =", "{ source"):
        text = text.replace(f"# {key}", key)
    path.write_text(text)
    write_model()
    assert "train Tiny (shades, fast, epochs 5, learning_rate 0.1, seed 2)" in list_labels()


def test_case_bom_and_line_endings_do_not_change_keys(write_config):
    path = write_config('[suites.s]\nmodels = ["tiny"]\nbackends = ["onnx"]\nbatch_sizes = [4]')
    expected = list_keys()
    text = (
        path.read_text()
        .replace("[suites.s]", "[Suites.S]")
        .replace('models = ["tiny"]', 'MODELS = "Tiny"')
    )
    text = text.replace('["onnx"]', '"ONNX"').replace("batch_sizes = [4]", "Batch-Sizes = 4")
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list_keys("s") == expected and len(expected) == 2


def test_paths_are_relative_to_config_file(write_config, write_model, tmp_path, monkeypatch):
    write_model()
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/flat.toml").write_text('layers = [{ type = "dense", units = "classes" }]')
    path = write_config("""
        [suites.s]
        models = ["tiny", 'lists\\flat.toml', "nets.py:Net", { source = "nets:Net", name = "N" }]
        datasets = "shades.npz"
        """)
    expected = list_keys()
    monkeypatch.chdir(tmp_path / "lists")
    assert list_keys(config_path=path) == expected and len(expected) == 12


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backend = 'onnx'", r"bench.toml \[suites.s\]: Unknown key 'backend'. .* 'backends'"),
        ("backends = 'onxx'", r"\[suites.s\]: backends: .* Did you mean 'onnx'"),
        ("batch_sizes = [1, 0]", "batch_sizes: Value should be greater than or equal to 1, not 0"),
        ("threads = true", "threads: Value should be a valid integer"),
        ("threads = []", "threads: The list is empty"),
        ("batch_size = 8", "recipe value.* 'batch_sizes'"),
        ("seeds = [0, 1]", "'seeds' applies to training, which requires 'datasets'"),
        ("jobs = 'train'", "Training requires 'datasets'"),
        ("engine = 'stok'", "engine: .* Did you mean 'stock'"),
        ("allocator = 'sytem'", "allocator: .* Did you mean 'system'"),
        ("target = 0.5", "target: .* such as 5%"),
        ("target = '100%'", r"\[suites.s\]: .*target"),
        ("timeout = 0", "timeout: Value should be greater than 0"),
        ("datasets = 'mnsit'", r"\[suites.s\]: datasets: .* Did you mean 'mnist'"),
        ("datasets = { sorce = 'mnist' }", "datasets: Unknown key 'sorce'. Did you mean 'source'"),
        ("changes = { epoch = 2 }", "changes: Unknown key 'epoch'. Did you mean 'epochs'"),
        ("changes = { momentum = [0.5, 2] }", "momentum should be less than 1"),
        ("Models = 'scnnb'", "'models' is given twice"),
        ("grids = [{ layers = true }, { modles = 1 }]", r"\[suites.s\] grid 2: .* 'models'"),
        ("grids = { models = 'tinny' }", "grid 1: models: .* Did you mean 'tiny'"),
        ("grids = { models = 'absent.py:Net' }", "There is no file .*absent.py"),
        ("grids = { models = ['scnnb', { source = 'tiny', name = 'scnnb' }] }", "Two models"),
        ("jobs = 'profile'\nmodes = 'train'\nbackends = 'onnx'", "no job.* cannot train"),
        ("resolutions = '3x8x8'", "resolutions: A resolution is a number or"),
        ("resolutions = [8, 0]", "resolutions: '0' is not a shape"),
        ("grids.models = { source = 'tiny', sweep = { a = [1] } }", "needs a Python class"),
        ("grids.models = { source = 'tiny', sweep = [1] }", "sweep: Expected a table"),
        ("grids.models = { source = 'a:B', sweep = { a = [] } }", "sweep: The list is empty"),
        ("grids.models = { source = 'a:B', args.a = 1, sweep.a = [2] }", "both 'args' and"),
        ("grids = { models = 'a:B', resolutions = 8 }", "needs one batch×channels"),
        (f"grids.models = {{ source = 'a:B', sweep.a = {[*range(5001)]} }}", "limit is 10,000"),
        ("jobs = 'evaluate'", "Evaluation requires 'datasets'"),
        ("jobs = 'evaluate'\ndatasets = 'shades.npz'", "tiny has randomly initialized weights"),
        ("datasets = 'shades.npz'\ngrids.models = { source = 'tiny', mean = 0 }", "do not apply"),
        ("[suite.t]", "Unknown key 'suite'. Did you mean 'suites'"),
        ("[models.SCNNB]", "built-in model's name"),
        (f"threads = {[*range(1, 2000)]}\nbatch_sizes = {[*range(1, 2000)]}", "limit is 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_config_error_names_its_location(write_config, line, message):
    write_config(f"[suites.s]\nmodels = 'tiny'\n{line}\n")
    with pytest.raises(InputError, match=message):
        create_plan()


def test_sweep_is_an_axis_and_a_list_in_args_is_one_value(write_config):
    write_config("""
        [suites.s]
        jobs = "count"
        input = "2x3x8x8"
        resolutions = [16, "8x12"]
        [[suites.s.models]]
        source = "torch.nn:Conv2d"
        args = { in_channels = 3, stride = [1, 2] }
        sweep = { out_channels = [4, 8], kernel_size = [[1, 3]] }
        """)
    plan = create_plan()
    shared_args = {"in_channels": 3, "stride": [1, 2], "kernel_size": [1, 3]}
    assert [(entry.job.model.args, entry.job.model.inputs[0].shape) for entry in plan.jobs] == [
        (shared_args | {"out_channels": channels}, (2, 3, *resolution))
        for channels in (4, 8)
        for resolution in ((16, 16), (8, 12))
    ]
    assert plan.jobs[0].label == "count Conv2d (out_channels 4, kernel_size [1, 3], 2x3x16x16)"


def test_resolutions_resize_the_dataset(write_config):
    write_config("""
        [suites.s]
        models = "tiny"
        datasets = "shades.npz"
        resolutions = [8, 12]
        jobs = "train"
        """)
    entries = create_plan().jobs
    assert [entry.job.dataset_info.image_shape for entry in entries] == [(1, 8, 8), (1, 12, 12)]
    assert entries[1].job.model.inputs[0].shape == (1, 1, 12, 12)
    assert entries[1].label == "train tiny (shades, 12x12, default, seed 0)"


def test_default_suite_selection(write_config):
    write_config(GRID_SUITE)
    assert create_plan().suite.name == "s"
    write_config(GRID_SUITE + "[suites.t]\nmodels = 'tiny'")
    plan = create_plan()
    assert plan.suite.name == "quick" and "pass its name: s, t." in plan.notes[-1]
    write_config(GRID_SUITE + "[suites.Quick]\nmodels = 'tiny'")
    assert list_labels() == ["count tiny (1x1x28x28)", "profile tiny (1x1x28x28, torch)"]
    with pytest.raises(InputError, match="has no suite"):
        create_plan(config_path=write_config(""))


def test_unknown_suite_exits_with_status_2(cli):
    assert "Did you mean 'quick'" in cli.get_error_message("run", "quik")


def test_selection_filters_and_adds_seeds(write_config):
    write_config(GRID_SUITE)
    assert list_labels(models=["Tiny"], recipes=["fast"], seeds=[7]) == [
        "count tiny (1x1x8x8)",
        "train tiny (shades, fast, seed 7)",
        "profile tiny (shades, fast, seed 7, torch)",
        "profile tiny (shades, fast, seed 7, onnx)",
    ]
    plan = create_plan(
        models=["tiny"], datasets=["shades"], recipes=["fast"], jobs=["train"], min_seeds=4
    )
    assert [entry.job.config.seed for entry in plan.jobs] == [0, 7, 1, 2]
    with pytest.raises(InputError, match=r"no model 'lenet'\. Did you mean 'lenet5'"):
        create_plan(models=["lenet"])


def test_model_invalid_for_dataset_fails_only_its_jobs(write_config):
    write_config(GRID_SUITE)
    with pytest.warns(UserWarning, match="Failed: .* lenet5"):
        frame = scnnbench.run(dry_run=True)
    assert set(frame[frame.model == "tiny"].status) == {"to do"}
    assert set(frame[frame.model == "lenet5"].status) == {"failed", "left out"}


def test_fallback_dataset_is_used_unless_source_is_selected(write_config, monkeypatch):
    write_config("""
        [suites.s]
        models = "tiny"
        datasets = { source = "cifar10-jpeg", fallback = "shades.npz" }
        """)
    monkeypatch.setenv("SCNNBENCH_CACHE", "empty")
    assert list_labels(jobs=["train"]) == ["train tiny (shades, default, seed 0)"]
    assert "cifar10-jpeg was not found, so shades is used." in create_plan().notes
    assert list_labels(jobs=["train"], datasets=["cifar10-jpeg"]) == [
        "train tiny (cifar10-jpeg, seed 0)"
    ]


def test_keys_depend_on_content_and_not_on_paths(write_config, write_model):
    def compute_keys():
        return {entry.job.kind: entry.key for entry in create_plan(jobs=["count", "train"]).jobs}

    text = "[suites.s]\nmodels = 'nets.py:Net'\ndatasets = 'shades.npz'\n"
    write_config(text)
    write_model()
    history = [compute_keys()]
    assert compute_keys() == history[0]
    write_model(width=5)
    history.append(compute_keys())
    write_config(text + "changes = { momentum = 0.5 }\n")
    history.append(compute_keys())
    arrays = dict(np.load("shades.npz"))
    arrays["x_test"][0, 0, 0] += 1
    np.savez("shades.npz", **arrays)
    history.append(compute_keys())
    assert len({keys["train"] for keys in history}) == 4
    assert len({keys["count"] for keys in history}) == 2
    shutil.move("shades.npz", "moved.npz")
    write_config(text.replace("shades", "moved") + "changes = { momentum = 0.5 }\n")
    assert compute_keys() == history[-1]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(*[st.lists(st.integers(1, 4), min_size=1, max_size=3)] * 3)
def test_each_distinct_combination_is_one_job(write_config, seeds, epochs, batch_sizes):
    write_config(f"""
        [suites.s]
        models = ["tiny", "tiny"]
        datasets = "shades.npz"
        seeds = {seeds}
        epochs = {epochs}
        batch_sizes = {batch_sizes}
        """)
    labels = list_labels()
    expected_count = 1 + len({*epochs}) * (len({*seeds}) + len({*batch_sizes}))
    assert len(set(labels)) == len(labels) == expected_count
