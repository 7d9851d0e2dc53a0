"""`cumsum`, and the engine's state scans, over the IR's `Scan`."""

import functools
from typing import Any

from exprc.ir.builders import reductions
from exprc.ir.builders.arguments import at_least, axis_of
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.matrix_views import matrix, require
from exprc.ir.builders.views import broadcast_to, concat, expand_dims, pad, rearrange, reshape, swapaxes, take_run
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
    """As `ir.Scan`. The operands broadcast to `terms`, and but for `resets` have its dtype."""
    start = promote_to(scalar(0), terms.dtype) if start is None else start
    given = {"terms": terms, "start": start, "resets": resets, "weights": weights}
    operands = {role: expand_dims(x, range(terms.ndim - x.ndim)) for role, x in given.items() if x is not None}
    operation = ir.Scan(reverse, tuple(operands))
    if weights is None or 0 < (size := terms.shape[-2]) <= MAX_STATE:
        return make(operation, *operands.values())
    if not size:
        return reductions.accumulate("add", terms, -2, False)

    def part(x: Node, first: int) -> Node:
        return x if x.shape[-2] == 1 else take_run(x, x.ndim - 2, first, min(MAX_STATE, size - first))

    parts = [make(operation, *(part(x, first) for x in operands.values())) for first in range(0, size, MAX_STATE)]
    return functools.reduce(functools.partial(apply, "add"), parts)


def cumsum(node: Node, axis: Any, dtype: DType | None, resets: Node | None = None) -> Node:
    node, resets = resolve_grid(node), resets and cast(resolve_grid(resets), BOOL)
    if resets:
        require(broadcasts_to(resets.shape, node.shape), "cumsum", "resets", resets, f"to broadcast to {node.shape}")
        resets = expand_dims(resets, range(node.ndim - resets.ndim))
    if axis is None or not node.ndim:
        resets = resets and reshape(broadcast_to(resets, node.shape), -1)
        node, axis = reshape(node, -1), 0 if axis is None else axis
    if dtype is BOOL:
        return cast(cumsum(cast(node, BOOL), axis, INT64, resets), BOOL)
    along = axis_of(axis, node.ndim)
    terms = promote_to(node, dtype or reductions.total_dtype(node.dtype))
    return swapaxes(scan(swapaxes(terms, along, -1), None, resets and swapaxes(resets, along, -1)), along, -1)


def shifted_resets(resets: Node, reverse: bool) -> Node:
    """Those of a scan in the other direction, which must stop at the same places."""
    if resets.shape[-1] <= 1:  # the same at every step
        return resets
    rest = take_run(resets, resets.ndim - 1, int(not reverse), resets.shape[-1] - 1)
    return pad(rest, [*[(0, 0)] * (resets.ndim - 1), (1, 0) if reverse else (0, 1)], scalar(False))


class _Heads:
    """Checks a primitive's operands, and splits their rows into (batch, heads, dk)."""

    def __init__(
        self, primitive: str, vectors: dict[str, Node], dk: Any, heads: Any, others: list[Node | None]
    ) -> None:
        self.primitive, self.dk, self.heads = primitive, at_least(1, dk, "dk"), at_least(1, heads, "heads")
        (name, first), *_ = vectors.items()
        self.rows, self.steps = matrix(primitive, name, first).shape
        self.batch, rest = divmod(self.rows, self.dk * self.heads)
        require(not rest, primitive, name, first, f"a multiple of heads·dk = {self.dk * self.heads} rows")
        dtype = promote([x.type for x in (*vectors.values(), *others) if x is not None])
        self.dtype = reductions.total_dtype(dtype)
        self.vectors = [self.split(x, y, (self.rows, self.steps), self.dk, self.steps) for x, y in vectors.items()]

    def split(self, name: str, operand: Node, shape: Shape, *lengths: int) -> Node:
        operand = resolve_grid(operand)
        require(operand.shape == shape, self.primitive, name, operand, str(shape))
        return promote_to(reshape(operand, (self.batch, self.heads, *lengths)), self.dtype)

    def state(self, name: str, operand: Node | None) -> Node:
        dk, own, shared = self.dk, (self.rows, self.dk), (self.heads * self.dk, self.dk)
        if operand is None:
            return rearrange(promote_to(scalar(0), self.dtype), [None] * 4)
        operand = resolve_grid(operand)
        require(operand.shape in (own, shared), self.primitive, name, operand, f"{own}, or {shared} to share it")
        return promote_to(reshape(operand, (self.batch if operand.shape == own else 1, self.heads, dk, dk)), self.dtype)

    def starts(self, boundary: Node | None) -> Node | None:
        """Where a document does, as (batch, 1, 1, steps)."""
        if boundary is None:
            return None
        boundary, shape = resolve_grid(boundary), (1, self.batch * self.steps)
        require(boundary.shape == shape, self.primitive, "boundary", boundary, f"(1, B·seq) = {shape}")
        return expand_dims(cast(reshape(boundary, (self.batch, self.steps)), BOOL), (1, 2))

    def stacked(self, blocks: list[Node]) -> Node:
        whole = (self.batch, self.heads, self.dk, self.steps)
        pieces = [expand_dims(x if x.shape == whole else broadcast_to(x, whole), 0) for x in blocks]
        return reshape(concat(pieces), (len(blocks) * self.rows, self.steps))


