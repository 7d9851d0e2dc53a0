"""What a layer holds from call to call, as a jitted function sees it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from exprc.dsl import tracing, trees
from exprc.dsl.expr import Expr
from exprc.engines.engine import ComputeEngine
from exprc.engines.tensor import Tensor, leaf_node
from exprc.errors import ArgumentError
from exprc.ir import operations as ir
from exprc.ir.nodes import Node, leaf_identity, make

_variables: ContextVar[Mapping[int, tuple[object, Node]]] = ContextVar("variables", default=MappingProxyType({}))


def watched(owner: object, name: str) -> Any:
    """An attribute. A function that reads it here is traced again when it changes."""
    value = getattr(owner, name)
    if tracer := tracing.active.get():
        tracer.watch(owner, name, value)
    return value


def live_value(read: Callable[[], Any]) -> Any:
    """What `read` gives, which may be nested. A jitted function reads it on every call, as if it were an argument."""
    if (tracer := tracing.active.get()) is None:
        return read()
    structure, constants, floats = _split(read())

    def again() -> Any:
        *rest, values = _split(read())
        return values if rest == [structure, constants] else None

    traced = iter(tracer.tape.read(again, floats))
    return trees.unflatten(structure, iter([next(traced) if x is float else x for x in constants]))


def _split(tree: Any) -> tuple[trees.Structure, list[Any], list[float]]:
    structure = trees.flatten(tree, leaves := list[Any]())
    return structure, [float if type(x) is float else x for x in leaves], [x for x in leaves if type(x) is float]


class Live(Expr):
    """Stands for a tensor, which is read each time that a formula runs. A jitted function may assign to it."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "Live":
        twin = object.__new__(type(self))
        twin._tensor = copy.deepcopy(self._tensor, memo)
        getattr(twin, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return twin

    @property
    def data(self) -> Tensor:
        return self._tensor

    def _target(self) -> Expr:
        if tracer := tracing.active.get():
            argument: Expr = tracer.capture(watched(self, "_tensor"))
            return argument
        return Expr(leaf_node(self._tensor))

    def _updated_to(self, result: Expr) -> Expr:
        raise ArgumentError(
            "not-tracing",
            "a parameter can be updated in place only inside a jitted function. Outside one, use an optimizer, or "
            "dsl.compute_into(engine, parameter - step, parameter.data).",
        )

    @property
    def _node(self) -> Node:  # type: ignore[override]
        node = self._target()._node
        identity, variable = _variables.get().get(id(self), (None, node))
        return variable if identity == leaf_identity(node) else node


@contextmanager
def as_variables(lives: Sequence[Live]) -> Iterator[None]:
    """In here they are read through marks, so that a gradient does not pass through what was made of them before."""
    marks = {id(x): (leaf_identity(x._target()._node), make(ir.Mark("variable"), x._node)) for x in lives}
    token = _variables.set({**_variables.get(), **marks})
    try:
        yield
    finally:
        _variables.reset(token)


def engine_in_trace() -> ComputeEngine | None:
    """That of the first tensor which the function being traced has met."""
    tracer = tracing.active.get()
    return next((x.engine for x in (tracer.arrays if tracer else ()) if isinstance(x, Tensor)), None)
