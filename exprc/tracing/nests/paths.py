"""Splits the code of a nest into paths, and merges their variables where they meet again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NoReturn

from exprc.ir.serial.kernel import If, Leave, Literal, Operand, Statement
from exprc.tracing.nests.arrays.memory import settled
from exprc.tracing.nests.nest import Frame, Meeting, Nest, Scope
from exprc.tracing.nests.values import NONE, UNBOUND, Either, Known, Slice, Tuple, Unreachable, Unsupported, Value
from exprc.tracing.nests.variables import joined

RESULT = ".result"  # A path's value is merged as a variable of this name.

Path = Callable[[], Value | None]


def store(nest: Nest, names: Iterable[Hashable]) -> Scope:
    """Store these variables of the present frame, and return them."""
    frame = nest.frame
    scope = {name: frame.variables.get(name, UNBOUND) for name in names}
    for name, value in scope.items():
        nest.variables.store((frame.key, name), value)
    return scope


def load(nest: Nest, forms: Scope) -> None:
    frame = nest.frame
    for name, form in forms.items():
        frame.variables[name] = nest.variables.load((frame.key, name), form)


def forms_of(scopes: Sequence[Scope], since: int) -> Scope:
    """Return the form of each variable that fits all these paths, which have the same names."""
    return {name: joined([scope[name] for scope in scopes], since) for name in scopes[0]}


def jump(nest: Nest, meeting: Meeting) -> NoReturn:
    meeting.arrivals.append(store(nest, meeting.names))
    nest.code.emit(Leave(meeting.label))
    raise Unreachable


def choose(nest: Nest, condition: Operand, first: Path, second: Path) -> Value:
    """Write `first() if condition else second()`. A path that the condition rules out is not looked at."""
    if isinstance(condition, Literal):
        return (first if condition.value else second)() or NONE
    code, frame = nest.code, nest.frame
    before, temporaries, since = frame.variables, frame.temporaries, code.number()
    bodies: list[list[Statement]] = []
    open_paths: list[tuple[list[Statement], Scope]] = []
    for path in (first, second):
        frame.variables, frame.temporaries = dict(before), list(temporaries)
        with code.body() as body, contextlib.suppress(Unreachable):
            bodies.append(body)
            result = settled(nest, path() or NONE)
            open_paths.append((body, frame.variables | {RESULT: result}))
    if len(open_paths) < len(bodies):
        # The one path that goes on needs no merging. It stands after the branch, so that its checks can be hoisted.
        if_true, if_false = [() if open_paths and body is open_paths[0][0] else tuple(body) for body in bodies]
        code.emit(If(condition, if_true, if_false))
        if not open_paths:
            raise Unreachable
        code.statements += open_paths[0][0]
        frame.variables = open_paths[0][1]
        return _result(frame, temporaries)
    (_, one), (_, other) = open_paths
    differing = [name for name in one | other if one.get(name, UNBOUND) != other.get(name, UNBOUND)]
    arrivals = []
    for body, frame.variables in open_paths:
        with code.body() as stores:
            arrivals.append(store(nest, differing))
        body += stores
    code.emit(If(condition, tuple(bodies[0]), tuple(bodies[1])))
    load(nest, forms_of(arrivals, since))
    return _result(frame, temporaries)


def _result(frame: Frame, temporaries: list[Value]) -> Value:
    result = frame.variables.pop(RESULT)
    frame.temporaries = [*temporaries, result]
    return result


def for_each_type(nest: Nest, function: Callable[..., Value | None], *values: Value) -> Value:
    """Write `function(*values)`, once for each type that they may have.

    Python is left to deal with a None or an unbound variable that the function cannot take, since the path on which it
    would get one is seldom a real one.
    """
    either = next(_eithers_in(values), None)
    if either is None:
        return function(*values) or NONE

    def with_member(member: Value) -> Value:
        try:
            return for_each_type(nest, function, *[_replaced(value, either, member) for value in values])
        except Unsupported:
            if isinstance(member, Known):
                nest.give_up()
            raise

    def from_member(number: int) -> Value:
        member = either.members[number]
        if number == len(either.members) - 1:
            return with_member(member)
        is_this = nest.code("equal", either.tag, nest.variables.tag_of(member))
        return choose(nest, is_this, functools.partial(with_member, member), functools.partial(from_member, number + 1))

    return from_member(0)


def _eithers_in(values: Iterable[Value]) -> Iterator[Either]:
    for value in values:
        match value:
            case Either():
                yield value
            case Tuple(items):
                yield from _eithers_in(items)
            case Slice(start, stop, step):
                yield from _eithers_in((start, stop, step))


def _replaced(value: Value, either: Either, member: Value) -> Value:
    match value:
        case Tuple(items, kind):
            return Tuple(tuple([_replaced(item, either, member) for item in items]), kind)
        case Slice(start, stop, step):
            return Slice(*[_replaced(part, either, member) for part in (start, stop, step)])
    return member if value is either else value
