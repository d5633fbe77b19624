import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from torch import nn


class FunctionModule(nn.Module):
    """A module with the given attributes, whose forward calls `function(self, *inputs)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs, **kwargs):
        return self.function(self, *inputs, **kwargs)


@pytest.fixture(scope="session")
def create_module():
    return FunctionModule


@pytest.fixture
def write_graph(tmp_path):
    """Return a function that saves a graph in ONNX's text syntax and returns its path.

    Each keyword argument is an initializer, given as an array or as the shape of an all-ones array.
    """

    def write_file(text, opset=17, **weights):
        imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.preview": 1, "my": 1'
        model = parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> {text}")
        for name, value in weights.items():
            array = np.ones(value, "f") if isinstance(value, tuple) else value
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    return write_file
