"""The map between an operation's axes and its operands', against what the interpreter computes."""

import numpy as np
import pytest

from exprc.ir.builders.elementwise import typed_input
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import SAME_INDEX, AxisKind, axis_map, operand_axes
from exprc.ir.graph.dtypes import FLOAT32
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.interpreter import interpret
from exprc.ir.graph.nodes import Node, make

RANDOM = np.random.default_rng(0)


def reals(*shape):
    return RANDOM.normal(size=shape)


def integers(*shape):
    return RANDOM.integers(0, 3, shape)


def apply(operation, arrays):
    return make(operation, *(Node(typed_input(array.shape, array.dtype), (), array) for array in arrays))


# Each has an operation, its operands, and the axes along which the result cannot be computed in slices.
CASES = {
    "elementwise": (ir.ELEMENTWISE["where"], [reals(4, 1) > 0, reals(3, 4, 5), reals(5)], []),
    "square operands": (ir.ELEMENTWISE["subtract"], [reals(4, 4), reals(4)], []),
    "cast": (ir.Cast(FLOAT32, True), [reals(3, 4)], []),
    "copy": (ir.Copy(), [reals(3, 4)], []),
    "mark": (ir.Mark("saved"), [reals(3, 4)], []),
    "rearrange": (ir.Rearrange((3, None, 0, 2)), [reals(3, 1, 4, 5)], []),
    "broadcast": (ir.Broadcast((3, 4, 5)), [reals(4, 1)], []),
    "slice": (ir.Slice((None, 2, (1, 2, 3), None)), [reals(3, 4, 7, 5)], [1]),
    "reshape": (ir.Reshape((4, 3)), [reals(3, 4)], [0, 1]),
    "window": (ir.Window(1, 3, 2, 2), [reals(3, 9, 4)], [1, 3]),
    "shear": (ir.Shear(2, 0, -2), [reals(3, 4, 9)], [0, 2]),
    "concat": (ir.Concat(1), [reals(3, 2, 5), reals(3, 4, 5)], [1]),
    "gather": (ir.Gather(1), [reals(3, 4, 5, 6), integers(7, 1), integers(8)], []),
    "gather at one index": (ir.Gather(1), [reals(3, 4, 5), integers()], []),
    "reduce": (ir.Reduce(OPS["add"], (0, 2)), [reals(3, 4, 5, 6)], []),
    "matmul": (ir.Matmul(), [reals(3, 1, 4, 5), reals(6, 5, 7)], []),
    "square matmul": (ir.Matmul(), [reals(4, 4), reals(4, 4, 4)], []),
    "attention's peak": (ir.Attention("peak"), [reals(3, 4, 5)], []),
    "attention's average": (ir.Attention("average"), [reals(4, 5), reals(3, 5, 6)], []),
    "attention with a factor": (ir.Attention("expectation"), [reals(3, 4, 5), reals(5, 6), reals(4, 1)], []),
    "scan": (ir.Scan(False, ("terms", "start", "resets")), [reals(3, 5), reals(3, 1), reals(1, 5) > 0], [1]),
    "weighted scan": (
        ir.Scan(True, ("terms", "start", "weights")),
        [reals(3, 4, 5, 6), reals(1, 4, 5, 1), reals(3, 1, 5, 6)],
        [2],
    ),
    "scatter": (ir.Scatter((ir.Slice((None, 1)),)), [reals(3, 4), reals(3)], [0, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_slice_of_the_result_is_the_operation_on_slices_of_the_operands(name):
    operation, arrays, indivisible = CASES[name]
    node = apply(operation, arrays)
    (whole,) = interpret([node])
    assert [axis for axis in range(node.ndim) if operand_axes(node, axis) is None] == indivisible
    for axis, length in enumerate(node.shape):
        if axis in indivisible or length == 1:
            continue
        pairs = zip(arrays, operand_axes(node, axis), strict=True)
        slices = [array if along is None else array.take([1, 2], along) for array, along in pairs]
        expected = whole.take([1, 2], axis)
        on_slices = ir.Broadcast(expected.shape) if isinstance(operation, ir.Broadcast) else operation
        np.testing.assert_allclose(interpret([apply(on_slices, slices)])[0], expected, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_order_along_a_reduced_label_does_not_matter(name):
    operation, arrays, _ = CASES[name]
    node = apply(operation, arrays)
    axes = axis_map(node)
    reduced = [label for label, kind in enumerate(axes.kinds) if kind is AxisKind.REDUCED]
    assert reduced == list(range(node.ndim, node.ndim + len(reduced)))
    for label in reduced:
        pairs = zip(arrays, axes.operands, strict=True)
        flipped = [np.flip(array, labels.index(label)) if label in labels else array for array, labels in pairs]
        np.testing.assert_allclose(*interpret([apply(operation, flipped), node]))


@pytest.mark.parametrize("name", CASES)
def test_axes_that_share_an_index_have_one_length(name):
    operation, arrays, _ = CASES[name]
    node = apply(operation, arrays)
    axes = axis_map(node)
    lengths = dict(enumerate(node.shape))
    for array, labels in zip(arrays, axes.operands, strict=True):
        for length, label in zip(array.shape, labels, strict=True):
            if label is None:
                assert length == 1
            elif length != 1 and axes.kinds[label] in SAME_INDEX:
                assert lengths.setdefault(label, length) == length


def test_an_operand_is_indexed_by_its_labels():
    def indices(name, number, given, computed=""):
        return "".join(axis_map(apply(*CASES[name][:2])).index_operand(number, given, "0", computed))

    assert (indices("matmul", 0, "abijk"), indices("matmul", 1, "abijk")) == ("abik", "bkj")
    assert indices("rearrange", 0, "abcd") == "c0da"
    assert indices("slice", 0, "abc", "xy") == "axyc"
    assert [indices("gather", number, "aijb", "xy") for number in range(3)] == ["axyb", "ij", "j"]
    assert [indices("weighted scan", number, "abtk") for number in range(3)] == ["abkt", "abk0", "abkt"]
