"""This module has the engine's state scans, as expressions.

Their operands have shape (B·H·dk, seq), where column t of a head's `dk` rows is its vector at step t.
"""

from typing import Any

from numpy.typing import DTypeLike

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.dsl.matrix_views import stored
from exprc.ir.builders import scans


def scan_prefix_outer(
    k: Any,
    v: Any,
    p: Any,
    r: Any,
    dk: int,
    heads: int,
    causal: bool = True,
    a0: Any = None,
    b0: Any = None,
    boundary: Any = None,
    return_state: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """Return B p, A p, Bᵀ r, pᵀ A p and rᵀ B p, stacked, where A is the running sum of k kᵀ and B that of v kᵀ.

    With `return_state`, return a tuple of that and the final A and B.
    """
    optional = (None if x is None else node_of(x) for x in (a0, b0, boundary))
    nodes = scans.scan_prefix_outer([node_of(x) for x in (k, v, p, r)], dk, heads, causal, *optional)
    results = [stored(node, dtype) for node in nodes]
    return tuple(results) if return_state else results[0]


def scan_suffix_outer(
    d: Any,
    x: Any,
    y: Any,
    dk: int,
    heads: int,
    causal: bool = True,
    boundary: Any = None,
    *,
    dtype: DTypeLike | None = None,
) -> Expr:
    """Return S x, S y and Sᵀ y, stacked, where S sums the matrices in `d` from each step to its document's end."""
    starts = None if boundary is None else node_of(boundary)
    return stored(scans.scan_suffix_outer(node_of(d), node_of(x), node_of(y), dk, heads, causal, starts), dtype)
