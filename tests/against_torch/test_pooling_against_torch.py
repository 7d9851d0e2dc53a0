"""Pooling, resizing and GroupNorm give PyTorch's outputs and gradients."""

import numpy as np
import pytest

from exprc import nn
from tests.against_torch.test_against_torch import compare, torch  # noqa: F401
from tests.helpers import floats

pytestmark = pytest.mark.torch

LINES, IMAGES, VOLUMES = floats(2, 3, 11), floats(2, 6, 9, 14), floats(1, 2, 4, 5, 6)
CASES = [
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGES),
    ("MaxPool2d", (2, 2, 1), {"ceil_mode": True}, np.round(IMAGES)),
    ("MaxPool2d", ((2, 3), (3, 4), (0, 1), (2, 1)), {"ceil_mode": True}, IMAGES),
    ("MaxPool2d", (10, 3), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (2,), {}, IMAGES),
    ("AvgPool2d", (3, 2, 1), {}, IMAGES),
    ("AvgPool2d", (3, 2, 1, True), {}, IMAGES),
    ("AvgPool2d", (3, 1, 1, False, False), {}, IMAGES),
    ("AvgPool2d", ((4, 5), (3, 4), (1, 2), True, False), {}, IMAGES),
    ("AvgPool2d", (2, 2, 1, True, True, 3), {}, IMAGES),
    *[("AdaptiveAvgPool2d", (size,), {}, IMAGES) for size in (1, (3, 7), (4, None), (5, 4), (13, 1))],
    *[
        ("Upsample", (), {"mode": mode, **scale}, IMAGES)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for scale in ({"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (19, 14)})
    ],
    ("Upsample", (None, 1.7, "bilinear", False, True), {}, IMAGES),
    ("Upsample", ((19, 1), None, "bilinear", True), {}, IMAGES),
    ("Upsample", (None, 3, "bicubic", True), {}, IMAGES),
    ("Upsample", (None, 2.5, "linear"), {}, LINES),
    ("Upsample", (7,), {}, LINES),
    ("Upsample", (None, 2, "trilinear"), {}, VOLUMES),
    ("GroupNorm", (2, 6), {}, IMAGES + 3),
    ("GroupNorm", (6, 6, 1e-3, False), {}, IMAGES),
    ("GroupNorm", (1, 3), {}, LINES),
    ("GroupNorm", (2, 8), {}, floats(5, 8)),
]


@pytest.mark.parametrize(("name", "arguments", "options", "x"), CASES, ids=[case[0] for case in CASES])
def test_layers(torch, engine, name, arguments, options, x):  # noqa: F811
    theirs = getattr(torch.nn, name)(*arguments, **options)
    place = {"engine": engine} if theirs.state_dict() else {}
    compare(torch, engine, getattr(nn, name)(*arguments, **options, **place), theirs, [x])
