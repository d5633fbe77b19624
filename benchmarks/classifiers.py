"""Unlike classifiers, small enough to train many times on a CPU."""

import torch
from torch import nn

from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.resolve import create_layer_list_spec, resolve_model

RELU, NORM, POOL = {"type": "relu"}, {"type": "batch_norm"}, {"type": "max_pool"}
AVERAGE, DROPOUT = {"type": "global_avg_pool"}, {"type": "dropout"}
HEAD = {"type": "dense", "units": "classes"}


def make_conv(filters, **options):
    return {"type": "conv", "filters": filters, "padding": "same", **options}


def make_dense(units):
    return {"type": "dense", "units": units}


LAYER_LISTS = {
    "wide head": [make_conv(32), NORM, RELU, POOL, HEAD],
    "wide dense, no norm": [make_conv(16), RELU, POOL, make_dense(256), RELU, DROPOUT, HEAD],
    "deep, no norm": [
        *(make_conv(16, stride=2), RELU, make_conv(16), RELU, POOL),
        *(make_conv(16), RELU, make_conv(16), RELU, POOL),
        *(make_conv(32), RELU, make_conv(32), RELU, make_dense(64), RELU, HEAD),
    ],
    "global average": [
        *(make_conv(16), NORM, RELU, POOL, make_conv(32), NORM, RELU, POOL),
        *(make_conv(32), NORM, RELU, AVERAGE, HEAD),
    ],
    "separable": [
        *(make_conv(16, stride=2), NORM, RELU, make_conv(16, stride=2, groups=16), NORM, RELU),
        *(make_conv(32, kernel=1), NORM, RELU, make_conv(32, stride=2, groups=32), NORM, RELU),
        *(make_conv(64, kernel=1), NORM, RELU, AVERAGE, HEAD),
    ],
    "perceptron": [make_dense(256), RELU, make_dense(128), RELU, HEAD],
}


class ResidualNetwork(nn.Module):
    def __init__(self, image_shape, class_count, width=16):
        super().__init__()

        def make_unit():
            return nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

        self.stem = nn.Sequential(nn.Conv2d(image_shape[0], width, 5, 4, 2), nn.BatchNorm2d(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(*make_unit(), nn.ReLU(), *make_unit()) for _ in range(2)
        )
        self.head = nn.Linear(width, class_count)

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.head(x.mean((2, 3)))


class VisionTransformer(nn.Module):
    def __init__(self, image_shape, class_count, width=32):
        super().__init__()
        patch_size = image_shape[1] // 4
        self.embedding = nn.Conv2d(image_shape[0], width, patch_size, patch_size)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 64, 0.0, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(width, class_count)

    def forward(self, x):
        tokens = self.embedding(x).flatten(2).mT + self.positions
        return self.head(self.blocks(tokens).mean(1))


MODULES = {"residual": ResidualNetwork, "transformer": VisionTransformer}
CLASSIFIERS = (*LAYER_LISTS, *MODULES)


def build_classifier(name, image_shape, class_count, seed):
    if name in LAYER_LISTS:
        return create_layer_list_spec(name, parse_layer_list({"layers": LAYER_LISTS[name]}, name))
    torch.manual_seed(seed)
    return resolve_model(MODULES[name](image_shape, class_count))
