"""The verdicts on the papers' claims, and the fast recipe's section."""

import pytest

CIFAR_INPUT = {"image_shape": (3, 32, 32)}


def find_claim(records, prefix):
    (claim,) = (row for row in records.list_rows("claims") if row["claim"].startswith(prefix))
    return claim


def test_other_models_produce_no_reproduction_page(records):
    records.add_run("net")
    records.add_run("scnnb", model={"builtin": False})
    records.add_profile("lenet5")
    records.add_run("lenet5", recipe="fast")
    assert "reproduction" not in records.build_pages()


def test_count_record_evaluates_only_the_eq3_claim(records):
    records.add_count("scnnb", batch=128)
    assert records.select_columns("claims", "ours", "verdict") == [("3,838,464", "reproduced")]
    assert "paper-accuracy" not in records.build_tables()
    page = records.build_pages()["reproduction"]
    assert "Not run, for lack of records" in page.blocks[1] and not page.findings


def test_incorrect_count_does_not_reproduce_eq3(records):
    records.add_count("scnnb", counts={"conv_macs": 3_860_000})
    assert find_claim(records, "Eq. 3")["verdict"] == "not reproduced"


@pytest.mark.parametrize(
    ("accuracy", "verdict"),
    [
        (0.9954, "reproduced"),
        (0.9953, "within noise"),
        (0.9941, "within noise"),
        (0.994, "not reproduced"),
    ],
)
def test_accuracy_verdict_uses_the_last_epoch(records, accuracy, verdict):
    records.add_run("scnnb", accuracy=accuracy, curve=[0.9999])
    assert find_claim(records, "scnnb on mnist")["verdict"] == verdict


@pytest.mark.parametrize(("accuracy", "is_noted"), [(0.9965, False), (0.997, True)])
def test_interval_above_the_published_accuracy_is_noted(records, accuracy, is_noted):
    records.add_run("scnnb", accuracy=accuracy)
    assert ("above the paper's" in find_claim(records, "scnnb on mnist")["ours"]) == is_noted


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": {"builtin": False}},
        {"model": {"weights": "start.pt"}},
        {"dataset_fields": {"official": False}},
        {"recipe": "fast"},
        {"changes": {"epochs": 1}},
        {"changes": {"shift": 0, "flip": False}},
        {"settings": {"epochs": 300}},
    ],
)
def test_ineligible_run_produces_no_verdict(records, overrides):
    records.add_count("scnnb")
    records.add_run("scnnb", accuracy=0.999, **overrides)
    assert records.select_columns("claims", "claim") == [("Eq. 3 of scnnb",)]


def test_accuracy_table_has_last_mean_and_best_epoch_over_unique_seeds(records):
    curve = [0.5, 0.996] + [0.99] * 9
    records.add_run("scnnb", curve=curve, accuracy=0.992, seed=0)
    records.add_run("scnnb", curve=curve, accuracy=0.994, seed=1)
    records.add_run("scnnb", curve=curve, accuracy=0.999, seed=0)
    row = records.list_rows("paper-accuracy")[0]
    keys = ("seeds", "test_accuracy", "last_ten_accuracy", "best_epoch_accuracy", "seed_sd")
    assert [row[key] for key in keys] == pytest.approx([2, 0.993, 0.9903, 0.996, 0.001 * 2**0.5])
    assert row["as_expected"] == "yes"


def test_mean_below_the_published_accuracy_is_not_rounded_up_to_it(records):
    for seed, accuracy in enumerate([0.9954, 0.9954, 0.9953]):
        records.add_run("scnnb", accuracy=accuracy, seed=seed)
    claim = find_claim(records, "scnnb on mnist")
    assert claim["ours"].startswith("99.537%") and claim["verdict"] == "within noise"


def test_jpeg_copy_is_labeled_and_not_comparable(records):
    for model, accuracy in (("scnnb", 0.9), ("scnnb-a", 0.8), ("scnnb-b", 0.8)):
        records.add_run(model, "cifar10-jpeg", accuracy, **CIFAR_INPUT)
    records.add_run(
        "scnnb", "cifar10-jpeg", 0.77, changes={"shift": 0, "flip": False}, **CIFAR_INPUT
    )
    claims = [row for row in records.list_rows("claims") if "cifar" in row["claim"]]
    assert len(claims) == 6 and all(row["claim"].endswith("cifar10-jpeg") for row in claims)
    assert {row["verdict"] for row in claims} == {"not comparable"}
    rows = [row for row in records.list_rows("paper-accuracy") if row["seeds"]]
    assert [(row["model"], round(row["test_accuracy"], 2)) for row in rows[:2]] == [
        ("scnnb", 0.9),
        ("scnnb, no augmentation", 0.77),
    ]
    (plot,) = records.list_plots("reproduction")
    assert "JPEG copy" in plot.caption and "value is for the original images" in plot.caption


