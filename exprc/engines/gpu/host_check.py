"""This module tests a plan's bounds with NumPy, so that indices from the host need no answer from the device."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from exprc.ir.graph.interpreter import evaluate_all
from exprc.ir.graph.nodes import topological
from exprc.ir.program import Bound


class HostCheck:
    """A HostCheck can only clear a call. If it does not, the device checks the call and reports any fault."""

    def __init__(self, bounds: Sequence[Bound]) -> None:
        self._bounds = bounds
        self._roots = [bound.values for bound in bounds]
        self._leaves = [node for node in topological(self._roots) if node.value is not None]

    def passes(self, values: Sequence[Any]) -> bool:
        """Return whether every bound is known to hold.

        `values` are the plan's arguments and constants, with None for an array that only the device has.
        """
        given = {leaf: values[leaf.value] for leaf in self._leaves}
        if any(value is None for value in given.values()):
            return False
        try:
            found = dict(evaluate_all(self._roots, given))
        except (IndexError, ValueError, OverflowError):  # Some indices are made with others that are bad.
            return False
        return all(_is_within(found[node], length) for node, length in self._bounds)


def _is_within(values: NDArray[Any], length: int | None) -> bool:
    if not values.size:
        return True
    if length is None:  # These are exponents, and not indices.
        return int(values.min()) >= 0
    return -length <= int(values.min()) and int(values.max()) < length
