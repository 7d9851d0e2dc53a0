"""MobileNetV2, at a width of 1."""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library

# For each stage: the expansion, the output's channels, the number of blocks, and the first block's stride.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def define(library: Library) -> Any:
    nn = library.nn

    class ReLU6(nn.Module):
        def forward(self, x: Array) -> Array:
            return x.clip(0.0, 6.0)

    def normalised(inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
        return [convolution, library.batch_norm(outputs)]

    class InvertedResidual(nn.Module):
        def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
            super().__init__()
            hidden = inputs * expansion
            expand = [*normalised(inputs, hidden), ReLU6()] if expansion > 1 else []
            depthwise = [*normalised(hidden, hidden, 3, stride, groups=hidden), ReLU6()]
            self.layers = nn.Sequential(*expand, *depthwise, *normalised(hidden, outputs))
            self.has_residual = stride == 1 and inputs == outputs

        def forward(self, x: Array) -> Array:
            return x + self.layers(x) if self.has_residual else self.layers(x)

    layers, channels = [*normalised(3, 32, 3, 2), ReLU6()], 32
    for expansion, outputs, blocks, stride in _STAGES:
        for number in range(blocks):
            layers.append(InvertedResidual(channels, outputs, 1 if number else stride, expansion))
            channels = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *normalised(channels, 1280), ReLU6(), *head)
