"""A model's preprocessing, from stored files and from the user's options."""

import json
import shutil
import warnings
from pathlib import Path

import onnx
import pytest
import torch
from safetensors.torch import save_file

import scnnbench
from scnnbench.errors import InputError
from scnnbench.models.class_names import read_class_names
from scnnbench.models.inputs import parse_input
from scnnbench.models.preprocessing import get_model_preprocessing, resolve_preprocessing
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.store import Store

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "results" / "format-1"
RESULTS_DIRECTORY = FORMAT_1_DIRECTORY / "results"
RUN_ID = "train-net-20270102-12a21b50"
STORED = Preprocessing(
    image_shape=(3, 16, 16),
    mean=[0.1, 0.2, 0.3],
    std=[0.4, 0.5, 0.6],
    resize=20,
    interpolation="bicubic",
    classes=["cat", "dog"],
)


def write_onnx_model(directory, shape, metadata=None):
    image, output = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy"
    )
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "net", [image], [output]))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, directory / "net.onnx")
    return resolve_model(directory / "net.onnx")


@pytest.fixture
def weights_path(tmp_path):
    state = torch.nn.Linear(16, 2).state_dict()
    save_file(state, tmp_path / "net.safetensors", {"preprocessing": STORED.model_dump_json()})
    return tmp_path / "net.safetensors"


@pytest.fixture
def trained_model(weights_path):
    args = {"in_features": 16, "out_features": 10}
    return resolve_model("torch.nn:Linear", args=args, weights=weights_path)


def test_format_1_run_and_weights(tmp_path):
    record = Store(RESULTS_DIRECTORY).load_training_run(RUN_ID)
    expected = Preprocessing(
        image_shape=record.dataset.image_shape,
        classes=record.dataset.classes,
        **dict(record.scaling),
    )
    run = resolve_model(RUN_ID, results=RESULTS_DIRECTORY)
    assert get_model_preprocessing(run, RESULTS_DIRECTORY) == expected
    assert get_model_preprocessing(run, tmp_path) == expected
    copied_weights = shutil.copy(run.weights, tmp_path / "copy.safetensors")
    model = resolve_model("torch.nn:Identity", weights=copied_weights)
    assert get_model_preprocessing(model, tmp_path) is None  # the file has no input shape
    resolved = resolve_preprocessing(model, tmp_path, image_shape=expected.image_shape)
    assert (resolved.mean, resolved.std) == (expected.mean, expected.std)


def test_weights_give_preprocessing_input_and_head(trained_model, tmp_path):
    assert get_model_preprocessing(trained_model, tmp_path) == STORED
    assert trained_model.inputs[0].shape == (1, 3, 16, 16)
    module = load_module(trained_model)
    assert (module.out_features, module(torch.ones(16)).shape) == (2, (2,))


def test_other_weights_keep_the_head_and_have_no_preprocessing(tmp_path):
    save_file(torch.nn.Linear(4, 2).state_dict(), path := tmp_path / "w", {"scaling": "linear"})
    args = {"in_features": 4, "out_features": 3}
    model = resolve_model("torch.nn:Linear", args=args, weights=path)
    assert get_model_preprocessing(model, tmp_path) is None
    with pytest.raises(InputError, match="weight is 2×4 in the file"):
        load_module(model)


