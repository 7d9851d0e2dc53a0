"""Makes `x[mask]` work under `jit`, though its length depends on the data.

The result is a `Selection`, which keeps the whole of `x` with the mask beside it. Elementwise work runs on all the
elements, and a reduction or an assignment applies the mask. Whatever needs the real length is refused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from exprc.array import constants
from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api import reductions
from exprc.array.numpy_api.refusals import shape_depends_on_data
from exprc.array.numpy_api.shapes import moveaxis
from exprc.array.operands import ExprBase, SelectionBase, is_expr, node_of
from exprc.errors import BoundsError
from exprc.ir.builders import indexing
from exprc.ir.builders.arguments import axes_of
from exprc.ir.builders.elementwise import check_same_kind
from exprc.ir.graph.nodes import Node, leaf_identity, signature
from exprc.support.symbolic import Size, example, pinned

if TYPE_CHECKING:
    from exprc.array.expr import Expr

_REDUCTION_METHODS = ("sum", "prod", "mean", "var", "std", "any", "all", "max", "min")
_REDUCTION_FUNCTIONS = (*_REDUCTION_METHODS, "nansum", "nanprod", "nanmean")
_ALIASES = {"amax": "max", "amin": "min"}
_EXTREME_OPS = {"max": "maximum", "min": "minimum"}
_ELEMENTWISE_FUNCTIONS = (np.where, np.clip, np.round, np.nan_to_num, np.copy, np.angle, np.isreal, np.iscomplex)


def _reduction(name: str) -> Callable[..., Any]:
    """Return the method that applies NumPy's reduction of this name to a selection."""

    def reduce(self: Selection, axis: Any = None, **options: Any) -> Any:
        function, values, selected_axis, mask_rank = (
            getattr(np, name),
            self._values,
            self._selected_axis,
            self._mask.ndim,
        )
        axes = range(self.ndim) if axis is None else axes_of(axis, self.ndim)
        # These are the other reduced axes, numbered as the axes of `values` are.
        other_axes = tuple([k if k < selected_axis else k + mask_rank - 1 for k in axes if k != selected_axis])
        if selected_axis not in axes:
            dropped_before = 0 if options.get("keepdims") else sum(k < selected_axis for k in axes)
            return self._with_values(function(values, other_axes, **options), selected_axis - dropped_before)
        if options.get("keepdims") and mask_rank > 1:
            self._refuse()
        fails_if_empty = name in _EXTREME_OPS and "initial" not in options
        if fails_if_empty:
            options["initial"] = reductions.neutral_value(values, _EXTREME_OPS[name])
        mask_axes = range(selected_axis, selected_axis + mask_rank)
        result = function(values, (*other_axes, *mask_axes), where=self._aligned_mask(), **options)
        return reductions.require_not_empty(self._build, self._mask.any(), result) if fails_if_empty else result

    return reduce


