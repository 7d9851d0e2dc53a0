"""Keeps values in a kernel's variables, so that they can be loaded where several paths meet.

Values of one *family*, such as all floats or all matrices of one dtype, are kept in the same variables. A *form* is a
value in which the operands that differ between the paths are unknown, and so have to be loaded. A *place* is any
hashable name under which a value is kept.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial.builder import SerialBuilder, literal
from exprc.ir.serial.kernel import Operand, Set, Temporary, Variable
from exprc.tracing.nests.findings import ListType
from exprc.tracing.nests.values import (
    Array,
    Character,
    Either,
    Known,
    List,
    LocalFunction,
    Number,
    Outside,
    Range,
    Table,
    Tuple,
    Unsupported,
    Value,
    described,
)

_UNKNOWN = -1  # This is the number of a form's unknown operands.
MAX_MEMBERS = 6
ITEM = "item"  # This is the place of a list's item within its record.


def members_of(value: Value) -> tuple[Value, ...]:
    return value.members if isinstance(value, Either) else (value,)


def operands_of(value: Value) -> tuple[Operand, ...]:
    match value:
        case Number(_, parts):
            return parts
        case Character(code_point):
            return (code_point,)
        case Array():
            return value.slot, value.is_view, value.pointer, *value.shape, *value.strides
        case List(_, pointer):
            return (pointer,)
        case Table(entries):
            return (entries.pointer,)
        case Range():
            return value.start, value.stop, value.step, value.count
    return ()


def _with_operands(value: Value, operands: Sequence[Operand]) -> Value:
    match value:
        case Number(kind):
            return Number(kind, tuple(operands))
        case Character():
            return Character(*operands)
        case Array():
            slot, is_view, pointer, *axes = operands
            shape, strides = tuple(axes[: len(value.shape)]), tuple(axes[len(value.shape) :])
            return replace(value, slot=slot, is_view=is_view, pointer=pointer, shape=shape, strides=strides)
        case List():
            return List(value.type.shared, operands[0], value.kind)
        case Table(entries, kind):
            return Table(List(entries.type.shared, operands[0]), kind)
        case Range():
            return Range(*operands)
    return value


def _family(value: Value) -> Hashable:
    match value:
        case Number(kind):
            return kind
        case Array(kind, _, shape):
            return Array, kind, len(shape)
        case Tuple(items, kind):
            return kind, len(items)
        case List(_, _, kind) | Table(_, kind):
            return List, kind
        case Range() | Character():
            return type(value).__name__
        case Known() | Outside() | LocalFunction():
            return value
    raise Unsupported(f"it keeps {described(value)} that may differ from one path or trip to another")


def _unknown(dtype: DType) -> Temporary:
    return Temporary(_UNKNOWN, dtype)


def forgetting(value: Value, is_forgotten: Callable[[Operand], bool]) -> Value:
    """Return the form in which these operands are unknown."""
    match value:
        case Either(_, members):
            return Either(_unknown(INT64), tuple([forgetting(member, is_forgotten) for member in members]))
        case Tuple(items, kind):
            return Tuple(tuple([forgetting(item, is_forgotten) for item in items]), kind)
    return _with_operands(value, [_unknown(x.dtype) if is_forgotten(x) else x for x in operands_of(value)])


def before(number: int, value: Value) -> Value:
    """Return the form that knows only the temporaries which are older than this number."""
    return forgetting(value, lambda operand: isinstance(operand, Temporary) and operand.number >= number)


def joined(values: Sequence[Value], since: int) -> Value:
    """Return the form that fits all these values. The temporaries from the number `since` on belong to one path."""
    families: dict[Hashable, list[Value]] = {}
    for value in values:
        for member in members_of(value):
            families.setdefault(_family(member), []).append(member)
    if len(families) > MAX_MEMBERS:
        raise Unsupported(f"a variable takes over {MAX_MEMBERS} types")
    members = tuple([_joined_family(family, since) for family in families.values()])
    return members[0] if len(members) == 1 else Either(_unknown(INT64), members)


def _joined_family(values: Sequence[Value], since: int) -> Value:
    first = values[0]
    if isinstance(first, Tuple):
        columns = zip(*[value.items for value in values if isinstance(value, Tuple)], strict=True)
        return Tuple(tuple([joined(column, since) for column in columns]), first.kind)
    lists = [value.entries if isinstance(value, Table) else value for value in values]
    for earlier, later in itertools.pairwise([value.type for value in lists if isinstance(value, List)]):
        kept, merged = earlier.shared, later.shared
        if merged is not kept:
            merged.merge_into(kept)
            if merged.item is not None:
                widen(kept, merged.item)
    if arrays := [value for value in values if isinstance(value, Array)]:
        origins = tuple(sorted({origin for array in arrays for origin in array.origins}))
        first = replace(arrays[0], origins=origins, is_ordered=all(array.is_ordered for array in arrays))
    operands = zip(*map(operands_of, values), strict=True)
    return before(since, _with_operands(first, [x[0] if len(set(x)) == 1 else _unknown(x[0].dtype) for x in operands]))


def widen(list_type: ListType, item: Value) -> None:
    """Let the lists of this type hold such an item."""
    list_type = list_type.shared
    form = joined([forgetting(each, lambda _: True) for each in (list_type.item, item) if each is not None], 0)
    if not (isinstance(form, List | Array) or _is_plain(form)):
        raise Unsupported(f"a list holds {described(form)}")
    if form != list_type.item:
        list_type.item, list_type.findings.have_changed = form, True


def _is_plain(value: Value) -> bool:
    """Return whether the value leads to no memory and no object, so that a record of words is all of it."""
    match value:
        case Tuple(inner) | Either(_, inner):
            return all(map(_is_plain, inner))
    return isinstance(value, Number | Character | Known)


def _keys(place: Hashable, member: Value) -> list[Hashable]:
    """Numbers of one dtype share their keys, so that `float` and `np.float64` differ only in the tag."""
    family = Number if isinstance(member, Number) else _family(member)
    count = len(member.items if isinstance(member, Tuple) else operands_of(member))
    return [(place, family, position) for position in range(count)]


class Variables:
    """The variables of one kernel, by place. A value is kept as operands, each under a key and its dtype."""

    def __init__(self, code: SerialBuilder) -> None:
        self._code = code
        self._variables: dict[Hashable, Variable] = {}
        self._estimates: dict[Variable, int] = {}
        self._tags: dict[Hashable, int] = {}

    def tag_of(self, member: Value) -> int:
        return self._tags.setdefault(_family(member), len(self._tags))

    def store(self, place: Hashable, value: Value) -> None:
        self.write(place, value, self._set)

    def load(self, place: Hashable, form: Value) -> Value:
        """Return the value that has been stored in the place on whichever path has led here."""
        return self.read(place, form, self._get)

    def _variable(self, key: Hashable, dtype: DType) -> Variable:
        if (key, dtype) not in self._variables:
            self._variables[key, dtype] = Variable(self._code.number(), dtype)
        return self._variables[key, dtype]

    def _set(self, key: Hashable, operand: Operand) -> None:
        self._code.emit(Set(variable := self._variable(key, operand.dtype), operand))
        if operand.dtype.is_integer and (estimate := self._code.estimate(operand)) is not None:
            self._estimates.setdefault(variable, estimate)

    def _get(self, key: Hashable, dtype: DType) -> Operand:
        loaded = self._code.get(variable := self._variable(key, dtype))
        if variable in self._estimates:
            self._code.estimates[loaded] = self._estimates[variable]
        return loaded

    # Keeping a value anywhere, such as in a list's record

    def write(self, place: Hashable, value: Value, put: Callable[[Hashable, Operand], None]) -> None:
        put(place, value.tag if isinstance(value, Either) else literal(self.tag_of(value)))
        for member in members_of(value):
            if isinstance(member, Tuple):
                for key, item in zip(_keys(place, member), member.items, strict=True):
                    self.write(key, item, put)
            else:
                for key, operand in zip(_keys(place, member), operands_of(member), strict=True):
                    put(key, operand)

    def read(self, place: Hashable, form: Value, get: Callable[[Hashable, DType], Operand]) -> Value:
        get_once = functools.cache(get)

        def known(key: Hashable, operand: Operand) -> Operand:
            return get_once(key, operand.dtype) if operand == _unknown(operand.dtype) else operand

        def read_member(member: Value) -> Value:
            keys = _keys(place, member)
            if isinstance(member, Tuple):
                return Tuple(
                    tuple([self.read(*pair, get) for pair in zip(keys, member.items, strict=True)]), member.kind
                )
            return _with_operands(member, [*map(known, keys, operands_of(member))])

        if not isinstance(form, Either):
            return read_member(form)
        # Members that share a key must agree on its operand, or storing them again would keep only the last.
        members = [forgetting(x, lambda _: True) if isinstance(x, Number) else x for x in form.members]
        for member in members:  # The two parts of a complex number must be neighbours in a record.
            if isinstance(member, Number) and member.is_complex:
                read_member(member)
        return Either(known(place, form.tag), tuple(map(read_member, members)))

    def layout_of(self, form: Value) -> dict[tuple[Hashable, DType], int]:
        """Return the word that each operand has in the record of a list's item."""
        layout: dict[tuple[Hashable, DType], int] = {}
        self.read(ITEM, form, lambda key, dtype: Temporary(layout.setdefault((key, dtype), len(layout)), dtype))
        return layout
