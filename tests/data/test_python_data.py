"""Datasets, loaders, arrays and tensors as the source of both loaders."""

import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

from scnnbench import InputError
from scnnbench.data.evaluation import load_evaluation_data
from scnnbench.data.loading import load_dataset
from scnnbench.data.preprocessing import fit_scaling, load_run_dataset, scale_images
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.training import Scaling

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 6, 5, 3), np.uint8)
LABELS = np.arange(20) % 2
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
STANDARDIZED = (TENSOR / 255 - 0.45) / 0.22
TENSOR_DATASET = data.TensorDataset(TENSOR, torch.from_numpy(LABELS))
UNCHANGED = Preprocessing(image_shape=(3, 6, 5), mean=[0], std=[1])
CROP = Preprocessing(image_shape=(3, 4, 4), mean=[0], std=[1], resize=5)


class Samples(data.Dataset):
    def __init__(self, transform=None, classes=None, count=20):
        self.transform, self.classes, self.count = transform, classes, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = Image.fromarray(PIXELS[index % 20])
        return self.transform(image) if self.transform else image, LABELS[index % 20]


class Stream(data.IterableDataset):
    def __init__(self, iterate):
        self.iterate = iterate

    def __iter__(self):
        return iter(self.iterate())


def load_scored(source, preprocessing=UNCHANGED):
    return load_evaluation_data(source, None, preprocessing)


def collate_to_dict(samples):
    images, labels = zip(*samples, strict=True)
    return {"pixel_values": torch.stack(list(map(transforms.ToTensor(), images))), "labels": labels}


@pytest.mark.parametrize(
    "source",
    [
        (PIXELS, LABELS),
        (TENSOR, torch.from_numpy(LABELS)),
        (TENSOR.double().requires_grad_() / 255, np.eye(2)[LABELS]),
        (torch.from_numpy(PIXELS).float(), list(map(str, LABELS))),
        (list(map(Image.fromarray, PIXELS)), list(torch.from_numpy(LABELS))),
        TENSOR_DATASET,
        Samples(),
        Samples(np.asarray),
        Samples(transforms.ToTensor()),
        [{"image": image, "label": label} for image, label in zip(PIXELS, LABELS, strict=True)],
        Stream(lambda: zip(PIXELS, LABELS, strict=True)),
        Stream(lambda: data.DataLoader(TENSOR_DATASET, 8)),
        data.DataLoader(Stream(lambda: zip(PIXELS, LABELS, strict=True)), 8, drop_last=True),
        data.DataLoader(Samples(), 8, shuffle=True, collate_fn=collate_to_dict),
        data.DataLoader(TENSOR_DATASET, sampler=data.WeightedRandomSampler([1] * 20, 5)),
        {"Training": TENSOR_DATASET},
    ],
)
def test_every_form_equals_the_npz_file(tmp_path, source):
    np.savez(tmp_path / "arrays.npz", x=PIXELS, y=LABELS)
    assert load_dataset(source).info.digest == load_dataset(tmp_path / "arrays.npz").info.digest
    scored = load_scored(source)
    assert np.array_equal(scored.test.images, TENSOR) and np.array_equal(scored.test.labels, LABELS)
    assert scored.calibrates_on_test_images and not scored.test.is_standardized


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    indices=st.none() | st.lists(st.integers(0, 19), min_size=1, unique=True),
    batch_size=st.integers(1, 25),
    drop_last=st.booleans(),
)
def test_loader_gives_each_of_its_samples_once_in_order(indices, batch_size, drop_last):
    options = {"sampler": data.SubsetRandomSampler(indices)} if indices else {"shuffle": True}
    loader = data.DataLoader(TENSOR_DATASET, batch_size, drop_last=drop_last, **options)
    assert np.array_equal(load_scored(loader).test.images, TENSOR[sorted(indices or range(20))])


def test_shuffled_iterable_has_a_stable_order():
    stream = Stream(lambda: random.sample(list(zip(PIXELS, LABELS, strict=True)), 20))
    first, second = load_scored(stream), load_scored(stream)
    assert first.info.digest == second.info.digest
    pairs = zip(map(bytes, first.test.images), first.test.labels, strict=True)
    assert sorted(pairs) == sorted(zip(map(bytes, TENSOR.numpy()), LABELS, strict=True))


@pytest.mark.parametrize(
    "source",
    [(STANDARDIZED, LABELS), data.TensorDataset(STANDARDIZED, torch.from_numpy(LABELS))],
)
def test_standardized_floats_are_kept_exactly(source):
    test = load_scored(source, UNCHANGED.model_copy(update={"resize": 8})).test
    assert test.is_standardized and np.array_equal(test.images, STANDARDIZED)
    assert np.array_equal(scale_images(test.images, Scaling(mean=[0.5], std=[2])), STANDARDIZED)
    dataset = load_dataset(source)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    assert sorted(map(bytes, images)) == sorted(map(bytes, STANDARDIZED.numpy()))
    assert fit_scaling(dataset.train.images, "standard") == Scaling(mean=[0] * 3, std=[1] * 3)
    with pytest.raises(InputError, match=r"standardized.* 3×6×5 and the input is 3×4×4"):
        load_scored(source, CROP)


@pytest.mark.parametrize(
    ("low", "high", "is_standardized"),
    [(0, 1, False), (-0.02, 1.03, False), (0, 255, False), (-0.5, 0.5, True), (-0.2, 9, True)],
)
def test_value_range_decides_whether_floats_are_standardized(low, high, is_standardized):
    images = np.random.default_rng(0).uniform(low, high, PIXELS.shape)
    assert load_scored((images, LABELS)).test.is_standardized == is_standardized


