"""`cumsum` and the engine's state scans, written with the IR's `Scan`. `dsl/scans.py` gives the state scans' formulas.

A state scan keeps a running sum of outer products for each head, as linear attention does. Its operands are matrices
of shape (batch·heads·dk, steps). A *document* is a range of steps that starts from a state of zero.
"""

import functools
from typing import Any

from exprc.ir.builders import reductions
from exprc.ir.builders.arguments import at_least, axis_of
from exprc.ir.builders.complex_numbers import on_each_part
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.matrix_views import matrix, require
from exprc.ir.builders.views import broadcast_to, concat, expand_dims, pad, rearrange, reshape, slice_axis, swapaxes
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.inference import broadcasts_to
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.scan import MAX_STATE


def scan(
    terms: Node,
    start: Node | None = None,
    resets: Node | None = None,
    weights: Node | None = None,
    reverse: bool = False,
) -> Node:
    """Scan along the last axis. The operands broadcast to `terms`, and all but `resets` have its dtype."""
    start = promote_to(scalar(0), terms.dtype) if start is None else start
    given = {"terms": terms, "start": start, "resets": resets, "weights": weights}
    operands = {role: expand_dims(x, range(terms.ndim - x.ndim)) for role, x in given.items() if x is not None}
    operation = ir.Scan(reverse, tuple(operands))
    if weights is None:
        return make(operation, *operands.values())
    state_size = terms.shape[-2]
    if state_size == 0:
        return reductions.accumulate("add", terms, -2, keepdims=False)
    if state_size <= MAX_STATE:
        return make(operation, *operands.values())

    # The state is too large for one kernel, so each part of it gets a scan, and their results are added.
    parts = []
    for first in range(0, state_size, MAX_STATE):
        count = min(MAX_STATE, state_size - first)
        sliced = [x if x.shape[-2] == 1 else slice_axis(x, x.ndim - 2, first, count) for x in operands.values()]
        parts.append(make(operation, *sliced))
    return functools.reduce(functools.partial(apply, "add"), parts)


def cumsum(node: Node, axis: Any, dtype: DType | None, resets: Node | None = None) -> Node:
    """Return NumPy's running sums. A sum starts again at each element where `resets` is true."""
    node = resolve_grid(node)
    if resets is not None:
        resets = cast(resolve_grid(resets), BOOL)
        require(broadcasts_to(resets.shape, node.shape), "cumsum", "resets", resets, f"to broadcast to {node.shape}")
        resets = expand_dims(resets, range(node.ndim - resets.ndim))
    if axis is None or not node.ndim:
        if resets is not None:
            resets = reshape(broadcast_to(resets, node.shape), -1)
        node = reshape(node, -1)
        axis = 0 if axis is None else axis
    if dtype is BOOL:
        return cast(cumsum(cast(node, BOOL), axis, INT64, resets), BOOL)
    along = axis_of(axis, node.ndim)
    terms = promote_to(node, dtype or reductions.total_dtype(node.dtype))
    if terms.dtype.is_complex:
        return on_each_part(lambda part: cumsum(part, along, None, resets), terms)
    if resets is not None:
        resets = swapaxes(resets, along, -1)
    return swapaxes(scan(swapaxes(terms, along, -1), None, resets), along, -1)


def shifted_resets(resets: Node, reverse: bool) -> Node:
    """Return the resets for a scan in the other direction, which must stop between the same steps."""
    if resets.shape[-1] <= 1:  # They are the same at every step.
        return resets
    rest = slice_axis(resets, resets.ndim - 1, 0 if reverse else 1, resets.shape[-1] - 1)
    widths = [(0, 0)] * resets.ndim
    widths[-1] = (1, 0) if reverse else (0, 1)
    return pad(rest, widths, scalar(False))


class _Heads:
    """Checks a state scan's operands, and splits their rows into (batch, heads, dk).

    All are converted to one dtype, which the `vectors` and the `others` decide together.
    """

    def __init__(
        self, primitive: str, vectors: dict[str, Node], dk: Any, heads: Any, others: list[Node | None]
    ) -> None:
        self.primitive = primitive
        self.dk, self.heads = at_least(1, dk, "dk"), at_least(1, heads, "heads")
        (name, first), *_ = vectors.items()
        self.rows, self.steps = matrix(primitive, name, first).shape
        self.batch, rest = divmod(self.rows, self.dk * self.heads)
        require(not rest, primitive, name, first, f"a multiple of heads·dk = {self.dk * self.heads} rows")
        dtype = promote([x.type for x in (*vectors.values(), *others) if x is not None])
        self.dtype = reductions.total_dtype(dtype)
        shape = (self.rows, self.steps)
        self.vectors = [self.split(name, vector, shape, self.dk, self.steps) for name, vector in vectors.items()]

    def split(self, name: str, operand: Node, shape: Shape, *lengths: int) -> Node:
        """Check that the operand has `shape`, and return it as (batch, heads, *lengths)."""
        operand = resolve_grid(operand)
        require(operand.shape == shape, self.primitive, name, operand, str(shape))
        return promote_to(reshape(operand, (self.batch, self.heads, *lengths)), self.dtype)

    def initial_state(self, name: str, operand: Node | None) -> Node:
        """Return a state as (batch, heads, dk, dk). The samples may share one, and it is zero if there is none."""
        if operand is None:
            return rearrange(promote_to(scalar(0), self.dtype), [None] * 4)
        own, shared = (self.rows, self.dk), (self.heads * self.dk, self.dk)
        operand = resolve_grid(operand)
        require(operand.shape in (own, shared), self.primitive, name, operand, f"{own}, or {shared} to share it")
        batch = self.batch if operand.shape == own else 1
        return promote_to(reshape(operand, (batch, self.heads, self.dk, self.dk)), self.dtype)

    def document_starts(self, boundary: Node | None) -> Node | None:
        """Return bools of shape (batch, 1, 1, steps) that are true at the first step of a document."""
        if boundary is None:
            return None
        boundary, shape = resolve_grid(boundary), (1, self.batch * self.steps)
        require(boundary.shape == shape, self.primitive, "boundary", boundary, f"(1, B·seq) = {shape}")
        return expand_dims(cast(reshape(boundary, (self.batch, self.steps)), BOOL), (1, 2))

    def stacked(self, blocks: list[Node]) -> Node:
        """Join blocks that broadcast to (batch, heads, dk, steps) into one matrix, each below the last."""
        whole = (self.batch, self.heads, self.dk, self.steps)
        pieces = [expand_dims(x if x.shape == whole else broadcast_to(x, whole), 0) for x in blocks]
        return reshape(concat(pieces), (len(blocks) * self.rows, self.steps))


