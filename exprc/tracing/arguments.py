"""A quick look at a call's arguments, which picks the replays to try and says whether the call may be plain."""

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

# How many items of containers are looked at: before any call, and before a trace. Guards check all that is really used.
GLANCE, THOROUGH = 96, 1 << 16
_CONTAINER, _OBJECT = 16, 4  # how many numbers take as long to look at as one of these
_BY_VALUE = (bool, int, str, type(None))
_UNREMARKABLE = frozenset((*_BY_VALUE, float, complex, np.float64, np.float32, np.int64))


class ArgumentSummary:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], budget: int) -> None:
        self.has_tensors = self.has_expressions = self.has_narrow_floats = self.has_foreign = False
        self._has_others = False
        self.has_bare_buffers = False  # among the arguments themselves
        self.is_complete = True  # nothing was passed over for want of budget
        self.chunked: set[int] = set()  # the identities of the Dask arrays
        self.elements = 0
        self.engine: ComputeEngine | None = None  # of the tensors
        described: list[Any] = [*kwargs]
        for value in (*args, *kwargs.values()):
            kind = type(value)
            if kind is np.ndarray or kind is Tensor:
                described.append((value.shape, value.dtype))
            else:
                is_by_value = kind in _BY_VALUE and not (kind is str and len(value) > MAX_TEXT)
                described.append(value if is_by_value else id(kind))
        for value in self._leaves([*args, *kwargs.values()], budget):
            self._note(value)
        if self._has_others:
            self.has_bare_buffers = any(map(is_bare_buffer, (*args, *kwargs.values())))
        self.key: Hashable = tuple(described)
        self.size_class = self.elements.bit_length(), self.has_foreign

    def _leaves(self, values: list[Any], budget: int) -> Iterator[Any]:
        """The arguments themselves, and then, depth first, as many of their items as the budget allows."""
        pending = [iter(values)]
        while pending:
            for value in pending[-1]:
                kind = type(value)
                if len(pending) > 1 and (budget := budget - 1) < 0:
                    self.is_complete = False
                    break
                if issubclass(kind, tuple | list | dict):
                    budget -= _CONTAINER
                    pending.append(_items(value, max(budget, 0) + 1))
                    break
                if kind not in _UNREMARKABLE:
                    budget -= _OBJECT
                    yield value
            else:
                pending.pop()
            if not self.is_complete:
                del pending[1:]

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
            self._has_others = True
            is_foreign = libraries.library_of(value) is not None
            if foreign.is_chunked(value):
                self.chunked.add(id(value))
            self.has_foreign |= is_foreign
            self.elements += int(np.prod(value.shape)) if is_foreign or issubclass(kind, np.ndarray) else 0

    @property
    def need_kernels(self) -> bool:
        return self.has_tensors or bool(self.chunked) or self.has_narrow_floats


def is_bare_buffer(value: Any) -> bool:
    """Whether it speaks DLPack, and has no operations of its own."""
    kind = type(value)
    return hasattr(kind, "__dlpack__") and not hasattr(kind, "__add__") and kind is not Tensor


def _items(container: Any, most: int) -> Iterator[Any]:
    """Without running a subclass's code. A dict is copied, because another thread may change it."""
    if isinstance(container, dict):
        return iter([*itertools.islice(dict.values(container), most)])
    return (tuple if isinstance(container, tuple) else list).__iter__(container)
