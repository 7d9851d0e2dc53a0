"""Finds the modules, parameters and buffers that a module holds, and names them.

A member is *direct* if only modules, lists, tuples and dicts lie on the way to it. It has a name for each such way,
whatever else refers to it. Any other member is named by the shortest way through named references. What is left is a
*stray*: it has no name that would last from run to run, or may well be another model's, so it is refused.
"""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from exprc.array.live import Live, tensors_in
from exprc.dsl import Expr
from exprc.errors import ArgumentError
from exprc.nn import references
from exprc.nn.parameter import is_abandoned
from exprc.nn.references import leads_nowhere


class Holder:
    """What this file needs of `Module`."""

    def _attributes(self) -> Mapping[str, Any]:
        return vars(self)


_MEMBERS = (Holder, Live)
_DIRECT = (*_MEMBERS, dict, list, tuple)


class Member(NamedTuple):
    name: str
    value: Any
    is_direct: bool


class _Place(NamedTuple):
    """An object, and how the search came to it."""

    value: Any
    key: Any = ""
    position: int = 0  # among what its parent refers to
    parent: _Place | None = None

    def way(self) -> list[_Place]:
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places[::-1]

    def name(self) -> str:
        return ".".join(filter(None, (_key_text(place.key, place.position) for place in self.way())))


def members(root: Holder, is_whole: bool = False) -> list[Member]:
    """All that has a name, with the direct members first, in the order that they were assigned.

    A part of a model may refer to what the rest of it holds. With `is_whole`, only its functions may.
    """
    search = _Search(root)
    _refuse_tensors(root, search.strays(), is_whole)
    return _with_distinct_names(search.found)


def modules(root: Holder) -> list[Any]:
    """Each module once. A stray one that holds no tensor needs no name, and so is among them."""
    search = _Search(root)
    strays = search.strays()
    _refuse_tensors(root, strays, is_whole=False)
    found = [member.value for member in search.found] + [place.value for place in _held_by_no_owner(root, strays)]
    return list({id(x): x for x in found if isinstance(x, Holder)}.values())


class _DirectWalk:
    """Finds the direct members, which in most models are all. It notes what else it passes, and stops at `barrier`."""

    def __init__(self, root: Holder, barrier: Holder | None) -> None:
        self._barrier = barrier
        self._within: set[int] = set()
        self.found: list[Member] = []
        self.others: list[_Place] = []  # with named references that the walk does not follow
        self.unnamed: list[_Place] = []
        self._classes: set[type] = {dict, list, tuple}
        self._visit(root, "")

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, _MEMBERS):
            self.found.append(Member(name, value, True))
        elif type(value) in (dict, list, tuple) and leads_nowhere(value):
            return
        if value is self._barrier:
            return
        if isinstance(value, Live):
            if not all(map(leads_nowhere, getattr(value, "__dict__", {}).values())):
                self.others.append(_Place(value, name))
            return
        kind, prefix = type(value), f"{name}." if self._within else ""
        if not _is_plain(kind):
            self.others.append(_Place(value, name))
        if kind not in self._classes:
            self._classes.add(kind)
            self.unnamed.append(_Place(kind, f"{prefix}__class__"))
        items: Iterable[tuple[Any, Any]]
        if isinstance(value, Holder):
            items = value._attributes().items()
        elif isinstance(value, dict):
            items = value.items()
            self.unnamed += [_Place(key, f"{prefix}<a key>") for key in value if not leads_nowhere(key)]
        else:
            items = enumerate(value)
        self._within.add(id(value))
        for position, (key, item) in enumerate(items):
            if isinstance(item, _DIRECT):
                if id(item) not in self._within:  # else it is a reference back to an owner
                    self._visit(item, prefix + _key_text(key, position))
            elif not leads_nowhere(item):
                self.others.append(_Place(item, prefix + _key_text(key, position)))
        self._within.remove(id(value))


class _Search:
    """Follows the named references from `root`, nearest first, and stops at `barrier`.

    An object that leads back to `root` may be its parent or its trainer, whose other layers are no part of it. So
    names do not pass through such an object, and the search starts again whenever it learns of one.
    """

    def __init__(self, root: Holder, barrier: Holder | None = None) -> None:
        self._root, self._barrier, self._walk = root, barrier, _DirectWalk(root, barrier)
        self._direct = {id(member.value): member.value for member in self._walk.found}
        self._leading_back: dict[int, Any] = {}
        known = -1
        while known < len(self._leading_back):
            known = len(self._leading_back)
            self._run()

    def _run(self) -> None:
        self.found, self._unnamed = [*self._walk.found], [*self._walk.unnamed]
        self._seen = dict(self._direct)  # which keeps the objects, so that no id is used again
        self._passed: list[_Place] = []
        pending = deque(x for x in self._walk.others if id(x.value) in self._direct or self._is_new(x.value))
        while pending:
            value = (place := pending.popleft()).value
            if id(value) in self._leading_back:
                self._unnamed.append(place)
                continue
            if issubclass(type(value), _MEMBERS) and id(value) not in self._direct:
                self.found.append(Member(place.name(), value, False))
            if value is not self._barrier:
                pending += self._follow(place)
        for key in self._leading_back:  # they are left for `strays`
            self._seen.pop(key, None)

    def _follow(self, place: _Place) -> list[_Place]:
        self._passed.append(place)
        inner = [*_named(place.value)]
        if id(place.value) not in self._direct and any(value is self._root for _, value in inner):
            self._leading_back |= {id(x.value): x.value for x in place.way() if id(x.value) not in self._direct}
            return []
        return self._new(place, inner)

    def _new(self, parent: _Place, inner: references.References) -> list[_Place]:
        return [_Place(value, key, n, parent) for n, (key, value) in enumerate(inner) if self._is_new(value)]

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen or leads_nowhere(value):
            return False
        self._seen[id(value)] = value
        return True

    def strays(self) -> list[_Place]:
        """The modules, parameters and buffers that only the other references lead to."""
        found = [place for place in self._passed if _has_abandoned_parameter(place.value)]
        pending = deque(place for place in self._unnamed if self._is_new(place.value))
        for place in self._passed:
            pending += self._new(place, _unnamed(place.value))
        while pending:
            value = (place := pending.popleft()).value
            if issubclass(type(value), _MEMBERS) or _has_abandoned_parameter(value):
                found.append(place)
            pending += self._new(place, [*_named(value), *_unnamed(value)])
        return found


