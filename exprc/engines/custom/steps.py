"""A graph as the list of steps that a `CustomEngine` compiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.engines.backend import fault_error
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.interpreter import convert, evaluate
from exprc.ir.graph.nodes import Node, leaf_identity, topological
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.kernel import Fault
from exprc.ir.kernel.printing import REDUCTION_NAMES


@dataclass(frozen=True)
class Step:
    """One array of a graph. `operands` are places among the graph's inputs followed by its steps."""

    op: str
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...] = ()  # of a reduction
    _meaning: Callable[..., Any] = field(default=np.asarray, repr=False)

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any]:
        """What the step means, in NumPy."""
        try:
            with np.errstate(all="ignore"):
                return np.asarray(self._meaning(*operands), self.dtype)
        except IndexError:
            raise fault_error(Fault.INDEX_OUT_OF_RANGE) from None
        except ValueError:
            if self.op != "power":
                raise
            raise fault_error(Fault.NEGATIVE_POWER) from None


def steps_of(roots: Sequence[Node], inputs: Sequence[Node]) -> tuple[list[Step], list[int]]:
    """Each conversion is a step of its own, and between the first and the last a narrow float is float32."""
    steps: list[Step] = []
    dtypes = [leaf.dtype if leaf.typed.is_input else leaf.dtype.widest for leaf in inputs]
    given, places = {leaf_identity(leaf): number for number, leaf in enumerate(inputs)}, dict[Node, int]()

    def add(op: str, operands: Sequence[int], shape: Shape, dtype: DType, meaning: Any, axes: Shape = ()) -> int:
        steps.append(Step(op, tuple(operands), shape, dtype.numpy, axes, meaning))
        dtypes.append(dtype)
        return len(dtypes) - 1

    def converted(place: int, shape: Shape, dtype: DType) -> int:
        return place if dtypes[place] is dtype else add("astype", [place], shape, dtype, lambda x: convert(x, dtype))

    def meaning_of(bare: Node) -> Callable[..., Any]:
        return lambda *operands: evaluate(bare, list(operands))

    for node in topological(roots):
        operation, dtype = node.operation, node.dtype.arithmetic
        if node.value is not None:
            places[node] = converted(given[leaf_identity(node)], node.shape, dtype)
            continue
        wanted = node.typed.operand_dtypes or [operand.dtype for operand in node.operands]
        operands = [converted(places[x], x.shape, y.arithmetic) for x, y in zip(node.operands, wanted, strict=True)]
        op, axes = "matmul" if isinstance(operation, ir.Matmul) else "other", Shape()
        if isinstance(operation, ir.Elementwise) and hasattr(np, operation.op.name):
            op = operation.op.name
        elif isinstance(operation, ir.Cast) and not (operation.rounds and operation.dtype.is_narrow):
            op = "astype"
        elif isinstance(operation, ir.Reduce):
            op, axes = REDUCTION_NAMES[operation.op.name], operation.axes
        places[node] = add(op, operands, node.shape, dtype, meaning_of(Node(node.typed, ())), axes)
    return steps, [converted(places[root], root.shape, root.dtype) for root in roots]
