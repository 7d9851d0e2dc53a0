"""The convolutions against their definitions, and what they refuse."""

import numpy as np
import pytest

from exprc import jit, nn
from exprc.errors import ArgumentError, ShapeError
from tests.helpers import assert_equal, refused, whole


def with_whole_parameters(layer):
    layer.load_state_dict({name: whole(*tensor.shape) for name, tensor in layer.state_dict().items()})
    return layer


def taps(layer, counts):
    """Yield each place of the filter, with the pixels that it meets at so many positions."""
    for place in np.ndindex(*layer.kernel_size):
        axes = zip(place, layer.dilation, layer.stride, counts, strict=True)
        yield (
            place,
            [slice(at * spread, at * spread + (count - 1) * step + 1, step) for at, spread, step, count in axes],
        )


def in_groups(array, axis, groups):
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def convolved(layer, x, margins, mode):
    padded, weight = np.pad(x, [(0, 0), (0, 0), *margins], mode), np.asarray(layer.weight.data)
    axes = zip(padded.shape[2:], layer.kernel_size, layer.dilation, layer.stride, strict=True)
    counts = [(length - (width - 1) * spread - 1) // step + 1 for length, width, spread, step in axes]
    images, filters = in_groups(padded, 1, layer.groups), in_groups(weight, 0, layer.groups)
    terms = [
        np.einsum("bgc...,goc->bgo...", images[..., *pixels], filters[..., *place])
        for place, pixels in taps(layer, counts)
    ]
    return (sum(terms).reshape(len(x), -1, *counts).T + np.asarray(layer.bias.data)[:, None]).T


def sweep(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("name", "arguments", "lengths", "margins", "mode"),
    [
        ("Conv2d", (6, 36, (3, 2), (2, 1), (2, 1), (1, 2), 2), (9, 8), [(2, 2), (1, 1)], "constant"),
        ("Conv1d", (3, 5, 4, 1, "same", 1, 1, True, "reflect"), (11,), [(1, 2)], "reflect"),
        sweep("Conv2d", (3, 70, 7, 2, 3), (21, 19), [(3, 3)] * 2, "constant"),
        sweep("Conv2d", (20, 128, 1, 2), (7, 7), [(0, 0)] * 2, "constant"),
        sweep("Conv2d", (4, 8, 3, 1, "same", 3, 4), (9, 8), [(3, 3)] * 2, "constant"),
        sweep("Conv2d", (4, 4, (2, 5), 1, "valid"), (2, 5), [(0, 0)] * 2, "constant"),
        sweep("Conv2d", (4, 6, 3, 2, 2, 1, 2, True, "circular"), (5, 4), [(2, 2)] * 2, "wrap"),
        sweep("Conv1d", (5, 5, 3, 3, 4, 1, 5, True, "replicate"), (2,), [(4, 4)], "edge"),
    ],
)
def test_a_convolution_is_its_definition(engine, name, arguments, lengths, margins, mode):
    layer, x = with_whole_parameters(getattr(nn, name)(*arguments, engine=engine)), whole(2, arguments[0], *lengths)
    assert_equal(jit(layer, engine=engine)(x), convolved(layer, x, margins, mode))


def spread_out(layer, x):
    axes = zip(x.shape[2:], layer.stride, layer.kernel_size, layer.dilation, layer.output_padding, strict=True)
    lengths = [(count - 1) * step + (width - 1) * spread + 1 + extra for count, step, width, spread, extra in axes]
    images, filters = in_groups(x, 1, layer.groups), in_groups(np.asarray(layer.weight.data), 0, layer.groups)
    result = np.zeros((len(x), layer.groups, filters.shape[2], *lengths), x.dtype)
    for place, pixels in taps(layer, x.shape[2:]):
        result[..., *pixels] += np.einsum("bgchw,gco->bgohw", images, filters[..., *place])
    inside = [slice(margin, length - margin) for margin, length in zip(layer.padding, lengths, strict=True)]
    return result.reshape(len(x), -1, *lengths)[..., *inside] + np.asarray(layer.bias.data)[:, None, None]


@pytest.mark.parametrize(
    "arguments",
    [
        (4, 16, 3, 2, 1, 1),
        sweep((4, 32, 2, 2)),
        sweep((6, 18, 4, 2, 1, 0, 3)),
        sweep((4, 16, (5, 1), 3, (4, 0), (2, 1))),
        sweep((3, 2, 3, (2, 1), 3, (1, 1), 1, True, 2)),
    ],
    ids=str,
)
def test_a_transposed_convolution_is_its_definition(engine, arguments):
    layer, x = with_whole_parameters(nn.ConvTranspose2d(*arguments, engine=engine)), whole(2, arguments[0], 9, 10)
    assert_equal(jit(layer, engine=engine)(x), spread_out(layer, x))


def test_an_infinite_pixel_reaches_only_the_pixels_of_its_filter():
    layer, x = nn.ConvTranspose2d(1, 1, 3, 2), np.zeros((1, 1, 3, 3), np.float32)
    x[0, 0, 1, 1] = np.inf
    assert np.count_nonzero(~np.isfinite(jit(layer)(x))) == 9


def test_one_image_needs_no_batch_axis():
    x = whole(2, 5, 5)
    for layer in map(with_whole_parameters, (nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(2, 3, 2, 2))):
        assert_equal(jit(layer)(x), np.asarray(jit(layer)(x[None]))[0])


def test_output_size_stands_for_output_padding():
    plain, padded = (with_whole_parameters(nn.ConvTranspose2d(2, 3, 3, 2, 1, extra)) for extra in (0, (1, 0)))
    x = whole(1, 2, 4, 4)
    assert_equal(jit(lambda x: plain(x, output_size=(1, 3, 8, 7)))(x), spread_out(padded, x))


@pytest.mark.parametrize(
    ("build", "error", "code", "cause"),
    [
        (lambda: nn.Conv2d(6, 8, 3, groups=4), ShapeError, "bad-size", "groups=4 does not divide in_channels=6"),
        (lambda: nn.Conv1d(8, 6, 3, groups=4), ShapeError, "bad-size", "groups=4 does not divide out_channels=6"),
        (lambda: nn.ConvTranspose2d(6, 8, 3, groups=4), ShapeError, "bad-size", "does not divide"),
        (lambda: nn.Conv2d(1, 1, 5)(whole(1, 1, 4, 9)), ShapeError, "shape-conflict", "larger than the image"),
        (lambda: nn.Conv1d(1, 1, 2, dilation=4)(whole(1, 1, 4)), ShapeError, "shape-conflict", "larger than the image"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ArgumentError, "bad-option", "stride of 1"),
        (lambda: nn.Conv2d(1, 1, 3, 1, "full"), ArgumentError, "bad-option", "'full'"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="edge"), ArgumentError, "bad-option", "'edge'"),
        (
            lambda: nn.Conv1d(1, 1, 3, 1, 2, padding_mode="reflect")(whole(1, 1, 2)),
            ShapeError,
            "shape-conflict",
            "small",
        ),
        (lambda: nn.ConvTranspose2d(1, 1, 3, 2, 0, 2), ShapeError, "bad-size", "output_padding"),
        (lambda: nn.ConvTranspose2d(1, 1, 1, 1, 2)(whole(1, 1, 3, 3)), ShapeError, "shape-conflict", "padding"),
        (lambda: nn.ConvTranspose2d(1, 1, 2, 2)(whole(1, 1, 3, 3), (8, 6)), ShapeError, "bad-size", "output_size"),
    ],
)
def test_a_refusal_names_its_cause(build, error, code, cause):
    with refused(error, code, cause):
        build()