@pytest.mark.parametrize(
    ("accuracy", "verdict"),
    [(0.82, "reproduced"), (0.83, "within noise"), (0.84, "not reproduced")],
)
def test_cifar10_gap_is_averaged_over_epochs(records, accuracy, verdict):
    records.add_run("scnnb", "cifar10", 0.87, curve=[0.87], **CIFAR_INPUT)
    records.add_run("scnnb-a", "cifar10", accuracy + 0.03, curve=[accuracy - 0.03], **CIFAR_INPUT)
    assert find_claim(records, "scnnb-a is less accurate")["verdict"] == verdict


@pytest.mark.parametrize(
    ("baseline_errors", "verdict"),
    [
        (range(52), "reproduced"),  # 6 discordant images against 0: p = 1/32
        (range(10, 62), "within noise"),  # 16 discordant images against 10
        (range(30), "not reproduced"),
    ],
)
def test_verdict_on_equal_differences_follows_the_paired_test(records, baseline_errors, verdict):
    records.add_run("scnnb", errors=range(46))
    records.add_run("scnnb-a", errors=baseline_errors)
    claim = find_claim(records, "Batch norm raises accuracy: scnnb over scnnb-a on mnist")
    assert claim["verdict"] == verdict


def test_difference_from_an_outlier_seed_is_within_noise(records):
    for seed, (with_bn, without_bn) in enumerate([(46, 45), (47, 46), (45, 200)]):
        records.add_run("scnnb", errors=range(with_bn), seed=seed)
        records.add_run("scnnb-b", errors=range(without_bn), seed=seed)
    claim = find_claim(records, "Batch norm raises accuracy: scnnb over scnnb-b on mnist")
    assert claim["verdict"] == "within noise"


FAST_CURVE, SLOW_CURVE = [0.991, 0.992, 0.993, 0.994], [0.98, 0.99, 0.992, 0.992]


@pytest.mark.parametrize(
    ("with_bn", "without_bn", "verdict"),
    [
        (FAST_CURVE, SLOW_CURVE, "reproduced"),
        (SLOW_CURVE, FAST_CURVE, "not reproduced"),
        (FAST_CURVE, FAST_CURVE, "within noise"),
        (FAST_CURVE, [0.98, 0.993, 0.993, 0.993], "within noise"),
        ([0.9] * 4, [0.8] * 4, "not comparable"),
    ],
)
def test_convergence_verdict(records, with_bn, without_bn, verdict):
    for model, curve in (("scnnb", with_bn), ("scnnb-b", without_bn)):
        records.add_run(model, curve=curve[:-1], accuracy=curve[-1])
    claim = find_claim(records, "Batch norm speeds convergence: scnnb before scnnb-b on mnist")
    assert claim["verdict"] == verdict


@pytest.mark.parametrize(
    ("baseline_error_count", "verdict"),
    [
        (60, "reproduced"),
        (34, "within noise"),
        (26, "within noise"),
        (20, "not reproduced"),
        (None, None),
    ],
)
def test_best_of_four_verdict(records, baseline_error_count, verdict):
    for model, error_count in {
        "icnn": 32,
        "icnn-base": 80,
        "icnn-bn": 70,
        "icnn-da": baseline_error_count,
    }.items():
        if error_count:
            records.add_run(model, errors=range(error_count))
    rows = [row for row in records.list_rows("claims") if row["claim"].startswith("Augmentation")]
    assert [row["verdict"] for row in rows] == ([verdict] if verdict else [])


