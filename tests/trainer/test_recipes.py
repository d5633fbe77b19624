import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scnnbench.data.dataset import Dataset, Split
from scnnbench.data.preprocessing import fit_scaling, prepare_splits, scale_images
from scnnbench.errors import InputError
from scnnbench.models.resolve import resolve_model
from scnnbench.results.records import DatasetInfo
from scnnbench.trainer.loop import compute_batch_boundaries
from scnnbench.trainer.recipes import Recipe, read_recipe, resolve_recipe


def make_dataset_info(name, official=True):
    sizes = {"image_shape": (1, 28, 28), "train_size": 100, "test_size": 100}
    return DatasetInfo(name=name, digest="0", official=official, classes=["a", "b"], **sizes)


def resolve_for_model(model, dataset, name=None, **changes):
    return resolve_recipe(resolve_model(model), make_dataset_info(dataset), name, changes)


def test_scnnb_paper_recipe():
    recipe = resolve_for_model("scnnb-a", "mnist")
    values = recipe.values
    assert (recipe.name, recipe.original_values) == ("paper", {})
    assert (values.optimizer, values.momentum, values.weight_decay) == ("sgd", 0.9, 5e-6)
    assert (values.epochs, values.batch_size, values.flip, values.shift) == (300, 128, False, 0)
    assert set(values.compute_step_rates(7, 5)) == {0.02}
    fashion_values = resolve_for_model("scnnb", "fashion-mnist").values
    assert fashion_values.flip and fashion_values.flip_test


@pytest.mark.parametrize(
    ("model", "rotation"), [("icnn", 10), ("icnn-da", 10), ("icnn-bn", 0), ("icnn-base", 0)]
)
def test_icnn_paper_recipe(model, rotation):
    values = resolve_for_model(model, "mnist", "paper").values
    assert (values.optimizer, values.learning_rate, values.weight_decay) == ("adam", 1e-3, 0)
    assert (values.epochs, values.batch_size, values.validation) == (50, 32, 0.2)
    assert (values.rotation, values.zoom, values.translate) == (rotation, *[rotation / 200] * 2)


@pytest.mark.parametrize("dataset", ["mnist", "letters", "unofficial-fashion-mnist-3fa2c1"])
@pytest.mark.parametrize("name", ["paper", "fast"])
def test_flip_is_disabled_for_digits_and_unknown_datasets(dataset, name):
    assert not resolve_for_model("scnnb", dataset, name).values.flip


def test_lenet5_defaults_to_fast_on_builtin_datasets():
    assert resolve_for_model("lenet5", "mnist").name == "fast"
    assert resolve_for_model("lenet5", "photos").name == "default"
    assert resolve_for_model("lenet5", "mnist", "paper").values.epochs == 300


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        (None, {}, ("default", "adam")),
        (None, {"epochs": 2}, ("default", "adam")),
        (None, {"Learning-Rate": 0.05}, ("fast", "sgd")),
        ("default", {"learning_rate": 0.05}, ("default", "adam")),
        ("paper", {}, ("paper", "sgd")),
    ],
)
def test_recipe_of_a_user_model(model_path, name, changes, expected):
    recipe = resolve_for_model(model_path, "mnist", name, **changes)
    assert (recipe.name, recipe.values.optimizer) == expected


@pytest.mark.parametrize(("train_size", "expected"), [(10, 16), (2400, 32), (60_000, 128)])
def test_default_batch_size_depends_on_dataset_size(model_path, train_size, expected):
    dataset = make_dataset_info("photos").model_copy(update={"train_size": train_size})
    assert (
        resolve_recipe(resolve_model(model_path), dataset, None, {}).values.batch_size == expected
    )


@pytest.mark.parametrize(("train_size", "expected"), [(999, (32, 5e-4)), (1000, (64, 1e-3))])
def test_fine_tune_batch_size_and_rate_depend_on_dataset_size(model_path, train_size, expected):
    dataset = make_dataset_info("photos").model_copy(update={"train_size": train_size})
    values = resolve_recipe(resolve_model(model_path), dataset, "fine-tune", {}).values
    assert (values.batch_size, values.learning_rate) == expected


