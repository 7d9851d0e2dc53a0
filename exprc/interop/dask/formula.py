"""A formula is what one task computes. It is a part of a graph without its shapes, so that it serves every chunk.

It can be pickled, and a worker builds the graph again around the chunks that it is given.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import Recipe, reopened
from exprc.engines.runner import runner_of
from exprc.engines.tensor import leaf_node
from exprc.interop.dask.declared import Declared, plain_chunk
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, make, type_operation


class Line(NamedTuple):
    """A line of a formula applies an operation to earlier lines, whose numbers are its `operands`."""

    operation: ir.Operation
    operands: tuple[int, ...] = ()
    # These are numbers of the task's arguments. An `Input` has one, which is its chunk. An `Iota` or a `Broadcast` has
    # one for each axis, which holds this chunk's positions along it, or None for an axis that is not cut.
    arguments: tuple[int | None, ...] = ()
    value: Any = None  # Only a `Scalar` has one.


@dataclass(frozen=True)
class Formula:
    """Dask calls a formula with one chunk of each argument, and it returns one chunk of the result."""

    lines: tuple[Line, ...]  # The last is the result.
    dtype: DType
    recipe: Recipe | None  # Without one, the formula runs on the CPU.
    declared: tuple[Declared, ...]  # There is one for each argument.

    def __call__(self, *chunks: Any, **_: Any) -> Any:
        arrays = [each.conformed(plain_chunk(chunk)) for each, chunk in zip(self.declared, chunks, strict=True)]
        # The default engine has one thread, because Dask runs a task on each core.
        runner = runner_of(self.recipe() if self.recipe else reopened(CpuEngine, 1))
        nodes: list[Node] = []
        for line in self.lines:
            operands = [nodes[number] for number in line.operands]
            arguments = [None if number is None else arrays[number] for number in line.arguments]
            nodes.append(_node(line, operands, arguments))
        result = runner.compute([promote_to(nodes[-1], self.dtype)])
        return np.asarray(runner.backend.download(result))


def _node(line: Line, operands: list[Node], arguments: list[Any]) -> Node:
    """Build a line's node for one chunk. An operation that states its own lengths gets those of the chunk."""
    match line.operation:
        case ir.Input(_, dtype):
            return promote_to(leaf_node(arguments[0]), dtype)
        case ir.Scalar():
            return Node(type_operation(line.operation), (), line.value)
        case ir.Iota(_, weak) if (positions := arguments[0]) is not None:
            start = int(positions[0]) if len(positions) else 0
            return apply("add", make(ir.Iota(len(positions), weak)), start)
        case ir.Broadcast(shape):
            lengths = [whole if along is None else len(along) for whole, along in zip(shape, arguments, strict=True)]
            return make(ir.Broadcast(tuple(lengths)), *operands)
    return make(line.operation, *operands)
