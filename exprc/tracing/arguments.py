"""Summarises a call's arguments, to pick the replays to try and to say whether the call may run plain.

The summary need not be complete for a replay to be right, because the replay's guards check all that it really uses.
It is made on every call that the latest replay does not take, so it must be quick.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.tensor_ref import TensorRef
from exprc.engines.engine import ComputeEngine
from exprc.engines.tensor import Tensor
from exprc.interop import foreign
from exprc.tracing.host_calls import libraries
from exprc.tracing.replay.guards import MAX_TEXT

# A budget limits how many items of containers are looked at. The quick one is spent before replays are tried, and the
# thorough one before a trace, which takes far longer anyway.
QUICK_BUDGET = 96
THOROUGH_BUDGET = 1 << 16
# A number costs one unit of the budget. A container and any other object take about this much longer to look at.
_CONTAINER_COST = 16
_OBJECT_COST = 4

_KEYED_BY_VALUE = (bool, int, str, type(None))
_SCALAR_TYPES = frozenset((*_KEYED_BY_VALUE, float, complex, np.float64, np.float32, np.int64))


class ArgumentSummary:
    """A summary says what kinds of array a call is given, directly or in tuples, lists and dicts.

    `key` selects the replays to try. It has the keywords, each array's shape and dtype, the values of booleans,
    integers and short strings, and the type of anything else. `family` is the same without lengths and integers,
    and selects the `SizeHistory`. `size_class` selects the `TracingHistory` of the call.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], budget: int) -> None:
        self.has_tensors = self.has_expressions = self.has_narrow_floats = False
        self.has_foreign = False  # an array of pandas, xarray, PyTorch or JAX is among them
        self._has_array_likes = False  # some other object converts to an array
        self.has_bare_buffers = False  # only the arguments themselves count here, not their items
        self.is_complete = True  # nothing was passed over for want of budget
        self.dask_ids: set[int] = set()  # the identities of the Dask arrays
        self.elements = 0
        self.engine: ComputeEngine | None = None  # the tensors' engine
        key: list[Any] = [*kwargs]
        family: list[Any] = [*kwargs]
        for value in (*args, *kwargs.values()):
            kind = type(value)
            if kind is np.ndarray or kind is Tensor:
                key.append((value.shape, value.dtype))
                family.append((value.ndim, value.dtype))
            else:
                is_by_value = kind in _KEYED_BY_VALUE and not (kind is str and len(value) > MAX_TEXT)
                key.append(value if is_by_value else id(kind))
                family.append(int if kind is int else key[-1])
        for value in self._leaves([*args, *kwargs.values()], budget):
            self._note(value)
        if self._has_array_likes:
            self.has_bare_buffers = any(map(is_bare_buffer, (*args, *kwargs.values())))
        self.key: Hashable = tuple(key)
        self.family: Hashable = tuple(family)
        self.size_class = self.elements.bit_length(), self.has_foreign

    def _leaves(self, values: list[Any], budget: int) -> Iterator[Any]:
        """Yield what may be an array among the values and, depth first, among as many items as the budget allows."""
        stack = [iter(values)]
        while stack:
            for value in stack[-1]:
                kind = type(value)
                if len(stack) > 1:  # the arguments themselves are always looked at
                    budget -= 1
                    if budget < 0:
                        self.is_complete = False
                        break
                if issubclass(kind, tuple | list | dict):
                    budget -= _CONTAINER_COST
                    stack.append(_items(value, max(budget, 0) + 1))
                    break
                if kind not in _SCALAR_TYPES:
                    budget -= _OBJECT_COST
                    yield value
            else:
                stack.pop()
            if not self.is_complete:
                del stack[1:]

    def _note(self, value: Any) -> None:
        kind = type(value)
        if kind is np.ndarray:
            self.elements += value.size
            self.has_narrow_floats |= value.itemsize < 4 and "float" in value.dtype.name
        elif kind is Tensor:
            self.has_tensors, self.engine = True, value.engine
        elif issubclass(kind, Expr):
            self.has_expressions |= not issubclass(kind, TensorRef)
        elif hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"):
            self._has_array_likes = True
            is_foreign = libraries.library_of(value) is not None
            if foreign.is_dask_array(value):
                self.dask_ids.add(id(value))
            self.has_foreign |= is_foreign
            if is_foreign or issubclass(kind, np.ndarray):
                self.elements += int(np.prod(value.shape))

    @property
    def needs_kernels(self) -> bool:
        """Whether an argument is one that NumPy cannot work on as exprc does, so that the call cannot run plain."""
        return self.has_tensors or bool(self.dask_ids) or self.has_narrow_floats


def is_bare_buffer(value: Any) -> bool:
    """Return whether the value exports its elements through DLPack, and has no operations of its own."""
    kind = type(value)
    return hasattr(kind, "__dlpack__") and not hasattr(kind, "__add__") and kind is not Tensor


def _items(container: Any, limit: int) -> Iterator[Any]:
    """Iterate over a container's items without running a subclass's code.

    A dict's values are copied, up to the limit, because another thread may change the dict.
    """
    if isinstance(container, dict):
        return iter([*itertools.islice(dict.values(container), limit)])
    return tuple.__iter__(container) if isinstance(container, tuple) else list.__iter__(container)