def test_random_augmentation_is_rejected():
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    rarely_flipped = Samples(transforms.RandomHorizontalFlip(0.002), count=1000)
    for source in [
        Samples(transforms.RandomHorizontalFlip()),
        rarely_flipped,
        Samples(lambda image: np.roll(image, generator.integers(3), 0)),
        Stream(lambda: ((image + generator.integers(2, dtype="u1"), 0) for image in PIXELS)),
        data.DataLoader(Samples(), collate_fn=lambda _: (torch.rand(1, 3, 6, 5), [0])),
    ]:
        with pytest.raises(InputError, match=r"random augmentation.*Remove the random transforms"):
            load_dataset(source)
    assert load_scored(Samples(transforms.RandomHorizontalFlip(0))).info.test_size == 20


@pytest.fixture
def photo_directory(tmp_path, write_image):
    generator = np.random.default_rng(0)
    for index, name in enumerate(["train/ant", "train/bee", "train/cat", "test/bee", "test/cat"]):
        write_image(f"{name}/0.png", generator.integers(0, 256, (7 + index, 9, 3), np.uint8))
    return tmp_path


def test_splits_are_matched_by_class_name(photo_directory):
    splits = {name: ImageFolder(photo_directory / name) for name in ("test", "train")}
    splits["test"] = data.DataLoader(data.Subset(splits["test"], [0, 1]))
    dataset = load_dataset(splits)
    assert dataset.info.classes == ["ant", "bee", "cat"]
    assert dataset.test.labels.tolist() == [1, 2]
    assert dataset.info.image_shape == (3, 9, 9)
    with pytest.raises(InputError, match="different `classes`"):
        load_dataset(splits["train"] + splits["test"].dataset)
    remapped = ImageFolder(photo_directory / "test", target_transform=lambda label: 1 - label)
    assert load_scored(remapped).info.classes == ["0", "1"]


def test_dataset_images_are_cropped_once_as_files_are(photo_directory):
    expected = load_scored(photo_directory / "test", CROP).test.images
    own_crop = [transforms.Resize(5), transforms.CenterCrop(4), transforms.ToTensor()]
    for transform in (None, transforms.ToTensor(), transforms.Compose(own_crop)):
        dataset = ImageFolder(photo_directory / "test", transform)
        assert np.array_equal(load_scored(dataset, CROP).test.images, expected)


def test_training_split_is_read_only_for_calibration():
    read_images = []
    train = Samples(lambda image: read_images.append(image) or image, ["no", "yes"])
    scored = load_scored({"train": train, "val": (255 - PIXELS[:4], LABELS[:4])})
    assert not read_images and not scored.calibrates_on_test_images
    assert (scored.info.train_size, scored.info.classes) == (20, ["no", "yes"])
    for source in (train, (PIXELS, LABELS), Stream(lambda: zip(PIXELS, LABELS, strict=True))):
        images = load_scored({"train": source, "test": Samples()}).load_calibration_images(3)
        assert np.array_equal(images, TENSOR[np.random.default_rng(0).permutation(20)[:3]])
    with pytest.raises(InputError, match="the train split are standardized"):
        load_scored({"train": (STANDARDIZED, LABELS), "test": train}).load_calibration_images(3)


def test_run_finds_its_python_data_in_the_cache(tmp_path):
    dataset = load_dataset(Samples(classes=["no", "yes"]), preprocessing=CROP)
    recipe = {"validation": 0, "flip_test": False}
    record = SimpleNamespace(id="run", dataset=dataset.info, dataset_path=None, settings=recipe)
    assert np.array_equal(load_run_dataset(record, tmp_path).test.images, dataset.test.images)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match=r"data from Python.*scnnbench\.train again"):
        load_run_dataset(record, tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "must be a name, a path, a torch Dataset"),
        ([], "has no samples"),
        (PIXELS, r"must give \(image, label\) pairs"),
        ((PIXELS, LABELS[:3]), "20 images and 3 labels"),
        (((PIXELS, LABELS), (PIXELS, LABELS)), "To pass several splits"),
        ((Samples(), Samples()), "To pass several splits"),
        ((PIXELS, LABELS / 2), "one class for each image"),
        ((STANDARDIZED / 0, LABELS), "NaN or infinite"),
        ({"images": PIXELS, "labels": LABELS}, "keys of a dataset dict"),
        ({"test": Samples()}, "Add a 'train' split"),
        ({"train": (STANDARDIZED, LABELS), "test": Samples()}, "same normalization"),
        (Samples(classes=["only"]), "run from 0 to 1, but `classes` has 1"),
        ([(STANDARDIZED[0], 0), (STANDARDIZED[1, :, 1:], 1)], "one size and dtype"),
        (zip(PIXELS, LABELS, strict=True), "read only once"),
        (Stream(lambda pairs=iter(TENSOR_DATASET): pairs), "20 samples on the first pass and 0"),  # noqa: B008
    ],
)
def test_invalid_data_is_rejected_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(source)


def test_arrays_do_not_import_torch():
    script = (
        "import sys, numpy as np; import scnnbench.data.evaluation as module;"
        "images = np.random.default_rng(0).normal(size=(10, 4, 4));"
        "module.load_dataset((list(images), np.arange(10) % 2));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
