"""Defines the *hooks*: the functions and classes that instrumented code calls, one for each of Python's operations.

`instrument/` refers to them by name. While a call is traced, a hook passes its operation on to the tracer. At any other
time, as after the call has turned plain, it does just what Python would, on real values.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from exprc.array.protocol import plain_call
from exprc.tracing import frames, limits
from exprc.tracing.array_calls import temporaries
from exprc.tracing.loops import rolling
from exprc.tracing.loops.outcome import LoopAddress
from exprc.tracing.python import (
    attribute_stores,
    attributes,
    classes,
    containers,
    formatting,
    iteration,
    operators,
    variables,
)
from exprc.tracing.python.iteration import current
from exprc.tracing.python.operator_table import BINARY, UNARY
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.local_objects import make_contents_real
from exprc.tracing.values.proxies import is_immutable, to_real, unwrap_computed

Made = TypeVar("Made")
# A counter is an object and a name or a key, under which a number can be read again without running any code.
Counter = tuple[Any, Any]

# This is the reference count of an argument that nothing else holds. It is measured, to fit any version of Python.
_TEMPORARY_COUNT = (lambda value: sys.getrefcount(value))([])
_COUNTING_CONTAINERS = (dict, list, collections.defaultdict, collections.Counter)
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


# Storing
#
# A call cannot be assigned to, but a subscript can. So each target becomes an item of a *place*, which is an object of
# one of these four classes: `a.b = v` becomes `Attributes(a)["b"] = v`.


class Attributes:
    """The attributes of an object, as a place."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        if tracer := current():
            attribute_stores.store(tracer, self._owner, name, value)
        else:
            setattr(to_real(self._owner), name, to_real(value))

    def __delitem__(self, name: str) -> None:
        with unseen("`del`"):
            delattr(to_real(self._owner), name)

    def counter(self, name: str) -> Counter | None:
        return (self._owner, name) if attributes.is_read_directly(self._owner, name) else None


class Items:
    """The items of a container or an array, as a place."""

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
        return (self._container, to_real(key)) if type(self._container) in _COUNTING_CONTAINERS else None


class Globals(Items):
    """The global variables of the calling frame, as a place."""

    def __init__(self) -> None:
        self._frame = sys._getframe(1)
        super().__init__(self._frame.f_globals)

    def __getitem__(self, name: str) -> Any:
        return variables.load_global(current(), self._frame, name)

    def counter(self, name: str) -> Counter | None:
        return None if name in self._frame.f_builtins else super().counter(name)


class Cell:
    """A variable of an outer function, as a place. It is given as a function that closes over only that variable."""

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
    """Carry out `name := value`, for a variable that is not local."""
    place[key] = value
    return value


def unpack(value: Any, patterns: tuple[Any, ...]) -> list[Any]:
    """Return the value once for each target of an assignment, ready to be unpacked into that target's pattern."""
    return [iteration.unpack_in_turn(value, pattern) for pattern in patterns]


class _AugmentedTarget(NamedTuple):
    place: Any
    key: Any
    old: Any
    version: object  # what `_outside_version` gave when the old value had been read


def begin_update(place: Any, key: Any) -> _AugmentedTarget:
    """Read the target of an augmented assignment, which Python does before it evaluates the right side."""
    return _AugmentedTarget(place, key, place[key], _outside_version())


def finish_update(target: _AugmentedTarget, name: str, value: Any) -> None:
    """Apply the operator, and store the result. `+=` on a number is stored as an increment, so no thread loses one."""
    place, key, old, version = target
    is_count = name in ("Add=", "Sub=") and {type(to_real(old)), type(to_real(value))} in ({int}, {float})
    is_count = is_count and version == _outside_version()  # Otherwise the right side may have changed the number.
    place[key] = new = binary(name, old, value)
    if is_count and (tracer := current()) and (counter := place.counter(key)):
        tracer.effects.count(counter, new, value if name == "Add=" else unary("USub", value))


def _outside_version() -> object:
    """Return something that stays equal as long as the traced call changes nothing outside."""
    tracer = current()
    return (tracer, tracer.effects.serial) if tracer else object()


# Operating


