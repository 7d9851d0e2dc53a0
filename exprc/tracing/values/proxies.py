"""What the variables of a traced function hold: real objects, and stand-ins for those that are not computed yet."""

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
    from exprc.tracing.array_calls.operations import ViewOrigin


class LazyArray:
    """An array or a NumPy scalar that has not been computed.

    Only hooks look at one, and it is replaced wherever unseen code could find it. One that still outlives its
    computation, say on the stack of a suspended generator, passes everything on to its value.
    """

    __slots__ = ("__weakref__", "_expr", "_is_dense", "_is_dsl", "_library", "_number", "_on_use", "_origin", "_value")

    def __init__(self, expr: Any, number: int, *, is_dsl: bool, is_dense: bool, library: Any = None) -> None:
        self._expr = expr  # an `Expr`, or a `Selection`
        self._number = number
        self._is_dsl = is_dsl  # undecorated, the function would have an expression here
        self._is_dense = is_dense  # it stands for something that has no views and no memory order, such as a tensor
        self._library = library  # another library's array whose type and labels it has
        self._origin: ViewOrigin | None = None  # for a view, the operation that takes it
        self._value: Any = None
        # For one of Python's own numbers, which no formula can stand for: what computes it when it is used.
        self._on_use: Callable[[LazyArray], None] | None = None

    def _computed(self) -> Any:
        if self._value is None:
            raise ArgumentError(
                "traced-value",
                "code that exprc cannot see into uses an array that has no values: a gradient is being taken "
                "through it, or it is a Dask array. Pass it through exprc.stop_gradient, or use it outside.",
            )
        return to_real(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._computed(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._computed(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        self._computed()
        return getattr(ufunc, method)(*to_real(inputs), **{name: to_real(x) for name, x in options.items()})

    def __repr__(self) -> str:
        return repr(self._expr if self._value is None else self._computed())


def _passed_on(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda self, other: function(other, self._computed())
    return lambda self, *others: function(self._computed(), *to_real(others))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(LazyArray, f"__r{_name}__", _passed_on(getattr(operator, f"__{_name}__"), is_reflected=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(LazyArray, _method, _passed_on(getattr(operator, _method)))
for _name in "lt le gt ge eq ne neg pos abs invert index getitem setitem contains".split():  # noqa: SIM905
    setattr(LazyArray, f"__{_name}__", _passed_on(getattr(operator, f"__{_name}__")))
for _builtin in (bool, int, float, complex, len, iter, str, format, round, hash):
    setattr(LazyArray, f"__{_builtin.__name__}__", _passed_on(_builtin))


@dataclass(frozen=True)
class Method:
    """Calls the method of this name on its first argument, be that an expression or a real array."""

    __name__: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.__name__)(*args, **kwargs)


@dataclass(frozen=True)
class Property:
    """Reads the attribute of this name."""

    __name__: str

    def __call__(self, owner: Any) -> Any:
        return getattr(owner, self.__name__)


class BoundMethod:
    """A method of an array or of a traced number."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(to_real(self.owner), self.name)(*args, **kwargs)


@dataclass(frozen=True)
class ReplayConstant:
    """In a line of a replay, it stands for an object that is the same on every call."""

    value: Any


@dataclass(frozen=True, eq=False)
class LongList:
    """An operand that is a long list of numbers from outside. It goes to NumPy whole, with no guard for each item."""

    items: list[Any]


PROXY_TYPES = frozenset((LazyArray, TracedNumber, BoundMethod))


def unwrap_computed(value: Any) -> Any:
    """The value of a lazy array that has been computed since. Anything else is given back as it is."""
    if type(value) is not LazyArray:
        return value
    if value._on_use is not None and value._value is None:
        value._on_use(value)
    return value if value._value is None else value._value


def to_real(value: Any) -> Any:
    """What the undecorated function would have here, as far as that is computed. Lists and the like are left alone."""
    kind = type(value)
    if kind is LazyArray:
        return value if value._value is None else to_real(value._value)
    if kind is TracedNumber:
        return value._value
    if kind is BoundMethod:
        return getattr(owner, value.name, value) if type(owner := to_real(value.owner)) is not LazyArray else value
    if kind is slice and not PROXY_TYPES.isdisjoint(map(type, bounds := (value.start, value.stop, value.step))):
        return slice(*map(to_real, bounds))
    if issubclass(kind, tuple):
        items = [*map(to_real, tuple.__iter__(value))]
        return value if all(map(operator.is_, items, tuple.__iter__(value))) else with_items(value, items)
    return value


def with_items(original: tuple[Any, ...], items: list[Any]) -> Any:
    """A tuple of the same class with other items. It shares the original's attributes."""
    made = tuple.__new__(type(original), items)
    if type(original).__dictoffset__:
        object.__setattr__(made, "__dict__", object.__getattribute__(original, "__dict__"))
    return made


def tree_map(function: Callable[[Any], Any], value: Any) -> Any:
    """An operation's argument, with the function applied to all that its tuples, lists and slices hold."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([tree_map(function, item) for item in value])
    return slice(*tree_map(function, (value.start, value.stop, value.step))) if kind is slice else function(value)


def tree_leaves(value: Any) -> list[Any]:
    """What `tree_map` would apply a function to."""
    found: list[Any] = []
    tree_map(found.append, value)
    return found


def is_array(value: Any) -> bool:
    """Whether the tracer takes it for an array. Subclasses have a meaning of their own, and so are not."""
    kind = type(value)
    return kind is LazyArray or kind is np.ndarray or kind is Tensor or kind is np.memmap or issubclass(kind, Expr)


_SIMPLE = frozenset(
    (type(None), type(Ellipsis), type(NotImplemented), bool, int, float, complex, str, bytes, range, np.finfo, np.iinfo)
)


def is_immutable(value: Any) -> bool:
    """Whether it can never change, and nothing done with it runs a user's code. It may hold traced numbers."""
    kind = type(value)
    if kind in _SIMPLE or kind is TracedNumber:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_immutable, value))
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if issubclass(kind, np.generic | np.dtype):
        return kind is not np.void and not is_heap_type(kind)
    return kind is types.UnionType or (issubclass(kind, type) and not is_heap_type(value))
