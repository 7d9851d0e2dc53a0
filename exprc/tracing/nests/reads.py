"""Finds the values that a nest takes from outside, and says what its kernel depends on in each.

A *read* leads to one such value from a variable, or from an earlier read. A kernel serves any call on which each of its
reads gives a value of the same *signature*.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber
from exprc.tracing.host_calls import purity
from exprc.tracing.nests.values import DTYPES, Known
from exprc.tracing.python import attributes, containers, variables
from exprc.tracing.values.introspection import MISSING, cell_value, is_heap_type
from exprc.tracing.values.proxies import PROXY_TYPES, LazyArray, is_immutable, to_real

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# An axis of up to this length is compiled in, so that loops over it unroll. Each such length makes another kernel.
MAX_FIXED_LENGTH = 4
MAX_ITEMS = 64  # A tuple of up to this many items is read item by item.
MAX_TEXT = 256
MAX_NESTING = 3  # This limits the lists inside a list from outside.


class Step(enum.Enum):
    """A Step says how a read gets its value from that of its parent, and from its key."""

    START = enum.auto()  # It has no parent. It is a variable, or the function itself.
    NAMESPACE = enum.auto()  # These are the globals of a function.
    GLOBAL = enum.auto()  # The parent is a namespace.
    CELL = enum.auto()  # This is the cell of one of a function's free variables.
    CONTENTS = enum.auto()  # The parent is a cell.
    DEFAULT = enum.auto()  # This is the default of a function's parameter.
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    LENGTH = enum.auto()  # The key says whether it is compiled in.
    ITEM_TYPES = enum.auto()  # The parent is a list, and this gives `ItemTypes`.
    CONSTANT = enum.auto()  # It has no parent, and gives its key.
    SYMBOL = enum.auto()  # It has no parent. It is the address of one of the C functions of `np.random`.


# Another thread, or a signal's handler, may change what these steps give while a loop runs.
CHANGEABLE = (Step.GLOBAL, Step.CONTENTS, Step.ATTRIBUTE, Step.ITEM, Step.LENGTH)
FUNCTION = ".function"  # This is the key of the read that starts from the nest's function.


class Read(NamedTuple):
    step: Step
    parent: int
    key: Any


class ArraySignature(NamedTuple):
    kind: type
    lengths: tuple[int | None, ...]  # Only the short ones are given.
    is_contiguous: bool
    has_contiguous_rows: bool
    is_ordered: bool


class ItemTypes(NamedTuple):
    """This says what a list holds: numbers of these kinds and None, or else lists or tuples of what `inner` says."""

    kinds: frozenset[type]
    inner: tuple[ItemTypes, ...] = ()


def item_types_of(items: Sequence[Any], depth: int = 0) -> ItemTypes | None:
    """Return None if a kernel cannot copy the list."""
    kinds: frozenset[Any] = frozenset(map(type, items))
    if kinds & PROXY_TYPES:
        kinds = frozenset([signature_of(item) if type(item) in PROXY_TYPES else type(item) for item in items])
    if kinds - {types.NoneType} <= DTYPES.keys():
        return ItemTypes(kinds)
    if kinds == {list} and depth < MAX_NESTING:
        parts: list[Sequence[Any]] = [[each for item in items for each in item]]
    elif kinds == {tuple} and len(set(map(len, items))) == 1 and depth < MAX_NESTING:
        parts = list(zip(*items, strict=True))
    else:
        return None
    inner = [item_types_of(part, depth + 1) for part in parts]
    return None if None in inner else ItemTypes(kinds, tuple(filter(None, inner)))


@functools.cache
def _symbol(name: str) -> int | None:
    function = getattr(ctypes.CDLL(np.random._generator.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def follow(read: Read, found: Sequence[Any] | Mapping[int, Any], starts: Mapping[str, Any]) -> Any:
    """Return the read's value or MISSING, given those of the earlier reads. This runs no code of the user's."""
    if read.step is Step.START:
        return starts.get(read.key, MISSING)
    if read.step is Step.CONSTANT:
        return read.key
    if read.step is Step.SYMBOL:
        return _symbol(read.key)
    parent, key = found[read.parent], read.key
    match read.step:
        case Step.LENGTH:
            return len(parent)
        case Step.ITEM_TYPES:
            return item_types_of(parent)
        case Step.NAMESPACE:
            return parent.__globals__
        case Step.GLOBAL:
            return parent.get(key, _built_ins(parent).get(key, MISSING))
        case Step.CELL:
            return parent.__closure__[parent.__code__.co_freevars.index(key)]
        case Step.CONTENTS:
            return cell_value(parent)
        case Step.DEFAULT:
            return defaults_of(parent.__code__, parent.__defaults__, parent.__kwdefaults__).get(key, MISSING)
        case Step.ATTRIBUTE:
            return getattr(parent, key, MISSING) if attributes.only_fetches(parent, key) else MISSING
    if type(parent) is dict:
        return parent.get(key, MISSING)
    base: Any = list if type(parent) is list else tuple
    return base.__getitem__(parent, key) if key < base.__len__(parent) else MISSING


def follow_with_guards(tracer: Tracer, read: Read, found: Sequence[Any], starts: Mapping[str, Any]) -> Any:
    """Do what `follow` does, but as traced code would, so that a replay makes the same read."""
    value = follow(read, found, starts)
    # The runtime checks each item as it copies a list.
    if read.step in (Step.START, Step.CONSTANT, Step.SYMBOL, Step.ITEM_TYPES):
        return value
    if value is MISSING:
        tracer.stop_recording(f"a loop names `{read.key}`, which is not there")
        return value
    parent, key = found[read.parent], read.key
    is_local = read.step in (Step.NAMESPACE, Step.CELL, Step.DEFAULT) and _is_local(tracer, parent)
    match read.step:
        case Step.NAMESPACE if not is_local:
            with tracer.recorded() as recording:
                recording.guards.read_globals(parent)
        case Step.GLOBAL:
            return variables.read_global(tracer, parent, _built_ins(parent), key)
        case Step.CELL if not is_local or id(value) in tracer.outside_cells:
            own = parent, parent.__code__.co_freevars.index(key)
            _, *first = tracer.outside_cells.setdefault(id(value), (value, *own))
            return tracer.observe(value, "{}.__closure__[{}]", *(first if is_local else own))
        case Step.CONTENTS if id(parent) in tracer.outside_cells:
            return tracer.observe(value, "{}.cell_contents", parent)
        case Step.DEFAULT if not is_local:
            positional = tracer.observe(parent.__defaults__, "{}.__defaults__", parent)
            by_keyword = tracer.observe(parent.__kwdefaults__, "{}.__kwdefaults__", parent)
            return defaults_of(parent.__code__, positional, by_keyword and containers.as_dict(tracer, by_keyword))[key]
        case Step.ATTRIBUTE:
            return attributes.read(tracer, parent, key)
        case Step.LENGTH if type(parent) is list and parent not in tracer.local_objects:
            return tracer.observe(value, "len({})", parent)
        case Step.ITEM:
            return containers.item(tracer, parent, key)
    return value


def _is_local(tracer: Tracer, function: Any) -> bool:
    return function in tracer.local_objects or not (tracer.recording and tracer.recording.sources.variable_of(function))


def _built_ins(namespace: dict[str, Any]) -> dict[str, Any]:
    built_ins: Any = namespace.get("__builtins__", {})
    return built_ins if isinstance(built_ins, dict) else vars(built_ins)


def defaults_of(code: types.CodeType, positional: Any, by_keyword: Any) -> dict[str, Any]:
    """Return a function's defaults by the names of their parameters."""
    names = reversed(code.co_varnames[: code.co_argcount])
    return dict(zip(names, reversed(positional or ()), strict=False)) | (by_keyword or {})


