"""Weighs what tracing costs against what fusion saves. It counts, and never reads a clock.

The unit is one float64's pass through one of NumPy's cheap operations, which took about half a nanosecond on the
machine of docs/performance.md. The costs are those of the tracer there, rounded up.
"""

import math
from dataclasses import dataclass

from exprc.ir.graph.nodes import Node
from exprc.ir.graph.operations import Elementwise

CALL, OPERATION, TRIP, BARRIER, LAUNCH = 300_000, 120_000, 10_000, 30_000, 300_000
PLAN, PLANNED_OPERATION = 3_000_000, 400_000
GUARD, STORE = 40, 400  # a line of a replay
PLAIN_TRIP, PLAIN_OPERATION, UNNOTICED = 100, 1000, 30_000  # of the undecorated function; a loss that nobody minds
COSTLY_FUNCTION = 6  # passes that `exp` and the like are worth
KERNEL_SPEEDUP, SELECTED = 2, 15  # of a pass in a kernel; what NumPy spends on each element that a mask selects

MAX_LOSS = 10_000_000  # past this, a call that cannot be replayed goes on plain
# Planning takes a fifth of a millisecond an operation, so a longer loop is not unrolled. Large arrays are worth a
# longer wait, and each access to a single element tends to be a kernel of its own.
MAX_UNROLLED, LARGE_ARRAY, LARGE_WEIGHT, ELEMENT_WEIGHT = 1000, 1 << 18, 0.25, 4
MAX_TRIPS, MAX_GUARDS = 20_000, 10_000
MAX_LAUNCHES = 16  # plans of one replay, each of which must be compiled
MAX_PENDING = 20_000  # operations where plain is ruled out, which keeps a plan within the limit on nodes

FREE_RECORDINGS = 8  # for one function and size, before their plans count as a cost of every call
FIRST_PAUSE, LONGEST_PAUSE = 16, 1 << 16  # plain calls before the function is traced again


def pass_over(node: Node) -> int:
    """What reading or writing the array costs."""
    return math.prod(node.shape) * node.dtype.size // 8


def weight_of(node: Node) -> int:
    """How many passes the operation is worth."""
    return COSTLY_FUNCTION if isinstance(node.operation, Elementwise) and node.operation.op.cost > 10 else 1


@dataclass
class Costs:
    """The account of one call."""

    spent: int = CALL
    planning: int = 0
    saved: int = 0
    trips: int = 0
    launches: int = 0
    # Of the operations that are pending:
    operations: int = 0
    passes: int = 0
    # Of all operations so far:
    unrolled: float = 0
    in_numpy: int = 0

    def add_operation(self, elements: int, passes: int) -> None:
        self.spent += OPERATION
        self.in_numpy += PLAIN_OPERATION + passes
        self.operations += 1
        self.passes += passes
        self.unrolled += ELEMENT_WEIGHT if elements == 0 else LARGE_WEIGHT if elements >= LARGE_ARRAY else 1

    def saving(self, stored: int) -> int:
        """What kernels would save on the pending operations, if storing their results took so many passes."""
        return max(self.passes - self.passes // KERNEL_SPEEDUP - stored, 0)

    def add_launch(self, stored: int) -> None:
        self.spent += LAUNCH
        self.saved += self.saving(stored)
        self.planning += PLAN + PLANNED_OPERATION * self.operations
        self.launches += 1

    def is_too_long_to_record(self) -> bool:
        return self.unrolled > MAX_UNROLLED or self.trips > MAX_TRIPS or self.launches > MAX_LAUNCHES

    def is_worth(self, replay_cost: int) -> bool:
        """Whether a replay that spends this much on guards and stores is about as quick as plain, or quicker."""
        return replay_cost <= UNNOTICED + self.in_numpy + PLAIN_TRIP * self.trips

    def is_losing(self) -> bool:
        return self.spent - self.saved - self.passes > MAX_LOSS or self.operations > MAX_UNROLLED


@dataclass
class TracingHistory:
    """How tracing has gone for one function, on arguments of about one size."""

    recordings: int = 0  # with the calls that raised, since those were traced in vain too
    plain_calls: int = 0  # that are still to come
    _pause: int = FIRST_PAUSE

    def loses(self, costs: Costs, is_recorded: bool) -> bool:
        """Whether a call with this account would have been quicker plain."""
        if is_recorded:
            return self.recordings >= FREE_RECORDINGS and costs.spent + costs.planning > costs.saved
        return costs.spent > costs.saved

    def pause(self, costs: Costs) -> None:
        """The function may behave otherwise later, so it is traced again, but too seldom for that to matter."""
        self.plain_calls = max(self._pause, costs.spent // TRIP)
        self._pause = min(4 * self._pause, LONGEST_PAUSE)
