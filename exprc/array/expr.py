"""Defines `Expr`, which is NumPy's array interface over a node of the graph, and its subclasses for arrays and views.

Operators and the common methods call the IR's builders directly. NumPy's functions arrive through `__array_function__`
and `__array_ufunc__`, and go to their formulas in `numpy_api`. The subclasses matter only while `jit` traces, when an
expression may be written to. `mutation.py` explains how that works.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from exprc.array import constants, mutation, requirements
from exprc.array.builder import ExprBuilder
from exprc.array.differentiating import norm_root
from exprc.array.known_indices import are_in_range, read_as_repeats
from exprc.array.mutation import Strides
from exprc.array.numpy_api import dispatch
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.operands import (
    ExprBase,
    SelectionBase,
    node_of,
    operand_of,
    optional_dtype,
    rounded_node_of,
    rounded_operand_of,
    subscript_items,
)
from exprc.array.protocol import is_tracing, plain_call, trusts_indices
from exprc.array.window_indices import read_as_windows
from exprc.engines.runner import runner_of
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders import elementwise, indexing, reductions, scans, views
from exprc.ir.builders.arguments import integers
from exprc.ir.builders.elementwise import apply
from exprc.ir.builders.grid import fit, own_shape, resolve_grid, widened_shape
from exprc.ir.builders.indexing import Path, Subscript
from exprc.ir.graph.dtypes import BOOL, as_dtype
from exprc.ir.graph.nodes import Node, signature, type_operation
from exprc.ir.graph.operations import ELEMENTWISE
from exprc.ir.graph.tensor_types import OPEN, describe
from exprc.support.symbolic import pinned

Axis = int | tuple[int, ...] | None
Method = TypeVar("Method", bound=Callable[..., Any])

# A method leaves a call with any of these keywords to the formula of NumPy's function.
_FORMULA_KEYWORDS = ("out", "where", "initial", "correction")
# For an array, NumPy's `**` applies these ops in place of a power. They differ from it at zeros and infinities.
_COMPLEX_POWERS: dict[tuple[type, float], str] = {(int, 2): "square", (int, -1): "reciprocal", (float, 0.5): "sqrt"}


def _binary(name: str) -> tuple[Callable[[Expr, Any], Expr], ...]:
    """Return the methods for an operator, for its reflection and for its in-place form."""
    operation = ELEMENTWISE[name]

    def forward(self: Expr, other: Any) -> Expr:
        if isinstance(other, Expr):  # The usual case is kept short, because building adds to `compute`'s latency.
            a, b = self._node, other._node
            first, second = a.typed.type, b.typed.type
            if not (first.weak or second.weak):
                return Expr(Node(type_operation(operation, first, second), (a, b)))
        if isinstance(other, SelectionBase):
            return NotImplemented  # type: ignore[no-any-return]
        return Expr(apply(name, self._node, operand_of(other)))

    def reflected(self: Expr, other: Any) -> Expr:
        return Expr(apply(name, operand_of(other), self._node))

    return forward, reflected, _in_place(forward)


def _whole_division(name: str) -> tuple[Callable[[Expr, Any], Expr], ...]:
    """Return the same three methods for `//` or `%`. Their results jump, so narrow operands are rounded first."""
    forward = _rounding_first(name)

    def reflected(self: Expr, other: Any) -> Expr:
        return Expr(apply(name, rounded_operand_of(other), rounded_node_of(self)))

    return forward, reflected, _in_place(forward)


def _rounding_first(name: str) -> Callable[[Expr, Any], Expr]:
    """Return the method for an operator whose result jumps, such as a comparison."""

    def forward(self: Expr, other: Any) -> Expr:
        if isinstance(other, SelectionBase):
            return NotImplemented  # type: ignore[no-any-return]
        return Expr(apply(name, rounded_node_of(self), rounded_operand_of(other)))

    return forward


def _in_place(forward: Callable[[Expr, Any], Expr]) -> Callable[[Expr, Any], Expr]:
    return lambda self, other: mutation.update(self, forward(self, other))


def _unary(name: str) -> Callable[[Expr], Expr]:
    return lambda self: Expr(apply(name, self._node))


def _part_of(name: str, whole: Expr) -> Expr:
    return Expr(apply(name, whole._node))


def _formula_method(function: Any) -> Callable[..., Any]:
    """Return a method that calls the formula of one of NumPy's functions."""
    return lambda self, *args, **kwargs: dispatch.call_function(BUILDER, function, (self, *args), kwargs)


