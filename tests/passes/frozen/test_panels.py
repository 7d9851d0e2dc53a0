"""A product's operand is a run of panels, whichever views lead to it."""

import numpy as np
import pytest

from exprc import CpuEngine, dsl, jit, nn
from exprc.passes.frozen.panels import panels_for
from tests.helpers import assert_equal, whole
from tests.nn.test_freezing import Own

WIDTH = 16

# Each has the shape of an array, and the views that make an operand of it.
IN_PANELS = {
    "plain": ((64, 128), lambda w: w),
    "transposed": ((128, 64), lambda w: w.T),
    "rows of a fused weight": ((320, 64), lambda w: w[192:].T),
    "columns of a fused weight": ((64, 320), lambda w: w[:, 64:192]),
    "one of a stack": ((3, 128, 64), lambda w: w[1].T),
    "filters": ((64, 8, 3, 3), lambda w: w.reshape(64, -1).T),
    "filters with channels last": ((64, 8, 3, 3), lambda w: w.transpose(2, 3, 1, 0).reshape(-1, 64)),
    "grouped filters": ((128, 8, 3, 3), lambda w: w.reshape(2, 64, 8, 9).transpose(0, 3, 2, 1).reshape(2, -1, 64)),
    "heads as columns": ((4, 64, 32), lambda w: w.transpose(1, 0, 2).reshape(64, -1)),
    "half the depth": ((128, 128), lambda w: w[64:]),
}
LEFT_DENSE = {
    "columns that start inside a panel": ((64, 192), lambda w: w[:, 8:136]),
    "every other column": ((64, 256), lambda w: w[:, ::2]),
    "a part of the depth": ((100, 128), lambda w: w[10:74]),
    "a reshape that cuts a digit": ((96, 80), lambda w: w.T.reshape(60, 128)),
}


def layout_of(shape, view):
    node, views = view(dsl.leaf(np.empty(shape, np.float32)))._node, []
    while node.operands:
        views.insert(0, node)
        node = node.operands[0]
    return panels_for(node, views, lambda columns, dtype: WIDTH)


@pytest.mark.parametrize("name", IN_PANELS)
def test_the_operand_is_a_run_of_panels(name):
    shape, view = IN_PANELS[name]
    panels, first = layout_of(shape, view)
    array = np.arange(np.prod(shape)).reshape(shape)
    *_, depth, columns = view(array).shape
    expected = view(array).reshape(-1, depth, columns // WIDTH, WIDTH).swapaxes(1, 2).reshape(-1, depth, WIDTH)
    stored = array.reshape(panels.digits).transpose(panels.order).reshape(panels.shape)
    assert_equal(stored[first : first + len(expected)], expected)


@pytest.mark.parametrize("name", LEFT_DENSE)
def test_an_operand_that_panels_do_not_suit_is_left_dense(name):
    assert layout_of(*LEFT_DENSE[name]) is None


@pytest.mark.parametrize("name", IN_PANELS | LEFT_DENSE)
def test_the_product_and_other_readers_get_the_right_elements(name):
    shape, view = (IN_PANELS | LEFT_DENSE)[name]
    weight = whole(*shape)
    x = whole(20, view(weight).shape[-2])
    frozen = nn.freeze(Own(lambda m, x: (x @ view(m.weight), m.weight + x[0, 0]), CpuEngine(), weight=weight))
    product, shifted = jit(frozen)(x)
    assert (frozen.weight.data._storage.contents.panels is not None) == (name in IN_PANELS)
    assert_equal(product, x @ view(weight))
    assert_equal(shifted, weight + x[0, 0])
    assert_equal(frozen.weight.data, weight)