def _dot(a: Node, b: Node, keepdims: bool = True) -> Node:
    return reductions.accumulate("add", apply("multiply", a, b), -2, keepdims)


def scan_prefix_outer(
    vectors: list[Node], dk: Any, heads: Any, causal: bool, a0: Node | None, b0: Node | None, boundary: Node | None
) -> list[Node]:
    """Return the five products, stacked, and then the final states A and B. The `vectors` are k, v, p and r.

    A is `a0` plus the running sum of k kᵀ, and B is `b0` plus that of v kᵀ. Unless the scan is `causal`, every step
    sees the final states, and the boundary is ignored.
    """
    layout = _Heads("scan_prefix_outer", dict(zip("kvpr", vectors, strict=True)), dk, heads, [a0, b0])
    k, v, p, r = layout.vectors
    starts = layout.document_starts(boundary)
    first_a, first_b = layout.initial_state("a0", a0), layout.initial_state("b0", b0)
    if not causal:
        starts = None

    last_a, last_b = _final_state(first_a, k, k, starts), _final_state(first_b, v, k, starts)
    if causal:
        b_p = _running_state_times(p, first_b, v, k, starts)
        a_p = _running_state_times(p, first_a, k, k, starts)
        bt_r = _running_state_times(r, swapaxes(first_b, -1, -2), k, v, starts)
    else:
        b_p = reductions.matmul(last_b, p)
        a_p = reductions.matmul(last_a, p)
        bt_r = reductions.matmul(swapaxes(last_b, -1, -2), r)
    states = [reshape(state, (layout.rows, layout.dk)) for state in (last_a, last_b)]
    return [layout.stacked([b_p, a_p, bt_r, _dot(p, a_p), _dot(r, b_p)]), *states]


def _final_state(initial: Node, left: Node, right: Node, starts: Node | None) -> Node:
    """Return the initial state plus the sum of `left rightᵀ` over the steps. Only the last document counts."""
    steps = left.shape[-1]
    if starts is not None and steps:
        step = indices(steps)
        last_start = reductions.extreme("maximum", apply("where", starts, step, -1), -1, keepdims=True)
        left = apply("where", apply("less", step, last_start), False, left)
        right = apply("where", apply("less", step, last_start), False, right)
        initial = apply("where", apply("less", last_start, 0), initial, False)
    return apply("add", initial, reductions.matmul(left, swapaxes(right, -1, -2)))


def _running_state_times(vector: Node, initial: Node, left: Node, right: Node, starts: Node | None) -> Node:
    """Return, for each step, the running sum of `left rightᵀ` times that step's vector."""
    outer_products = apply("multiply", expand_dims(left, 3), expand_dims(right, 2))
    resets = None if starts is None else expand_dims(starts, 3)
    return scan(outer_products, expand_dims(initial, 4), resets, expand_dims(vector, 2))


def scan_suffix_outer(d: Node, x: Node, y: Node, dk: Any, heads: Any, causal: bool, boundary: Node | None) -> Node:
    """Return S x, S y and Sᵀ y, stacked.

    S sums the matrices in `d` from each step to its document's end. Unless the scan is `causal`, S is the step's own.
    """
    layout = _Heads("scan_suffix_outer", {"x": x, "y": y}, dk, heads, [d])
    x, y = layout.vectors
    starts = layout.document_starts(boundary)
    d = layout.split("d", d, (layout.rows * layout.dk, layout.steps), layout.dk, layout.dk, layout.steps)
    ends = None if starts is None else expand_dims(shifted_resets(starts, reverse=False), 3)

    def sums_times(matrices: Node, vector: Node) -> Node:
        weights = expand_dims(vector, 2)
        return scan(matrices, None, ends, weights, reverse=True) if causal else _dot(matrices, weights, keepdims=False)

    return layout.stacked([sums_times(d, x), sums_times(d, y), sums_times(swapaxes(d, 2, 3), y)])