def test_run_on_standardized_images_has_no_normalization(tmp_path):
    images = torch.randn(12, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(12) % 2
    dataset = {"train": (images[:8], labels[:8]), "test": (images[8:], labels[8:])}
    with warnings.catch_warnings(action="ignore"):  # the run learns nothing
        run = scnnbench.train("lenet5", dataset, epochs=1, engine="stock", results=tmp_path)
    model = resolve_model(run.id, results=tmp_path)
    copied_weights = shutil.copy(model.weights, tmp_path / "copy.safetensors")
    for spec in (model, resolve_model("lenet5", weights=copied_weights)):
        assert get_model_preprocessing(spec, tmp_path) is None
        assert resolve_preprocessing(spec, tmp_path, mean=0.5, std=2).classes == ["0", "1"]


def test_onnx_metadata(tmp_path):
    metadata = {"preprocessing": STORED.model_dump_json()}
    model = write_onnx_model(tmp_path, ["batch", 3, "height", "width"], metadata)
    assert get_model_preprocessing(model, tmp_path) == STORED
    metadata = {"scnnbench_version": "0.2.1", "input_mean": "[0.5]", "input_std": "[0.25]"}
    model = write_onnx_model(tmp_path, ["batch", 1, 8, 6], metadata | {"classes": '["a", "b"]'})
    assert get_model_preprocessing(model, tmp_path) == Preprocessing(
        image_shape=(1, 8, 6), mean=[0.5], std=[0.25], classes=["a", "b"]
    )


def test_other_onnx_file_needs_normalization(tmp_path):
    model = write_onnx_model(tmp_path, [1, 3, 8, 8], {"preprocessing": "imagenet"})
    with pytest.raises(InputError, match="normalization of net is unknown"):
        resolve_preprocessing(model, tmp_path, mean=0.5)
    resolved = resolve_preprocessing(model, tmp_path, mean="0.5", std=1, image_shape=(1, 4, 4))
    assert resolved == Preprocessing(image_shape=(3, 8, 8), mean=[0.5] * 3, std=[1] * 3)
    with pytest.raises(InputError, match="channels last"):
        resolve_preprocessing(write_onnx_model(tmp_path, [1, 8, 8, 3]), tmp_path, mean=0, std=1)


def test_image_shape_is_a_fallback(tmp_path):
    model, options = resolve_model(torch.nn.Identity()), {"mean": 0, "std": 1}
    with pytest.raises(InputError, match="needs an input shape"):
        resolve_preprocessing(model, tmp_path, **options)
    options["image_shape"] = (1, 4, 6)
    assert resolve_preprocessing(model, tmp_path, **options).image_shape == (1, 4, 6)
    cropped = resolve_preprocessing(model, tmp_path, crop=8, **options)
    assert (cropped.image_shape, cropped.resize) == ((1, 8, 8), 8)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mean": "[0, 0.5, 1]"}, {"mean": [0, 0.5, 1]}),
        ({"std": torch.full((3, 1, 1), 2.0)}, {"std": [2, 2, 2]}),
        ({"resize": "24"}, {"resize": 24}),
        ({"crop": 32}, {"image_shape": (3, 32, 32), "resize": 40}),
        ({"crop": 8, "resize": 30}, {"image_shape": (3, 8, 8), "resize": 30}),
        ({"classes": ("a", "b")}, {"classes": ["a", "b"]}),
    ],
)
def test_options_override_stored_values(trained_model, tmp_path, options, expected):
    resolved = resolve_preprocessing(trained_model, tmp_path, **options)
    assert resolved == STORED.model_copy(update=expected)


def test_input_size_scales_resize(trained_model, tmp_path):
    model = resolve_model(trained_model, inputs=[parse_input("1x3x8x8")])
    preprocessing = get_model_preprocessing(model, tmp_path)
    assert (preprocessing.image_shape, preprocessing.resize) == ((3, 8, 8), 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "123.7,116.3,103.5"}, "Divide --mean and --std by 255"),
        ({"mean": "0.5,0.5"}, "2 values, but the input has 3"),
        ({"mean": "imagenet"}, "takes one number"),
        ({"std": "nan"}, "takes one number"),
        ({"std": 0}, "greater than 0"),
        ({"resize": 8}, "smaller than the crop"),
        ({"resize": 256}, "discard most of each image"),
        ({"crop": 0}, "1 or more"),
        ({"classes": ["cat"]}, "1 names, but Linear has 2 outputs"),
        ({"classes": "missing.txt"}, "Cannot read"),
    ],
)
def test_invalid_options(trained_model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        resolve_preprocessing(trained_model, tmp_path, **options)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfcat, feline \r\ndog\r\n\r\n",
        "cat, feline\ndog".encode("utf-16"),
        b"1: dog\n0: cat, feline\n",
        b'["cat, feline", "dog"]',
        b'{"dog": 1, "cat, feline": 0}',
        b'{"1": ["n2", "dog"], "0": ["n1", "cat, feline"]}',
        json.dumps({"id2label": {1: "dog", 0: "cat, feline"}, "size": 1}).encode(),
    ],
)
def test_class_file_formats(tmp_path, content):
    (path := tmp_path / "classes").write_bytes(content)
    assert read_class_names(path) == ["cat, feline", "dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\n\ndog", "no name for the class at index 1"),
        ("\n", "no class names"),
        ('{"1": "cat", "2": "dog"}', "each class index from 0 to 1"),
    ],
)
def test_invalid_class_files(tmp_path, text, message):
    (path := tmp_path / "classes").write_text(text)
    with pytest.raises(InputError, match=message):
        read_class_names(path)
