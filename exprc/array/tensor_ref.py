"""What a layer holds from call to call, as a jitted function sees it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import Tracer, active, is_tracing, plain_call
from exprc.engines.tensor import Tensor, leaf_node
from exprc.errors import ArgumentError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import check_same_kind
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological

__traceable__ = True  # jit sees into these functions, because traced code calls them

# For each parameter that a gradient is taken for: the tracer, its version at the start, and its mark.
_variables: ContextVar[Mapping[int, tuple[Tracer | None, int, Node]]] = ContextVar(
    "variables", default=MappingProxyType({})
)


class TensorRef(Expr):
    """Stands for a tensor, which is read each time that a formula runs. A jitted function may assign to it."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorRef":
        twin = memo[id(self)] = object.__new__(type(self))
        twin._tensor = copy.deepcopy(self._tensor, memo)
        getattr(twin, "__dict__", {}).update(copy.deepcopy(getattr(self, "__dict__", {}), memo))
        return twin

    @property
    def data(self) -> Tensor:
        return self._tensor

    def __setitem__(self, key: Any, value: Any) -> None:
        if is_tracing() or plain_call.get() is None:
            super().__setitem__(key, value)
        else:
            self._write_now(self._subscript(key), node_of(value))

    def _target(self) -> Expr:
        tracer = active.get()
        return Expr(leaf_node(self._tensor)) if tracer is None else tracer.parameter(self)

    def _updated_to(self, result: Expr) -> Expr:
        if plain_call.get() is None:
            raise ArgumentError(
                "not-tracing",
                "a parameter can be updated in place only inside a jitted function. Outside one, use an optimizer, "
                "or dsl.compute_into(engine, parameter - step, parameter.data).",
            )
        check_same_kind(result._node, self._node.dtype)
        self._write_now(indexing.Subscript(()), result._node)
        return self

    def _write_now(self, subscript: indexing.Subscript, value: Node) -> None:
        leaf = leaf_node(self._tensor)
        self._tensor.engine._write(leaf, indexing.write(leaf, subscript, value))

    def _version(self) -> int:
        tracer = active.get()
        return id(self._tensor) if tracer is None else tracer.write_count(self)

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if (marked := _variables.get().get(id(self))) is None:
            return self._target()._node
        tracer, version, mark = marked
        if tracer is not None and tracer is not active.get():
            raise ArgumentError(
                "gradient-lost", "code that exprc cannot see into uses a parameter, whose gradient would be lost."
            )
        return mark if version == self._version() else self._target()._node


@contextmanager
def as_variables(lives: Sequence[TensorRef]) -> Iterator[None]:
    """In here they are read through marks, so that a gradient does not pass through what was made of them before."""
    marks = {id(x): (active.get(), x._version(), make(ir.Mark("variable"), x._node)) for x in lives}
    token = _variables.set({**_variables.get(), **marks})
    try:
        yield
    finally:
        _variables.reset(token)


def tensors_in(expr: Expr) -> list[Tensor]:
    """The tensors that a formula reads."""
    return [node.value for node in topological([expr._node]) if isinstance(node.value, Tensor)]
