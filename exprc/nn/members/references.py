"""This module finds what any Python object refers to, without running the object's own code.

A reference is *named* if every run of the program finds it at the same place: an attribute, a key or an index. The
rest, such as the items of a set or the variables of a closure, are whatever else the garbage collector sees.
"""

import dis
import enum
import functools
import gc
import logging
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

import numpy as np

References: TypeAlias = Iterable[tuple[Any, Any]]  # each is a key or a description, and what it leads to

_VALUES = (int, float, str, type(None), bool, complex, bytes)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# These belong to the whole program, and every model in the process could be reached from them.
_PROGRAM_WIDE = (ModuleType, FrameType, CodeType, logging.Logger)
_WEAK = (weakref.ReferenceType, weakref.ProxyType, weakref.CallableProxyType)
_DEAD_ENDS: tuple[type, ...] = (*_VALUES, np.dtype, np.number, np.bool_, range, enum.Enum, *_WEAK, *_PROGRAM_WIDE)
# So many levels of containers are enough for a tokenizer's tables. The bound also ends a cycle.
_MOST_LEVELS = 4


def leads_nowhere(value: Any) -> bool:
    """Return whether the value is sure to lead to no member.

    Containers of numbers and text are tested a whole level at a time, so that a vocabulary costs little.
    """
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if type(value) not in _CONTAINERS:
        return issubclass(type(value), _DEAD_ENDS)
    level = [value]
    for _ in range(_MOST_LEVELS):
        level = gc.get_referents(*level)
        kinds = set(map(type, level)).difference(_VALUES)
        if not kinds:
            return True
        if kinds.difference(_CONTAINERS):
            return False
    return False


def is_exprcs(kind: type) -> bool:
    """Return whether exprc itself defines the class."""
    return str(kind.__module__).startswith("exprc.")


def named(value: Any) -> References:
    """Return the value's items and attributes. Those of a class or a function count as unnamed."""
    kind = type(value)
    if issubclass(kind, type | FunctionType):
        return []
    return [*_items(value), *attributes(value).items()]


def unnamed(value: Any) -> References:
    """Return the value's other references, each with a description. They may repeat the named ones."""
    kind = type(value)
    if kind is FunctionType:
        return [*captured_by(value), *globals_of(value), *vars(value).items()]
    if issubclass(kind, type):
        return [(name, x) for name, x in class_attributes(value) if not hasattr(type(x), "__get__")]
    place = "<a key>" if issubclass(kind, dict) else f"<in a {kind.__name__}>"
    return [("__class__", kind), *((place, x) for x in gc.get_referents(value))]


def _items(value: Any) -> References:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if kind is MappingProxyType:
        return [*value.items()]
    if issubclass(kind, np.ndarray):
        return enumerate(np.asarray(value).ravel().tolist()) if value.dtype.hasobject else []
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            return enumerate(sequence.__iter__(value))
    return []


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes in the value's `__dict__` and slots. A partial and a bound method have slots."""
    found = {}
    for name, slot in _slots(type(value)):
        with suppress(AttributeError):  # it is empty
            found[name] = slot.__get__(value)
    if type(value).__dictoffset__:
        with suppress(AttributeError):
            found.update(object.__getattribute__(value, "__dict__"))
    return found


def _slots(kind: type) -> list[tuple[str, Any]]:
    fields = [field for base in kind.__mro__[:-1] for field in vars(base).items()]
    return [(name, x) for name, x in fields if type(x) is MemberDescriptorType and name != "__dict__"]


def key_text(key: Any, position: int) -> str:
    """Return the key as text that is the same in every run, which an address and the order of a set are not."""
    if type(key) is str:
        return key
    text = str(key)
    return str(position) if " at 0x" in text else _with_sorted_sets(text, key)


def _with_sorted_sets(text: str, value: Any) -> str:
    """Return `text`, which shows `value`, with the items of each set in it sorted."""
    pending = [value] if "{" in text else []
    seen: dict[int, Any] = {}
    while pending:
        inner = pending.pop()
        if id(inner) in seen or issubclass(type(inner), _DEAD_ENDS):
            continue
        seen[id(inner)] = inner
        if not issubclass(type(inner), set | frozenset):
            pending += [x for _, x in named(inner)]
            continue
        shown = "{" + ", ".join(map(repr, inner)) + "}"
        if shown in text:
            items = sorted(_with_sorted_sets(repr(item), item) for item in inner)
            text = text.replace(shown, "{" + ", ".join(items) + "}")
    return text


def class_attributes(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the attributes and methods that the user wrote in the class and its bases."""
    for base in kind.__mro__:
        if base.__module__ != "builtins" and not is_exprcs(base):
            yield from [(name, x) for name, x in vars(base).items() if name == "__call__" or name[:2] != "__"]


def functions_of(method: Any) -> list[FunctionType]:
    """Return the Python functions that a class attribute runs, through a property and through decorators."""
    found: list[FunctionType] = []
    pending, seen = [method], set[int]()
    while pending:
        value = pending.pop()
        if id(value) in seen or not (callable(value) or hasattr(type(value), "__get__")):
            continue
        seen.add(id(value))
        if type(value) is FunctionType:
            found.append(value)
            pending += [x for _, x in captured_by(value) if type(x) is FunctionType]
        if not issubclass(type(value), type):
            pending += [x for name, x in attributes(value).items() if name in ("__wrapped__", "fget", "func")]
    return found


def captured_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the variables of the function's closure, and its defaults."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield f"<the variable {name}>", cell.cell_contents
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield "<a default>", value


def globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that the function uses. Functions of other files are left out, and so whole libraries are."""
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        if type(value) is not FunctionType or value.__globals__ is function.__globals__:
            yield f"<the global {name}>", value


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _global_names(x)]
    return tuple(dict.fromkeys(own + inner))
