"""What a layer holds from call to call, as a jitted function sees it."""

from typing import Any

from exprc.dsl import tracing
from exprc.dsl.expr import Expr
from exprc.engines.tensor import Tensor, leaf_node
from exprc.ir.nodes import Node


def is_tracing() -> bool:
    return tracing.active.get() is not None


def watched(owner: object, name: str) -> Any:
    """An attribute. A function that reads it here is traced again when it changes."""
    value = getattr(owner, name)
    if tracer := tracing.active.get():
        tracer.watch(owner, name, value)
    return value


class Live(Expr):
    """Stands for a tensor, which is read each time that a formula runs. A jitted function may assign to it."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def data(self) -> Tensor:
        return self._tensor

    def _target(self) -> Expr:
        if tracer := tracing.active.get():
            argument: Expr = tracer.capture(watched(self, "_tensor"))
            return argument
        return Expr(leaf_node(self._tensor))

    @property
    def _node(self) -> Node:  # type: ignore[override]
        return self._target()._node
