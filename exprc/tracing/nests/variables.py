"""Keeps values in a kernel's variables, so that they can be loaded where several paths meet.

Values of one *family*, such as all floats or all matrices of one dtype, are kept in the same variables. A *form* is a
value in which the operands that differ between the paths are unknown, and so have to be loaded. A *place* is any
hashable name under which a value is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial.builder import SerialBuilder, literal
from exprc.ir.serial.kernel import Operand, Set, Temporary, Variable
from exprc.tracing.nests.values import (
    Array,
    Either,
    Known,
    LocalFunction,
    Number,
    Outside,
    Range,
    Tuple,
    Unsupported,
    Value,
    described,
)

_UNKNOWN = -1  # This is the number of a form's unknown operands.
MAX_MEMBERS = 6


def members_of(value: Value) -> tuple[Value, ...]:
    return value.members if isinstance(value, Either) else (value,)


def operands_of(value: Value) -> tuple[Operand, ...]:
    match value:
        case Number(_, parts):
            return parts
        case Array():
            return value.slot, value.is_view, value.pointer, *value.shape, *value.strides
        case Range():
            return value.start, value.stop, value.step, value.count
    return ()


def _with_operands(value: Value, operands: Sequence[Operand]) -> Value:
    match value:
        case Number(kind):
            return Number(kind, tuple(operands))
        case Array():
            slot, is_view, pointer, *axes = operands
            shape, strides = tuple(axes[: len(value.shape)]), tuple(axes[len(value.shape) :])
            return replace(value, slot=slot, is_view=is_view, pointer=pointer, shape=shape, strides=strides)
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
        case Range():
            return Range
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
    if arrays := [value for value in values if isinstance(value, Array)]:
        origins = tuple(sorted({origin for array in arrays for origin in array.origins}))
        first = replace(arrays[0], origins=origins, is_ordered=all(array.is_ordered for array in arrays))
    operands = zip(*map(operands_of, values), strict=True)
    return before(since, _with_operands(first, [x[0] if len(set(x)) == 1 else _unknown(x[0].dtype) for x in operands]))


class Variables:
    """The variables of one kernel, by place."""

    def __init__(self, code: SerialBuilder) -> None:
        self._code = code
        self._variables: dict[Hashable, Variable] = {}
        self._estimates: dict[Variable, int] = {}
        self._tags: dict[Hashable, int] = {}

    def tag_of(self, member: Value) -> int:
        return self._tags.setdefault(_family(member), len(self._tags))

    def _variable(self, key: Hashable, dtype: DType) -> Variable:
        if (key, dtype) not in self._variables:
            self._variables[key, dtype] = Variable(self._code.number(), dtype)
        return self._variables[key, dtype]

    def _keys(self, place: Hashable, member: Value) -> list[Hashable]:
        """Numbers of one dtype share their variables, so that `float` and `np.float64` differ only in the tag."""
        family = Number if isinstance(member, Number) else _family(member)
        count = len(member.items if isinstance(member, Tuple) else operands_of(member))
        return [(place, family, position) for position in range(count)]

    def store(self, place: Hashable, value: Value) -> None:
        self._set(place, value.tag if isinstance(value, Either) else literal(self.tag_of(value)))
        self._store_members(place, value)

    def _store_members(self, place: Hashable, value: Value) -> None:
        for member in members_of(value):
            keys = self._keys(place, member)
            if isinstance(member, Tuple):
                for key, item in zip(keys, member.items, strict=True):
                    self.store(key, item)
            else:
                for key, operand in zip(keys, operands_of(member), strict=True):
                    self._set(key, operand)

    def _set(self, key: Hashable, operand: Operand) -> None:
        self._code.emit(Set(variable := self._variable(key, operand.dtype), operand))
        if operand.dtype.is_integer and (estimate := self._code.estimate(operand)) is not None:
            self._estimates.setdefault(variable, estimate)

    def load(self, place: Hashable, form: Value) -> Value:
        """Return the value that has been stored in the place on whichever path has led here."""
        loaded: dict[Hashable, Operand] = {}

        def get(key: Hashable, operand: Operand) -> Operand:
            if operand != _unknown(operand.dtype):
                return operand
            if (variable := self._variable(key, operand.dtype)) not in loaded:
                loaded[variable] = self._code.get(variable)
                if variable in self._estimates:
                    self._code.estimates[loaded[variable]] = self._estimates[variable]
            return loaded[variable]

        def load_member(member: Value) -> Value:
            keys = self._keys(place, member)
            if isinstance(member, Tuple):
                return Tuple(tuple(map(self.load, keys, member.items)), member.kind)
            return _with_operands(member, [*map(get, keys, operands_of(member))])

        if not isinstance(form, Either):
            return load_member(form)
        # Members that share a variable must agree on its operand, or storing them again would keep only the last.
        members = [forgetting(x, lambda _: True) if isinstance(x, Number) else x for x in form.members]
        return Either(get(place, form.tag), tuple(map(load_member, members)))
