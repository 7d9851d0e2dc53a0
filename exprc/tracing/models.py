"""What the tracer does for Python's built-in functions, which have no code to see into.

Each model takes the tracer and the call's arguments. It gives MISSING, having done nothing, for a call that must be real.
"""

from __future__ import annotations

import abc
import cmath
import collections
import enum
import functools
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.tracing import attributes, containers, iteration, operators
from exprc.tracing.values import MISSING, BoundMethod, Lazy, Method, is_heap_type, is_plain, name_of, real, settled

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

Model = Callable[..., Any]

_models: dict[int, tuple[Any, Model]] = {}  # by the function's identity, since not every callable can be hashed
_wrappers: list[type] = []


def model_of(function: Any) -> Model | None:
    entry = _models.get(id(function))
    return entry and entry[1]


def models(*functions: Any) -> Callable[[Model], Model]:
    """A call that does not fit the model's own signature is left to the real function, which says what is wrong."""

    def register(model: Model) -> Model:
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return model(*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                return MISSING

        _models.update({id(function): (function, checked) for function in functions})
        return model

    return register


def sees_through(kind: type) -> None:
    """A call of one of this class's objects is a call of its `_function`. Making one changes nothing else."""
    _wrappers.append(kind)
    models(kind)(lambda tracer, *args, **kwargs: tracer.own.add(kind(*args, **kwargs)))


def wrapped_function(tracer: Tracer, function: Any) -> Any:
    return tracer.attribute(function, "_function") if type(function) in _wrappers else None


# Pure functions of plain values


def pure(function: Any) -> Model:
    def model(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(tracer.takes_for_array, args := tuple(map(settled, args)))):
            why = f"Python needs the value of an array for {name_of(function)}"
            if any(
                tracer.is_foreign(x) or getattr(x, "_library", None) is not None or getattr(x, "dtype", None) == object
                for x in args
                if type(x) is not Lazy or x._library is not None
            ):
                return MISSING
            if not all(is_plain(x) or tracer.takes_for_array(x) for x in (*args, *kwargs.values())):
                return MISSING
            values = [tracer.value_of(x, why, only_looks=function in (bool, int)) for x in args]
            return function(*values, **{name: tracer.value_of(x, why) for name, x in kwargs.items()})
        copies = [containers.plain_copy(tracer, x) for x in (*args, *kwargs.values())]
        if any(x is MISSING for x in copies):
            return MISSING
        result = tracer.tape.compute(
            function, tuple(copies[: len(args)]), dict(zip(kwargs, copies[len(args) :], strict=True))
        )
        return tracer.own.add(result) if type(result) in (list, set, dict) else result

    return model


for _function in (
    *(int, float, complex, round, range, ord, chr, bin, hex, oct, bytes, operator.index),
    *(x for module in (math, cmath) for x in vars(module).values() if type(x) is types.BuiltinFunctionType),
):
    models(_function)(pure(_function))


def of_plain_value(tracer: Tracer, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of a string, a number or the like."""
    if type(owner) is str and name == "join" and len(args) == 1:
        args = (iteration.listed(tracer, args[0]),)
        if (result := pure(Method(name))(tracer, owner, *args)) is MISSING:
            return tracer.run_unseen("it joins what is not text", owner.join, *args)
        return result
    if type(owner) is str and name == "format":
        shown = operators.showable(tracer, (args, tuple(kwargs.values())))
        return shown if shown is MISSING else owner.format(*shown[0], **dict(zip(kwargs, shown[1], strict=True)))
    return pure(Method(name))(tracer, owner, *args, **kwargs)


@models(slice)
def _slice(tracer: Tracer, *bounds: Any) -> Any:
    return slice(*bounds)


@models(typing.cast)
def _cast(tracer: Tracer, typ: Any, val: Any) -> Any:
    return val


# Operators


def _binary(name: str) -> Model:
    return lambda tracer, left, right, /: operators.binary(tracer, name, left, right)


for _name, _operator in operators.BINARY.items():
    models(_operator.function, *[pow] * (_name == "Pow"))(_binary(_name))
for _name, _function in operators.UNARY.items():
    models(_function, *[abs] * (_name == "abs"))(
        functools.partial(lambda name, tracer, x, /: operators.unary(tracer, name, x), _name)
    )
models(bool, operator.truth)(lambda tracer, value=False, /: operators.truth(tracer, value))
models(operator.not_)(lambda tracer, value, /: not operators.truth(tracer, value))
models(operator.getitem)(containers.item)
models(operator.setitem)(containers.store_item)
models(len)(containers.length)


# Text


def _text(function: Any) -> Model:
    def model(tracer: Tracer, *args: Any) -> Any:
        shown = operators.showable(tracer, args)
        return shown if shown is MISSING else function(*shown)

    return model


for _function in (str, repr, ascii, format):
    models(_function)(_text(_function))


@models(print)
def _print(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
    """Under `grad` it prints copies, and so needs nothing else computed."""
    if not is_differentiating() or tracer.is_explaining:
        return MISSING
    tracer.stop_recording("it prints")
    shown = operators.showable(tracer, args)
    return shown if shown is MISSING else print(*shown, **options)


# Types and attributes


@models(type)
def _type(tracer: Tracer, value: Any, /) -> Any:
    return attributes.type_of(tracer, value)


def _are_ordinary(classes: Any) -> bool:
    """Whether testing for these classes runs none of the user's code."""
    if isinstance(classes, tuple | types.UnionType):
        return all(map(_are_ordinary, classes if isinstance(classes, tuple) else classes.__args__))
    return type(classes) in (type, abc.ABCMeta, enum.EnumType) or (
        isinstance(classes, type) and type(classes).__instancecheck__ is type.__instancecheck__
    )


@models(isinstance)
def _isinstance(tracer: Tracer, value: Any, classes: Any, /) -> Any:
    kind = attributes.type_of(tracer, value := settled(value))
    if not _are_ordinary(classes) or attributes.lookup(kind, "__class__") is not vars(object)["__class__"]:
        return MISSING
    # Inside `jit`, a tensor and an expression have all that an array has.
    is_expression = (type(value) is Lazy and value._is_dense) or type(value) is Tensor or tracer.is_chunked_array(value)
    others = (
        (np.ndarray, Expr) if is_expression and kind is not np.ndarray and not issubclass(kind, np.generic) else (Expr,)
    )
    return issubclass(kind, classes) or (is_expression and any(issubclass(x, classes) for x in others))


@models(issubclass)
def _issubclass(tracer: Tracer, kind: Any, classes: Any, /) -> Any:
    return issubclass(kind, classes) if _are_ordinary(classes) and isinstance(kind, type) else MISSING


@models(np.isscalar)
def _isscalar(tracer: Tracer, element: Any) -> Any:
    return (
        issubclass(attributes.type_of(tracer, element), np.generic)
        if type(settled(element)) is Lazy
        else np.isscalar(real(element))
    )


@models(callable)
def _callable(tracer: Tracer, value: Any, /) -> Any:
    return (
        type(value) is BoundMethod
        or attributes.class_attribute(tracer, attributes.type_of(tracer, value), "__call__") is not MISSING
    )


@models(id)
def _id(tracer: Tracer, value: Any, /) -> Any:
    if not tracer.recording or not tracer.recording.known(value):
        return id(value) if value in tracer.own and not tracer.recording else MISSING
    tracer.expect("id({}) == {}", value, id(tracer.real(value)))
    return id(tracer.real(value))


@models(getattr)
def _getattr(tracer: Tracer, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    if type(name) is not str:
        return MISSING
    try:
        return tracer.attribute(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


@models(hasattr)
def _hasattr(tracer: Tracer, owner: Any, name: Any, /) -> Any:
    if type(name) is not str:
        return MISSING
    owner = settled(owner)
    if type(owner) is np.ndarray or (type(owner) is Lazy and not owner._is_dense and owner._library is None):
        return hasattr(attributes.type_of(tracer, owner), name)
    absent = object()
    return _getattr(tracer, owner, name, absent) is not absent


@models(setattr)
def _setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    return attributes.store(tracer, owner, name, value) if type(name) is str else MISSING


def _is_instance(value: Any) -> bool:
    return is_heap_type(type(value)) and not isinstance(value, type | np.ndarray) and type(value) not in (Lazy, Tensor)


@models(object.__setattr__)
def _object_setattr(tracer: Tracer, owner: Any, name: Any, value: Any, /) -> Any:
    return (
        attributes.store_generic(tracer, owner, name, value) if _is_instance(owner) and type(name) is str else MISSING
    )


@models(object.__getattribute__)
def _object_getattribute(tracer: Tracer, owner: Any, name: Any, /) -> Any:
    return attributes.generic(tracer, owner, name) if _is_instance(owner) and type(name) is str else MISSING


@models(vars)
def _vars(tracer: Tracer, owner: Any, /) -> Any:
    return (
        tracer.attribute(owner, "__dict__") if type(owner).__dictoffset__ and not isinstance(owner, type) else MISSING
    )


@models(super)
def _super(tracer: Tracer, start: Any, instance: Any, /) -> Any:
    return super(start, instance)


# Making objects

models(object.__init__)(lambda tracer, instance, /: None)
models(object)(lambda tracer, /: tracer.own.add(object()))
models(object.__new__)(
    lambda tracer, kind, /: tracer.own.add(object.__new__(kind)) if not hasattr(kind, "__del__") else MISSING
)
models(tuple.__new__)(lambda tracer, kind, items, /: tuple.__new__(kind, iteration.listed(tracer, items)))
models(tuple)(lambda tracer, items=(), /: items if type(items) is tuple else tuple(iteration.listed(tracer, items)))
models(list)(lambda tracer, items=(), /: iteration.listed(tracer, items))
models(collections.deque)(
    lambda tracer, iterable=(), maxlen=None: tracer.own.add(
        collections.deque(iteration.listed(tracer, iterable), containers.as_key(tracer, maxlen))
    )
)
models(collections.defaultdict)(lambda tracer, factory=None, /: tracer.own.add(collections.defaultdict(factory)))


def _own(function: Any) -> Model:
    return lambda tracer, /, *args, **kwargs: tracer.own.add(function(*args, **kwargs))


for _function in (functools.partial, types.SimpleNamespace, types.CellType):
    models(_function)(_own(_function))
models(np.ndindex)(
    lambda tracer, *shape: tracer.own.add(
        itertools.product(
            *map(range, np.empty(containers.as_key(tracer, shape[0] if len(shape) == 1 else shape), []).shape)
        )
    )
)


@models(np.errstate)
def _errstate(tracer: Tracer, /, **settings: Any) -> Any:
    return tracer.own.add(np.errstate(**settings)) if is_plain(tuple(settings.values())) else MISSING


def _mapping(kind: Any) -> Model:
    def model(tracer: Tracer, source: Any = (), /, **named: Any) -> Any:
        return tracer.own.add(kind(containers.pairs_of(tracer, source), **named))

    return model


def _set(kind: Any) -> Model:
    def model(tracer: Tracer, items: Any = (), /) -> Any:
        return tracer.own.add(kind([containers.as_key(tracer, x) for x in iteration.listed(tracer, items)]))

    return model


for _function in (dict, collections.OrderedDict):
    models(_function)(_mapping(_function))
for _function in (set, frozenset):
    models(_function)(_set(_function))


# Iterating. Each is the real iterator, over iterators and callbacks that the tracer sees.


def callback(function: Any) -> Callable[..., Any]:
    """For C code that calls it, whether or not the call is still being traced."""

    def call(*args: Any) -> Any:
        tracer = iteration.current()
        return tracer.call(function, *args) if tracer else real(function)(*real(args))

    return call


def _test(function: Any) -> Callable[[Any], bool]:
    def test(item: Any) -> bool:
        outcome = item if function is None else callback(function)(item)
        return operators.truth(tracer, outcome) if (tracer := iteration.current()) else bool(real(outcome))

    return test


def _iterator(function: Any, iterables: slice, first: Callable[[Any], Any] | None = None) -> Model:
    """`iterables` picks those among the arguments. `first` converts a function that comes before them."""

    def model(tracer: Tracer, /, *args: Any, **options: Any) -> Any:
        places = range(len(args))[iterables]
        rest = [x for place, x in enumerate(args) if place not in places and not (first and place == 0)]
        if not places or not is_plain((*rest, *options.values())):
            return MISSING
        given = [
            iteration.iterate(tracer, x)
            if place in places
            else first(x)
            if first and place == 0
            else containers.as_key(tracer, x)
            for place, x in enumerate(args)
        ]
        return tracer.own.add(function(*given, **{name: containers.as_key(tracer, x) for name, x in options.items()}))

    return model


for _function in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    models(_function)(_iterator(_function, slice(None)))
for _function in (
    enumerate,
    itertools.islice,
    itertools.pairwise,
    itertools.combinations,
    itertools.permutations,
    itertools.cycle,
):
    models(_function)(_iterator(_function, slice(1)))
models(map)(_iterator(map, slice(1, None), callback))
models(filter)(_iterator(filter, slice(1, 2), _test))
models(itertools.count)(
    lambda tracer, *args: (
        tracer.own.add(itertools.count(*containers.as_key(tracer, args))) if is_plain(args) else MISSING
    )
)
models(itertools.repeat)(
    lambda tracer, value, *times: tracer.own.add(itertools.repeat(value, *containers.as_key(tracer, times)))
)


@models(iter)
def _iter(tracer: Tracer, iterable: Any, /) -> Any:
    is_iterator = hasattr(type(iterable), "__next__") and iterable not in tracer.own
    return MISSING if is_iterator else iteration.iterate(tracer, iterable)


@models(next)
def _next(tracer: Tracer, iterator: Any, default: Any = MISSING, /) -> Any:
    if iterator not in tracer.own and not attributes.special_method(tracer, iterator, "__next__"):
        return MISSING
    if type(iterator) is types.GeneratorType and default is MISSING:
        return next(iterator)
    if (item := iteration.following(tracer, iterator)) is MISSING and default is MISSING:
        raise StopIteration
    return default if item is MISSING else item


@models(reversed)
def _reversed(tracer: Tracer, sequence: Any, /) -> Any:
    if type(sequence) is range:
        return iteration.iterate(tracer, sequence[::-1])
    if not (
        containers.base_of(tracer, sequence)
        or type(sequence) is str
        or containers.dict_behind(tracer, sequence)
        or type(settled(sequence)) in (np.ndarray, Lazy)
    ):
        return MISSING
    return iteration.iterate(tracer, tuple(iteration.listed(tracer, sequence))[::-1])


# Folding


def _operate(name: str, left: Any, right: Any) -> Any:
    """The call may turn plain between two items."""
    tracer = iteration.current()
    return (
        operators.binary(tracer, name, left, right)
        if tracer
        else operators.BINARY[name].function(real(left), real(right))
    )


def _total(function: Any, name: str, identity: int) -> Model:
    def model(tracer: Tracer, items: Any, /, start: Any = identity) -> Any:
        values, numbers = iteration.iterate(tracer, items), []
        for value in values:  # since Python 3.12, the real function adds floats more exactly than `+` does
            numbers.append(value)
            if not is_plain(settled(value)):
                break
        else:
            if is_plain(start):
                return tracer.tape.compute(function, ([*map(settled, numbers)],), {"start": start})
        return functools.reduce(functools.partial(_operate, name), itertools.chain(numbers, values), start)

    return model


models(sum)(_total(sum, "Add", 0))
models(math.prod)(_total(math.prod, "Mult", 1))
models(math.fsum)(
    lambda tracer, items, /: tracer.tape.compute(
        math.fsum, ([containers.as_key(tracer, x) for x in iteration.listed(tracer, items)],), {}
    )
)
models(any)(lambda tracer, items, /: any(map(_test(None), iteration.iterate(tracer, items))))
models(all)(lambda tracer, items, /: all(map(_test(None), iteration.iterate(tracer, items))))
models(functools.reduce)(
    lambda tracer, function, items, /, *start: functools.reduce(
        callback(function), iteration.iterate(tracer, items), *start
    )
)


class _Ranked:
    """An item's key, for the real `min`, `max` and `sorted` to compare."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def __lt__(self, other: _Ranked) -> bool:
        return _test(None)(_operate("Lt", self._key, other._key))

    def __gt__(self, other: _Ranked) -> bool:
        return _test(None)(_operate("Gt", self._key, other._key))


def _ordering(function: Any) -> Model:
    def model(tracer: Tracer, first: Any, /, *others: Any, key: Any = None, **options: Any) -> Any:
        if others and (function is sorted or options):
            return MISSING
        items = [*map(settled, [first, *others] if others else iteration.listed(tracer, first))]
        if key is None and function is not sorted and items and is_plain(tuple(items)):
            return tracer.tape.compute(function, (items,), {})
        if "reverse" in options:
            options["reverse"] = _test(None)(options["reverse"])
        result = function(items, key=lambda item: _Ranked(item if key is None else callback(key)(item)), **options)
        return hooks_made(tracer, result) if function is sorted else result

    return model


def hooks_made(tracer: Tracer, items: list[Any]) -> list[Any]:
    return tracer.own.add(items) if iteration.current() else [*real(tuple(items))]


for _function in (min, max, sorted):
    models(_function)(_ordering(_function))
