"""Weighs what tracing costs against what fusion saves, to choose between a replay, a rerun and a plain call.

It counts, and never reads a clock, so the same program always takes the same course. The unit is one *pass*: one
float64 going through one of NumPy's cheap operations, which took about half a nanosecond on the machine of
docs/performance.md. The costs are those of the tracer there, rounded up.
"""

import math
from dataclasses import dataclass

from exprc.ir.graph.nodes import Node
from exprc.passes.fusion.costs import own_cost
from exprc.support.symbolic import examples

# The tracer spends this much on each of these events.
CALL = 300_000
OPERATION = 120_000
ITERATION = 10_000  # one turn of a loop, or one call of a function that is seen into
BARRIER = 30_000
LAUNCH = 300_000

# Making a new plan costs this much, and this much more for each of its operations.
PLAN = 3_000_000
PLANNED_OPERATION = 400_000

# A replay spends this much on one line of each kind.
GUARD = 40
STORE = 400

# The undecorated function spends this much, besides its passes over arrays.
PLAIN_ITERATION = 100
PLAIN_OPERATION = 1000

# It spends this much on what a serial kernel counts as one unit of work, and this much on a usual trip of such a loop.
SERIAL_WORK = 16
SERIAL_TRIP = 500

NEGLIGIBLE = 30_000  # a loss that nobody minds
COSTLY_FUNCTION = 6  # the passes that `exp` and the like are worth
KERNEL_SPEEDUP = 2  # how much faster a pass is inside a kernel
SELECTED_ELEMENT = 15  # what NumPy spends on each element that a mask selects

# A call that cannot be replayed goes on plain once it has lost this much.
MAX_LOSS = 10_000_000

# Planning takes a fifth of a millisecond an operation, so a loop of more operations than this is not unrolled.
MAX_UNROLLED = 1000
# An operation on a large array counts for less of that limit, because it is worth a longer wait. An access to a single
# element counts for more, because each tends to be a kernel of its own.
LARGE_ARRAY = 1 << 18  # in elements
LARGE_WEIGHT = 0.25
ELEMENT_WEIGHT = 4

# A call is no longer recorded once it passes one of these limits, if it could run plain instead.
MAX_ITERATIONS = 20_000
MAX_GUARDS = 10_000
MAX_LAUNCHES = 16  # each is a plan that must be compiled

# A call that cannot run plain flushes at these limits instead. The first keeps a plan within the limit on nodes.
MAX_PENDING = 20_000  # in operations
MAX_PENDING_ITERATIONS = 50 * MAX_ITERATIONS

# After this many recordings for one function and size, planning counts as a cost of every call.
FREE_RECORDINGS = 8
# A function that loses by tracing runs plain for a pause of so many calls, which grows each time it loses again.
FIRST_PAUSE = 16
LONGEST_PAUSE = 1 << 16


def pass_over(node: Node) -> int:
    """Return the cost of reading or writing the node's array once."""
    return math.prod(examples(node.shape)) * node.dtype.size // 8


def weight_of(node: Node) -> int:
    """Return how many times over its array the node's operation counts."""
    return COSTLY_FUNCTION if own_cost(node) > 10 else 1


@dataclass
class Costs:
    """This is the account of one traced call."""

    spent: int = CALL  # by the tracer
    planning: int = 0  # what the plans cost if they are new
    saved: int = 0  # by the kernels that have run, against NumPy
    iterations: int = 0
    launches: int = 0
    # These two count the operations that are pending, and start again at each flush.
    operations: int = 0
    passes: int = 0
    # These two count all operations so far.
    unrolled: float = 0  # weighted, for `MAX_UNROLLED`
    in_numpy: int = 0  # what they would cost the undecorated function

    def add_operation(self, elements: int, passes: int) -> None:
        """Count a pending operation on arrays of so many elements. Zero stands for an access to a single element."""
        self.spent += OPERATION
        self.in_numpy += PLAIN_OPERATION + passes
        self.operations += 1
        self.passes += passes
        if elements == 0:
            self.unrolled += ELEMENT_WEIGHT
        elif elements >= LARGE_ARRAY:
            self.unrolled += LARGE_WEIGHT
        else:
            self.unrolled += 1

    def saving(self, store_cost: int) -> int:
        """Return what kernels would save on the pending operations, given the cost of storing their results."""
        return max(self.passes - self.passes // KERNEL_SPEEDUP - store_cost, 0)

    def add_launch(self, store_cost: int) -> None:
        """Count a launch of kernels for all the pending operations."""
        self.spent += LAUNCH
        self.saved += self.saving(store_cost)
        self.planning += PLAN + PLANNED_OPERATION * self.operations
        self.launches += 1

    def add_serial_run(self, work: int) -> None:
        """Count a run of a serial kernel that has done this much work."""
        self.spent += LAUNCH
        self.saved += SERIAL_WORK * work
        self.in_numpy += SERIAL_WORK * work

    def is_too_long_to_record(self) -> bool:
        return self.unrolled > MAX_UNROLLED or self.iterations > MAX_ITERATIONS or self.launches > MAX_LAUNCHES

    def is_worth_replaying(self, replay_cost: int) -> bool:
        """Return whether a replay that spends this much on guards and stores is about as quick as plain, or quicker."""
        return replay_cost <= NEGLIGIBLE + self.in_numpy + PLAIN_ITERATION * self.iterations

    def is_losing(self) -> bool:
        """Return whether the rest of the call had better run plain, even if all the pending passes were saved."""
        return self.spent - self.saved - self.passes > MAX_LOSS or self.operations > MAX_UNROLLED


@dataclass
class TracingHistory:
    """A history says how tracing has gone for one function, on arguments of about one size."""

    recordings: int = 0  # this includes the calls that raised, since those were traced in vain too
    plain_calls_left: int = 0
    _next_pause: int = FIRST_PAUSE

    def loses(self, costs: Costs, is_recorded: bool) -> bool:
        """Return whether a call with this account would have been quicker plain."""
        if is_recorded:
            return self.recordings >= FREE_RECORDINGS and costs.spent + costs.planning > costs.saved
        return costs.spent > costs.saved

    def pause(self, costs: Costs) -> None:
        """Make the next calls plain.

        The function may behave otherwise later, so it is traced again, but too seldom for the cost of that to matter.
        """
        self.plain_calls_left = max(self._next_pause, costs.spent // ITERATION)
        self._next_pause = min(4 * self._next_pause, LONGEST_PAUSE)
