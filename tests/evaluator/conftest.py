import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

OUTPUT_COUNT = 7
OUTPUTS_BY_CLASS = {"ant": 4, "bee": 0, "cat": 2}


class LinearModel:
    """A classifier of 3×8×8 inputs with the reference preprocessing of torchvision."""

    classes = ("bee", "dog", "cat", "eel", "ant", "fox", "gnu")
    preprocessing = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3], "resize": 10, "crop": 8}

    def __init__(self):
        self.weight = np.random.default_rng(0).normal(0, 0.1, (192, OUTPUT_COUNT)).astype("f")
        for channel, output in enumerate(OUTPUTS_BY_CLASS.values()):
            self.weight[64 * channel : 64 * (channel + 1), output] += 0.05

    def load_inputs(self, paths):
        from torchvision import transforms

        transform = transforms.Compose(
            [
                transforms.Resize(self.preprocessing["resize"]),
                transforms.CenterCrop(self.preprocessing["crop"]),
                transforms.ToTensor(),
                transforms.Normalize(self.preprocessing["mean"], self.preprocessing["std"]),
            ]
        )
        return np.stack([transform(Image.open(path)).numpy() for path in paths])

    def compute_logits(self, paths):
        return self.load_inputs(paths).reshape(len(paths), -1) @ self.weight

    def save_onnx(self, path, batch="batch"):
        graph = helper.make_graph(
            [
                helper.make_node("Flatten", ["x"], ["flat"]),
                helper.make_node("MatMul", ["flat", "weight"], ["y"]),
            ],
            "linear",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, 3, 8, 8])],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [batch, OUTPUT_COUNT])],
            [numpy_helper.from_array(self.weight, "weight")],
        )
        opsets = [helper.make_opsetid("", 20)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return path


@pytest.fixture(scope="session")
def linear_model():
    return LinearModel()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A directory without splits of 51 noisy images of mixed sizes, tinted by class."""
    directory, generator = tmp_path_factory.mktemp("data") / "photos", np.random.default_rng(1)
    for channel, name in enumerate(OUTPUTS_BY_CLASS):
        (directory / name).mkdir(parents=True)
        for index in range(17):
            pixels = generator.integers(0, 200, (*generator.integers(11, 20, 2), 3), np.uint8)
            pixels[..., channel] += 55
            Image.fromarray(pixels).save(directory / name / f"{index:02}.png")
    return directory


@pytest.fixture(scope="session")
def expected(linear_model, photos):
    """The paths, the true outputs and the logits of `photos`, in the dataset's order."""
    paths = sorted(photos.glob("*/*.png"))
    true_outputs = np.array([OUTPUTS_BY_CLASS[path.parent.name] for path in paths])
    return paths, true_outputs, linear_model.compute_logits(paths)
