"""`x[mask]` under `jit`. Its length depends on the data, so it stays the whole of `x` with the mask beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from exprc.array import constants
from exprc.array import functions as f
from exprc.array.expr import Expr, Partial, node_of
from exprc.array.numpy_api import statistics
from exprc.array.numpy_api.shapes import moveaxis
from exprc.array.numpy_api.table import shape_depends_on_data
from exprc.errors import BoundsError
from exprc.ir.builders import indexing
from exprc.ir.builders.arguments import axes_of
from exprc.ir.builders.elementwise import check_same_kind
from exprc.ir.graph.nodes import Node, leaf_identity, signature

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "any", "all", "max", "min")
_ALIASES = {"amax": "max", "amin": "min"}
_ELEMENTWISE = (np.where, np.clip, np.round, np.nan_to_num, np.copy)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(self: Selection, axis: Any = None, **options: Any) -> Any:
        values, at, rank = self._values, self._at, self._mask.ndim
        axes = range(self.ndim) if axis is None else axes_of(axis, self.ndim)
        own = tuple([k if k < at else k + rank - 1 for k in axes if k != at])
        if at not in axes:
            lost = 0 if options.get("keepdims") else sum(k < at for k in axes)
            return Selection(getattr(np, name)(values, own, **options), self._mask, at - lost)
        if options.get("keepdims") and rank > 1:
            self._refuse()
        needs_one = name in ("max", "min") and "initial" not in options
        options |= {"initial": statistics.worst(values, f"{name}imum")} if needs_one else {}
        result = getattr(np, name)(values, (*own, *range(at, at + rank)), where=self._spread_mask(), **options)
        return statistics.only_if(self._mask.any(), result) if needs_one else result

    return reduce


class Selection(NDArrayOperatorsMixin, Partial):
    """Works in elementwise formulas, in reductions, and as what is assigned under the same mask."""

    def __init__(self, values: Expr, mask: Expr, at: int) -> None:
        self._values = values
        self._mask = mask
        self._at = at  # the mask's axes lie in those of `values` from here on, and stand for one
        self._is_shared = False  # in NumPy it would be a view, or have one

    @property
    def ndim(self) -> int:
        return self._values.ndim - self._mask.ndim + 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise shape_depends_on_data("x[mask]")

    __array__ = __len__ = __iter__ = __bool__ = __setitem__ = reshape = ravel = argmax = argmin = cumsum = _refuse
    shape = size = property(_refuse)
    sum, prod, mean, var, std, any, all, max, min = map(_reduction, _REDUCTIONS)

    def clip(self, *bounds: Any, **named: Any) -> Selection:
        return self._map(np.clip, (self, *bounds), named)

    def copy(self) -> Selection:
        return self.astype(self.dtype)

    def astype(self, dtype: Any) -> Selection:
        return Selection(self._values.astype(dtype), self._mask, self._at)

    def __getitem__(self, key: Any) -> Selection:
        first, *rest = key if isinstance(key, tuple) else (key,)
        is_plain = all(x is None or type(x) in (int, slice) for x in rest)
        if self._at or not (is_plain and isinstance(first, slice) and first == slice(None)):
            self._refuse()
        view = Selection(self._values[(*[first] * self._mask.ndim, *rest)], self._mask, 0)
        self._is_shared = view._is_shared = True
        return view

    def _spread_mask(self) -> Expr:
        return self._mask[(..., *[None] * (self.ndim - 1 - self._at))]

    def _whole(self, operand: Any) -> Any:
        """An operand as it meets `values`."""
        after = self.ndim - 1 - self._at
        if isinstance(operand, Selection):
            if operand.ndim - 1 - operand._at != after or not _same_formula(operand._mask._node, self._mask._node):
                self._refuse()
            return operand._values
        shape = node_of(operand).shape if isinstance(operand, Expr | np.ndarray | list | tuple) else ()
        if (extra := len(shape) - after) <= 0:
            return operand
        if len(shape) > self.ndim or set(shape[:extra]) != {1}:
            self._refuse()
        return f.expr_of(operand).reshape(shape[extra:])

    def _map(self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Selection:
        values = function(*map(self._whole, args), **{name: self._whole(x) for name, x in options.items()})
        if not isinstance(values, Expr):
            self._refuse()
        return Selection(values, self._mask, self._at + values.ndim - self._values.ndim)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out, *_) = options.pop("out", (None,))
        is_in_place = out is self and not self._is_shared
        if method != "__call__" or ufunc.signature or not (out is None or is_in_place) or "where" in options:
            self._refuse()
        result = self._map(ufunc, inputs, options)
        if out is not None:
            check_same_kind(result._values._node, self._values._node.dtype)
            self._values = result._values.broadcast_to(self._values.shape).astype(self.dtype)
        return result if out is None else self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = _ALIASES.get(function.__name__, function.__name__)
        if name in (*_REDUCTIONS, "nansum", "nanprod", "nanmean") and len(args) <= 2 and args[0] is self:
            return _reduction(name)(*args, **kwargs)
        if function is np.count_nonzero:
            return (self != 0).sum(*args[1:], **kwargs)
        if function is np.linalg.norm and len(args) == 1 and "ord" not in kwargs:
            return statistics.root(np.square(self * 1.0).sum(**kwargs))
        if function not in _ELEMENTWISE or "out" in kwargs:
            self._refuse()
        return self._map(function, args, kwargs)


def _same_formula(first: Node, second: Node) -> bool:
    def described(root: Node) -> tuple[list[Any], list[Any]]:
        steps, leaves = signature([root])
        return steps, [repr(x.value) if type(x.value) in (int, float) else leaf_identity(x) for x in leaves]

    return first is second or described(first) == described(second)


def _masked(x: Expr, items: list[Any]) -> Selection:
    """Its values are a view of `x`."""
    places = [k for k, item in enumerate(items) if isinstance(item, Node)]
    if len(places) > 1:
        raise shape_depends_on_data("a mask beside another array of indices")
    before, mask, after = items[: places[0]], Expr(items[places[0]]), items[places[0] + 1 :]
    if not any(item is Ellipsis for item in items):
        after.append(Ellipsis)
    view = x[(*before, *[slice(None)] * mask.ndim, *after)]
    at = sum(item is None or isinstance(item, slice) for item in before)
    if any(item is Ellipsis for item in before):
        at = view.ndim - mask.ndim - sum(item is None or isinstance(item, slice) for item in after)
    if view.shape[at : at + mask.ndim] != mask.shape:
        raise BoundsError("bad-index", f"a mask of shape {mask.shape} does not fit an array of shape {x.shape}.")
    if indexing.is_separated(items):
        view, at = moveaxis(view, range(at, at + mask.ndim), range(mask.ndim)), 0
    return Selection(view, mask, at)


def _as_indices(items: list[Any]) -> tuple[Any, ...] | None:
    """The subscript with the places where its mask holds, if that is one of the trace's constants."""
    number, mask = next((k, x) for k, x in enumerate(items) if isinstance(x, Node))
    if not (mask.ndim and math.prod(mask.shape) <= constants.MAX_TABLE and constants.is_constant(mask)):
        return None
    return (*items[:number], *constants.value_of(mask).nonzero(), *items[number + 1 :])


def select(x: Expr, items: list[Any]) -> Selection | Expr:
    found, key = _masked(x, items), _as_indices(items)
    if key is not None:
        return x[key]
    return Selection(found._values.copy(), found._mask, found._at)


def assign(x: Expr, items: list[Any], value: Any) -> None:
    target, key = _masked(x, items), _as_indices(items)
    view = target._values
    if key is not None and (isinstance(value, Selection) or node_of(value).ndim):
        x[key] = value
    else:
        view[...] = f.select(target._spread_mask(), f.full(view.shape, target._whole(value), view.dtype), view)
