"""This module records what each `Module` is known to have held.

The record is kept beside the module and not in it, so that no copy or pickle takes it along.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exprc.dsl import Tensor, TensorRef


class Slot(NamedTuple):
    """A Slot is a place inside one of a module's attributes where a parameter or buffer was seen."""

    held: "weakref.ref[TensorRef]"
    list_length: int  # the length of the list that it was in, or 0 if it was in none


@dataclass
class History:
    """A History has one module's slots by their dotted names, and every tensor that it or its parts have held."""

    slots: dict[str, Slot] = field(default_factory=dict)
    tensors: "weakref.WeakSet[Tensor]" = field(default_factory=weakref.WeakSet)


_histories: dict[int, History] = {}  # the key is a module's identity, since one that is a dataclass has no hash
# These modules were searched since the last parameter or buffer was made, and so have none that is new.
up_to_date: set[int] = set()
_parameters_of: "weakref.WeakKeyDictionary[Tensor, weakref.ref[TensorRef]]" = weakref.WeakKeyDictionary()


def history_of(module: Any) -> History:
    """Return the module's history, and start one if it has none."""
    if (history := _histories.get(id(module))) is None:
        history = History()
        if type(module).__weakrefoffset__:  # a module that is a tuple cannot say when it is gone
            _histories[id(module)] = history
            weakref.finalize(module, _forget, id(module))
    return history


def _forget(identity: int) -> None:
    _histories.pop(identity, None)
    up_to_date.discard(identity)


def note_parameter(parameter: TensorRef) -> None:
    """Record that a new parameter stands for its tensor."""
    _parameters_of[parameter.data] = weakref.ref(parameter)


def is_abandoned(tensor: Tensor) -> bool:
    """Return whether the tensor's parameter no longer exists, and was never a member of a module that still does."""
    parameter = _parameters_of.get(tensor)
    if parameter is None or parameter() is not None:
        return False
    return not any(tensor in history.tensors for history in _histories.copy().values())
