"""What rewritten code calls. Without a tracer, as after the call has turned plain, each does just what Python would."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from exprc.array.protocol import plain_call
from exprc.tracing import frames, limits
from exprc.tracing.array_calls import temporaries
from exprc.tracing.python import attributes, containers, iteration, operators, variables
from exprc.tracing.python.iteration import current
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.local_objects import make_contents_real
from exprc.tracing.values.proxies import is_immutable, to_real, unwrap_computed

Made = TypeVar("Made")
Counter = tuple[Any, Any]  # an object and a name or a key, where a number can be read again without running any code
_ALONE = (lambda value: sys.getrefcount(value))([])
_CONVERSIONS = {"s": str, "r": repr, "a": ascii}


# Reading


def load_global(name: str) -> Any:
    return variables.load_global(current(), sys._getframe(1), name)


def load_cell(closing: types.FunctionType) -> Any:
    return variables.load_cell(current(), closing)


def attribute(owner: Any, name: str) -> Any:
    tracer = current()
    return attributes.read(tracer, owner, name) if tracer else getattr(to_real(owner), name)


def item(container: Any, key: Any) -> Any:
    tracer = current()
    return containers.item(tracer, container, key) if tracer else to_real(container)[to_real(key)]


def imported(module: str | None, level: int, name: str, is_renamed: bool) -> Any:
    return variables.imported(current(), sys._getframe(1), module, level, name, is_renamed)


# Storing. A target becomes an item of one of these objects, so that it can stand wherever a target can.


class Attributes:
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        if tracer := current():
            attributes.store(tracer, self._owner, name, value)
        else:
            setattr(to_real(self._owner), name, to_real(value))

    def __delitem__(self, name: str) -> None:
        with unseen("`del`"):
            delattr(to_real(self._owner), name)

    def counter(self, name: str) -> Counter | None:
        return (self._owner, name) if attributes.is_read_directly(self._owner, name) else None


class Items:
    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        return item(self._container, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if tracer := current():
            containers.store_item(tracer, self._container, key, value)
        else:
            to_real(self._container)[to_real(key)] = to_real(value)

    def __delitem__(self, key: Any) -> None:
        if tracer := current():
            containers.delete_item(tracer, self._container, key)
        else:
            del to_real(self._container)[to_real(key)]

    def counter(self, key: Any) -> Counter | None:
        return (
            (self._container, to_real(key))
            if type(self._container) in (dict, list, collections.defaultdict, collections.Counter)
            else None
        )


class Globals(Items):
    def __init__(self) -> None:
        self._frame = sys._getframe(1)
        super().__init__(self._frame.f_globals)

    def __getitem__(self, name: str) -> Any:
        return variables.load_global(current(), self._frame, name)

    def counter(self, name: str) -> Counter | None:
        return None if name in self._frame.f_builtins else super().counter(name)


class Cell:
    def __init__(self, closing: types.FunctionType) -> None:
        self._closing = closing

    def __getitem__(self, name: str) -> Any:
        return load_cell(self._closing)

    def __setitem__(self, name: str, value: Any) -> None:
        variables.store_cell(current(), self._closing, value)

    def __delitem__(self, name: str) -> None:
        with unseen("`del`"):
            del variables.cell_of(self._closing).cell_contents

    def counter(self, name: str) -> Counter | None:
        return variables.cell_of(self._closing), "cell_contents"


def assigned(place: Any, key: Any, value: Any) -> Any:
    place[key] = value
    return value


def read(place: Any, key: Any) -> tuple[Any, ...]:
    """The first half of an augmented assignment, which comes before its right side."""
    return place, key, place[key], _moment()


def _moment() -> object:
    """It stays the same as long as the call changes nothing outside."""
    return (tracer, tracer.effects.serial) if (tracer := current()) else object()


def update(target: tuple[Any, ...], name: str, value: Any) -> None:
    place, key, old, moment = target
    is_count = name in ("Add=", "Sub=") and {type(to_real(old)), type(to_real(value))} in ({int}, {float})
    is_count = is_count and moment == _moment()  # otherwise the right side may have changed the number
    place[key] = new = binary(name, old, value)
    if is_count and (tracer := current()) and (counter := place.counter(key)):
        tracer.effects.count(counter, new, value if name == "Add=" else unary("USub", value))


def unpack(value: Any, patterns: tuple[Any, ...]) -> list[Any]:
    return [iteration.in_its_turn(value, pattern) for pattern in patterns]


# Operating


def binary(name: str, left: Any, right: Any) -> Any:
    tracer = current()
    return (
        operators.binary(tracer, name, left, right)
        if tracer
        else operators.BINARY[name].function(to_real(left), to_real(right))
    )


def arithmetic(name: str, are_nameless: tuple[bool, bool], left: Any, right: Any) -> Any:
    """As `binary`, where an operand may be a temporary. It is one if nothing but this frame holds it."""
    is_left, is_right = (
        are_nameless[0] and sys.getrefcount(left) == _ALONE,
        are_nameless[1] and sys.getrefcount(right) == _ALONE,
    )
    if current():
        if is_left and temporaries.is_reused(name, left, right):
            return binary(f"{name}=", left, right)
        if is_right and name in temporaries.COMMUTING and temporaries.is_reused(name, right, left):
            return binary(f"{name}=", right, left)
    return binary(name, left, right)


def unary(name: str, operand: Any) -> Any:
    tracer = current()
    return operators.unary(tracer, name, operand) if tracer else operators.UNARY[name](to_real(operand))


def truth(value: Any) -> bool:
    if value is True or value is False:
        return value
    tracer = current()
    return operators.truth(tracer, value) if tracer else bool(to_real(value))


def unless_true(value: Any) -> tuple[Any, ...]:
    return () if truth(value) else (value,)


def unless_false(value: Any) -> tuple[Any, ...]:
    return (value,) if truth(value) else ()


class Link:
    """An operand of a chained comparison with the operator on its left, or the outcome of one comparison."""

    def __init__(self, name: str | None, value: Any) -> None:
        self._name, self.value = name, value

    def __lt__(self, right: Link) -> Link:
        return Link(None, binary(str(right._name), self.value, right.value))

    def __bool__(self) -> bool:
        return truth(self.value)


def formatted(value: Any, conversion: str | None, specification: str) -> str:
    convert = _CONVERSIONS.get(conversion or "")
    if tracer := current():
        return operators.formatted(tracer, value, convert, specification)
    return format(convert(to_real(value)) if convert else to_real(value), specification)


def prepare(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    if tracer := current():
        return tracer.prepare(function, args, kwargs)
    if not callable(function := to_real(function)):
        return function  # type: ignore[no-any-return]
    return functools.partial(function, *to_real(args), **{name: to_real(x) for name, x in kwargs.items()})


def preparer(function: Any) -> Callable[..., Any]:
    """For `f(*items, key=value)`, where Python takes the items only after it has the keywords."""
    return functools.partial(prepare, function)


def _call(function: Any, *args: Any) -> Any:
    return prepare(function, *args)()


# Making


def made(container: Made) -> Made:
    if tracer := current():
        return tracer.local_objects.add(container)
    make_contents_real(container)
    return container


defined = made


def decorator(function: Any) -> Callable[[Any], Any]:
    """None stands for the innermost, which only notes the new function."""
    return defined if function is None else functools.partial(_call, function)


def key(value: Any) -> Any:
    tracer = current()
    return containers.as_key(tracer, value) if tracer else to_real(value)


def make_set(items: tuple[Any, ...]) -> set[Any]:
    return made({*map(key, items)})


def mapping(value: Any) -> Any:
    tracer = current()
    return containers.as_dict(tracer, value) if tracer and hasattr(type(value), "keys") else to_real(value)


def exported(value: Any) -> Any:
    """The value, for an exception to hold."""
    if (tracer := current()) and not is_immutable(unwrap_computed(value)):
        tracer.abandon_recording()
        if tracer.is_dry_run or not tracer.local_objects.arrays_in([value]):
            return value
        if (
            not tracer.local_objects.is_reached_through(value)
            and (shown := operators.showable(tracer, value)) is not MISSING
        ):
            return shown
        tracer.barrier("it raises an exception", value)
    return key(value) if is_immutable(unwrap_computed(value)) else to_real(value)


# Loops and generators


def iterate(iterable: Any, pattern: Any = None) -> Iterator[Any]:
    return iteration.iterate(current(), iterable, pattern)


def count_iteration() -> None:
    if tracer := current():
        limits.count_iteration(tracer)


def runs_plain() -> bool:
    """Whether this trip of a loop runs the original code, which needs real arrays in the frame's variables."""
    count_iteration()
    if current():
        return False
    call, frame = plain_call.get(), sys._getframe(1)
    if call is not None and call.real_frame is not frame:
        frames.make_frame_real(frame)
        call.real_frame = frame
    return True


