"""ResNet-50, with the stride in each block's 3×3 convolution and with the `state_dict` keys of timm's."""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library
from examples.classify_images import ResNet50


def define(library: Library) -> Any:
    return _in_torch() if library.engine is None else ResNet50(library.engine)


def _in_torch() -> Any:
    from torch import nn

    norm = nn.BatchNorm2d

    class Bottleneck(nn.Module):
        def __init__(self, inputs: int, width: int, stride: int) -> None:
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), norm(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), norm(width)
            self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), norm(4 * width)
            self.relu = nn.ReLU()
            self.downsample = None
            if inputs != 4 * width:
                self.downsample = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), norm(4 * width))

        def forward(self, x: Array) -> Array:
            y = self.relu(self.bn1(self.conv1(x)))
            y = self.relu(self.bn2(self.conv2(y)))
            return self.relu(self.bn3(self.conv3(y)) + (x if self.downsample is None else self.downsample(x)))

    def stage(inputs: int, width: int, stride: int, blocks: int) -> Any:
        return nn.Sequential(
            Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
        )

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), norm(64)
            self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
            self.layer1 = stage(64, 64, 1, blocks=3)
            self.layer2 = stage(256, 128, 2, blocks=4)
            self.layer3 = stage(512, 256, 2, blocks=6)
            self.layer4 = stage(1024, 512, 2, blocks=3)
            self.fc = nn.Linear(2048, 1000)

        def forward(self, x: Array) -> Array:
            x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
            return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

    return ResNet()
