"""A quick look at a call's arguments, which picks the replays to try and says whether the call may be plain."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.live import Live
from exprc.engines import foreign
from exprc.engines.engine import ComputeEngine
from exprc.engines.tensor import Tensor
from exprc.tracing.pending import libraries

MAX_LOOKED_AT = 4096  # items of containers. Guards check all that the function really uses
_BY_VALUE = (bool, int, str, type(None))
_UNREMARKABLE = frozenset((*_BY_VALUE, float, complex, np.float64, np.float32, np.int64))


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_tensors = self.has_expressions = self.has_narrow_floats = self.is_chunked = self.has_foreign = False
        self._has_others = False
        self.has_bare_buffers = (
            False  # among the arguments themselves. They speak DLPack, and have no operations of their own
        )
        self.elements = 0
        self.engine: ComputeEngine | None = None  # of the tensors
        described: list[Any] = [*kwargs]
        for value in (*args, *kwargs.values()):
            kind = type(value)
            described.append(
                value
                if kind in _BY_VALUE
                else (value.shape, value.dtype)
                if kind is np.ndarray or kind is Tensor
                else id(kind)
            )
        for value in _leaves([*args, *kwargs.values()]):
            self._note(value)
        if self._has_others:
            self.has_bare_buffers = any(map(is_bare_buffer, (*args, *kwargs.values())))
        self.key: Hashable = tuple(described)
        self.size_class = self.elements.bit_length(), self.has_foreign

    def _note(self, value: Any) -> None:
        kind = type(value)
        if kind is np.ndarray:
            self.elements += value.size
            self.has_narrow_floats |= value.itemsize < 4 and "float" in value.dtype.name
        elif kind is Tensor:
            self.has_tensors, self.engine = True, value.engine
        elif issubclass(kind, Expr):
            self.has_expressions |= not issubclass(kind, Live)
        elif hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"):
            self._has_others = True
            is_foreign = libraries.library_of(value) is not None
            self.is_chunked |= foreign.is_chunked(value)
            self.has_foreign |= is_foreign
            self.elements += int(np.prod(value.shape)) if is_foreign or issubclass(kind, np.ndarray) else 0

    @property
    def need_kernels(self) -> bool:
        return self.has_tensors or self.is_chunked or self.has_narrow_floats


def is_bare_buffer(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__dlpack__") and not hasattr(kind, "__add__") and kind is not Tensor


def _leaves(pending: list[Any]) -> Iterator[Any]:
    budget = MAX_LOOKED_AT
    while pending:
        kind = type(value := pending.pop())
        if kind in _UNREMARKABLE:
            continue
        if not issubclass(kind, tuple | list | dict):
            yield value
        elif (budget := budget - len(value)) >= 0:
            items = list(
                dict.values(value) if issubclass(kind, dict) else value if kind in (tuple, list) else _items(value)
            )
            pending += items if not _UNREMARKABLE.issuperset(map(type, items)) else ()


def _items(sequence: Any) -> Any:
    return (tuple if isinstance(sequence, tuple) else list).__iter__(sequence)
