"""Chooses the order of each temporary's axes in memory.

A convolution is fastest with its output channels side by side, whatever order the user sees them in. So its result is
stored that way, and so is every value that follows from it, as NumPy gives a result the layout of its operands. A
network thus keeps its channels last from the first convolution on, and no layer transposes an image.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.program import Layout
from exprc.passes.convolutions import as_convolution

# Fewer channels than this would leave the lanes of a vector empty, so the rows of the image stay innermost.
FEWEST_CHANNELS = 16
# Pixels that lie a multiple of this many bytes apart crowd into a few sets of the cache, which halves the speed of a
# 3×3 convolution of 256 channels on Zen 5. So such pixels get a spare line between them.
SHARING_SETS, CACHE_LINE = 512, 64

# These axes of a node are its channels. They are innermost in memory, in this order.
Channels: TypeAlias = tuple[int, ...]


def find_channels(order: Sequence[Node]) -> dict[Node, Channels]:
    """Return the channels of each node that follows from a convolution. The nodes must be in topological order."""
    found: dict[Node, Channels] = {}
    for node in order:
        if convolution := as_convolution(node):
            found[node] = (*range(len(convolution.groups)), node.ndim - 1)
        elif found and (channels := _inherited(node, found)):
            found[node] = channels
    return found


def layout_of(node: Node, channels: Channels) -> Layout:
    """Return the layout of a temporary, with these channels innermost if they are many enough.

    It holds a narrow float as float32, so that storing a value does not round it.
    """
    dtype, shape = node.dtype.arithmetic, node.shape
    count = math.prod(shape[axis] for axis in channels)
    if not channels or count < FEWEST_CHANNELS or 0 in shape:
        return Layout(dtype, shape, dense_strides(shape))
    pixel_axes = [axis for axis in range(len(shape)) if axis not in channels]
    pitch = count + (CACHE_LINE // dtype.size if count * dtype.size % SHARING_SETS == 0 else 0)
    strides = dict(zip(channels, dense_strides(tuple([shape[axis] for axis in channels])), strict=True))
    for axis, stride in zip(pixel_axes, dense_strides(tuple([shape[axis] for axis in pixel_axes])), strict=True):
        strides[axis] = stride * pitch
    return Layout(dtype, shape, tuple([strides[axis] for axis in range(len(shape))]))


def _inherited(node: Node, found: Mapping[Node, Channels]) -> Channels:
    """Return the node's axes that are the channels of the first operand that has some."""
    for number, operand in enumerate(node.operands):
        if operand not in found:
            continue
        match node.operation:
            case ir.Reshape():
                return _through_reshape(found[operand], operand.shape, node.shape)
            case ir.Scatter(path) if number == 1:  # A large join is written in such pieces.
                is_piece = operand.ndim == node.ndim and all(isinstance(view, ir.Slice) for view in path)
                return found[operand] if is_piece else ()
            case ir.Matmul() | ir.Attention() | ir.Scan() | ir.Recurrence():
                return ()
        labels = [axis_map(node).operands[number][axis] for axis in found[operand]]
        if kept := tuple([label for label in labels if label is not None and label < node.ndim]):
            return kept
    return ()


def _through_reshape(channels: Channels, source: Shape, shape: Shape) -> Channels:
    """Return the axes of a reshape's result that divide up channels alone."""
    source_strides, strides = dense_strides(source), dense_strides(shape)
    others = [(source_strides[axis], length) for axis, length in enumerate(source) if axis not in channels]

    def is_channel(axis: int) -> bool:
        """Tell whether the axis is apart from all the other axes of the source, in the digits of the flat index."""
        low, high = strides[axis], strides[axis] * shape[axis]
        return all(length == 1 or high <= stride or stride * length <= low for stride, length in others)

    return tuple([axis for axis in range(len(shape)) if shape[axis] > 1 and is_channel(axis)])
