"""The head, the normalization, the geometry and the recipe of a run from pretrained weights."""

import contextlib
import json
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from sample_models import build_conv_model
from torch import nn

from scnnbench.cli import main
from scnnbench.data.preprocessing import load_run_dataset, scale_images
from scnnbench.errors import InputError
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.trainer.head import find_head, replace_head
from scnnbench.trainer.job import TrainConfig, load_job_dataset
from scnnbench.trainer.recipes import resolve_recipe

PREPROCESSING = Preprocessing(
    image_shape=(3, 12, 12),
    mean=[0.4, 0.5, 0.6],
    std=[0.2, 0.25, 0.3],
    resize=16,
    interpolation="bicubic",
    classes=["ant", "2", "bee", "0", "cat"],
)


@pytest.fixture
def rgb_model():
    return build_conv_model(class_count=5, channel_count=3)


@pytest.fixture
def weights_path(tmp_path, rgb_model):
    path = tmp_path / "pretrained.safetensors"
    save_file(rgb_model.state_dict(), path, {"preprocessing": PREPROCESSING.model_dump_json()})
    return path


def test_run_keeps_the_preprocessing_of_its_weights(train_model, rgb_model, weights_path, tmp_path):
    run = train_model(rgb_model, weights=weights_path, epochs=2)
    expected = PREPROCESSING.model_copy(update={"classes": ["0", "1", "2"]})
    assert (run.recipe, run.changed) == ("fine-tune", {"epochs": 2})
    assert run.record.preprocessing == expected
    with safe_open(run.trained_model.weights, "pt") as file:
        assert json.loads(file.metadata()["preprocessing"]) == expected.model_dump(mode="json")
    module, test_split = run.module(), load_run_dataset(run.record, tmp_path / "results").test
    assert run.record.counts.params == sum(value.numel() for value in module.parameters())
    logits = module(torch.from_numpy(scale_images(test_split.images, run.record.scaling)))
    assert logits.argmax(1).tolist() == run.record.predictions
    assert (module.head.out_features, rgb_model.head.out_features) == (3, 5)


def test_rows_of_matching_classes_are_kept(train_model, rgb_model, weights_path):
    head = train_model(rgb_model, weights=weights_path, learning_rate=1e-12).module().head
    old_weight = rgb_model.head.weight
    expected = torch.stack([old_weight[3], old_weight.mean(0), old_weight[1]])
    torch.testing.assert_close(head.weight, expected)


def test_options_override_size_and_normalization(train_model, rgb_model, weights_path):
    run = train_model(rgb_model, weights=weights_path, image_shape=(1, 24, 24), mean="0.1")
    actual = run.record.preprocessing
    assert (actual.image_shape, actual.resize) == ((3, 24, 24), 32)
    assert (actual.mean, actual.std) == ([0.1] * 3, PREPROCESSING.std)
    run = train_model(rgb_model, weights=weights_path, scaling="unit")
    assert (run.record.preprocessing.std, run.changed["scaling"]) == ([1] * 3, "unit")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mean": 0.5}, "--mean and --std"),
        ({"mean": (0.4, 0.5, 0.6), "std": 1}, "3 values"),
        ({"mean": 0.5, "std": 0}, "greater than 0"),
        ({"mean": "red", "std": 1}, "mean"),
        ({"scaling": "model"}, "record their normalization"),
    ],
)
def test_invalid_normalization_is_rejected(train_model, changes, message):
    with pytest.raises(InputError, match=message):
        train_model(build_conv_model(), **changes)


def test_live_rgb_module_is_fine_tuned_on_gray_images(train_model, rgb_model):
    run = train_model(rgb_model, epochs=3)
    assert (run.recipe, run.record.dataset.image_shape) == ("fine-tune", (3, 16, 16))
    assert run.test_accuracy > 0.9
    assert train_model(build_conv_model()).recipe == "default"


def test_timm_module_keeps_its_normalization_only_for_fine_tuning(train_model, rgb_model):
    rgb_model.pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.5, 0.5)}
    assert train_model(rgb_model).record.scaling.mean == [0.1, 0.2, 0.3]
    assert train_model(rgb_model, recipe="default").record.settings["scaling"] == "standard"


@pytest.mark.parametrize("built_class_count", [3, 5, 7])
def test_foreign_checkpoint_with_another_class_count_loads(
    train_model, tmp_path, built_class_count
):
    source = build_conv_model(class_count=5)
    nn.init.ones_(source.features[0].bias)
    torch.save({"state_dict": nn.DataParallel(source).state_dict()}, tmp_path / "model.pt")
    module = build_conv_model(built_class_count)
    trained = train_model(module, weights=tmp_path / "model.pt", freeze="backbone").module()
    assert trained.features[0].bias.tolist() == [1] * 4
    assert trained.head.weight.shape == (3, 64)