def yielded(value: Any) -> Any:
    return value if current() else to_real(value)


def delegate(iterable: Any) -> Any:
    """For `yield from`, which also passes on what is sent and thrown."""
    tracer = current()
    if tracer is None or (hasattr(type(iterable), "__next__") and iterable not in tracer.local_objects):
        return iteration.Delegate(iterable if tracer else iter(to_real(iterable)))
    return iterate(iterable)


# Exceptions and context managers


class Protected:
    """A `try` or a `with`. Inside one, an operation that can fail is checked at once."""

    def __enter__(self) -> Any:
        self._tracer = current()
        if self._tracer:
            self._tracer.work.verify()
            self._tracer.try_depth += 1

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if self._tracer:
            self._tracer.try_depth -= 1


class Context(Protected):
    def __init__(self, manager: Any, pattern: Any) -> None:
        self._manager, self._pattern = to_real(manager), pattern

    def __enter__(self) -> Any:
        manager, tracer = self._manager, current()
        if not (hasattr(type(manager), "__enter__") and hasattr(type(manager), "__exit__")):
            raise TypeError(f"'{type(manager).__name__}' object does not support the context manager protocol")
        self._is_errstate = tracer is not None and type(manager) is np.errstate and manager in tracer.local_objects
        if tracer and self._is_errstate:  # which catches nothing
            manager.__enter__()
            try:
                limits.check_errstate(tracer)
            except BaseException:
                manager.__exit__(None, None, None)
                raise
            return None
        enter, self._exit = (attributes.bound_special(tracer, manager, name) for name in ("__enter__", "__exit__"))
        value = _call(enter)
        super().__enter__()
        return iteration.unpack(current(), value, self._pattern)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if self._is_errstate:
            return self._manager.__exit__(kind, error, traceback)
        super().__exit__(kind, error, traceback)
        if self._tracer and self._tracer.is_stopped:
            return False
        if error is not None and (tracer := current()):
            tracer.stop_recording("an exception passes through `with`")
        outcome = _call(self._exit, kind, error, traceback)
        return error is not None and truth(outcome)


def catching(kinds: Any) -> Any:
    """The classes that a handler names. Python asks for them only when there is an exception."""
    if tracer := current():
        if tracer.is_stopped:
            return ()
        tracer.stop_recording("it handles an exception")
    return kinds


def raising(error: Any) -> Any:
    is_class = isinstance(error, type) and issubclass(error, BaseException)
    return _call(error) if is_class else to_real(error)


@contextmanager
def unseen(what: str, closing: types.FunctionType | None = None) -> Iterator[None]:
    """`closing` closes over the variables that functions which the statement defines may read later."""
    tracer = current()
    if tracer and closing:
        tracer.local_objects.keep(closing)
    if tracer:
        tracer.suspend(f"it has {what}, which exprc cannot see into")
    else:
        frames.make_frame_real(sys._getframe(2))
    try:
        yield
    finally:
        if tracer:
            tracer.resume()