def _is_plain(kind: type) -> bool:
    """Whether its items, or a module's `_attributes()`, are all that an instance holds."""
    return kind in (dict, list, tuple) or (issubclass(kind, Holder) and kind.__basicsize__ == Holder.__basicsize__)


def _is_machinery(value: Any) -> bool:
    """An optimizer, an engine or a training step uses a model's tensors, and has state that is not the model's."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__")).startswith("exprc.")
    return not issubclass(type(value), _MEMBERS) and any(map(references.is_exprcs, type(value).__mro__))


def _named(value: Any) -> references.References:
    if issubclass(type(value), Holder):
        return [*value._attributes().items(), *references.named(value)]
    if issubclass(type(value), Live):
        return [*getattr(value, "__dict__", {}).items()]
    if _is_machinery(value):  # all that counts is what `jit`, `grad` or `custom_grad` has wrapped and bound
        return [each for each in references.attributes(value).items() if each[0] in ("__wrapped__", "func", "args")]
    return references.named(value)


def _unnamed(value: Any) -> references.References:
    if _is_machinery(value):
        return []
    found = [*references.unnamed(value)]
    if issubclass(type(value), type) and issubclass(value, Holder):
        # A method may call another model, such as a teacher. A parameter that it uses by itself is no model's.
        for name, method in references.class_attributes(value):
            variables = references.variables_of(method) if type(method) is FunctionType else ()
            found += [(f"{name}.{place}", x) for place, x in variables if issubclass(type(x), Live)]
    return found


def _has_abandoned_parameter(value: Any) -> bool:
    """As in `self.weight = nn.Parameter(values) * 0.02`, which keeps a formula and drops the parameter."""
    return type(value) is Expr and any(map(is_abandoned, tensors_in(value)))


def _key_text(key: Any, position: int) -> str:
    if type(key) is str:
        return key
    return str(position) if " at 0x" in str(key) else str(key)  # an address differs from run to run


def _with_distinct_names(found: list[Member]) -> list[Member]:
    """Keys such as 1 and "1" give one name. The last direct tensor keeps it, and the others get a number after it."""
    if len({member.name for member in found}) == len(found):
        return found
    tensors = [member for member in found if isinstance(member.value, Live)]
    keepers = {x.name: x.value for x in reversed(tensors)} | {x.name: x.value for x in tensors if x.is_direct}
    distinct = []
    for member in found:
        name, count = member.name, 1
        while isinstance(member.value, Live) and keepers.setdefault(name, member.value) is not member.value:
            name, count = f"{member.name}#{count}", count + 1
        distinct.append(member if name == member.name else Member(name, member.value, False))
    return distinct


def _refuse_tensors(root: Holder, strays: list[_Place], is_whole: bool) -> None:
    tensors = [place for place in strays if not isinstance(place.value, Holder)]
    if is_whole and (held := [x for x in tensors if not any(type(y.value) is FunctionType for y in x.way())]):
        raise _refusal(root, held[0])
    if lost := _held_by_no_owner(root, tensors):
        raise _refusal(root, lost[0])


def _refusal(root: Holder, place: _Place) -> ArgumentError:
    where = f"{type(root).__name__}.{place.name()}"
    if not isinstance(place.value, Live):
        return ArgumentError(
            "hidden-parameter",
            f"{where} is a formula of a parameter that nothing holds, which would be neither trained nor saved. "
            "Put the whole formula inside nn.Parameter(...).",
        )
    return ArgumentError(
        "hidden-parameter",
        f"{where} would be neither trained nor saved. Keep it, or the layer that has it, in an attribute of the model "
        "too, or in a list or dict there. If it is another model's, reach that model through weakref.ref.",
    )


# For a module's identity, the owner that last vouched for it. Only a guess, which saves a search of the whole heap.
_likely_owners: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()


def _held_by_no_owner(root: Holder, strays: list[_Place]) -> list[_Place]:
    """Leaves out what a module that holds `root` also holds: a block's lambda may use a weight of the next block."""
    for owner in _possible_owners(root) if strays else ():
        held = set()
        with suppress(AttributeError, ReferenceError, RuntimeError):  # it may be half built, or in another thread's use
            held = {id(member.value) for member in _Search(owner, barrier=root).found}
        if id(root) in held and any(id(place.value) in held for place in strays):
            _likely_owners[id(root)] = owner
            if not (strays := [place for place in strays if id(place.value) not in held]):
                break
    return strays


def _possible_owners(root: Holder) -> Iterator[Holder]:
    """A module does not know what holds it, so any in the process may."""
    if (likely := _likely_owners.get(id(root))) is not None:
        yield likely
    yield from [x for x in gc.get_objects() if issubclass(type(x), Holder) and x is not root]