@pytest.mark.parametrize(
    ("dense_ms", "model_ms", "verdict"),
    [(0.05, 1, "reproduced"), (0.1, 0.9, "within noise"), (0.5, 1, "not reproduced")],
)
def test_pooling_and_dense_fraction_verdict(records, dense_ms, model_ms, verdict):
    layers = [("conv", 0.97 - dense_ms), ("pool", 0.03), ("dense", dense_ms)]
    records.add_profile("scnnb", model_ms, batch=128, layers=layers)
    records.add_profile("scnnb", model_ms, batch=128)  # must not supersede the layer profile
    records.add_profile("scnnb", model_ms, batch=1, layers=layers, backend="onnx")
    rows = [row for row in records.list_rows("claims") if row["rule"] == "time share"]
    assert [(row["claim"].split()[-1], row["verdict"]) for row in rows] == [("128", verdict)]


def test_training_steps_are_compared_under_equal_conditions(records):
    step_fields = {"mode": "train", "batch": 32, **CIFAR_INPUT}
    records.add_profile("scnnb", 30, **step_fields)
    for name, ms, macs, overrides in (
        ("vgg16", 900, 10**11, {}),
        ("mobilenet_v2", 30.2, 10**8, {}),
        ("resnet18", 900, 10**11, {"machine": "two"}),
        ("alexnet", 900, 10**11, {"threads": 1}),
    ):
        model = {"target": f"torchvision.models:{name}"}
        records.add_profile(
            name, ms, model=model, counts={"train_macs": macs}, **step_fields | overrides
        )
    rows = [row for row in records.list_rows("claims") if row["rule"].startswith("step")]
    assert [(row["rule"], row["verdict"]) for row in rows] == [
        ("step count", "reproduced"),
        ("step time", "reproduced"),
        ("step count", "not reproduced"),
        ("step time", "within noise"),
    ]


@pytest.mark.parametrize(
    ("seeds", "accuracy", "epochs", "goal"),
    [
        ([0, 1, 2], 0.9954, 30, "met"),
        ([0, 1, 2], 0.9953, 30, "missed"),
        ([0, 1, 2], 0.9960, 31, "missed"),
        ([0, 1, 1], 0.9960, 30, "too few seeds"),
    ],
)
def test_fast_recipe_goal(records, seeds, accuracy, epochs, goal):
    for seed in seeds:
        records.add_run("scnnb", "mnist", accuracy, [0.9] * (epochs - 1), recipe="fast", seed=seed)
    assert [row["goal"] for row in records.list_rows("fast-recipe")] == [goal, "not run"]


@pytest.mark.parametrize(
    ("paper_run_fields", "expected"),
    [
        ({}, "10.0 s against 100 s, a factor of 10"),
        ({"machine": "two"}, "not comparable"),
        ({"cores_taken": 0.9}, "not comparable"),
        ({"epochs_by_hardware": {"one": 5, "two": 5}}, "not comparable"),
    ],
)
def test_speedup_requires_uncontended_runs_on_the_same_hardware(
    records, paper_run_fields, expected
):
    records.add_run("scnnb", recipe="fast")
    records.add_run("scnnb", curve=[0.9] * 9, **paper_run_fields)
    assert records.list_rows("fast-recipe")[0]["saving"].startswith(expected)


def test_speedup_ignores_more_seeds_on_other_hardware(records):
    records.add_run("scnnb", recipe="fast")
    records.add_run("scnnb", "mnist", 0.991, [0.9] * 9)
    for seed in (0, 1):
        records.add_run("scnnb", "mnist", 0.995, [0.9] * 9, machine="two", seed=seed)
    row = records.list_rows("fast-recipe")[0]
    assert row["saving"].startswith("10.0 s against 100 s")
    assert row["paper_recipe_accuracy"] == pytest.approx(0.995)


def test_alternative_networks_are_compared_with_scnnb(records):
    for model, error_count, ms in (("scnnb", 40, 0.5), ("lenet5", 80, 0.1)):
        records.add_run(model, errors=range(error_count), recipe="fast")
        records.add_profile(model, ms)
    records.add_profile("scnnb-gap", 0.2, machine="two")
    _, gap_row, lenet_row = records.list_rows("alternatives")[:3]
    assert gap_row["against_scnnb"] == "not run"
    assert (lenet_row["params"], lenet_row["against_scnnb"]) == (61_706, "-0.40 points, p < 0.001")
    ratios = {row["model"]: row["ratio"] for row in records.list_rows("alternatives-latency")}
    assert ratios == {"scnnb": None, "lenet5": 0.2}
