"""Has a CPU copy a trip's row of a large array into the cache, before the trip's other kernels read it.

A long formula has few loads under way at a time, so it waits for each line from memory. A plain copy has many.
That takes a tenth off an LSTM's training step on Zen 5.
"""

from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, substituted
from exprc.ir.graph.nodes import Node, make
from exprc.passes.loops.counted import size
from exprc.passes.rewrites.rules import apply_rule

SMALLEST_ARRAY = 1 << 18  # An array of fewer elements may still be in the second-level cache.
SHORTEST, LONGEST = 256, 1 << 14  # A shorter row is not worth a launch. The hardware fetches a longer one ahead.


def fetch_rows(roots: Sequence[Node]) -> list[Node]:
    """Mark those rows in each loop that has a product, whose trips are long enough to hide the copies' own cost."""
    return apply_rule(roots, _with_fetches)


def _with_fetches(node: Node) -> Node | None:
    loop = node.operation
    if not (isinstance(loop, ir.Loop) and any(isinstance(each.operation, ir.Matmul) for each in loop.body.nodes)):
        return None
    rows = loop.body.parameters[1 + loop.carried :][: loop.sliced]
    far = [row for row in rows if SHORTEST <= size(row) <= LONGEST and size(row) * (loop.length or 0) >= SMALLEST_ARRAY]
    if not far:
        return None
    results = substituted(loop.body.results, {row: make(ir.Mark("fetched"), row) for row in far})
    return make(loop.with_fields(body=Body(loop.body.parameters, results)), *node.operands)
