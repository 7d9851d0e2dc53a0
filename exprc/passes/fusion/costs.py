"""Estimates what it takes to compute each node again from arrays in memory, which the partitioner weighs storing it by.

Costs are counted in additions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.graph import operations as ir
from exprc.ir.graph.elementwise.complex_table import COMPLEX_RULES
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names, named_rank

# Up to this cost, computing a value again beats a trip through memory.
RECOMPUTE_COST = 2 * COSTLY
# This is the same limit for a value that reads no array. It covers the random number generators.
RECOMPUTE_COST_WITHOUT_READS = 1000
READ_COST = 3

# These can give a result more axes than its operands have, without bringing in any more data.
_EXPANDING = (ir.Elementwise, ir.Cast, ir.Rearrange, ir.Broadcast)


class Estimate(NamedTuple):
    """A summary of a node's expression, which goes back as far as the nearest stored arrays and accumulations."""

    cost: int  # of one element, without the accumulations
    reads_arrays: bool
    source_rank: int  # the most named axes of any array that the node is an elementwise function of
    has_product: bool = False  # whether the expression reads a matrix product, an attention or a scan
    kept_names: frozenset[int] | None = None  # the names of the axes that its first reduction keeps, if it reads one
    row_scores: Node | None = None  # the scores of an attention whose peak or mass it reads

    @property
    def accumulates(self) -> bool:
        """Tell whether the expression reads a reduction, a matrix product, an attention or a scan."""
        return self.has_product or self.kept_names is not None

    @property
    def is_cheap(self) -> bool:
        """Tell whether every reader should compute the node for itself, however many there are."""
        limit = RECOMPUTE_COST if self.reads_arrays else RECOMPUTE_COST_WITHOUT_READS
        return self.cost <= limit and not self.accumulates


def estimate_costs(order: Sequence[Node], names: dict[Node, Names]) -> dict[Node, Estimate]:
    """Return the estimate for every node. The nodes must be in topological order."""
    estimates: dict[Node, Estimate] = {}
    for node in order:
        estimates[node] = _estimate(node, names[node], estimates)
    return estimates


def name_set(names: Names) -> frozenset[int]:
    """Return the names in the form that `Estimate.kept_names` has."""
    return frozenset([name for name in names if name is not None])


def is_reshaped_transpose(node: Node) -> bool:
    """Tell whether the node reshapes a transpose. That is costly to read through, so fusion tends to store it."""
    return isinstance(node.operation, ir.Reshape) and isinstance(node.operands[0].operation, ir.Rearrange)


def own_cost(node: Node) -> int:
    """Return the cost of one element of a node that accumulates nothing, given the values of its operands."""
    if not isinstance(node.operation, ir.Elementwise):
        return 1
    op = node.operation.op
    return COMPLEX_RULES[op.name].cost if node.typed.operand_dtypes[-1].is_complex else op.cost


def _estimate(node: Node, names: Names, estimates: dict[Node, Estimate]) -> Estimate:
    operation = node.operation
    match operation:
        case ir.Input() | ir.Scatter() | ir.Copy() | ir.Mark() | ir.Recurrence() | ir.RecurrenceOutput():
            return Estimate(READ_COST, True, named_rank(names))
        case ir.Window() if estimates[node.operands[0]].accumulates:  # The partitioner stores what it has windows of.
            return Estimate(READ_COST, True, named_rank(names))
        case ir.Scalar():
            return Estimate(0, False, 0)
        case ir.Attention() if operation.is_per_row:
            return Estimate(0, True, named_rank(names), has_product=True, row_scores=node.operands[0])
        case ir.Matmul() | ir.Attention() | ir.Scan():
            return Estimate(0, True, named_rank(names), has_product=True)
        case ir.Reduce():
            return Estimate(0, True, named_rank(names), kept_names=name_set(names))
    cost = own_cost(node)
    reads_arrays, source_rank, has_product, kept_names, row_scores = False, 0, False, None, None
    for operand in node.operands:
        estimate = estimates[operand]
        cost += estimate.cost
        reads_arrays = reads_arrays or estimate.reads_arrays
        source_rank = max(source_rank, estimate.source_rank)
        has_product = has_product or estimate.has_product
        kept_names = estimate.kept_names if kept_names is None else kept_names
        row_scores = row_scores or estimate.row_scores
    if not isinstance(operation, _EXPANDING):
        source_rank = named_rank(names)
    # A shared operand counts once for each path to it, so without a cap the sum could grow exponentially.
    cost = min(cost, RECOMPUTE_COST_WITHOUT_READS + 1)
    return Estimate(cost, reads_arrays, source_rank, has_product, kept_names, row_scores)