def _with_formula_keywords(method: Method) -> Method:
    """Let a method also take `_FORMULA_KEYWORDS`, by calling NumPy's function of the same name when it gets one."""

    @functools.wraps(method)
    def call(self: Expr, *args: Any, **kwargs: Any) -> Any:
        if kwargs and not kwargs.keys().isdisjoint(_FORMULA_KEYWORDS):
            return dispatch.call_function(BUILDER, getattr(np, method.__name__), (self, *args), kwargs)
        return method(self, *args, **kwargs)

    return cast(Method, call)


def _value_method(read: Callable[[Any], Any]) -> Callable[[Expr], Any]:
    """Return a method that applies `read` to the expression's values, if it can have any."""
    return lambda self: read(self.__array__())


class Expr(ExprBase):
    """An expression describes an array, and has NumPy's operators and methods. Nothing runs until it is computed."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000  # This makes pandas leave `series * x` to the expression.

    def __init__(self, node: Node) -> None:
        self._node = node

    # These methods are what `mutation.py` needs to know. Subclasses override some of them.

    @staticmethod
    def _from_node(node: Node) -> Expr:
        return Expr(node)

    def _is_number(self) -> bool:
        """Return whether this stands for one of NumPy's scalars. An instance of a subclass is always an array."""
        return type(self) is Expr and not self.ndim

    def _viewed(self) -> Expr | None:
        """Return the expression that this one is a view of, if there is one."""
        return None

    def _target(self) -> Expr:
        """Return the expression whose node a write to this one replaces."""
        return self

    def _base_and_path(self) -> tuple[Expr, Path]:
        """Return the expression that a write goes to, and the view operations that lead from it to this one."""
        return self._target(), ()

    def _whole_and_part(self) -> tuple[Expr, str] | None:
        """If this is a view of the "real" or "imag" parts of a complex array, return that array and that word."""
        return None

    def _updated_to(self, result: Expr) -> Expr:
        """Return what `+=` gives outside a jitted function, where `result` is the sum."""
        return result

    # Shape and dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape has None for an axis whose length nothing fixes yet."""
        return tuple([None if length == OPEN else length for length in self._node.shape])

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return math.prod(own_shape(self._node))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("no-length", "an expression without axes has no length.")
        return own_shape(self._node)[0]

    def __iter__(self) -> Iterator[Expr]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Expr(shape={describe(self._node.shape)}, dtype={self.dtype})"

    # Values. An expression has none, unless it is a constant of the function that is being traced, or unless a
    # jitted function is running on real arrays (a plain call), which computes it on demand.

    def _is_constant(self) -> bool:
        return constants.is_constant(self._node)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self._is_constant():
            return np.array(constants.value_of(self._node), dtype, copy=copy)
        if (call := plain_call.get()) is None or is_tracing():
            raise DTypeError(
                "data-dependent",
                "an expression has no values, and no truth value, until it is computed. Use dsl.compute or "
                "exprc.jit; or choose with dsl.select(cond, a, b) or np.where, and join conditions with & and |.",
            )
        root = fit(self._node, widened_shape(self._node))
        _, leaves = signature([root])
        tensors = [leaf.value for leaf in leaves if isinstance(leaf.value, Tensor)]
        engine = tensors[0].engine if tensors else call.engine()
        return np.asarray(Tensor(engine, runner_of(engine).compute([root])), dtype)

    __float__, __int__, __index__ = _value_method(float), _value_method(int), _value_method(operator.index)
    __complex__ = _value_method(complex)
    item, tolist = _value_method(np.ndarray.item), _value_method(np.ndarray.tolist)

    def __format__(self, specification: str) -> str:
        return format(self.__array__(), specification) if specification else repr(self)

    # Operators

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _whole_division("floor_divide")
    __mod__, __rmod__, __imod__ = _whole_division("remainder")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_rounding_first, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_rounding_first, ("equal", "not_equal"))  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "absolute", "invert"))

    def __pow__(self, exponent: Any) -> Expr:
        if isinstance(exponent, SelectionBase):
            return NotImplemented
        exponent = pinned(exponent)  # Its value shapes the code.
        if self._node.dtype is BOOL and self.ndim and type(exponent) is int and exponent == 2:
            return self.astype((np.ones(1, bool) ** 2).dtype)  # NumPy's shortcut for a square has its own dtype.
        if self._node.dtype.is_complex and type(exponent) in (int, float):
            shortcut = _COMPLEX_POWERS.get((type(exponent), exponent))
            if shortcut and not self._is_number():
                return Expr(apply(shortcut, self._node))
        return BUILDER.power(self, exponent)

    def __rpow__(self, base: Any) -> Expr:
        return BUILDER.power(base, self)

    def __matmul__(self, other: Any) -> Expr:
        return Expr(reductions.matmul(self._node, node_of(other)))

    def __rmatmul__(self, other: Any) -> Expr:
        return Expr(reductions.matmul(node_of(other), self._node))

    __ipow__, __imatmul__ = _in_place(__pow__), _in_place(__matmul__)

    def __divmod__(self, other: Any) -> tuple[Expr, Expr]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Expr, Expr]:
        return other // self, other % self

    # NumPy's functions, and methods that work element by element

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return dispatch.call_ufunc(BUILDER, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(BUILDER, function, args, kwargs)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Expr:
        """Convert to `dtype`. Floats out of an integer type's range saturate, and NaN becomes 0."""
        target = as_dtype(dtype)
        if not copy and target is self._node.dtype and not self._node.type.weak:
            return self
        return Expr(elementwise.cast(self._node if target.kind == "f" else rounded_node_of(self), target))

    def copy(self, order: str = "C") -> Expr:
        _check_order(order, ("C", "F", "A", "K"))
        return Expr(self._node)

    dot, take, repeat, trace, diagonal, searchsorted = map(
        _formula_method, (np.dot, np.take, np.repeat, np.trace, np.diagonal, np.searchsorted)
    )

    @property
    def real(self) -> Expr:
        return self._part("real") if self._node.dtype.is_complex else self

    @property
    def imag(self) -> Expr:
        if self._node.dtype.is_complex:
            return self._part("imag")
        if not is_tracing() or self._is_number():
            return _part_of("imag", self)
        # NumPy's zeros are read-only, and in Fortran order if the array is.
        strides = mutation.strides_of(self if mutation.is_dense(self.T) else self.copy())
        return _GatheredView(self, functools.partial(_part_of, "imag"), None, strides)

    def _part(self, name: str) -> Expr:
        is_view = is_tracing() and not self._is_number()
        return _PartView(self, name) if is_view else _part_of(name, self)

    def conj(self) -> Expr:
        return Expr(apply("conjugate", self._node)) if self._node.dtype.is_complex else self

    conjugate = conj

    def __round__(self, decimals: int = 0) -> Expr:
        return self.round(decimals)

    def fill(self, value: Any) -> None:
        if node_of(value).shape:
            raise ShapeError("shape-conflict", "fill takes one number. Write x[...] = values to assign an array.")
        self[...] = value

    @_with_formula_keywords
    def clip(self, min: Any = None, max: Any = None) -> Expr:
        lower, upper = (None if bound is None else operand_of(bound) for bound in (min, max))
        return Expr(elementwise.clip(self._node, lower, upper))

    def round(self, decimals: int = 0) -> Expr:
        return Expr(elementwise.round_to_even(self._node, decimals))

    # Reductions

    @_with_formula_keywords
    def sum(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("add", self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_formula_keywords
    def prod(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("multiply", self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_formula_keywords
    def mean(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.mean(self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_formula_keywords
    def var(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Expr:
        return Expr(reductions.variance(self._node, axis, keepdims, optional_dtype(dtype), ddof))

    @_with_formula_keywords
    def std(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Expr:
        return Expr(norm_root(self.var(axis, dtype, ddof=ddof, keepdims=keepdims)._node))

    @_with_formula_keywords
    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.extreme("maximum", self._node, axis, keepdims))

    @_with_formula_keywords
    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.extreme("minimum", self._node, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.index_of_extreme("maximum", rounded_node_of(self), axis, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.index_of_extreme("minimum", rounded_node_of(self), axis, keepdims))

    @_with_formula_keywords
    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("add", rounded_node_of(self), axis, keepdims, BOOL))

    @_with_formula_keywords
    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("multiply", rounded_node_of(self), axis, keepdims, BOOL))

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None, *, resets: Any = None) -> Expr:
        """Return the running sum. Where `resets` holds, the sum starts again with that element."""
        return Expr(scans.cumsum(self._node, axis, optional_dtype(dtype), None if resets is None else node_of(resets)))

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Expr:
        """Return the running product."""
        return cast(Expr, dispatch.call_function(BUILDER, np.cumprod, (self, axis, dtype), {}))

    # Views

    def _view(self, build_view: Callable[..., Node], *arguments: Any) -> Expr:
        """Apply one of the IR's builders of views."""
        source = resolve_grid(self._node)
        return view_of(self, source, build_view(source, *arguments))

    def _read_only_view(self, gather: Callable[[Expr], Expr], numpy_view: Callable[[Any], Any]) -> Expr:
        """Return `gather(self)` as a read-only view. `numpy_view` takes the same view of a real array."""
        gathered = gather(self)
        if not is_tracing():
            return gathered
        return _GatheredView(self, gather, None, numpy_view(mutation.layout_stand_in(self)).strides)

    def reshape(self, *shape: Any, order: str = "C") -> Expr:
        if _is_fortran(order):
            return self.T.reshape(integers(shape, "a length")[::-1]).T
        return self._view(views.reshape, shape)

    def ravel(self, order: str = "C") -> Expr:
        ordered = self.T if _is_fortran(order) else self
        return ordered.reshape(-1) if mutation.is_dense(ordered) else ordered.flatten()

    def flatten(self, order: str = "C") -> Expr:
        return self.reshape(-1, order=order).copy()

    def transpose(self, *axes: Any) -> Expr:
        return self._view(views.transpose, None if not axes or axes[0] is None else axes)

    @property
    def T(self) -> Expr:
        return self.transpose()

    @property
    def mT(self) -> Expr:
        return self.swapaxes(-1, -2)

    def swapaxes(self, axis1: int, axis2: int) -> Expr:
        return self._view(views.swapaxes, axis1, axis2)

    def squeeze(self, axis: Axis = None) -> Expr:
        return self._view(views.squeeze, axis)

    def broadcast_to(self, *shape: Any) -> Expr:
        return self._view(views.broadcast_to, shape)

    # Subscripts

    def _subscript(self, key: Any) -> Subscript:
        return indexing.parse(own_shape(self._node), subscript_items(key))

    def __getitem__(self, key: Any) -> Expr:
        items = subscript_items(key)
        if _has_traced_mask(items):
            from exprc.array.numpy_api import selection  # It loads formulas, which `import exprc` must not do.

            return cast(Expr, selection.read_masked(BUILDER, self, items))
        subscript = indexing.parse(own_shape(self._node), items)
        if len(items) == self.ndim and all(isinstance(item, int | np.integer) for item in items):
            return self._element(subscript)
        if not subscript.indices:
            return self._view(indexing.read, subscript)
        if viewed := read_as_windows(self._node, subscript) or read_as_repeats(self._node, subscript):
            return Expr(viewed)
        if are_in_range(self._node, subscript):
            subscript = subscript.known_in_range()
        gathered = indexing.read(self._node, subscript.known_in_range() if trusts_indices() else subscript)
        requirements.indices_in_range(Expr, self._node, subscript, gathered)
        if is_tracing() and gathered.ndim and _indices_are_numbers(key, items) and self.size:
            return self._view_at_computed_indices(subscript, items)
        return Expr(gathered)

    def _element(self, subscript: Subscript) -> Expr:
        """Return one element. That of a small constant is a real NumPy scalar, which Python can go on with."""
        element = indexing.read(self._node, subscript)
        is_known = is_tracing() and self.size <= constants.MAX_TABLE and constants.is_constant(element)
        return cast(Expr, constants.value_of(element)[()]) if is_known else Expr(element)

    def _view_at_computed_indices(self, subscript: Subscript, items: list[Any]) -> Expr:
        """Return a view such as `x[x.argmax(), :]`, where some of the subscript's integers are expressions."""

        def gather(source: Expr) -> Expr:
            return Expr(indexing.read(source._node, subscript))

        key_with_zeros = tuple([0 if isinstance(item, Node) else item for item in items])
        return _GatheredView(self, gather, subscript, mutation.layout_stand_in(self)[key_with_zeros].strides)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not is_tracing():
            raise ArgumentError(
                "not-tracing",
                "an expression can be assigned to only inside a jitted function. Use dsl.compute_into or dsl.scatter.",
            )
        requirements.assigned_numbers_fit(Expr, value, self._node.dtype)
        items = subscript_items(key)
        if _has_traced_mask(items):
            from exprc.array.numpy_api import selection

            selection.assign_masked(BUILDER, self, items, value)
        else:
            mutation.assign(self, indexing.parse(own_shape(self._node), items), value)


class Array(Expr):
    """An expression that stands for an `ndarray` with known strides. Even without axes, it can be written to."""

    __slots__ = ("_strides",)

    def __init__(self, node: Node, strides: Strides | None = None) -> None:
        self._node = node
        self._strides = strides  # None stands for C order.


class _View(Expr):
    """A view reads its base through a path of view operations, and does so again after each write to the base."""

    __slots__ = ("_base", "_base_node", "_cached_node", "_path", "_strides")

    def __init__(self, base: Expr, path: Path, node: Node, strides: Strides) -> None:
        self._base, self._path, self._strides = base, path, strides
        self._base_node, self._cached_node = base._node, node

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if self._base._node is not self._base_node:
            self._base_node = self._base._node
            self._cached_node = indexing.read(self._base_node, Subscript(self._path))
        return self._cached_node

    def _viewed(self) -> Expr:
        return self._base

    def _base_and_path(self) -> tuple[Expr, Path]:
        return self._base, self._path


class _GatheredView(Expr):
    """This is a view in NumPy, such as a diagonal, that is a gather in the graph.

    It gathers again after each write to its parent. A write to it goes to `parent[subscript]`, and without a
    subscript it is read-only.
    """

    __slots__ = ("_cached_node", "_gather", "_parent", "_parent_node", "_strides", "_write_subscript")

    def __init__(
        self, parent: Expr, gather: Callable[[Expr], Expr], subscript: Subscript | None, strides: Strides
    ) -> None:
        self._parent, self._gather, self._write_subscript, self._strides = parent, gather, subscript, strides
        self._parent_node = parent._node
        self._cached_node = gather(Expr(self._parent_node))._node

    @property
    def _node(self) -> Node:
        if self._parent._node is not self._parent_node:
            self._parent_node = self._parent._node
            self._cached_node = self._gather(Expr(self._parent_node))._node
        return self._cached_node

    @_node.setter
    def _node(self, node: Node) -> None:
        if self._write_subscript is None:
            raise ArgumentError("read-only-output", "this view is read-only. Assign to the array that it shows.")
        mutation.assign(self._parent, self._write_subscript, Expr(node))

    def _viewed(self) -> Expr:
        return self._parent


class _PartView(_GatheredView):
    """This is the view `.real` or `.imag` of a complex array. `mutation.assign` passes a write on to that array."""

    __slots__ = ("_name",)

    def __init__(self, parent: Expr, name: str) -> None:
        super().__init__(parent, functools.partial(_part_of, name), None, mutation.strides_of(parent))
        self._name = name

    def _whole_and_part(self) -> tuple[Expr, str]:
        return self._parent, self._name


BUILDER = ExprBuilder(from_node=Expr, array_from_node=Array)


def view_of(parent: Expr, source: Node, node: Node) -> Expr:
    """Return the expression for `node`, which applies view operations to `source`, the parent's value.

    It shares the parent's memory if a trace is running and NumPy would not have copied.
    """
    if not is_tracing():
        return Expr(node)
    layout = mutation.path_and_strides(source, mutation.strides_of(parent), node)
    if layout is None:
        return Expr(node)
    path, strides = layout
    base, parent_path = parent._base_and_path()
    return _View(base, parent_path + path, node, strides)


def _check_order(order: str, allowed: tuple[str, ...]) -> None:
    if order not in allowed:
        raise unsupported(f"order={order!r}", "Write 'C' or 'F'.")


def _is_fortran(order: str) -> bool:
    _check_order(order, ("C", "F"))
    return order == "F"


def _has_traced_mask(items: list[Any]) -> bool:
    """Return whether a subscript holds a boolean mask while `jit` traces, which is the only time that one works."""
    return any(isinstance(item, Node) and item.dtype is BOOL for item in items) and is_tracing()


def _indices_are_numbers(key: Any, items: list[Any]) -> bool:
    """Return whether each computed index is a scalar. NumPy then takes a view, as it does for an integer."""
    parts = key if isinstance(key, tuple) else (key,)
    return all(mutation.is_number(part) for part, item in zip(parts, items, strict=True) if isinstance(item, Node))
