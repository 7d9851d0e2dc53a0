"""A U-Net of four levels, which takes images of any size and gives two classes for each pixel.

The deepest level goes up by interpolation, and the others by transposed convolutions, so that both are timed.
"""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library

_WIDTHS = (32, 64, 128, 256)


def define(library: Library) -> Any:
    nn = library.nn

    def convolution(inputs: int, outputs: int, padding: int = 1) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False), library.batch_norm(outputs), nn.ReLU()]

    def block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(*convolution(inputs, outputs), *convolution(outputs, outputs))

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int, *deeper: int) -> None:
            super().__init__()
            self.down, self.pool = block(inputs, width), nn.MaxPool2d(2)
            # Either way up gives more than twice the pooled size, which is then cut to this level's, odd or even.
            if len(deeper) > 1:
                self.inner = Level(width, *deeper)
                self.rise = nn.ConvTranspose2d(deeper[0], width, 3, 2)
            else:
                self.inner = block(width, deeper[0])
                upsample = nn.Upsample(scale_factor=2, mode="bilinear")
                self.rise = nn.Sequential(upsample, *convolution(deeper[0], width, padding=2))
            self.up = block(2 * width, width)

        def forward(self, x: Array) -> Array:
            skipped = self.down(x)
            height, width = skipped.shape[2:]
            risen = self.rise(self.inner(self.pool(skipped)))[:, :, :height, :width]
            return self.up(library.concatenate([skipped, risen], 1))

    return nn.Sequential(Level(3, *_WIDTHS), nn.Conv2d(_WIDTHS[0], 2, 1))
