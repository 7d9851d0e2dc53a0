"""This module is all that expressions know of the tracer, which lies in a layer above them.

It has the calls that expressions make to the tracer, and the marks by which a function tells the tracer what it does.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from exprc.errors import ArgumentError

__traceable__ = True  # jit sees into these functions, because traced code calls them

if TYPE_CHECKING:
    from exprc.array.expr import Expr
    from exprc.engines.engine import ComputeEngine
    from exprc.errors import ExprcError
    from exprc.ir.graph.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])


class Indices(NamedTuple):
    """These are the indices of a gather or a scatter, which must lie within the axis that they index."""

    node: Node
    length: int  # the length of that axis


class Tracer(Protocol):
    """These are the methods that expressions call on the tracer of the running jitted call."""

    def parameter(self, owner: Expr) -> Expr:
        """Return the array through which this call sees the tensor of a layer's parameter."""

    def note_write(self, base: Expr) -> None:
        """Note that the array is about to get a new value, and raise if it must not."""

    def write_count(self, owner: Expr) -> int:
        """Return how often this call has written to a layer's parameter."""

    def require(
        self, holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None, indices: Indices | None
    ) -> None:
        """Note that NumPy raises `error` here unless `holds()` is true everywhere.

        Computing all of `checked_by` tests that too. `indices` is given if the requirement is that they are in range.
        """

    def trusts_indices(self) -> bool:
        """Return whether the formula that is being built makes its own indices, which are always in range."""

    def call_back(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        """Call a function that the tracer must see into. It takes and returns expressions."""

    def call_body(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        """Do what `call_back` does, for the body of a loop. Its arrays have values only on that loop's trips."""

    def engine_so_far(self) -> ComputeEngine | None:
        """Return the engine of the first tensor that this call has met, or None if it has met none."""


# This is the tracer of the running call. It is None outside `jit`, and while a jitted function runs unseen code.
active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class PlainCall:
    """A PlainCall is a call of a jitted function that runs on real arrays.

    An expression that it meets is computed as soon as its value is needed, on the engine that `engine()` returns.
    """

    def __init__(self, engine: Callable[[], ComputeEngine]) -> None:
        self.engine = engine
        self.real_frame: object = None  # the last frame that was rid of lazy arrays, after the call turned plain


plain_call: ContextVar[PlainCall | None] = ContextVar("plain_call", default=None)


class Role(enum.Enum):
    """A Role says why the tracer need not see into a function. `builds` and `untraced` explain each."""

    BUILDS = enum.auto()
    READS = enum.auto()
    PREPARES = enum.auto()
    FOLLOWS = enum.auto()


roles: dict[object, Role] = {}


def builds(function: Function) -> Function:
    """Mark a function whose result follows from its arguments alone. The tracer passes it expressions for arrays."""
    roles[function] = Role.BUILDS
    return function


def untraced(role: Literal["reads", "prepares", "follows"]) -> Callable[[Function], Function]:
    """Return a decorator for a function that `jit` runs without seeing into it, and without giving up its replay.

    The function takes its arguments by position, and `role` is a promise about what it does:

    - "reads": it changes nothing. A replay calls it again, and guards what it returns.
    - "prepares": it creates what is missing, and returns nothing. A replay leaves it out.
    - "follows": it looks at what the jitted call has written, and returns nothing. It runs last, in a replay too.
    """
    if role not in ("reads", "prepares", "follows"):
        raise ArgumentError("bad-option", f'the role must be "reads", "prepares" or "follows", not {role!r}.')

    def mark(function: Function) -> Function:
        roles[function] = Role[role.upper()]
        return function

    return mark


def never_plain(function: Function) -> Function:
    """Mark a function that `jit` must always trace, and never run at the plain level.

    This is for a function whose assignments are right only as one plan, because they read the old values.
    """
    vars(function)["_is_never_plain"] = True
    return function


def sealed(function: Function) -> Function:
    """Promise that whatever a function reaches other than through its arguments stays the same, bar arrays' elements.

    A replay then tests those guards once, and not on each call. This is for the owner of a model that is its alone.
    """
    vars(function)["_is_sealed"] = True
    return function


@builds
def is_tracing() -> bool:
    """Return whether `jit` is tracing the caller, so that an assignment to an expression becomes part of a plan."""
    return active.get() is not None


@builds
def engine_in_trace() -> ComputeEngine | None:
    """Return the engine of the first tensor that the traced call has met, or None if there is none."""
    tracer = active.get()
    return None if tracer is None else tracer.engine_so_far()


def trusts_indices() -> bool:
    """Return `Tracer.trusts_indices` of the running call, or False outside `jit`."""
    tracer = active.get()
    return tracer is not None and tracer.trusts_indices()


def call_back(function: Callable[..., Any], *arrays: Expr) -> Any:
    """Call a user's function from one that is marked with `builds`, so that the tracer sees into it again."""
    tracer = active.get()
    return function(*arrays) if tracer is None else tracer.call_back(function, *arrays)


def call_body(function: Callable[..., Any], *arrays: Expr) -> Any:
    """Do what `call_back` does, for the body of a loop."""
    tracer = active.get()
    return function(*arrays) if tracer is None else tracer.call_body(function, *arrays)


def require(
    holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None = None, indices: Indices | None = None
) -> None:
    """Pass a requirement on to `Tracer.require`. Outside `jit`, this does nothing."""
    if tracer := active.get():
        tracer.require(holds, error, checked_by, indices)