def _dot(a: Node, b: Node, keepdims: bool = True) -> Node:
    return reductions.accumulate("add", apply("multiply", a, b), -2, keepdims)


def scan_prefix_outer(
    vectors: list[Node], dk: Any, heads: Any, causal: bool, a0: Node | None, b0: Node | None, boundary: Node | None
) -> list[Node]:
    """`vectors` are k, v, p and r. Gives the five blocks, and the final A and B."""
    layout = _Heads("scan_prefix_outer", dict(zip("kvpr", vectors, strict=True)), dk, heads, [a0, b0])
    (k, v, p, r), starts = layout.vectors, layout.starts(boundary)
    a, b, starts = layout.state("a0", a0), layout.state("b0", b0), starts if causal else None

    def final(start: Node, left: Node) -> Node:
        right = k
        if starts is not None and layout.steps:
            places = indices(layout.steps)
            last = reductions.extreme("maximum", apply("where", starts, places, -1), -1, True)
            left, right = (apply("where", apply("less", places, last), False, x) for x in (left, right))
            start = apply("where", apply("less", last, 0), start, False)
        return apply("add", start, reductions.matmul(left, swapaxes(right, -1, -2)))

    def running(start: Node, left: Node, right: Node, weights: Node) -> Node:
        terms = apply("multiply", expand_dims(left, 3), expand_dims(right, 2))
        return scan(terms, expand_dims(start, 4), starts and expand_dims(starts, 3), expand_dims(weights, 2))

    last_a, last_b = final(a, k), final(b, v)
    if causal:
        blocks = [running(b, v, k, p), running(a, k, k, p), running(swapaxes(b, -1, -2), k, v, r)]
    else:
        blocks = [reductions.matmul(*pair) for pair in ((last_b, p), (last_a, p), (swapaxes(last_b, -1, -2), r))]
    states = [reshape(state, (layout.rows, layout.dk)) for state in (last_a, last_b)]
    return [layout.stacked([*blocks, _dot(p, blocks[1]), _dot(r, blocks[0])]), *states]


def scan_suffix_outer(d: Node, x: Node, y: Node, dk: Any, heads: Any, causal: bool, boundary: Node | None) -> Node:
    layout = _Heads("scan_suffix_outer", {"x": x, "y": y}, dk, heads, [d])
    (x, y), starts, dk = layout.vectors, layout.starts(boundary), layout.dk
    d = layout.split("d", d, (layout.rows * dk, layout.steps), dk, dk, layout.steps)
    ends = starts and expand_dims(shifted_resets(starts, reverse=False), 3)

    def times(terms: Node, vector: Node) -> Node:
        weights = expand_dims(vector, 2)
        return scan(terms, None, ends, weights, reverse=True) if causal else _dot(terms, weights, keepdims=False)

    return layout.stacked([times(d, x), times(d, y), times(swapaxes(d, 2, 3), y)])
