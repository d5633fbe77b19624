"""The models of timing.py that are not layer lists."""

from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, in_channels, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *make_conv_bn(in_channels, width, 1),
            nn.ReLU(inplace=True),
            *make_conv_bn(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *make_conv_bn(width, 4 * width, 1),
        )
        needs_projection = in_channels != 4 * width
        self.shortcut = nn.Sequential(
            *make_conv_bn(in_channels, 4 * width, 1, stride) if needs_projection else ()
        )

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


def make_conv_bn(in_channels, out_channels, kernel, stride=1):
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.BatchNorm2d(out_channels)


def resnet50():
    """25,557,032 parameters and 4.089 G MACs at 224×224."""
    layers, in_channels = (
        [*make_conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)],
        64,
    )
    for width, block_count in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(block_count):
            layers.append(Bottleneck(in_channels, width, 2 if block == 0 and width > 64 else 1))
            in_channels = 4 * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 1000)
    )
