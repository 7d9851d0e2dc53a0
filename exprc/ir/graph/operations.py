"""The kinds of node. An operation says what a node does to its operands, and holds no data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.graph.tensor_types import Grid, Shape

if TYPE_CHECKING:
    from exprc.ir.graph.bodies import Body


class Input(FrozenRecord):
    shape: Shape
    dtype: DType


class Scalar(FrozenRecord):
    """A scalar whose value arrives at launch."""

    dtype: DType
    weak: bool


class Iota(FrozenRecord):
    """The numbers from 0 to `length` - 1."""

    length: int
    weak: bool


@dataclass(frozen=True, eq=False)
class Elementwise:
    """One for each op, in `ELEMENTWISE`."""

    op: Op

    def __reduce__(self) -> tuple[Any, ...]:
        return _elementwise, (self.op.name,)


ELEMENTWISE = {name: Elementwise(op) for name, op in OPS.items()}


def _elementwise(name: str) -> Elementwise:
    return ELEMENTWISE[name]


class Cast(FrozenRecord):
    """Converts. Only a cast that `rounds` narrows a value to a storage type such as float16."""

    dtype: DType
    rounds: bool
    weak: bool = False  # the result stands for a Python number


class Rearrange(FrozenRecord):
    """Axis k is the operand's axis `axes[k]`, or a new one of length 1. Axes left out have length 1."""

    axes: tuple[int | None, ...]

    def inverse(self, rank: int) -> tuple[int | None, ...]:
        """The axes that lead back to an operand of this rank."""
        return tuple([self.axes.index(axis) if axis in self.axes else None for axis in range(rank)])


class Slice(FrozenRecord):
    """For each axis: None keeps all of it, an integer picks one place, and (start, step, count) takes a run."""

    parts: tuple[tuple[int, int, int] | int | None, ...]


class Reshape(FrozenRecord):
    shape: Shape


class Broadcast(FrozenRecord):
    shape: Shape