class Selection(NDArrayOperatorsMixin, SelectionBase):
    """A selection stands for `values[:, …, :, mask]`.

    It works in elementwise formulas, in reductions, and as the value that is assigned under the same mask. The mask
    covers one or more axes of `values`. Together they stand for one axis of the selection, the *selected axis*.
    """

    def __init__(self, build: ExprBuilder, values: Expr, mask: Expr, selected_axis: int) -> None:
        self._build = build
        self._values = values
        self._mask = mask
        self._selected_axis = selected_axis  # It is also the first axis of `values` that the mask covers.
        self._is_shared = False  # This is set if NumPy's array would be a view, or would have one.

    @property
    def ndim(self) -> int:
        return self._values.ndim - self._mask.ndim + 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise shape_depends_on_data("x[mask]")

    __array__ = __len__ = __iter__ = __bool__ = __setitem__ = reshape = ravel = argmax = argmin = _refuse
    cumsum = cumprod = _refuse
    shape = size = property(_refuse)
    sum, prod, mean, var, std, any, all, max, min = map(_reduction, _REDUCTION_METHODS)

    def clip(self, *args: Any, **kwargs: Any) -> Selection:
        return self._map(np.clip, (self, *args), kwargs)

    @property
    def real(self) -> Selection:
        return self._view(self._values.real, self._selected_axis)

    @property
    def imag(self) -> Selection:
        return self._view(self._values.imag, self._selected_axis)

    def conj(self) -> Selection:
        return self._map(np.conjugate, (self,), {}) if self.dtype.kind == "c" else self

    conjugate = conj

    def __pow__(self, exponent: Any) -> Selection:
        """The operator has shortcuts that `np.power` lacks."""
        exponent = pinned(exponent)
        is_number = type(exponent) in (int, float)
        return self._map(operator.pow if is_number else np.power, (self, exponent), {})

    def copy(self) -> Selection:
        return self.astype(self.dtype)

    def astype(self, dtype: Any) -> Selection:
        return self._with_values(self._values.astype(dtype), self._selected_axis)

    def __getitem__(self, key: Any) -> Selection:
        """Take a view, if the selected axis comes first and the subscript leaves it whole."""
        first, *rest = key if isinstance(key, tuple) else (key,)
        keeps_selected_axis = self._selected_axis == 0 and isinstance(first, slice) and first == slice(None)
        is_basic = all(item is None or type(example(item)) in (int, slice) for item in rest)
        if not (keeps_selected_axis and is_basic):
            self._refuse()
        return self._view(self._values[(*[slice(None)] * self._mask.ndim, *rest)], 0)

    def _view(self, values: Expr, selected_axis: int) -> Selection:
        view = self._with_values(values, selected_axis)
        self._is_shared = view._is_shared = True
        return view

    def _with_values(self, values: Expr, selected_axis: int) -> Selection:
        return Selection(self._build, values, self._mask, selected_axis)

    def _trailing_rank(self) -> int:
        """Return the number of axes after the selected one."""
        return self.ndim - 1 - self._selected_axis

    def _aligned_mask(self) -> Expr:
        """Return the mask in a shape that broadcasts against `values`."""
        return self._mask[(..., *[None] * self._trailing_rank())]

    def _aligned_operand(self, operand: Any) -> Any:
        """Return what must meet `values` when `operand` meets the selection.

        The operand must be a selection under the same mask, or must not vary along or before the selected axis.
        """
        if isinstance(operand, Selection):
            is_aligned = operand._trailing_rank() == self._trailing_rank()
            if not (is_aligned and _same_formula(operand._mask._node, self._mask._node)):
                self._refuse()
            return operand._values
        shape = node_of(operand).shape if isinstance(operand, ExprBase | np.ndarray | list | tuple) else ()
        leading_rank = len(shape) - self._trailing_rank()
        if leading_rank <= 0:
            return operand
        if len(shape) > self.ndim or set(shape[:leading_rank]) != {1}:
            self._refuse()
        return self._build.expr_of(operand).reshape(shape[leading_rank:])

    def _map(self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Selection:
        """Apply an elementwise function to all the values, whether they are selected or not."""
        aligned_args = [self._aligned_operand(operand) for operand in args]
        aligned_options = {name: self._aligned_operand(operand) for name, operand in options.items()}
        values = function(*aligned_args, **aligned_options)
        if not is_expr(values):
            self._refuse()
        return self._with_values(values, self._selected_axis + values.ndim - self._values.ndim)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", (None,))[0]
        is_elementwise = method == "__call__" and not ufunc.signature and "where" not in options
        is_in_place = out is self and not self._is_shared
        if not (is_elementwise and (out is None or is_in_place)):
            self._refuse()
        result = self._map(ufunc, inputs, options)
        if out is None:
            return result
        check_same_kind(result._values._node, self._values._node.dtype)
        self._values[...] = result._values  # The tracer must see the write, since it may have to undo or to carry it.
        return self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = _ALIASES.get(function.__name__, function.__name__)
        if name in _REDUCTION_FUNCTIONS and len(args) <= 2 and args[0] is self:
            return _reduction(name)(*args, **kwargs)
        if function is np.count_nonzero:
            return (self != 0).sum(*args[1:], **kwargs)
        if function is np.linalg.norm and len(args) == 1 and "ord" not in kwargs:
            squares = self._build.squared_magnitude(self._build.floating(self._values))
            return self._build.norm_root(self._with_values(squares, self._selected_axis).sum(**kwargs))
        if function in (np.real, np.imag) and not kwargs:
            return getattr(self, name)
        if function not in _ELEMENTWISE_FUNCTIONS or "out" in kwargs:
            self._refuse()
        return self._map(function, args, kwargs)


def read_masked(build: ExprBuilder, x: Expr, items: list[Any]) -> Selection | Expr:
    """Return `x[items]`, where one of the items is a mask. A constant mask gives an ordinary expression."""
    selection, key = _select_view(build, x, items), _key_for_constant_mask(items)
    if key is not None:
        return x[key]
    return selection._with_values(selection._values.copy(), selection._selected_axis)


def assign_masked(build: ExprBuilder, x: Expr, items: list[Any], value: Any) -> None:
    """Do `x[items] = value`, where one of the items is a mask."""
    target, key = _select_view(build, x, items), _key_for_constant_mask(items)
    view = target._values
    if key is not None and (isinstance(value, Selection) or node_of(value).ndim):
        x[key] = value
    else:
        new_values = build.full(view.shape, target._aligned_operand(value), view.dtype)
        view[...] = build.select(target._aligned_mask(), new_values, view)


def _select_view(build: ExprBuilder, x: Expr, items: list[Any]) -> Selection:
    """Return the selection `x[items]`, with a view of `x` for its values."""
    positions = [position for position, item in enumerate(items) if isinstance(item, Node)]
    if len(positions) > 1:
        raise shape_depends_on_data("a mask beside another array of indices")
    position = positions[0]
    before, mask, after = items[:position], build.from_node(items[position]), items[position + 1 :]
    if not any(item is Ellipsis for item in items):
        after.append(Ellipsis)
    view = x[(*before, *[slice(None)] * mask.ndim, *after)]
    if any(item is Ellipsis for item in before):
        axis = view.ndim - mask.ndim - _count_result_axes(after)
    else:
        axis = _count_result_axes(before)
    if view.shape[axis : axis + mask.ndim] != mask.shape:
        raise BoundsError("bad-index", f"a mask of shape {mask.shape} does not fit an array of shape {x.shape}.")
    if indexing.is_separated(items):  # NumPy then puts the selected axis first.
        view, axis = moveaxis(view, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return Selection(build, view, mask, axis)


def _count_result_axes(items: list[Any]) -> int:
    return sum(item is None or isinstance(item, slice) for item in items)


def _key_for_constant_mask(items: list[Any]) -> tuple[Any, ...] | None:
    """Return the subscript with `mask.nonzero()` in place of its mask, or None unless the mask is a small constant."""
    position, mask = next((position, item) for position, item in enumerate(items) if isinstance(item, Node))
    if not (mask.ndim and math.prod(mask.shape) <= constants.MAX_TABLE and constants.is_constant(mask)):
        return None
    return (*items[:position], *constants.value_of(mask).nonzero(), *items[position + 1 :])


def _same_formula(first: Node, second: Node) -> bool:
    """Return whether two graphs apply the same operations to the same arrays and numbers."""

    def describe(root: Node) -> tuple[list[Any], list[Any]]:
        operations, leaves = signature([root])
        return operations, [
            repr(leaf.value) if type(leaf.value) in (int, float, Size) else leaf_identity(leaf) for leaf in leaves
        ]

    return first is second or describe(first) == describe(second)
