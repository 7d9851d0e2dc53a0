"""Notices a parameter or buffer that has given way to a plain value inside a list, a dict or another object.

No module sees such an assignment. So each notes its members whenever it can, and they are compared at the next search.
"""

from __future__ import annotations

import numbers
import weakref
from contextlib import suppress
from typing import Any

from exprc import Tensor
from exprc.array.protocol import prepares
from exprc.array.tensor_ref import TensorRef
from exprc.dsl import Expr
from exprc.errors import DTypeError
from exprc.nn.members.history import Slot, history_of, up_to_date
from exprc.nn.members.references import key_text, leads_nowhere
from exprc.nn.members.search import MEMBERS, UNSETTLED, Holder, Member, Search, list_length, named_references


@prepares
def note_members(root: Holder) -> None:
    """Before a call, which may put an array in the place of one."""
    if id(root) not in up_to_date:
        with suppress(*UNSETTLED):
            remember(root, Search(root).found)


def note_attribute(root: Holder, name: str, old: Any, new: Any) -> None:
    """Before an assignment. After `del` or None, the attribute starts afresh."""
    values = [x for x in (old, None if issubclass(type(new), MEMBERS) else new) if _may_lead_to_members(x)]
    if old is None:
        slots = history_of(root).slots
        for stale in [x for x in slots if x.startswith(f"{name}.")]:
            del slots[stale]
    for value in values:
        vars(stand_in := Holder())[name] = value  # so that the other attributes are not searched
        with suppress(*UNSETTLED):
            found = Search(stand_in, barrier=root).found
            remember(root, [Member("", root, True), *found[1:]])
    if values or issubclass(type(new), MEMBERS):
        up_to_date.discard(id(root))


def _may_lead_to_members(value: Any) -> bool:
    return type(value) not in (Expr, Tensor) and not leads_nowhere(value)


def remember(root: Holder, found: list[Member]) -> None:
    """A tensor in a list, a dict or another object goes into the history of the nearest module."""
    holders = {x.name: x.value for x in reversed(found) if isinstance(x.value, Holder)}
    tensors = [x for x in found if isinstance(x.value, TensorRef)]
    history_of(root).tensors.update([x.value.data for x in tensors])
    for name, value, _, length in tensors:
        if (prefix := name.rpartition(".")[0]) not in holders:  # `Module.__setattr__` guards the others
            while prefix not in holders:
                prefix = prefix.rpartition(".")[0]
            inner = name.removeprefix(f"{prefix}.") if prefix else name
            history_of(holders[prefix]).slots[inner] = Slot(weakref.ref(value), length)
    for holder in holders.values():
        history_of(holder)  # whose end takes it out of `up_to_date`
        up_to_date.add(id(holder))


def refuse_rebound(root: Holder, found: list[Member]) -> None:
    """As after `self.stats.mean = 0.9 * self.stats.mean + ...`, an assignment that no module gets to see."""
    names = {member.name for member in found}
    present = {id(member.value) for member in found}
    for prefix, holder, *_ in found:
        slots = history_of(holder).slots if isinstance(holder, Holder) else {}
        for name, slot in [*slots.items()]:
            if (full_name := f"{prefix}.{name}" if prefix else name) in names:
                continue
            container, value = _at(holder, name)
            has_shifted = slot.length and (list_length(container) < slot.length or id(slot.held()) in present)
            if _is_data(value) and not has_shifted:
                where = f"{type(root).__name__}.{full_name}"
                raise DTypeError(
                    "not-a-parameter",
                    f"{where} was a parameter or buffer, and an assignment has put a plain value there, which would be "
                    "neither trained nor saved. Put an nn.Parameter or an nn.Buffer back, and change its values with "
                    "`buffer[...] = value` in a jitted function. To drop it, delete it or assign None.",
                )
            if not issubclass(type(value), TensorRef):
                slots.pop(name, None)


def _at(holder: Holder, name: str) -> tuple[Any, Any]:
    """What has this dotted name now, or None, after the object that holds it."""
    pending: list[tuple[Any, str]] = [(holder, name)]
    while pending:
        container, rest = pending.pop()
        for position, (key, value) in enumerate(named_references(container)):
            if (text := key_text(key, position)) == rest:
                return container, value
            if rest.startswith(f"{text}.") and not issubclass(type(value), Holder):
                pending.append((value, rest[len(text) + 1 :]))
    return None, None


def _is_data(value: Any) -> bool:
    kind = type(value)
    return not issubclass(kind, TensorRef) and (
        issubclass(kind, Expr | Tensor | numbers.Number) or hasattr(kind, "__array__")
    )