class Window(FrozenRecord):
    """Sliding windows along `axis`, which then counts them. A new last axis has the `width` *places* within one.

    Place j of window i is the operand's element i·step + j·dilation. There are as many windows as fit.
    """

    axis: int
    width: int
    step: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """Return the number of elements from a window's first place to its last."""
        return (self.width - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """Return the number of windows that fit an axis of this length."""
        return (length - self.span) // self.step + 1


class Shear(FrozenRecord):
    """Each step on the axis `along` moves the index on `axis` by `shift`. The gradient of windows is made of this.

    `axis` is shortened to the indices that stay in range throughout, and the least of those reads index 0 somewhere.
    """

    axis: int
    along: int
    shift: int


class Concat(FrozenRecord):
    axis: int


class Gather(FrozenRecord):
    """Operands: a source, then one array of indices for each of its axes from `axis` on."""

    axis: int
    in_range: bool = False  # whatever the data, so that no plan need check the indices


class Reduce(FrozenRecord):
    """Removes `axes` by folding with add, multiply, maximum or minimum."""

    op: Op
    axes: tuple[int, ...]


class ArgReduce(FrozenRecord):
    """Removes `axis`, and gives the first index along it of a NaN, or else of the maximum or minimum.

    The second operand is the axis's length as a scalar, which the expansion gives to elements that do not match.
    The passes expand this operation before they do anything else with the graph's arithmetic.
    """

    op: Op
    axis: int


class Matmul(FrozenRecord):
    """(…, M, K) times (…, K, N), with the leading axes broadcast."""


class Attention(FrozenRecord):
    """Along the last axis of some scores, (…, M, N), with weights exp(score - peak).

    The `part` is "peak", their maximum; "mass", the weights' sum; or "average", which is the weights times a second
    operand, (…, N, D), over the mass. There, a score of -inf leaves its row of that operand out.

    Gradients use two more: "log_mass" is the logarithm of the mass, and "expectation" is exp(scores), times a
    third operand if there is one, times the second.
    """

    part: str

    @property
    def is_per_row(self) -> bool:
        return self.part in ("peak", "mass", "log_mass")


class Scan(FrozenRecord):
    """Running sums along the last axis. `roles` names the operands, which broadcast together and have one rank:

    "terms"; "start", the sums before the first step; perhaps "resets", where a sum is dropped before the step's term
    is added; and perhaps "weights". With those, the sums are a state that is never stored: the result is their
    product with the weights, summed over the axis before the last.
    """

    reverse: bool  # from the last step to the first
    roles: tuple[str, ...]

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.roles


class Scatter(FrozenRecord):
    """A new version of the first operand, with the second written through the views in `path`.

    Only the last view may be a gather. Its indices are the remaining operands, and it writes in their order. With
    `accumulate`, an element is not replaced but combined with each value by `op`, which commutes. With `in_any_order`
    too, a backend may group the values as it likes, so long as sizes alone decide how.
    """

    path: tuple[Rearrange | Slice | Reshape | Gather, ...]
    accumulate: bool = False
    op: str = "add"
    in_any_order: bool = False


class Copy(FrozenRecord):
    """Its operand, in memory of its own. The planner adds these where a write would spoil a read."""


class Mark(FrozenRecord):
    """Its operand's value, in a node that is merged with no other. The `kind` is one of these:

    - "variable": what a gradient is taken with respect to
    - "constant": no gradient passes it
    - "cotangent": stands for the gradient at its operand, in the formulas of a `CustomGradient`
    - "saved": a backward pass starts from here, and does not compute the operand again
    - "usage": says which elements a backward pass uses, and is stored so that kernels only have to read it
    - "fetched": a trip's row, which a kernel of its own copies into the cache
    - "zero": the start of a total that a backward loop adds up, which a sum that is made after the loop need not read
    - "check": the planner computes it before any write in place, only for its fault
    - "unset": every element is overwritten before it is read, so it need not be stored
    """

    kind: str


class CustomGradient(FrozenRecord):
    """Its first operand, with hand-written gradients. Then come a "cotangent", the inputs, and a gradient for each."""

    only_moves: bool = False  # the formulas only move, choose and add gradients, and leave the first two axes alone


class Backward(FrozenRecord):
    """A backward pass from its first operand, one number, to the others. Only a `Gradient` reads it."""


class Gradient(FrozenRecord):
    """This is what a `Backward` gives for the second operand."""


class OnGrid(FrozenRecord):
    """A 2-D view that waits for the grid. `build(grid, *operands, *details)` then gives its ordinary nodes."""

    build: Callable[..., Any]
    details: tuple[int | str, ...]
    shape: Shape
    dtype: DType
    weak: bool
    grid: Grid
    reduces: int | None = None  # the axis, -2 or -1, along which the operand has a grid of its own


class ResolveGrid(FrozenRecord):
    """Its operand, with the 2-D views in it put on `grid`, and then broadcast to `shape`."""

    shape: Shape
    grid: Grid


class WithGrid(FrozenRecord):
    """Its operand, contributing `grid`."""

    grid: Grid


class Loop(FrozenRecord):
    """Runs its body once for each *trip*. Only an `Output` reads it, as it does a `Branch` and a `HostCall`.

    The operands are the initial values of the *carries*, which each trip hands to the next; arrays whose first axis has
    a *row* for each trip; *invariants*, which every trip reads; and, if `length` is None, the number of trips.

    The body's parameters are the counter, the carries, the rows and the invariants. Its results are the next carries,
    and then the values to *stack*, which become the rows of new arrays. The outputs are the number of trips that were
    made, the last carries, and those arrays. Only a loop with a `length` has rows or stacks values.
    """

    body: Body
    length: int | None
    carried: int  # how many carries it has
    sliced: int  # how many arrays it takes rows of
    reverse: bool = False  # the counter, which also numbers the rows, runs from `length` - 1 down to 0
    stops: bool = False  # the first carry is one bool or byte, and no trip starts unless that is 0
    resumable: bool = False  # a trip that fails has no effect, and ends the loop without an error
    # Ctrl-C ends a resumable loop too, and is raised once the graph's writes are made. Only those may follow the loop.
    interruptible: bool = False


class Branch(FrozenRecord):
    """Runs one of two bodies on its other operands, as its first, which is one bool, says. Their results are alike."""

    if_true: Body
    if_false: Body


class HostCall(FrozenRecord):
    """Calls `function` on its operands as NumPy arrays. That changes nothing, and gives an array for each result."""

    function: Callable[..., Sequence[Any]]  # It is hashable, and equal to another only if they do the same.
    name: str
    results: tuple[tuple[Shape, DType], ...]


class Output(FrozenRecord):
    """This is one of the values that its operand gives."""

    number: int
    shape: Shape
    dtype: DType


class Recurrence(FrozenRecord):
    """A loop whose step is elementwise, as one kernel. The passes make it last, and only a `RecurrenceOutput` reads it.

    Its first axis is the *steps*, and the others are the *lines*. The operands have its rank and broadcast to it: first
    the carries' initial values, and then the inputs. The body works on single numbers. It has a parameter for each
    operand, and its results are the next carries and then the values to stack.
    """

    body: Body
    shape: Shape
    carried: int  # how many carries it has
    reverse: bool  # from the last step to the first
    has_sums: bool  # each `Reduce` in the body is a sum over the last axis, which no carry reads


class RecurrenceOutput(FrozenRecord):
    """This is the last value of a carry, or a stacked value, by its number among the results of the operand's body."""

    number: int
    axes: tuple[int | None, ...]  # For each axis, this has the operand's. The value is the same along those left out.
    dtype: DType


Control: TypeAlias = Loop | Branch | HostCall
Pointwise: TypeAlias = Elementwise | Cast
View: TypeAlias = Rearrange | Slice | Reshape | Broadcast | Window | Shear
Accumulation: TypeAlias = Reduce | Matmul | Attention | Scan
Operation: TypeAlias = (
    Input
    | Scalar
    | Iota
    | Elementwise
    | Cast
    | View
    | Concat
    | Gather
    | Reduce
    | ArgReduce
    | Matmul
    | Attention
    | Scan
    | Scatter
    | Copy
    | Mark
    | CustomGradient
    | Backward
    | Gradient
    | OnGrid
    | ResolveGrid
    | WithGrid
    | Control
    | Output
    | Recurrence
    | RecurrenceOutput
)
