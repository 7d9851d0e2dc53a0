"""One depthwise convolution, which keeps the image's size."""

from typing import Any

from bench.networks.architectures import Library


def define(library: Library, channels: int, window: int) -> Any:
    return library.nn.Conv2d(channels, channels, window, padding=window // 2, groups=channels)
