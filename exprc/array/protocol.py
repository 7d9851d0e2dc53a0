"""What expressions need from the tracer, and how exprc's own functions tell the tracer what they do."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

__traceable__ = True  # jit sees into these functions, because traced code calls them

if TYPE_CHECKING:
    from exprc.array.expr import Expr
    from exprc.engines.engine import ComputeEngine
    from exprc.errors import ExprcError
    from exprc.ir.graph.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])


class Indices(NamedTuple):
    node: Node
    length: int  # of the axis that they index


class Tracer(Protocol):
    def parameter(self, owner: Expr) -> Expr:
        """The array in which this call sees the tensor of a layer's parameter."""

    def note_write(self, base: Expr) -> None:
        """The array is about to get a new value. This raises if it must not."""

    def write_count(self, owner: Expr) -> int:
        """How often this call has written to a layer's parameter."""

    def require(
        self, holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None, indices: Indices | None
    ) -> None:
        """NumPy raises here unless `holds()` is true everywhere. Computing all of `checked_by` tests that too."""

    def trusts_indices(self) -> bool:
        """Whether the formula that is being built makes its own indices, which are always in range."""

    def call_back(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        """Call code that the tracer must see. It takes and gives expressions."""

    def engine_so_far(self) -> ComputeEngine | None:
        """The engine of the first tensor that this call has met."""


# It is None outside `jit`, and also while a jitted function runs code that the tracer does not see.
active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class PlainCall:
    """A jitted function that runs on real arrays. An expression that it meets is computed as soon as it is needed."""

    def __init__(self, engine: Callable[[], ComputeEngine]) -> None:
        self.engine = engine
        self.real_frame: object = None  # the last frame that was rid of lazy arrays, after the call turned plain


plain_call: ContextVar[PlainCall | None] = ContextVar("plain_call", default=None)


class Role(enum.Enum):
    """Why the tracer need not look inside one of exprc's functions."""

    BUILDS = enum.auto()
    READS = enum.auto()
    PREPARES = enum.auto()
    FOLLOWS = enum.auto()


roles: dict[object, Role] = {}


def builds(function: Function) -> Function:
    """Mark a function whose result follows from its arguments alone. The tracer gives it expressions for arrays."""
    roles[function] = Role.BUILDS
    return function


def reads(function: Function) -> Function:
    """Mark a function that changes nothing. A replay calls it again, and guards what it gives."""
    roles[function] = Role.READS
    return function


def prepares(function: Function) -> Function:
    """Mark a function that creates what is missing and gives nothing. A replay leaves it out."""
    roles[function] = Role.PREPARES
    return function


def follows(function: Function) -> Function:
    """Mark a function that looks at what the call writes, and gives nothing. It runs last, in a replay too."""
    roles[function] = Role.FOLLOWS
    return function


def never_plain(function: Function) -> Function:
    """Mark a function to be jitted whose assignments are right only as one plan, because they read the old values."""
    vars(function)["_is_never_plain"] = True
    return function


@builds
def is_tracing() -> bool:
    return active.get() is not None


@builds
def engine_in_trace() -> ComputeEngine | None:
    tracer = active.get()
    return None if tracer is None else tracer.engine_so_far()


def trusts_indices() -> bool:
    tracer = active.get()
    return tracer is not None and tracer.trusts_indices()


def call_back(function: Callable[..., Any], *arrays: Expr) -> Any:
    tracer = active.get()
    return function(*arrays) if tracer is None else tracer.call_back(function, *arrays)


def require(
    holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None = None, indices: Indices | None = None
) -> None:
    if tracer := active.get():
        tracer.require(holds, error, checked_by, indices)