def binary(name: str, left: Any, right: Any) -> Any:
    if tracer := current():
        return operators.binary(tracer, name, left, right)
    return BINARY[name].function(to_real(left), to_real(right))


def arithmetic(name: str, are_nameless: tuple[bool, bool], left: Any, right: Any) -> Any:
    """Do what `binary` does, where an operand is no variable. It is a temporary if nothing but this frame holds it."""
    is_left_temporary = are_nameless[0] and sys.getrefcount(left) == _TEMPORARY_COUNT
    is_right_temporary = are_nameless[1] and sys.getrefcount(right) == _TEMPORARY_COUNT
    if current():
        if is_left_temporary and temporaries.is_reused(name, left, right):
            return binary(f"{name}=", left, right)
        if is_right_temporary and name in temporaries.COMMUTING and temporaries.is_reused(name, right, left):
            return binary(f"{name}=", right, left)
    return binary(name, left, right)


def unary(name: str, operand: Any) -> Any:
    tracer = current()
    return operators.unary(tracer, name, operand) if tracer else UNARY[name](to_real(operand))


def truth(value: Any) -> bool:
    if value is True or value is False:
        return value
    tracer = current()
    return operators.truth(tracer, value) if tracer else bool(to_real(value))


def unless_true(value: Any) -> tuple[Any, ...]:
    """Return an operand of `and` in a tuple if it is the result, and otherwise an empty tuple."""
    return () if truth(value) else (value,)


def unless_false(value: Any) -> tuple[Any, ...]:
    """Return an operand of `or` in a tuple if it is the result, and otherwise an empty tuple."""
    return (value,) if truth(value) else ()


class Link:
    """An operand of a chained comparison with the operator on its left, or the outcome of one comparison.

    `a <= b == c` becomes `(Link(None, a) < Link("LtE", b) < Link("Eq", c)).value`.
    """

    def __init__(self, name: str | None, value: Any) -> None:
        self._name = name
        self.value = value

    def __lt__(self, right: Link) -> Link:
        return Link(None, binary(str(right._name), self.value, right.value))

    def __bool__(self) -> bool:
        return truth(self.value)


def formatted(value: Any, conversion: str | None, specification: str) -> str:
    convert = _CONVERSIONS.get(conversion or "")
    if tracer := current():
        return formatting.formatted(tracer, value, convert, specification)
    return format(convert(to_real(value)) if convert else to_real(value), specification)


# Calling


