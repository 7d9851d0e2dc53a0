"""This module finds the *members* of a `Module`, which are the modules, parameters and buffers that it holds.

A member is *direct* if only modules, lists, tuples and dicts lie on the way to it. It has a name for each such way,
whatever else refers to it. Any other member is named by the shortest way through named references. What is left is a
*stray*: it has no name that would last from run to run, or may well be another model's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from exprc.dsl import Expr, TensorRef, tensors_in
from exprc.nn.members import references
from exprc.nn.members.history import is_abandoned
from exprc.nn.members.references import key_text, leads_nowhere


class Holder:
    """Holder is the base class of `Module`, and has all that the search needs of one."""

    def __exprc_attributes__(self) -> Mapping[str, Any]:
        """Return the attributes to search for members, under the names that `state_dict` gives them."""
        return vars(self)


MEMBERS = (Holder, TensorRef)
_DIRECT = (*MEMBERS, dict, list, tuple)
# A search raises these when it meets an object that is half built, or that another thread is changing.
UNSETTLED = (AttributeError, ReferenceError, RuntimeError)


class Member(NamedTuple):
    """A Member is a module, a parameter or a buffer, under one of its dotted names."""

    name: str
    value: Any
    is_direct: bool
    list_length: int = 0  # the length of the list or deque that it is in, or 0


class InMethod(str):
    """This type marks the key of something that a method of a class captures."""


class Place(NamedTuple):
    """A Place is an object, together with the reference by which the search came to it."""

    value: Any
    key: Any = ""
    position: int = 0  # its number among its parent's references
    parent: Place | None = None

    def way(self) -> list[Place]:
        """Return the places that lead here, from the outermost one to this one."""
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places[::-1]

    def name(self) -> str:
        return ".".join(filter(None, (key_text(place.key, place.position) for place in self.way())))


class _DirectWalk:
    """A _DirectWalk finds the direct members, which in most models are all that there are.

    It notes the other objects that it passes, for `Search` to follow, and does not go on past `barrier`.
    """

    def __init__(self, root: Holder, barrier: Holder | None) -> None:
        self._barrier = barrier
        self._within: set[int] = set()  # the identities of the objects on the way to the current one
        self.found: list[Member] = []
        self.others: list[Place] = []  # these have named references that the walk does not follow
        self.unnamed: list[Place] = []  # these are classes and keys, which give no name
        self._classes: set[type] = {dict, list, tuple}
        self._visit(root, "")

    def _visit(self, value: Any, name: str, length: int = 0) -> None:
        if isinstance(value, MEMBERS):
            self.found.append(Member(name, value, True, length))
        elif type(value) in (dict, list, tuple) and leads_nowhere(value):
            return
        if value is self._barrier:
            return
        if isinstance(value, TensorRef):
            if not all(map(leads_nowhere, getattr(value, "__dict__", {}).values())):
                self.others.append(Place(value, name))
            return
        kind, prefix = type(value), f"{name}." if self._within else ""
        if not _is_plain(kind):
            self.others.append(Place(value, name))
        if kind not in self._classes:
            self._classes.add(kind)
            self.unnamed.append(Place(kind, f"{prefix}__class__"))
        items: Iterable[tuple[Any, Any]]
        if isinstance(value, Holder):
            items = value.__exprc_attributes__().items()
        elif isinstance(value, dict):
            items = value.items()
            self.unnamed += [Place(key, f"{prefix}<a key>") for key in value if not leads_nowhere(key)]
        else:
            items = enumerate(value)
        self._within.add(id(value))
        for position, (key, item) in enumerate(items):
            if issubclass(type(item), _DIRECT):  # `isinstance` would see through a weak proxy
                if id(item) not in self._within:  # else it is a reference back to an owner
                    self._visit(item, prefix + key_text(key, position), list_length(value))
            elif not leads_nowhere(item):
                self.others.append(Place(item, prefix + key_text(key, position)))
        self._within.remove(id(value))


class Search:
    """A Search follows the named references from `root`, nearest first, and does not go on past `barrier`.

    `found` has the members. An object that leads back to `root` may be its parent or its trainer, whose other layers
    are no part of it. So names do not pass through such an object, and the search starts again whenever it learns of
    one.
    """

    def __init__(self, root: Holder, barrier: Holder | None = None) -> None:
        self._root, self._barrier, self._walk = root, barrier, _DirectWalk(root, barrier)
        self._direct = {id(member.value): member.value for member in self._walk.found}
        self._leading_back: dict[int, Any] = {}
        while True:
            known = len(self._leading_back)
            self._run()
            if len(self._leading_back) == known:
                break

    def _run(self) -> None:
        self.found, self._unnamed = [*self._walk.found], [*self._walk.unnamed]
        self._seen = dict(self._direct)  # it keeps the objects alive, so that no id is used again
        self._passed: list[Place] = []
        pending = deque(x for x in self._walk.others if id(x.value) in self._direct or self._is_new(x.value))
        while pending:
            place = pending.popleft()
            value = place.value
            if id(value) in self._leading_back:
                self._unnamed.append(place)
                continue
            if issubclass(type(value), MEMBERS) and id(value) not in self._direct:
                container = None if place.parent is None else place.parent.value
                self.found.append(Member(place.name(), value, False, list_length(container)))
            if value is not self._barrier:
                pending += self._follow(place)
        for key in self._leading_back:  # they are left for `strays`
            self._seen.pop(key, None)

    def _follow(self, place: Place) -> list[Place]:
        """Return the new places that this one names. If it refers to the root, record its whole way as leading back."""
        self._passed.append(place)
        inner = [*named_references(place.value)]
        if id(place.value) not in self._direct and any(value is self._root for _, value in inner):
            self._leading_back |= {id(x.value): x.value for x in place.way() if id(x.value) not in self._direct}
            return []
        return self._new(place, inner)

    def _new(self, parent: Place, inner: references.References) -> list[Place]:
        return [Place(value, key, n, parent) for n, (key, value) in enumerate(inner) if self._is_new(value)]

    def _is_new(self, value: Any) -> bool:
        """Return whether the value is unseen and may lead to a member. It then counts as seen."""
        if id(value) in self._seen or leads_nowhere(value):
            return False
        self._seen[id(value)] = value
        return True

    def shares_a_way_back(self, way: list[Place]) -> bool:
        """Return whether the root also holds one of these objects, which refers back to it."""
        return any(id(place.value) in self._leading_back for place in way)

    def reached(self) -> list[Any]:
        """Return every object that any reference leads to. This uses the search up, as `strays` does."""
        self.strays()
        return [*self._seen.values()]

    def strays(self) -> list[Place]:
        """Return the modules, parameters and buffers that only the other references lead to.

        Formulas of abandoned parameters are among them. This uses the search up, so call it once.
        """
        found = [place for place in self._passed if _has_abandoned_parameter(place.value)]
        pending = deque(place for place in self._unnamed if self._is_new(place.value))
        for place in self._passed:
            pending += self._new(place, _unnamed(place.value))
        while pending:
            place = pending.popleft()
            value = place.value
            if issubclass(type(value), MEMBERS) or _has_abandoned_parameter(value):
                found.append(place)
            pending += self._new(place, [*named_references(value), *_unnamed(value)])
        return found


def list_length(container: Any) -> int:
    return len(container) if issubclass(type(container), list | deque) else 0


def _is_plain(kind: type) -> bool:
    """Return whether an instance holds nothing but its items, or for a module its `__exprc_attributes__()`."""
    return kind in (dict, list, tuple) or (issubclass(kind, Holder) and kind.__basicsize__ == Holder.__basicsize__)


def _is_machinery(value: Any) -> bool:
    """Return whether the value is one of exprc's own, such as an optimizer, an engine or a training step.

    Those use a model's tensors, and have state that is not the model's.
    """
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__")).startswith("exprc.")
    return not issubclass(type(value), MEMBERS) and any(map(references.is_exprcs, type(value).__mro__))


def named_references(value: Any) -> references.References:
    """Return the named references that the search follows from this value."""
    if issubclass(type(value), Holder):
        return [*value.__exprc_attributes__().items(), *references.named(value)]
    if issubclass(type(value), TensorRef):
        return [*getattr(value, "__dict__", {}).items()]
    if _is_machinery(value):  # all that counts is what `jit`, `grad` or `custom_grad` has wrapped and bound
        return [each for each in references.attributes(value).items() if each[0] in ("__wrapped__", "func", "args")]
    return references.named(value)


def _unnamed(value: Any) -> references.References:
    """Return the references that can lead only to strays. For a layer's class, they include what its methods use."""
    if _is_machinery(value):
        return []
    found = [*references.unnamed(value)]
    if issubclass(type(value), type) and (issubclass(value, Holder) or "<locals>" in value.__qualname__):
        for name, method in references.class_attributes(value):
            for function in references.functions_of(method):
                found += [(InMethod(f"{name}.{place}"), x) for place, x in _used_by_method(function)]
    return found


def _used_by_method(function: FunctionType) -> references.References:
    """Return what a method captures, and the global tensors that it uses.

    It may call another model, such as a teacher, by a global name. A global parameter, though, is no model's.
    """
    if _is_machinery(function):
        return []
    captured = [(place, x) for place, x in references.captured_by(function) if type(x) is not FunctionType]
    return captured + [(place, x) for place, x in references.globals_of(function) if issubclass(type(x), TensorRef)]


def _has_abandoned_parameter(value: Any) -> bool:
    """Return whether the value is a formula whose parameter was dropped, as by `nn.Parameter(values) * 0.02`."""
    return type(value) is Expr and any(map(is_abandoned, tensors_in(value)))