def signature_of(value: Any) -> object:
    """Return all that a kernel may assume about the value. A lazy array is taken to become one in C order."""
    value = to_real(value)
    kind = type(value)
    if kind is LazyArray:
        expr = value._expr
        if value._is_dense or value._is_dsl or value._library is not None or not isinstance(expr, Expr):
            return LazyArray
        value = np.empty((), expr.dtype)
        return value.dtype.type if mutation.is_number(expr) else _array_signature(value, expr.shape)
    if kind is np.ndarray:
        return _array_signature(value, value.shape)
    if kind is ItemTypes:
        return value
    if is_known(value):
        return Known(value)
    if kind is types.FunctionType:
        return kind, Known(value.__code__)
    return kind if kind in DTYPES else (weakref.ref(kind), len(value) if kind is tuple else None)


def is_sequence(value: Any) -> bool:
    """Return whether it is a list, a tuple or a named tuple."""
    kind = type(value)
    return kind in (tuple, list) or (kind.__bases__ == (tuple,) and "_fields" in vars(kind))


def _array_signature(array: Any, shape: tuple[int, ...]) -> object:
    if not shape or array.dtype.type not in DTYPES or not array.dtype.isnative:
        return np.ndarray
    lengths = tuple([length if 0 < length <= MAX_FIXED_LENGTH else None for length in shape])
    if array.flags.c_contiguous:
        return ArraySignature(array.dtype.type, lengths, True, True, True)
    steps = [abs(stride) for stride, length in zip(array.strides, shape, strict=True) if length > 1]
    has_contiguous_rows = array.strides[-1] == array.itemsize
    return ArraySignature(array.dtype.type, lengths, False, has_contiguous_rows, steps == sorted(steps, reverse=True))


def magnitude_of(value: Any) -> int:
    """Return about how large an array, a string or an integer is. That may change whether a nest is worth compiling."""
    is_varying, value = type(value) is TracedNumber, to_real(value)
    if type(value) is LazyArray and isinstance(value._expr, Expr):
        value = value._expr
    elif type(value) is int:
        return -1 if is_varying else min(abs(value).bit_length() // 2, 10)
    elif type(value) is str:
        return len(value).bit_length() // 2
    elif type(value) is not np.ndarray:
        return 0
    return int(value.size).bit_length() // 2


def is_known(value: Any) -> bool:
    """Return whether a kernel may be compiled for this very object, and keep it alive."""
    kind = type(value)
    if value is MISSING or value is None or kind is bool or kind is types.ModuleType:
        return True
    if kind is str:
        return len(value) <= MAX_TEXT
    if kind is int:
        return not -(2**63) <= value < 2**63
    if (generator := purity.generator_of(value)) is not None:
        return generator is purity.global_generator()
    if kind is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
        return True
    if issubclass(kind, type):
        return value is np.ndindex or not is_heap_type(value)
    return (issubclass(kind, np.dtype) and is_immutable(value)) or purity.is_numpys(value)
