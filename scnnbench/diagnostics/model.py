"""The small models that the checks run."""

from collections.abc import Sequence

from scnnbench.models.inputs import InputSpec
from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.resolve import create_layer_list_spec, resolve_model
from scnnbench.models.spec import ModelSpec

BATCH_SIZE = 8
# No dropout: its masks differ between engines, so no reference would apply.
_LAYERS = [
    {"type": "conv", "filters": 16, "padding": "same"},
    {"type": "batch_norm"},
    {"type": "relu"},
    {"type": "max_pool"},
    {"type": "conv", "filters": 16, "padding": "same"},
    {"type": "relu"},
    {"type": "dense", "units": 32},
    {"type": "relu"},
    {"type": "dense", "units": "classes"},
]
# Inductor compiles one kernel for these, and each further kernel costs seconds per precision.
ONE_KERNEL_LAYERS = [{"type": "batch_norm"}, {"type": "relu"}, {"type": "dense", "units": 10}]


def make_layer_model(layer_tables: Sequence[object] = _LAYERS) -> ModelSpec:
    layers = parse_layer_list({"input": "1x8x8", "layers": layer_tables}, "doctor")
    return create_layer_list_spec("doctor", layers).with_batch(BATCH_SIZE)


def make_python_model() -> ModelSpec:
    """A layer list is converted to ONNX directly. This one goes through torch.onnx.export."""
    args = {"in_channels": 3, "out_channels": 4, "kernel_size": 3}
    return resolve_model("torch.nn:Conv2d", inputs=[InputSpec((BATCH_SIZE, 3, 8, 8))], args=args)
