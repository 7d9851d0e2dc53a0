"""`Expr`: NumPy's array interface over a node."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from exprc.array import constants
from exprc.array.differentiating import norm_root
from exprc.array.numbers import TracedNumber
from exprc.array.numpy_api.table import unsupported
from exprc.array.protocol import is_tracing, plain_call, trusts_indices
from exprc.engines.tensor import Tensor, leaf_node
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders import elementwise, indexing, reductions, scans, views
from exprc.ir.builders.arguments import integers
from exprc.ir.builders.elementwise import Operand, apply
from exprc.ir.builders.grid import fit, own_shape, resolve_grid, widened_shape
from exprc.ir.graph.dtypes import BOOL, DType, as_dtype
from exprc.ir.graph.nodes import Node, signature, type_operation
from exprc.ir.graph.operations import ELEMENTWISE
from exprc.ir.graph.tensor_types import OPEN, describe

Axis = int | tuple[int, ...] | None
Method = TypeVar("Method", bound=Callable[..., Any])


class Partial:
    """A part of an expression whose shape depends on the data. Its operators take precedence."""


def node_of(value: Any) -> Node:
    """For an expression, a tensor, anything that NumPy makes an array of, or a number."""
    if isinstance(value, Expr):
        return value._node
    if type(value) is TracedNumber:
        return value.scalar()
    if isinstance(value, list | tuple) and holds_traced(value):
        return views.stack([node_of(item) for item in value])
    return leaf_node(value)


def holds_traced(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(isinstance(x, Expr | TracedNumber) or (isinstance(x, list | tuple) and holds_traced(x)) for x in items)


def operand_of(value: Any) -> Operand:
    """Python numbers stay as they are, for the op to look at."""
    return value if type(value) in (int, float, bool) else node_of(value)


def tested(value: Any) -> Operand:
    """The operand as a test sees it. A narrow float is computed in float32, and NumPy would have rounded it."""
    node = operand_of(value)
    return elementwise.cast(node, node.dtype) if isinstance(node, Node) and node.dtype.is_narrow else node


def optional_dtype(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def _binary(name: str) -> tuple[Callable[[Expr, Any], Expr], ...]:
    """The operator, its reflection and its in-place form."""
    operation = ELEMENTWISE[name]

    def forward(self: Expr, other: Any) -> Expr:
        if isinstance(other, Expr):  # the usual case, kept short: building counts toward `compute`'s latency
            a, b = self._node, other._node
            first, second = a.typed.type, b.typed.type
            if not (first.weak or second.weak):
                return Expr(Node(type_operation(operation, first, second), (a, b)))
        return NotImplemented if isinstance(other, Partial) else Expr(apply(name, self._node, operand_of(other)))

    return forward, lambda self, other: Expr(apply(name, operand_of(other), self._node)), _in_place(forward)


def _comparison(name: str) -> Callable[[Expr, Any], Expr]:
    def compare(self: Expr, other: Any) -> Expr:
        return NotImplemented if isinstance(other, Partial) else Expr(apply(name, tested(self), tested(other)))

    return compare


def _in_place(forward: Callable[[Expr, Any], Expr]) -> Callable[[Expr, Any], Expr]:
    return lambda self, other: mutation.update(self, forward(self, other))


def _unary(name: str) -> Callable[[Expr], Expr]:
    return lambda self: Expr(apply(name, self._node))


def _as_function(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch.call_function(function, (self, *args), kwargs)


def _with_options(method: Method) -> Method:
    """The method also takes `out`, `where` and `initial`, as NumPy's function of its name does."""

    @functools.wraps(method)
    def call(self: Expr, *args: Any, **kwargs: Any) -> Any:
        if kwargs and not kwargs.keys().isdisjoint(("out", "where", "initial", "correction")):
            return dispatch.call_function(getattr(np, method.__name__), (self, *args), kwargs)
        return method(self, *args, **kwargs)

    return cast(Method, call)


def _of_value(read: Callable[[Any], Any]) -> Callable[[Expr], Any]:
    return lambda self: read(self.__array__())