def prepare(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Return the call with its arguments bound. `f(x)` becomes `prepare(f, x)()`."""
    if tracer := current():
        return tracer.prepare(function, args, kwargs)
    function = to_real(function)
    if not callable(function):  # Calling it raises Python's own error.
        return function  # type: ignore[no-any-return]
    return functools.partial(function, *to_real(args), **{name: to_real(value) for name, value in kwargs.items()})


def preparer(function: Any) -> Callable[..., Any]:
    """Bind `prepare` to the function of `f(*items, key=value)`, where Python takes the items after the keywords."""
    return functools.partial(prepare, function)


def _call(function: Any, *args: Any) -> Any:
    return prepare(function, *args)()


# Making objects


def made(new: Made) -> Made:
    """Note a container, a function or a generator that the code has just made, and return it."""
    if tracer := current():
        return tracer.local_objects.add(new)
    make_contents_real(new)
    return new


def decorator(function: Any) -> Callable[[Any], Any]:
    """Return what applies a decorator. None stands for an innermost one, which only notes the new function."""
    return made if function is None else functools.partial(_call, function)


def key(value: Any) -> Any:
    """Return the value for Python to hash or compare, as it does with a dict's key or the subject of `match`."""
    tracer = current()
    return containers.as_key(tracer, value) if tracer else to_real(value)


def make_set(items: tuple[Any, ...]) -> set[Any]:
    return made({*map(key, items)})


def mapping(value: Any) -> Any:
    """Return the operand of `**`."""
    tracer = current()
    return containers.as_dict(tracer, value) if tracer and hasattr(type(value), "keys") else to_real(value)


# Loops and generators


def iterate(iterable: Any, pattern: Any = None) -> Iterator[Any]:
    return iteration.iterate(current(), iterable, pattern)


def roll(address: LoopAddress, closing: types.FunctionType) -> tuple[Any, ...] | None:
    """Do what `rolling.roll_loop` does, for the calling frame."""
    tracer = current()
    return rolling.roll_loop(tracer, address, sys._getframe(1), closing) if tracer else None


def count_iteration() -> None:
    if tracer := current():
        limits.count_iteration(tracer)


def runs_plain() -> bool:
    """Count an iteration, and return whether it is to run the loop's original body, on real values in the variables."""
    count_iteration()
    if current():
        return False
    call, frame = plain_call.get(), sys._getframe(1)
    if call is not None and call.real_frame is not frame:
        frames.make_frame_real(frame)
        call.real_frame = frame
    return True


def yielded(value: Any) -> Any:
    """Return what a generator is to give out. Code that is not traced must get no proxy."""
    return value if current() else to_real(value)


def delegate(iterable: Any) -> Any:
    """Return the iterator for `yield from`, which also passes on what is sent and thrown."""
    tracer = current()
    if tracer is None:
        return iteration.Delegate(iter(to_real(iterable)))
    if hasattr(type(iterable), "__next__") and iterable not in tracer.local_objects:
        return iteration.Delegate(iterable)
    return iterate(iterable)


# Exceptions and context managers


class Try:
    """This context manager surrounds a `try` statement.

    Its handlers must see just the errors of its own operations. So those from before are tested on the way in, and an
    operation inside that can fail is tested at once.
    """

    def __enter__(self) -> Any:
        self._tracer = current()
        if self._tracer:
            self._tracer.work.verify()
            self._tracer.try_depth += 1

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if self._tracer:
            self._tracer.try_depth -= 1


class With(Try):
    """Wraps the context manager of a `with` statement, so that its two methods are seen into."""

    def __init__(self, manager: Any, pattern: Any) -> None:
        self._manager = to_real(manager)
        self._pattern = pattern

    def __enter__(self) -> Any:
        manager, tracer = self._manager, current()
        if not (hasattr(type(manager), "__enter__") and hasattr(type(manager), "__exit__")):
            raise TypeError(f"'{type(manager).__name__}' object does not support the context manager protocol")
        self._is_errstate = tracer is not None and type(manager) is np.errstate and manager in tracer.local_objects
        if tracer and self._is_errstate:  # It catches nothing, so it does not count as a `try`.
            manager.__enter__()
            try:
                limits.check_errstate(tracer)
            except BaseException:
                manager.__exit__(None, None, None)
                raise
            return None
        enter = classes.bound_special_method(tracer, manager, "__enter__")
        self._exit = classes.bound_special_method(tracer, manager, "__exit__")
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
    """Return the classes that a handler is to catch. Python asks for them only when there is an exception."""
    if tracer := current():
        if tracer.is_stopped:  # No handler may catch `StopTracing`.
            return ()
        tracer.stop_recording("it handles an exception")
    return kinds


def raising(error: Any) -> Any:
    """Return the exception for `raise`, which makes an instance of a class."""
    is_class = isinstance(error, type) and issubclass(error, BaseException)
    return _call(error) if is_class else to_real(error)


def exception_argument(value: Any) -> Any:
    """Return the value for an exception to hold. That outlives the call, and so must hold no proxy."""
    if (tracer := current()) and not is_immutable(unwrap_computed(value)):
        tracer.abandon_recording()
        if tracer.is_dry_run or not tracer.local_objects.arrays_in([value]):
            return value
        if not tracer.local_objects.is_reached_through(value):
            copy = formatting.printable_copy(tracer, value)
            if copy is not MISSING:
                return copy
        tracer.barrier("it raises an exception", value)
    return key(value) if is_immutable(unwrap_computed(value)) else to_real(value)


@contextmanager
def unseen(what: str, closing: types.FunctionType | None = None) -> Iterator[None]:
    """Run a statement as it is, on real values.

    `closing` closes over the variables that functions which the statement defines may read later.
    """
    tracer = current()
    if tracer:
        if closing:
            tracer.local_objects.keep(closing)
        tracer.suspend(f"it has {what}, which exprc cannot see into")
    else:
        frames.make_frame_real(sys._getframe(2))  # The frame in between is that of `contextmanager`.
    try:
        yield
    finally:
        if tracer:
            tracer.resume()
