"""This module defines `TensorRef`, by which a layer keeps a tensor from call to call and uses it in formulas."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import Tracer, active, is_tracing, plain_call
from exprc.engines.frozen.storage import refuse_write
from exprc.engines.tensor import Tensor, leaf_node
from exprc.errors import ArgumentError, DTypeError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import check_same_kind
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological

__traceable__ = True  # jit sees into these functions, because traced code calls them


class _Variable(NamedTuple):
    """This describes a TensorRef for which a gradient is being taken."""

    tracer: Tracer | None  # the tracer of the call that takes the gradient
    version: int  # its version when the gradient began; the mark no longer stands for it after a write
    mark: Node


# This has the variables of the gradients that are being taken, by the identity of their TensorRefs.
_variables: ContextVar[Mapping[int, _Variable]] = ContextVar("variables", default=MappingProxyType({}))


class TensorRef(Expr):
    """A TensorRef is an expression for a tensor, which is read each time that a formula runs.

    A jitted function may assign to it. It is the base class of `nn.Parameter` and `nn.Buffer`.
    """

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorRef":
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate._tensor = copy.deepcopy(self._tensor, memo)
        getattr(duplicate, "__dict__", {}).update(copy.deepcopy(getattr(self, "__dict__", {}), memo))
        return duplicate

    @property
    def data(self) -> Tensor:
        """This is the tensor itself, and not a copy."""
        return self._tensor

    def replace_data(self, tensor: Tensor) -> None:
        """Stand for another tensor from here on, which may have another dtype or engine."""
        if not isinstance(tensor, Tensor):
            raise DTypeError("not-a-tensor", f"replace_data takes a tensor, not {type(tensor).__name__}.")
        refuse_write(self._tensor._storage)
        self._tensor = tensor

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
        """Write to the tensor at once, as a call at the plain level must."""
        leaf = leaf_node(self._tensor)
        self._tensor.engine._write(leaf, indexing.write(leaf, subscript, value))

    def _version(self) -> int:
        """Return a number that changes when a traced call writes to the tensor, or elsewhere when it is replaced."""
        tracer = active.get()
        return id(self._tensor) if tracer is None else tracer.write_count(self)

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if (variable := _variables.get().get(id(self))) is None:
            return self._target()._node
        tracer, version, mark = variable
        if tracer is not None and tracer is not active.get():
            raise ArgumentError(
                "gradient-lost", "code that exprc cannot see into uses a parameter, whose gradient would be lost."
            )
        return mark if version == self._version() else self._target()._node


@contextmanager
def as_variables(references: Sequence[TensorRef]) -> Iterator[None]:
    """Have formulas read these through marks, so that a gradient does not pass through what was made of them before."""
    added = {id(x): _Variable(active.get(), x._version(), make(ir.Mark("variable"), x._node)) for x in references}
    token = _variables.set({**_variables.get(), **added})
    try:
        yield
    finally:
        _variables.reset(token)


def tensors_in(expr: Expr) -> list[Tensor]:
    """Return the tensors that an expression reads."""
    return [node.value for node in topological([expr._node]) if isinstance(node.value, Tensor)]
