"""This module notices a parameter or buffer that a plain value has replaced inside a list, a dict or another object.

No `Module` sees such an assignment. So each notes its members whenever it can, and the next search compares them.
"""

from __future__ import annotations

import numbers
import weakref
from contextlib import suppress
from typing import Any

from exprc.dsl import Expr, Tensor, TensorRef, untraced
from exprc.errors import DTypeError
from exprc.nn.members.history import Slot, history_of, up_to_date
from exprc.nn.members.references import key_text, leads_nowhere
from exprc.nn.members.search import MEMBERS, UNSETTLED, Holder, Member, Search, list_length, named_references


@untraced("prepares")
def note_members(root: Holder) -> None:
    """Record the module's members before it is called, because the call may put an array in the place of one."""
    if id(root) not in up_to_date:
        with suppress(*UNSETTLED):
            remember(root, Search(root).found)


def note_attribute(root: Holder, name: str, old: Any, new: Any) -> None:
    """Record the members that an attribute leads to, before `new` replaces `old` in it.

    After `del` or None, the attribute starts afresh.
    """
    is_member = issubclass(type(new), MEMBERS)
    values = [x for x in (old, None if is_member else new) if _may_lead_to_members(x)]
    if old is None:
        slots = history_of(root).slots
        for stale in [x for x in slots if x.startswith(f"{name}.")]:
            del slots[stale]
    for value in values:
        stand_in = Holder()  # it has this one attribute, so that the others are not searched
        vars(stand_in)[name] = value
        with suppress(*UNSETTLED):
            found = Search(stand_in, barrier=root).found
            remember(root, [Member("", root, True), *found[1:]])
    if values or is_member:
        up_to_date.discard(id(root))


def _may_lead_to_members(value: Any) -> bool:
    return type(value) not in (Expr, Tensor) and not leads_nowhere(value)


def remember(root: Holder, found: list[Member]) -> None:
    """Record the members. A tensor in a list, a dict or another object gets a slot in the nearest module's history."""
    holders = {x.name: x.value for x in reversed(found) if isinstance(x.value, Holder)}
    tensors = [x for x in found if isinstance(x.value, TensorRef)]
    history_of(root).tensors.update([x.value.data for x in tensors])
    for name, value, _, length in tensors:
        prefix = name.rpartition(".")[0]
        if prefix not in holders:  # `Module.__setattr__` protects a tensor that is an attribute itself
            while prefix not in holders:
                prefix = prefix.rpartition(".")[0]
            inner = name.removeprefix(f"{prefix}.") if prefix else name
            history_of(holders[prefix]).slots[inner] = Slot(weakref.ref(value), length)
    for holder in holders.values():
        history_of(holder)  # this arranges for it to leave `up_to_date` when it is gone
        up_to_date.add(id(holder))


def refuse_rebound(root: Holder, found: list[Member]) -> None:
    """Raise if a slot that held a parameter or buffer has a plain value, as after `self.stats.mean = 0.9 * ...`."""
    names = {member.name for member in found}
    present = {id(member.value) for member in found}
    for prefix, holder, *_ in found:
        slots = history_of(holder).slots if isinstance(holder, Holder) else {}
        for name, slot in [*slots.items()]:
            full_name = f"{prefix}.{name}" if prefix else name
            if full_name in names:
                continue
            container, value = _at(holder, name)
            # A list's items move when one is inserted or removed, which replaces nothing.
            has_shifted = slot.list_length and (list_length(container) < slot.list_length or id(slot.held()) in present)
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
    """Return the container that this dotted name leads into, and the value that it has there. Both may be None."""
    pending: list[tuple[Any, str]] = [(holder, name)]
    while pending:
        container, rest = pending.pop()
        for position, (key, value) in enumerate(named_references(container)):
            text = key_text(key, position)
            if text == rest:
                return container, value
            if rest.startswith(f"{text}.") and not issubclass(type(value), Holder):
                pending.append((value, rest[len(text) + 1 :]))
    return None, None


def _is_data(value: Any) -> bool:
    """Return whether the value is an array, an expression or a number, and no parameter or buffer."""
    kind = type(value)
    if issubclass(kind, TensorRef):
        return False
    return issubclass(kind, Expr | Tensor | numbers.Number) or hasattr(kind, "__array__")
