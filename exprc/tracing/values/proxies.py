"""The proxies that a traced function's variables hold in place of real values, and the way back to those values.

A *real* value is the one that the undecorated function would have. There are three kinds of proxy: a `LazyArray` for an
array that is not computed yet, a `TracedNumber` for a number that may differ on the next call, and a `BoundMethod` for
a method of either. The other classes here let the tracer pass around a method, an attribute or a constant as a value.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError
from exprc.tracing.values.introspection import is_heap_type

if TYPE_CHECKING:
    from exprc.tracing.pending.outputs import ViewOrigin


class LazyArray:
    """An array or a NumPy scalar that has not been computed.

    Only the tracer's hooks look at one, and it is replaced wherever unseen code could find it. One that still outlives
    its computation, say on the stack of a suspended generator, forwards every operation to its value. All its members
    are private, so that none hides an attribute of that value.
    """

    __slots__ = ("__weakref__", "_expr", "_is_dense", "_is_dsl", "_library", "_number", "_on_use", "_origin", "_value")

    def __init__(self, expr: Any, number: int, *, is_dsl: bool, is_dense: bool, library: Any = None) -> None:
        # The formula is an `Expr`, or a `Selection` for `x[mask]`, whose shape depends on the data.
        self._expr = expr
        # The lazy arrays of a call are numbered in the order in which they are made.
        self._number = number
        # This is true where the undecorated function would have an expression of the DSL, and not an array.
        self._is_dsl = is_dsl
        # This is true where the real value has no views and no memory order, as a tensor has not.
        self._is_dense = is_dense
        # Where the real value is another library's array, this is a real one with the same type and labels.
        self._library = library
        # A view remembers the call that took it, which is repeated on the real base.
        self._origin: ViewOrigin | None = None
        # The real value is None until it has been computed.
        self._value: Any = None
        # No formula can stand for one of Python's own numbers, so this callback computes such a number at first use.
        self._on_use: Callable[[LazyArray], None] | None = None

    def _require_value(self) -> Any:
        """Return the real value, or raise if it has not been computed."""
        if self._value is None:
            raise ArgumentError(
                "traced-value",
                "code that exprc cannot see into uses an array that has no values: a gradient is being taken "
                "through it, or it is a Dask array. Pass it through exprc.stop_gradient, or use it outside.",
            )
        return to_real(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._require_value(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._require_value(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        self._require_value()
        return getattr(ufunc, method)(*to_real(inputs), **{name: to_real(value) for name, value in options.items()})

    def __repr__(self) -> str:
        return repr(self._expr if self._value is None else self._require_value())


def _forwarding_method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    """Return a method of `LazyArray` that applies the function to the real value."""
    if is_reflected:
        return lambda self, other: function(other, self._require_value())
    return lambda self, *others: function(self._require_value(), *to_real(others))


# Python looks special methods up on the class, so `__getattr__` does not forward them.
for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(LazyArray, f"__r{_name}__", _forwarding_method(getattr(operator, f"__{_name}__"), is_reflected=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(LazyArray, _method, _forwarding_method(getattr(operator, _method)))
for _name in "lt le gt ge eq ne neg pos abs invert index getitem setitem contains".split():  # noqa: SIM905
    setattr(LazyArray, f"__{_name}__", _forwarding_method(getattr(operator, f"__{_name}__")))
for _builtin in (bool, int, float, complex, len, iter, str, format, round, hash):
    setattr(LazyArray, f"__{_builtin.__name__}__", _forwarding_method(_builtin))


class BoundMethod:
    """A proxy for a method of an array or of a traced number, such as `x.sum` before it is called."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(to_real(self.owner), self.name)(*args, **kwargs)


PROXY_TYPES = frozenset((LazyArray, TracedNumber, BoundMethod))


@dataclass(frozen=True)
class Method:
    """A function that calls the method of this name on its first argument, be that an expression or a real array."""

    __name__: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.__name__)(*args, **kwargs)


@dataclass(frozen=True)
class Property:
    """A function that reads the attribute of this name from its argument."""

    __name__: str

    def __call__(self, owner: Any) -> Any:
        return getattr(owner, self.__name__)


@dataclass(frozen=True)
class ReplayConstant:
    """A wrapper for an object that is the same on every call, so that a replay may hold it and needs no source."""

    value: Any


@dataclass(frozen=True, eq=False)
class LongList:
    """An operand that is a long list of numbers or real arrays. It goes to NumPy whole, with no guard for each item."""

    items: list[Any]


def unwrap_computed(value: Any) -> Any:
    """Return the value of a lazy array that has been computed, and anything else as it is.

    The result may be a traced number, which `to_real` would unwrap too. A lazy array that stands for one of Python's
    own numbers is computed here, since this is its first use.
    """
    if type(value) is not LazyArray:
        return value
    if value._on_use is not None and value._value is None:
        value._on_use(value)
    return value if value._value is None else value._value


def to_real(value: Any) -> Any:
    """Return what the undecorated function would have here, as far as that is computed.

    Tuples and slices are rebuilt around real items. Mutable containers are left alone, since they must keep their
    identity: `local_objects.make_contents_real` changes those in place.
    """
    kind = type(value)
    if kind is LazyArray:
        return value if value._value is None else to_real(value._value)
    if kind is TracedNumber:
        return value._value
    if kind is BoundMethod:
        owner = to_real(value.owner)
        return value if type(owner) is LazyArray else getattr(owner, value.name, value)
    if kind is slice:
        bounds = value.start, value.stop, value.step
        return value if PROXY_TYPES.isdisjoint(map(type, bounds)) else slice(*map(to_real, bounds))
    if issubclass(kind, tuple):
        items = [*map(to_real, tuple.__iter__(value))]
        return value if all(map(operator.is_, items, tuple.__iter__(value))) else with_items(value, items)
    return value


def with_items(original: tuple[Any, ...], items: list[Any]) -> Any:
    """Return a tuple of the original's class with other items. It shares the original's attributes."""
    rebuilt = tuple.__new__(type(original), items)
    if type(original).__dictoffset__:
        object.__setattr__(rebuilt, "__dict__", object.__getattribute__(original, "__dict__"))
    return rebuilt


def tree_map(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested tuples, lists and slices, with the function applied to all else that they hold."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([tree_map(function, item) for item in value])
    if kind is slice:
        return slice(*tree_map(function, (value.start, value.stop, value.step)))
    return function(value)


def tree_leaves(value: Any) -> list[Any]:
    """Return the values that `tree_map` would apply a function to."""
    leaves: list[Any] = []
    tree_map(leaves.append, value)
    return leaves


def is_array(value: Any) -> bool:
    """Return whether the tracer treats the value as an array.

    Subclasses of `np.ndarray` other than `np.memmap` give operations a meaning of their own, and so do not count.
    """
    kind = type(value)
    return kind is LazyArray or kind is np.ndarray or kind is Tensor or kind is np.memmap or issubclass(kind, Expr)


_IMMUTABLE_TYPES = frozenset(
    (type(None), type(Ellipsis), type(NotImplemented), bool, int, float, complex, str, bytes, range, np.finfo, np.iinfo)
)


def is_immutable(value: Any) -> bool:
    """Return whether the value can never change, and nothing done with it runs a user's code.

    A traced number counts, alone or as an item.
    """
    kind = type(value)
    if kind in _IMMUTABLE_TYPES or kind is TracedNumber:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_immutable, value))
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if issubclass(kind, np.generic | np.dtype):
        return kind is not np.void and not is_heap_type(kind)
    return kind is types.UnionType or (issubclass(kind, type) and not is_heap_type(value))
