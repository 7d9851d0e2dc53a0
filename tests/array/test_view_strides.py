"""The strides that are worked out for sizes are NumPy's."""

import itertools
import math

import numpy as np

from exprc.array import view_strides


def test_a_reshape_has_numpys_strides_or_copies_where_numpy_does():
    base = np.zeros((4, 6, 2), np.float32)
    cuts = [slice(None), slice(1), slice(None, None, 2), slice(None, None, -1)]
    views = [base[key] for key in itertools.product(cuts, repeat=3)]
    views += [view.transpose(1, 0, 2) for view in views] + [np.broadcast_to(base[0], (4, 6, 2)), base[:0]]
    shapes = [shape for rank in (1, 2, 3) for shape in itertools.product((0, 1, 2, 3, 4, 6, 12, 24), repeat=rank)]
    for view in views:
        for shape in (shape for shape in shapes if math.prod(shape) == view.size):
            strides = view_strides.reshaped(view.shape, view.strides, shape, 4)
            reshaped = view.reshape(shape)
            assert (strides is not None) == (np.shares_memory(reshaped, base) or not view.size)
            if strides is not None and view.size:
                assert all(n == 1 or x == y for n, x, y in zip(shape, strides, reshaped.strides, strict=True))


def test_a_broadcast_has_numpys_strides():
    view = np.zeros((3, 1, 4))[:, :, ::2]
    expected = np.broadcast_to(view, (5, 3, 2, 2)).strides
    assert view_strides.broadcast(view.shape, view.strides, (5, 3, 2, 2), 8) == expected
