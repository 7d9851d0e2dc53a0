"""Looks into Python objects."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

MISSING: Any = object()


def is_heap_type(kind: type) -> bool:
    """Whether the class can be changed, as one that a `class` statement made can."""
    immutable = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
    return not kind.__flags__ & immutable and kind.__module__ != "ml_dtypes"


def type_name(kind: type) -> str:
    """How Python's own messages name a class."""
    is_qualified = not is_heap_type(kind) and kind.__module__ != "builtins"
    return f"{kind.__module__}.{kind.__name__}" if is_qualified else kind.__name__


def name_of(function: Any) -> str:
    """How a report names a callable."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{name_of(owner)}.{function.__name__}"
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__
    module = "numpy" if getattr(np, str(name), None) is function else str(getattr(function, "__module__", ""))
    return f"np{module.removeprefix('numpy')}.{name}" if module.startswith("numpy") else str(name)


def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for base in classes for x in vars(base).values() if type(x) is types.MemberDescriptorType]


def slot_value(slot: types.MemberDescriptorType, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def instance_dict(value: object) -> dict[str, Any]:
    """The object's own attributes, found without running its code."""
    attributes: dict[str, Any] = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return attributes


def calls_python(ufunc: np.ufunc) -> bool:
    """Whether `frompyfunc` has made it."""
    return ufunc.ntypes == 1 and "O" in ufunc.types[0]