def test_original_values_of_overridden_fields_are_recorded():
    assert resolve_for_model("scnnb", "mnist", epochs=2, batch_size=128).original_values == {
        "epochs": 300
    }


def test_linear_schedule_warms_up_then_decays():
    recipe = Recipe(epochs=10, schedule="linear", warmup=0.2, learning_rate=1)
    rates = np.concatenate([recipe.compute_step_rates(epoch, 100) for epoch in range(1, 11)])
    assert rates[[0, 99, 200, 599, 999]] == pytest.approx([0, 0.5, 1, 0.5, 0], abs=0.005)
    assert rates.min() > 0


def test_recipe_file_accepts_bom_and_crlf_and_rejects_invalid_content(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b'\xef\xbb\xbfBase = "FAST"\r\nLearning-Rate = 0.3\r\n')
    assert read_recipe(str(path)) == ("fast", {"learning_rate": 0.3})
    path.write_text("")
    with pytest.raises(InputError, match="empty"):
        read_recipe(str(path))
    path.write_text("epoks = 3")
    with pytest.raises(InputError, match=r"mine\.toml.*Did you mean 'epochs'"):
        read_recipe(str(path))


@pytest.mark.parametrize("change", [{"epochs": 0}, {"epochs": True}, {"momentum": float("nan")}])
def test_invalid_value_error_names_the_field(change):
    with pytest.raises(InputError, match=next(iter(change))):
        resolve_for_model("scnnb", "mnist", **change)


def make_class_sorted_dataset(official):
    images = np.random.default_rng(0).integers(256, size=(100, 1, 2, 2), dtype=np.uint8)
    split = Split(images, np.arange(100) // 50)
    return Dataset(make_dataset_info("x", official), split, split)


def test_validation_split_is_suffix_of_official_dataset_else_stratified():
    recipe = dict(Recipe(validation=0.2))
    official = make_class_sorted_dataset(official=True)
    assert (prepare_splits(official, recipe).validation.images == official.train.images[80:]).all()
    user_splits = prepare_splits(make_class_sorted_dataset(official=False), recipe)
    assert np.bincount(user_splits.validation.labels).tolist() == [10, 10]
    assert np.bincount(user_splits.train.labels).tolist() == [40, 40]


def test_validation_split_omits_copies_of_training_images():
    dataset = make_class_sorted_dataset(official=False)
    dataset.train.images[:50] = 7
    splits = prepare_splits(dataset, dict(Recipe(validation=0.2)))
    assert np.bincount(splits.validation.labels).tolist() == [0, 10]
    assert np.bincount(splits.train.labels).tolist() == [40, 40]


def test_flip_test_does_not_mutate_the_dataset():
    dataset = make_class_sorted_dataset(official=True)
    flipped = prepare_splits(dataset, dict(Recipe(flip_test=True))).test.images
    assert 35 < (flipped != dataset.test.images).any((1, 2, 3)).sum() < 65
    assert (dataset.test.images == make_class_sorted_dataset(official=True).test.images).all()


def test_standard_scaling_is_per_channel():
    images = np.random.default_rng(0).integers([[[9]], [[256]], [[1]]], size=(500, 3, 4, 4))
    images = images.astype(np.uint8)
    scaled = scale_images(images, fit_scaling(images, "standard"))
    assert scaled.dtype == np.float32
    assert scaled.mean((0, 2, 3)) == pytest.approx([0, 0, 0], abs=1e-5)
    assert scaled.std((0, 2, 3)) == pytest.approx([1, 1, 0], abs=1e-5)


@given(st.integers(2, 500), st.integers(2, 64))
def test_batches_cover_all_images_and_have_at_least_two(image_count, batch_size):
    sizes = np.diff(compute_batch_boundaries(image_count, batch_size))
    assert sizes.sum() == image_count
    assert set(sizes[:-1]) <= {batch_size}
    assert 2 <= sizes[-1] <= batch_size + 1