class Expr:
    """A formula for an array, with NumPy's operators and methods. Nothing runs until it is computed."""

    __slots__ = ("__weakref__", "_node")
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000  # so that `series * x` comes to us

    def __init__(self, node: Node) -> None:
        self._node = node

    def _target(self) -> Expr:
        """What a write to this expression changes."""
        return self

    def _updated_to(self, result: Expr) -> Expr:
        """What `+=` gives outside a jitted function."""
        return result

    @property
    def shape(self) -> tuple[Any, ...]:
        """An axis that nothing fixes yet is None."""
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
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        return f"Expr(shape={describe(self._node.shape)}, dtype={self.dtype})"

    # An expression has no values yet, unless it is a traced function's constant or a plain call meets it.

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
        owners = [leaf.value.engine for leaf in signature([root])[1] if isinstance(leaf.value, Tensor)]
        return np.asarray((owners[0] if owners else call.engine())._new(root), dtype)

    __float__, __int__, __index__ = _of_value(float), _of_value(int), _of_value(operator.index)
    item, tolist = _of_value(np.ndarray.item), _of_value(np.ndarray.tolist)

    def __format__(self, specification: str) -> str:
        return format(self.__array__(), specification) if specification else repr(self)

    # Operators

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_comparison, ("equal", "not_equal"))  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "absolute", "invert"))

    def __pow__(self, exponent: Any) -> Expr:
        if isinstance(exponent, Partial):
            return NotImplemented
        if self._node.dtype is BOOL and self.ndim and type(exponent) is int and exponent == 2:
            return self.astype((np.ones(1, bool) ** 2).dtype)  # NumPy's shortcut for a square has a type of its own
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Expr:
        return power(base, self)

    def __matmul__(self, other: Any) -> Expr:
        return Expr(reductions.matmul(self._node, node_of(other)))

    def __rmatmul__(self, other: Any) -> Expr:
        return Expr(reductions.matmul(node_of(other), self._node))

    __ipow__, __imatmul__ = _in_place(__pow__), _in_place(__matmul__)

    def __divmod__(self, other: Any) -> tuple[Expr, Expr]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Expr, Expr]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(function, args, kwargs)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Expr:
        """Floats out of an integer type's range saturate, and NaN becomes 0."""
        target = as_dtype(dtype)
        if not copy and target is self._node.dtype and not self._node.type.weak:
            return self
        return Expr(elementwise.cast(self._node if target.kind == "f" else self._tested(), target))

    def _tested(self) -> Node:
        return cast(Node, tested(self))

    def copy(self, order: str = "C") -> Expr:
        _is_fortran(order, "CFAK")
        return Expr(self._node)

    dot, take, repeat, trace, diagonal, searchsorted = map(
        _as_function, (np.dot, np.take, np.repeat, np.trace, np.diagonal, np.searchsorted)
    )
    real, imag = property(_as_function(np.real)), property(_as_function(np.imag))
    conj = conjugate = _as_function(np.real)

    def __round__(self, decimals: int = 0) -> Expr:
        return self.round(decimals)

    def fill(self, value: Any) -> None:
        if node_of(value).shape:
            raise ShapeError("shape-conflict", "fill takes one number. Write x[...] = values to assign an array.")
        self[...] = value

    @_with_options
    def clip(self, min: Any = None, max: Any = None) -> Expr:
        return Expr(elementwise.clip(self._node, *(x if x is None else operand_of(x) for x in (min, max))))

    def round(self, decimals: int = 0) -> Expr:
        return Expr(elementwise.round_to_even(self._node, decimals))

    # Reductions

    @_with_options
    def sum(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("add", self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_options
    def prod(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("multiply", self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_options
    def mean(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.mean(self._node, axis, keepdims, optional_dtype(dtype)))

    @_with_options
    def var(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Expr:
        return Expr(reductions.variance(self._node, axis, keepdims, optional_dtype(dtype), ddof))

    @_with_options
    def std(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Expr:
        return Expr(norm_root(self.var(axis, dtype, ddof=ddof, keepdims=keepdims)._node))

    @_with_options
    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.extreme("maximum", self._node, axis, keepdims))

    @_with_options
    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.extreme("minimum", self._node, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.place_of_extreme("maximum", self._tested(), axis, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.place_of_extreme("minimum", self._tested(), axis, keepdims))

    @_with_options
    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("add", self._tested(), axis, keepdims, BOOL))

    @_with_options
    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        return Expr(reductions.accumulate("multiply", self._tested(), axis, keepdims, BOOL))

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None, *, resets: Any = None) -> Expr:
        """Where `resets` holds, the sum starts again with that element."""
        return Expr(scans.cumsum(self._node, axis, optional_dtype(dtype), None if resets is None else node_of(resets)))

    # Views

    def _view(self, build: Callable[..., Node], *details: Any) -> Expr:
        source = resolve_grid(self._node)
        return mutation.view(self, source, build(source, *details))

    def reshape(self, *shape: Any, order: str = "C") -> Expr:
        if _is_fortran(order):
            return self.T.reshape(integers(shape, "a length")[::-1]).T
        return self._view(views.reshape, shape)

    def ravel(self, order: str = "C") -> Expr:
        x = self.T if _is_fortran(order) else self
        return x.reshape(-1) if mutation.is_dense(x) else x.flatten()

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

    def _subscript(self, key: Any) -> indexing.Subscript:
        return indexing.parse(own_shape(self._node), subscript_items(key))

    def __getitem__(self, key: Any) -> Expr:
        items = subscript_items(key)
        if _has_mask(items):
            from exprc.array.numpy_api import selection

            return cast(Expr, selection.select(self, items))
        subscript = indexing.parse(own_shape(self._node), items)
        if len(items) == self.ndim and all(isinstance(item, int | np.integer) for item in items):
            number = indexing.read(self._node, subscript)
            is_known = is_tracing() and self.size <= constants.MAX_TABLE and constants.is_constant(number)
            return cast(Expr, constants.value_of(number)[()]) if is_known else Expr(number)
        if not subscript.indices:
            return self._view(indexing.read, subscript)
        picked = indexing.read(self._node, subscript.known_in_range() if trusts_indices() else subscript)
        requirements.indices_in_range(self._node, subscript, picked)
        parts = key if isinstance(key, tuple) else (key,)
        indices = [part for part, item in zip(parts, items, strict=True) if isinstance(item, Node)]
        is_view = picked.ndim and all(isinstance(x, Expr) and mutation.is_number(x) for x in indices)
        return mutation.picked_view(self, subscript, tuple(items)) if is_view and self.size else Expr(picked)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not is_tracing():
            raise ArgumentError(
                "not-tracing",
                "an expression can be assigned to only inside a jitted function. Use dsl.compute_into or dsl.scatter.",
            )
        requirements.assignable(self, value)
        if _has_mask(items := subscript_items(key)):
            from exprc.array.numpy_api import selection

            selection.assign(self, items, value)
        else:
            mutation.assign(self, indexing.parse(own_shape(self._node), items), value)


def power(base: Any, exponent: Any) -> Expr:
    result = elementwise.power(operand_of(base), raised_to := operand_of(exponent))
    requirements.exponents_not_negative(raised_to, result)
    return Expr(result)


def _is_fortran(order: str, allowed: str = "CF") -> bool:
    if order not in [*allowed]:
        raise unsupported(f"order={order!r}", "Write 'C' or 'F'.")
    return order == "F"


def _has_mask(items: list[Any]) -> bool:
    return any(isinstance(x, Node) and x.dtype is BOOL for x in items) and is_tracing()


def subscript_items(key: Any) -> list[Any]:
    def item(part: Any) -> Any:
        if isinstance(part, list | tuple | range) and len(part) == 0:
            return node_of(np.zeros(0, np.int64))
        is_array = isinstance(part, list | tuple | range) or (
            hasattr(part, "shape") and not isinstance(part, np.generic)
        )
        return node_of(part) if is_array else part

    return [item(part) for part in (key if isinstance(key, tuple) else (key,))]


from exprc.array import mutation, requirements  # noqa: E402  (they subclass and build `Expr`)
from exprc.array.numpy_api import dispatch  # noqa: E402
