"""The nodes of a graph, and the walks over them.

A node is a `TypedOperation` and its operands. Typed operations are checked once and interned, so building a node costs
one lookup, and a graph's typed operations in the order of a walk are its signature.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from exprc.errors import LimitError
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.inference import infer
from exprc.ir.graph.operations import Input, Operation
from exprc.ir.graph.origins import tracked
from exprc.ir.graph.tensor_types import Shape, TensorType

MAX_NODES = 100_000

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False, slots=True)
class TypedOperation:
    """A TypedOperation is an operation that has been checked against the types of its operands."""

    operation: Operation
    type: TensorType  # This is the result's.
    operand_dtypes: tuple[DType, ...]  # An elementwise op converts its operands to these. Other operations have none.
    is_input: bool


@functools.lru_cache(maxsize=1 << 14)
def type_operation(operation: Operation, *operands: TensorType) -> TypedOperation:
    return TypedOperation(operation, *infer(operation, operands), isinstance(operation, Input))


class Node:
    """A Node is one value of a graph. It never changes, and is equal only to itself.

    A leaf's `value` is its array, tensor or number, and any other node's is None. Plans keep no node, so they keep no
    array alive.
    """

    __slots__ = ("operands", "typed", "value")
    __match_args__ = ("operation", "operands")

    def __init__(self, typed: TypedOperation, operands: tuple[Node, ...], value: Any = None) -> None:
        self.typed = typed
        self.operands = operands
        self.value = value

    @property
    def operation(self) -> Operation:
        return self.typed.operation

    @property
    def type(self) -> TensorType:
        return self.typed.type

    @property
    def shape(self) -> Shape:
        return self.typed.type.shape

    @property
    def ndim(self) -> int:
        return len(self.typed.type.shape)

    @property
    def dtype(self) -> DType:
        return self.typed.type.dtype


def make(operation: Operation, *operands: Node) -> Node:
    """Return a new node. This checks the operands' types, and leaves NumPy's conversions to `ir/builders/`."""
    return Node(type_operation(operation, *[operand.typed.type for operand in operands]), operands)


def signature(roots: Sequence[Node]) -> tuple[list[Any], list[Node]]:
    """Return a description that is equal for graphs that differ only in their leaves' values, and those leaves.

    The description has each node's typed operation, or for a node that was met before, the position of that. Inputs
    that hold the same array count as one. This runs on every `compute`, so it inlines `leaf_identity`.
    """
    description: list[Any] = []
    leaves = []
    seen: dict[object, int] = {}
    stack = list(roots)
    while stack:
        node = stack.pop()
        identity = id(node.value) if node.typed.is_input else node
        if identity in seen:
            description.append(seen[identity])
        else:
            seen[identity] = len(description)
            description.append(node.typed)
            if node.value is None:
                stack += node.operands
            else:
                leaves.append(node)
    return description, leaves


def leaf_identity(leaf: Node) -> object:
    """Return what `signature` tells leaves apart by."""
    return id(leaf.value) if leaf.typed.is_input else leaf


def topological(roots: Iterable[Node], without: Iterable[Node] = ()) -> list[Node]:
    """Return every node that the roots reach, operands first, and the nodes of earlier roots before later ones.

    The walk does not enter or list those in `without`.
    """
    order: list[Node] = []
    seen = set(without)
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(root.operands))]
        while stack:
            node, remaining = stack[-1]
            for operand in remaining:
                if operand not in seen:
                    seen.add(operand)
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                order.append(node)
                stack.pop()
    return order


def use_counts(order: Iterable[Node], roots: Iterable[Node] = ()) -> Counter[Node]:
    """Count how often each node is an operand or a root."""
    return Counter([*roots, *[operand for node in order for operand in node.operands]])


def rewrite(roots: Sequence[Node], replace: Callable[[Node, tuple[Node, ...]], Node]) -> list[Node]:
    """Rebuild a graph from its leaves up. `replace` gets each old node and its new operands."""
    if origins := tracked.get():
        replace = origins.following(replace)
    new: dict[Node, Node] = {}
    for node in topological(roots):
        new[node] = replace(node, tuple([new[operand] for operand in node.operands]))
    return [new[root] for root in roots]


def with_operands(node: Node, operands: tuple[Node, ...]) -> Node:
    """Return the node's operation on these operands, which is the node itself if they are its own."""
    if operands == node.operands:
        return node
    rebuilt = make(node.operation, *operands)
    if origins := tracked.get():
        origins.hand_on(node, rebuilt)
    return rebuilt


def recurse(visit: Callable[[Key], Generator[Key, Result, Result]], start: Key, memo: dict[Key, Result]) -> Result:
    """Run a memoised recursion without Python's stack, which a deep graph would overflow.

    `visit(key)` is a generator that returns the result for that key, which must not be None. In the place of a
    recursive call it yields another key, and is sent that key's result.
    """
    stack = [] if start in memo else [(start, visit(start))]
    result: Any = None
    while stack:
        try:
            wanted = stack[-1][1].send(result)
        except StopIteration as finished:
            result = memo[stack.pop()[0]] = finished.value
            continue
        result = memo.get(wanted)
        if result is None:
            stack.append((wanted, visit(wanted)))
    return memo[start]


def check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise LimitError("node-limit", f"the expression has over {MAX_NODES:,} nodes. Compute a part of it first.")
