"""What one task computes: a part of a graph without its shapes, which a worker builds again around its chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import ComputeEngine, reopened
from exprc.engines.tensor import leaf_node
from exprc.interop.dask.declared import Declared, plain_chunk
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, make, type_operation

Recipe = Callable[[], ComputeEngine] | None


class Line(NamedTuple):
    """An operation on earlier lines. `blocks` number the task's arguments that it needs."""

    operation: ir.Operation
    operands: tuple[int, ...] = ()
    # An input has its chunk. An index or a broadcast has, for each axis that is cut up, the places of this chunk.
    blocks: tuple[int | None, ...] = ()
    number: Any = None  # a parameter's


@dataclass(frozen=True)
class Formula:
    lines: tuple[Line, ...]  # the last is the result
    dtype: DType
    recipe: Recipe
    declared: tuple[Declared, ...]  # for each of the task's arguments

    def __call__(self, *chunks: Any, **_: Any) -> Any:
        blocks = [each.conformed(plain_chunk(chunk)) for each, chunk in zip(self.declared, chunks, strict=True)]
        # Dask runs a task on each core.
        engine = self.recipe() if self.recipe else reopened(CpuEngine, 1)
        nodes: list[Node] = []
        for line in self.lines:
            given = [None if number is None else blocks[number] for number in line.blocks]
            nodes.append(_node(line, [nodes[number] for number in line.operands], given))
        result = engine._runner.compute([promote_to(nodes[-1], self.dtype)])
        return np.asarray(engine._backend.download(result))


def _node(line: Line, operands: list[Node], blocks: list[Any]) -> Node:
    match line.operation:
        case ir.Input(_, dtype):
            return promote_to(leaf_node(blocks[0]), dtype)
        case ir.Scalar():
            return Node(type_operation(line.operation), (), line.number)
        case ir.Iota(_, weak) if blocks[0] is not None:
            return apply("add", make(ir.Iota(len(blocks[0]), weak)), int(blocks[0][:1].sum()))
        case ir.Broadcast(shape):
            lengths = [length if places is None else len(places) for length, places in zip(shape, blocks, strict=True)]
            return make(ir.Broadcast(tuple(lengths)), *operands)
    return make(line.operation, *operands)
