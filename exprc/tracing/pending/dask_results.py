"""Turns the formulas that depend on Dask arrays into Dask arrays, whose kernels run on each chunk when Dask asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from exprc.engines.engine import recipe_of
from exprc.errors import ArgumentError
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node, signature
from exprc.tracing.pending.inputs import InputArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def depends_on_dask(node: Node) -> bool:
    _, leaves = signature([node])
    return any(foreign.is_dask_array(leaf.value) for leaf in leaves)


def as_dask_arrays(tracer: Tracer, roots: Sequence[Node], written: Sequence[InputArray]) -> list[Any]:
    """Return a Dask array for each root, or raise if a pending write depends on one."""
    from exprc.interop.dask.arrays import chunked_results  # This is late, because it imports Dask.

    if any(depends_on_dask(target.expr._node) for target in written):
        raise ArgumentError(
            "read-only-output", "on Dask arrays a function cannot write to an argument. Write `x = x + y`."
        )
    if not roots:
        return []
    engine = tracer.options.engine
    return chunked_results(roots, None if engine is None else recipe_of(engine))
