"""This module turns a graph into the list of steps that a `CustomEngine` compiles."""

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
    """A step makes one array of a graph. Its `operands` are places among the graph's inputs followed by its steps."""

    op: str
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...] = ()  # Only a reduction has these.
    _meaning: Callable[..., Any] = field(default=np.asarray, repr=False)

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any]:
        """Compute the step with NumPy. This defines it, and serves for any op that an engine does not know."""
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
    """Return the steps that compute the roots from these leaves, and the place of each root.

    Each conversion is a step of its own. A narrow float becomes float32 where it is read, and narrow again only as a
    result, so no other step has to know of narrow floats.
    """
    steps: list[Step] = []
    dtypes = [leaf.dtype if leaf.typed.is_input else leaf.dtype.widest for leaf in inputs]  # Each place has one.
    input_places = {leaf_identity(leaf): number for number, leaf in enumerate(inputs)}
    places: dict[Node, int] = {}

    def add(op: str, operands: Sequence[int], shape: Shape, dtype: DType, meaning: Any, axes: Shape = ()) -> int:
        steps.append(Step(op, tuple(operands), shape, dtype.numpy, axes, meaning))
        dtypes.append(dtype)
        return len(dtypes) - 1

    def converted(place: int, shape: Shape, dtype: DType) -> int:
        if dtypes[place] is dtype:
            return place
        return add("astype", [place], shape, dtype, lambda array: convert(array, dtype))

    for node in topological(roots):
        dtype = node.dtype.arithmetic
        if node.value is not None:
            places[node] = converted(input_places[leaf_identity(node)], node.shape, dtype)
            continue
        operand_dtypes = node.typed.operand_dtypes or [operand.dtype for operand in node.operands]
        operands = [
            converted(places[operand], operand.shape, wanted.arithmetic)
            for operand, wanted in zip(node.operands, operand_dtypes, strict=True)
        ]
        op, axes = _op_and_axes(node.operation)
        places[node] = add(op, operands, node.shape, dtype, _meaning_of(node), axes)
    return steps, [converted(places[root], root.shape, root.dtype) for root in roots]


def _op_and_axes(operation: ir.Operation) -> tuple[str, Shape]:
    """Return a step's `op` and `axes`. An operation that no single NumPy function does is called "other"."""
    match operation:
        case ir.Matmul():
            return "matmul", ()
        case ir.Elementwise(op) if hasattr(np, op.name):
            return op.name, ()
        case ir.Cast() if not (operation.rounds and operation.dtype.is_narrow):
            return "astype", ()
        case ir.Reduce(op, axes):
            return REDUCTION_NAMES[op.name], axes
    return "other", ()


def _meaning_of(node: Node) -> Callable[..., Any]:
    """Return the node's operation as a function of NumPy arrays. It holds no operand, and so none of their arrays."""
    bare = Node(node.typed, ())
    return lambda *operands: evaluate(bare, list(operands))
