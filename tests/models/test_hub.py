"""Hugging Face repositories and timm architectures, compared with their own libraries."""

import json
import pickle
import sys
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from PIL import Image

import scnnbench
from scnnbench.data.decoding.files import decode_image_files
from scnnbench.data.preprocessing import scale_images
from scnnbench.errors import InputError
from scnnbench.models.hub.imagenet import list_imagenet_classes
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.inputs import parse_input
from scnnbench.models.names import qualify_names
from scnnbench.models.preprocessing import get_model_preprocessing, resolve_preprocessing
from scnnbench.models.pytorch.loading import load_module
from scnnbench.models.resolve import resolve_model

TIMM_REPOSITORY = "timm/resnet18.a1_in1k"
TRANSFORMERS_REPOSITORY = "microsoft/resnet-50"
FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40


def resolve_online_model(repository_id, **options):
    try:
        return resolve_model(f"hf:{repository_id}", **options)
    except InputError as error:
        if "is not in the cache" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")


@pytest.fixture
def image_path(tmp_path):
    # The crop's margin is 3 modulo 4, where timm and transformers round its offset differently.
    pixels = np.random.default_rng(0).integers(256, size=(256, 343, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def preprocess_image(model, path):
    preprocessing = get_model_preprocessing(model, "results")
    return torch.from_numpy(scale_images(decode_image_files([path], preprocessing), preprocessing))


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """Go offline with an empty cache, and return a function that adds a commit of owner/tiny."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def create(commit=FIRST_COMMIT, missing_files=()):
        root = tmp_path / "hub" / "models--owner--tiny"
        for directory in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
            (root / directory).mkdir(parents=True, exist_ok=True)
        for name in missing_files:
            (root / ".no_exist" / commit / name).touch()
        (root / "refs" / "main").write_text(commit)
        return root / "snapshots" / commit

    return create


def save_timm_model(directory, **config):
    module = timm.create_model("test_resnet", num_classes=3)
    module.pretrained_cfg |= {"input_size": (3, 32, 32)} | config
    timm.models.save_for_hf(
        module, directory, model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True
    )
    return module


def save_transformers_model(directory, processor=None, **options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    module = transformers.ResNetForImageClassification(config)
    module.save_pretrained(directory, **options)
    processor = processor or transformers.ViTImageProcessorPil(size={"height": 16, "width": 24})
    processor.save_pretrained(directory)
    return module


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@torch.no_grad()
def test_timm_repository_equals_timm(image_path):
    model = resolve_online_model(TIMM_REPOSITORY)
    assert (model.name, model.classes, model.is_pretrained) == ("resnet18.a1_in1k", 1000, True)
    reference = timm.create_model(f"hf-hub:{TIMM_REPOSITORY}", pretrained=True).eval()
    resized_model = resolve_model(model, inputs=[parse_input("1x3x288x288")])
    for spec, args in ((resized_model, {"img_size": 288}), (model, {})):
        transform = timm.data.create_transform(
            **timm.data.resolve_data_config(args, model=reference)
        )
        expected = transform(Image.open(image_path))[None]
        torch.testing.assert_close(preprocess_image(spec, image_path), expected)
    module = load_module(replace(model, classes=5)).eval()
    assert torch.equal(module(expected), reference(expected))
    expected_classes = timm.data.ImageNetInfo().label_descriptions()
    assert get_model_preprocessing(model, "results").classes == expected_classes


@torch.no_grad()
def test_transformers_repository_equals_transformers(image_path):
    model = resolve_online_model(TRANSFORMERS_REPOSITORY)
    processor = transformers.AutoImageProcessor.from_pretrained(
        TRANSFORMERS_REPOSITORY, backend="pil"
    )
    expected = processor(Image.open(image_path), return_tensors="pt").pixel_values
    torch.testing.assert_close(preprocess_image(model, image_path), expected)
    reference = transformers.ResNetForImageClassification.from_pretrained(TRANSFORMERS_REPOSITORY)
    module = load_module(replace(model, classes=5)).eval()
    assert torch.equal(module(expected), reference(expected).logits)
    assert get_model_preprocessing(model, "results").classes[281] == "tabby, tabby cat"
    counts = scnnbench.analyze(model)
    assert (counts.model, counts.params, counts.macs) == ("resnet-50", 25_557_032, 4_089_184_256)


def test_imagenet_subsets_equal_timm():
    for class_count, subset in timm.data.imagenet_info._NUM_CLASSES_TO_SUBSET.items():
        expected = timm.data.ImageNetInfo(subset).label_descriptions()
        assert list_imagenet_classes(class_count) == expected
    assert list_imagenet_classes(10) is None


def test_architecture_follows_the_dataset_and_arguments():
    model = resolve_model("timm:resnet18")
    assert (model.name, model.inputs[0].shape) == ("resnet18", (1, 3, 224, 224))
    assert not model.is_pretrained and get_model_preprocessing(model, "results") is None
    assert model.to_info("results").packages == {"timm": metadata.version("timm")}
    module = load_module(resolve_model("timm:test_vit", dataset_shape=((1, 32, 32), 7)))
    assert module(torch.zeros(2, 1, 32, 32)).shape == (2, 7)
    model = resolve_model("timm:test_vit", args={"img_size": 48, "in_chans": 1, "num_classes": 4})
    assert load_module(model)(torch.zeros(model.inputs[0].shape)).shape == (1, 4)


def test_create_model_is_a_python_factory():
    model = resolve_model("timm:create_model", args={"model_name": "resnet18"})
    assert (model.kind, model.target) == ("python", "timm:create_model")


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        ("timm:resnet_18", {}, "Did you mean 'resnet18'"),
        ("timm:resnet18.a1_in1k", {}, "pass hf:timm/resnet18.a1_in1k"),
        ("timm:resnet18", {"pretrained": True}, "--arg pretrained does not apply"),
        ("timm:resnet18", {"img_size": "large"}, "takes an integer"),
        ("hf:resnet18", {}, "Expected OWNER/NAME"),
        ("hf:owner/tiny", {}, "not in the cache.*HF_HUB_OFFLINE"),
    ],
)
def test_invalid_names(create_snapshot, text, args, message):
    with pytest.raises(InputError, match=message):
        resolve_model(text, args=args)


@pytest.mark.parametrize("text", ["timm:resnet18", "hf:owner/tiny"])
def test_missing_extra(create_snapshot, monkeypatch, text):
    save_timm_model(create_snapshot())
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"package timm.*scnnbench\[hub\]"):
        resolve_model(text)


def test_commit_determines_weights_digest_and_name(create_snapshot):
    expected = save_timm_model(create_snapshot())
    first = pickle.loads(pickle.dumps(resolve_model("hf:owner/tiny")))
    save_timm_model(create_snapshot(SECOND_COMMIT))
    second = resolve_model("hf:owner/tiny")
    assert torch.equal(load_module(first).fc.weight, expected.fc.weight)
    assert compute_model_digest(first) != compute_model_digest(second)
    assert resolve_model(f"hf:owner/tiny@{FIRST_COMMIT}") == first
    names = [model.name for model in qualify_names([first, second])]
    assert names == ["owner/tiny@1111111", "owner/tiny@2222222"]


def test_equal_names_are_qualified():
    texts = ["timm:resnet18", "torchvision.models:resnet18", "timm:resnet34"]
    names = [model.name for model in qualify_names(list(map(resolve_model, texts)))]
    assert names == ["timm:resnet18", "resnet18", "resnet34"]


@pytest.mark.filterwarnings("ignore:The model predicts the class")
@pytest.mark.parametrize("save_model", [save_timm_model, save_transformers_model])
def test_fine_tuned_run_reopens(create_snapshot, tmp_path, save_model):
    save_model(create_snapshot())
    images = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(12) % 2
    path, results = tmp_path / "data.npz", tmp_path / "results"
    np.savez(path, x_train=images[:8], y_train=labels[:8], x_test=images[8:], y_test=labels[8:])
    run = scnnbench.train("hf:owner/tiny", path, epochs=1, results=results)
    save_model(create_snapshot(SECOND_COMMIT))
    model = resolve_model(run.id, results=results)
    assert (model.name, model.revision) == ("tiny", FIRST_COMMIT)
    inputs = torch.randn(model.inputs[0].shape)
    logits = load_module(model).eval()(inputs)
    assert logits.shape == (1, 2) and torch.equal(logits, run.module()(inputs))


def test_timm_crop_modes(create_snapshot):
    save_timm_model(create_snapshot(), crop_mode="squash", crop_pct=1.0)
    preprocessing = get_model_preprocessing(resolve_model("hf:owner/tiny"), "results")
    assert (preprocessing.resize, preprocessing.classes) == (None, ["a", "b", "c"])
    save_timm_model(create_snapshot(), crop_mode="border")
    model = resolve_model("hf:owner/tiny")
    with pytest.raises(InputError, match=r"cannot reproduce.*crop_mode=border"):
        get_model_preprocessing(model, "results")
    assert resolve_preprocessing(model, "results", mean=0, std=1, resize=36).resize == 36


def test_sharded_checkpoint_and_stretching_processor(create_snapshot, image_path):
    directory = create_snapshot()
    expected = save_transformers_model(directory, max_shard_size=1000).state_dict()
    model = resolve_model("hf:owner/tiny")
    torch.testing.assert_close(load_module(model).state_dict(), expected)
    processor = transformers.ViTImageProcessorPil.from_pretrained(directory)
    expected_pixels = processor(Image.open(image_path), return_tensors="pt").pixel_values
    torch.testing.assert_close(preprocess_image(model, image_path), expected_pixels)


def test_processor_that_swaps_channels_is_rejected(create_snapshot):
    save_transformers_model(create_snapshot(), transformers.MobileViTImageProcessorPil())
    with pytest.raises(InputError, match="cannot reproduce"):
        get_model_preprocessing(resolve_model("hf:owner/tiny"), "results")


def test_transformers_arguments(create_snapshot):
    save_transformers_model(create_snapshot())
    module = load_module(resolve_model("hf:owner/tiny", args={"num_classes": 5}))
    assert module(torch.zeros(2, 3, 16, 24)).shape == (2, 5)
    with pytest.raises(InputError, match="has no matching values"):
        load_module(resolve_model("hf:owner/tiny", args={"depths": [2]}))
    with pytest.raises(InputError, match="Did you mean 'depths'"):
        resolve_model("hf:owner/tiny", args={"depth": [2]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"auto_map": {"AutoModelForImageClassification": "net.Net"}}, "no remote code"),
        ({"architectures": ["CustomForImageClassification"]}, "no remote code"),
        ({"_attn_implementation_internal": "owner/kernel"}, "no remote code"),
        ({"architectures": ["ResNetModel"]}, "not an image classifier"),
    ],
)
def test_unsupported_repositories(create_snapshot, values, message):
    save_transformers_model(directory := create_snapshot())
    update_config(directory, **values)
    with pytest.raises(InputError, match=message):
        resolve_model("hf:owner/tiny")


def test_pickled_checkpoint_is_not_loaded(create_snapshot):
    directory = create_snapshot(missing_files=["model.safetensors"])
    torch.save(save_timm_model(directory).state_dict(), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="loading a pickle could run code"):
        resolve_model("hf:owner/tiny")
