"""This module lists the members of a `Module`, and refuses one that has a tensor which would not be trained or saved.

`search.py` defines what a member, a direct member and a stray are.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from exprc.dsl import TensorRef
from exprc.errors import ArgumentError
from exprc.nn.members.rebinding import refuse_rebound, remember
from exprc.nn.members.search import UNSETTLED, Holder, InMethod, Member, Place, Search


def find_members(root: Holder, is_whole: bool = False) -> list[Member]:
    """Return every member that has a name. The direct ones come first, in the order in which they were assigned.

    A part of a model may refer to what the rest of the model holds. With `is_whole`, only its functions may.
    """
    search = Search(root)
    remember(root, search.found)
    refuse_rebound(root, search.found)
    _refuse_stray_tensors(root, search.strays(), is_whole)
    return _with_distinct_names(search.found)


def find_modules(root: Holder) -> list[Any]:
    """Return each module once. A stray one that holds no tensor needs no name, and so is among them."""
    search = Search(root)
    remember(root, search.found)
    strays = search.strays()
    _refuse_stray_tensors(root, strays, is_whole=False)
    found = [member.value for member in search.found] + [place.value for place in _held_by_no_owner(root, strays)]
    return list({id(x): x for x in found if isinstance(x, Holder)}.values())


def _with_distinct_names(found: list[Member]) -> list[Member]:
    """Rename the tensors that share a name, as those under the keys 1 and "1" do.

    The last direct tensor keeps the name, or else the first tensor does. The others get a number after it.
    """
    if len({member.name for member in found}) == len(found):
        return found
    tensors = [member for member in found if isinstance(member.value, TensorRef)]
    keepers = {x.name: x.value for x in reversed(tensors)} | {x.name: x.value for x in tensors if x.is_direct}
    distinct = []
    for member in found:
        name, count = member.name, 1
        while isinstance(member.value, TensorRef) and keepers.setdefault(name, member.value) is not member.value:
            name, count = f"{member.name}#{count}", count + 1
        distinct.append(member if name == member.name else Member(name, member.value, False))
    return distinct


def _refuse_stray_tensors(root: Holder, strays: list[Place], is_whole: bool) -> None:
    """Raise for a stray tensor, unless it is a member of a larger model that `root` is a part of."""
    tensors = [place for place in strays if not isinstance(place.value, Holder)]
    outside_functions = [place for place in tensors if not _is_behind_a_function(place)] if is_whole else []
    if outside_functions:
        held_by_parents = _held_by_parents(root, strays)
        for place in outside_functions:
            if id(place.value) not in held_by_parents:
                raise _refusal(root, place)
    if lost := _held_by_no_owner(root, tensors):
        raise _refusal(root, lost[0])


def _is_behind_a_function(place: Place) -> bool:
    return any(type(x.value) is FunctionType or type(x.key) is InMethod for x in place.way())


def _held_by_parents(root: Holder, strays: list[Place]) -> set[int]:
    """Return the identities of the members of each parent of `root`.

    A parent is a module that holds `root`, and that an object which both of them hold refers to. Without such a shared
    context, a parent cannot be told from a hidden layer that refers to its owner.
    """
    held: set[int] = set()
    for place in strays:
        if isinstance(place.value, Holder) and id(place.value) not in held:
            search = Search(place.value, barrier=root)
            found = {id(member.value) for member in search.found}
            if id(root) in found and search.shares_a_way_back(place.way()):
                held |= found
    return held


def _refusal(root: Holder, place: Place) -> ArgumentError:
    where = f"{type(root).__name__}.{place.name()}"
    if not isinstance(place.value, TensorRef):
        return ArgumentError(
            "hidden-parameter",
            f"{where} is a formula of a parameter that nothing holds, which would be neither trained nor saved. "
            "Put the whole formula inside nn.Parameter(...). If it is only a kept result, compute it or delete it.",
        )
    is_callback = any(type(x.value) is MethodType for x in place.way())
    weakly = "hold the bound method in a weakref.WeakMethod" if is_callback else "reach that model through weakref.ref"
    return ArgumentError(
        "hidden-parameter",
        f"{where} would be neither trained nor saved. Keep it, or the layer that has it, in an attribute of the model "
        f"too, or in a list or dict there. If it is another model's, {weakly}.",
    )


# This maps a module's identity to the last owner that held one of its strays. It is only a guess, which is checked
# each time, and it saves a search of the whole heap.
_likely_owners: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()


def _held_by_no_owner(root: Holder, strays: list[Place]) -> list[Place]:
    """Return the strays that no module which holds `root` has as members.

    The others are harmless, as when a block's lambda uses a weight of the next block.
    """
    if not strays:
        return strays
    for owner in _possible_owners(root):
        held = set()
        with suppress(*UNSETTLED):
            held = {id(member.value) for member in Search(owner, barrier=root).found}
        if id(root) in held and any(id(place.value) in held for place in strays):
            _likely_owners[id(root)] = owner
            strays = [place for place in strays if id(place.value) not in held]
            if not strays:
                break
    return strays


def _possible_owners(root: Holder) -> Iterator[Holder]:
    """Yield the likely owner, and then every module in the process, because a module does not know what holds it."""
    if (likely := _likely_owners.get(id(root))) is not None:
        yield likely
    yield from [x for x in gc.get_objects() if issubclass(type(x), Holder) and x is not root]
