"""What each module is known to have held. It is kept beside the module, so that no copy or pickle takes it along."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exprc import Tensor
from exprc.array.tensor_ref import TensorRef


class Slot(NamedTuple):
    """A place inside one of a module's attributes where a parameter or buffer was seen."""

    held: "weakref.ref[TensorRef]"
    length: int  # of the list that it was in, or 0


@dataclass
class History:
    slots: dict[str, Slot] = field(default_factory=dict)  # by the name within the module
    tensors: "weakref.WeakSet[Tensor]" = field(default_factory=weakref.WeakSet)  # its parts' too


_histories: dict[int, History] = {}  # by identity, since a module that is a dataclass has no hash
# The modules that were searched since the last parameter or buffer was made, and so have none that is new.
up_to_date: set[int] = set()


def history_of(module: Any) -> History:
    if (history := _histories.get(id(module))) is None:
        history = History()
        if type(module).__weakrefoffset__:  # a module that is a tuple cannot say when it is gone
            _histories[id(module)] = history
            weakref.finalize(module, _forget, id(module))
    return history


def _forget(identity: int) -> None:
    _histories.pop(identity, None)
    up_to_date.discard(identity)


def was_a_member(tensor: Tensor) -> bool:
    """Of a module that still exists."""
    return any(tensor in history.tensors for history in _histories.copy().values())
