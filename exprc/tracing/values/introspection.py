"""Looks into Python's objects without running their code, and names classes and callables for messages."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

# This stands for the absence of a value, where None could be the value.
MISSING: Any = object()

_IMMUTABLE_TYPE_FLAG = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE


def is_heap_type(kind: type) -> bool:
    """Return whether the class can be changed, as one that a `class` statement made can.

    The scalar types of ml_dtypes count as built in, like NumPy's own.
    """
    return not kind.__flags__ & _IMMUTABLE_TYPE_FLAG and kind.__module__ != "ml_dtypes"


def calls_python(ufunc: np.ufunc) -> bool:
    """Return whether `np.frompyfunc` has made the ufunc, so that it runs a Python function for each element."""
    return ufunc.ntypes == 1 and "O" in ufunc.types[0]


def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    """Return the descriptors of the `__slots__` that the class and its bases declare."""
    slots = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots += [member for member in vars(base).values() if type(member) is types.MemberDescriptorType]
    return slots


def slot_value(slot: types.MemberDescriptorType, owner: object) -> Any:
    """Return what the owner holds in the slot, or MISSING if that is unset."""
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def cell_value(cell: types.CellType) -> Any:
    """Return what a closure's cell holds, or MISSING if its variable is unbound."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def instance_dict(value: object) -> dict[str, Any]:
    """Return the object's `__dict__`, or an empty dict if it has none."""
    attributes: dict[str, Any] = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return attributes


def type_name(kind: type) -> str:
    """Return the class's name as Python's own error messages give it."""
    is_qualified = not is_heap_type(kind) and kind.__module__ != "builtins"
    return f"{kind.__module__}.{kind.__name__}" if is_qualified else kind.__name__


def name_of(function: Any) -> str:
    """Return the callable's name for a report or a message, such as `np.add.reduce`."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{name_of(owner)}.{function.__name__}"
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__
    module = "numpy" if vars(np).get(str(name)) is function else str(getattr(function, "__module__", ""))
    return f"np{module.removeprefix('numpy')}.{name}" if module.startswith("numpy") else str(name)
