"""Training on Python objects, standardized floats and memory-mapped images."""

import numpy as np
import pytest
import torch
from sample_models import build_conv_model, build_linear_model
from torch.utils.data import DataLoader, TensorDataset

from scnnbench.data.dataset import Dataset, Split
from scnnbench.data.preprocessing import scale_images
from scnnbench.models.resolve import resolve_model
from scnnbench.results.records import DatasetInfo
from scnnbench.results.training import Scaling
from scnnbench.trainer.device_split import DeviceSplit
from scnnbench.trainer.memory import estimate_min_bytes
from scnnbench.trainer.pretrained import get_pretrained_classes
from scnnbench.trainer.recipes import Recipe

SCALING = Scaling(mean=[0.4], std=[0.2])


@pytest.fixture
def splits(dataset_path):
    with np.load(dataset_path) as file:
        return {name: (file[f"x_{name}"][:, None], file[f"y_{name}"]) for name in ("train", "test")}


def standardize_splits(splits, scaling):
    return {
        name: (scale_images(images, scaling), labels) for name, (images, labels) in splits.items()
    }


def list_losses(run):
    return [run.history[-1][key] for key in ("train_loss", "test_loss")]


@pytest.mark.parametrize(
    "convert",
    [
        lambda *tensors: tensors,
        TensorDataset,
        lambda *tensors: DataLoader(TensorDataset(*tensors), 50),
    ],
    ids=["tensors", "dataset", "loader"],
)
def test_python_data_trains_like_a_file(train_model, splits, convert):
    data = {name: convert(*map(torch.from_numpy, arrays)) for name, arrays in splits.items()}
    run = train_model(build_linear_model(), data)
    assert list_losses(run) == list_losses(train_model(build_linear_model()))
    assert run.record.dataset_path is None


@pytest.mark.parametrize("is_known", [True, False])
def test_standardized_images_train_like_their_pixels(train_model, splits, is_known):
    options = {"shift": 5, "flip": True}
    expected = train_model(build_linear_model(), splits, **options | dict(SCALING))
    options |= dict(SCALING) if is_known else {}
    run = train_model(build_linear_model(), standardize_splits(splits, SCALING), **options)
    assert list_losses(run) == pytest.approx(list_losses(expected), rel=1e-4)
    assert run.record.has_known_scaling == is_known
    assert run.record.preprocessing == (expected.record.preprocessing if is_known else None)
    model = resolve_model(build_linear_model(), weights=run.trained_model.weights)
    model = resolve_model(model, dataset_shape=((1, 16, 16), 3))
    assert get_pretrained_classes(model) == ["0", "1", "2"]


def test_normalization_is_inherited_only_if_the_images_have_it(train_model, splits):
    source = train_model(build_conv_model(), splits, **dict(SCALING))
    assert train_model(source, standardize_splits(splits, SCALING)).record.scaling == SCALING
    other_splits = standardize_splits(splits, Scaling(mean=[0.3], std=[0.27]))
    assert not train_model(source, other_splits).record.has_known_scaling


@pytest.fixture
def mapped_split(tmp_path, splits):
    images, labels = splits["train"]
    np.save(tmp_path / "images.npy", images)
    return Split(np.load(tmp_path / "images.npy", mmap_mode="r"), labels)


def test_memory_mapped_images_are_not_copied(mapped_split):
    split = DeviceSplit(mapped_split, SCALING, "cpu")
    assert split.pixels.data_ptr() == mapped_split.images.ctypes.data
    split.read_pixels(slice(2)).zero_()  # a write to the read-only pages would crash
    expected = scale_images(mapped_split.images[[7, 2]], SCALING)
    np.testing.assert_allclose(split.read_inputs(torch.tensor([7, 2])), expected, atol=1e-6)


def test_memory_estimate_excludes_memory_mapped_images(mapped_split):
    counts = {"trainable_params": 0, "weight_bytes": 0, "peak_activation_bytes": 0}
    loaded_split = Split(np.array(mapped_split.images), mapped_split.labels)
    dataset = Dataset(DatasetInfo.model_construct(), mapped_split, loaded_split)
    assert estimate_min_bytes(counts, Recipe(), dataset) == loaded_split.images.nbytes


@pytest.mark.cuda
def test_transferred_batches_train_like_resident_images(train_model, monkeypatch):
    expected = train_model(build_linear_model(), device="cuda", precision="fp32")
    monkeypatch.setattr("scnnbench.trainer.device_split._MAX_GPU_MEMORY_FRACTION", 0)
    run = train_model(build_linear_model(), device="cuda", precision="fp32")
    assert list_losses(run) == pytest.approx(list_losses(expected), rel=1e-3)
