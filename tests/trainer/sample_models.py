"""Modules that several test files train."""

from collections import OrderedDict

import torch
from torch import nn


def build_linear_model(class_count=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(256, class_count))


def build_conv_model(class_count=3, channel_count=1):
    torch.manual_seed(0)
    features = nn.Sequential(
        nn.Conv2d(channel_count, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
    )
    return nn.Sequential(OrderedDict(features=features, head=nn.Linear(64, class_count)))
