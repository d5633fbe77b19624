"""Counts of real models, compared with their published values."""

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from scnnbench import analyze

# From torchvision's table of weights: "GFLOPS" (which are GMACs) and parameters.
TORCHVISION = {
    "alexnet": (0.714, 61_100_840),
    "vgg16": (15.470, 138_357_544),
    "resnet18": (1.814, 11_689_512),
    "resnet50": (4.089, 25_557_032),
    "resnet152": (11.514, 60_192_808),
    "mobilenet_v2": (0.301, 3_504_872),
    "efficientnet_b0": (0.386, 5_288_548),
    "vit_b_16": (17.564, 86_567_656),
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    counts = analyze(f"torchvision.models:{name}", (1, 3, 224, 224))
    assert (round(counts.macs / 1e9, 3), counts.params) == TORCHVISION[name]
    assert counts.uncounted == []


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(file):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except LocalEntryNotFoundError:
        pytest.skip(f"onnx/{file} is not cached, and the Hugging Face Hub is unreachable")
    counts = analyze(path, (1, 128))
    # Six layers of four projections, two dense layers and two attention matmuls.
    assert counts.macs == 6 * 128 * (4 * 384**2 + 2 * 384 * 1536 + 2 * 128 * 384) == 1_434_451_968
    assert (counts.params, counts.uncounted) == (22_565_376, [])