def test_run_with_a_replaced_head_is_fine_tuned_by_id(train_model, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.Linear(256, 10))\n"
    )
    with pytest.raises(InputError, match=r"has 3 classes.*--recipe fine-tune"):
        train_model(f"{tmp_path}/net.py:net")
    run = train_model(f"{tmp_path}/net.py:net", recipe="fine-tune", mean=0.2, std=0.3)
    assert load_module(resolve_model(run.id, results=tmp_path / "results"))[1].out_features == 3
    continued = train_model(run.id, learning_rate=1e-12)
    torch.testing.assert_close(continued.module().state_dict(), run.module().state_dict())
    assert continued.record.preprocessing == run.record.preprocessing


def test_convolution_head_is_replaced_with_its_batch_norm():
    module = nn.Sequential(nn.Conv2d(1, 5, 1), nn.Conv2d(5, 5, 2), nn.BatchNorm2d(5), nn.Flatten())
    nn.init.normal_(module[2].running_mean)
    images = torch.randn(2, 1, 2, 2)
    expected = module.eval()(images)[:, [4, 1]]
    replace_head(module, find_head(module, images), 2, {0: 4, 1: 1}, images)
    torch.testing.assert_close(module(images), expected)
    assert (module[0].out_channels, module[1].out_channels, module[2].num_features) == (5, 2, 2)


def test_forward_pass_with_a_fixed_class_count_is_rejected(train_model):
    with pytest.raises(InputError, match="one output for each of the 3 classes"):
        train_model(nn.Sequential(build_conv_model(5), nn.Unflatten(1, (5, 1)), nn.Flatten()))


def test_fine_tune_recipe_ignores_a_layer_lists_own_recipe(model_path, dataset_path, tmp_path):
    model_path.write_text(model_path.read_text() + "[recipe]\nlearning_rate = 0.3\n")
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    model = resolve_model(model_path, weights=tmp_path / "model.pt")
    dataset = load_job_dataset(TrainConfig(model, str(dataset_path))).info
    recipe = resolve_recipe(model, dataset, None, {})
    assert (recipe.name, recipe.original_values) == ("fine-tune", {})
    assert resolve_recipe(model, dataset, "fast", {}).values.learning_rate == 0.3


def test_job_without_model_geometry_rejects_other_channels(rgb_model, weights_path, dataset_path):
    job = TrainConfig(resolve_model(rgb_model, weights=weights_path), str(dataset_path))
    with pytest.raises(InputError, match="image_shape to 3x16x16"):
        resolve_recipe(job.model, load_job_dataset(job).info, None, {})


@pytest.mark.parametrize(
    "initial_options", [{}, {"recipe": "default", "scaling": "standard"}], ids=["0.3", "0.2"]
)
def test_interrupted_run_resumes_with_its_defaults(train_model, monkeypatch, initial_options):
    monkeypatch.setattr("scnnbench.trainer.run.CHECKPOINT_INTERVAL_S", 0)
    source, events = train_model(build_conv_model()), []
    expected = train_model(source, epochs=2, freeze="features.1", **initial_options)

    def interrupt_second_epoch(progress):
        if progress.done > 1:
            raise KeyboardInterrupt

    options = {"epochs": 2, "freeze": "features.1"}
    with pytest.raises(KeyboardInterrupt):
        train_model(source, on_progress=interrupt_second_epoch, **options | initial_options)
    resumed = train_model(source, on_progress=events.append, **options)
    assert (events[0].done, resumed.record.key) == (1, expected.record.key)
    assert resumed.history[-1]["train_loss"] == expected.history[-1]["train_loss"]


def test_command_passes_freeze_mean_and_std(
    model_path, dataset_path, tmp_path, monkeypatch, capsys
):
    options = "--freeze conv1 --freeze bn1,conv2 --mean 0.5 --std 0.25 --epochs 1 --format json"
    arguments = ["train", model_path, "--dataset", dataset_path, "--results", tmp_path / "results"]
    monkeypatch.setattr(sys, "argv", ["scnnbench", *map(str, arguments), *options.split()])
    with contextlib.suppress(SystemExit):
        main()
    [run] = json.loads(capsys.readouterr().out)
    assert run["changed"] == {
        "epochs": 1,
        "freeze": "bn1,conv1,conv2",
        "mean": [0.5],
        "std": [0.25],
    }
