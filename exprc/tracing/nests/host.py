"""Has the host call a function that a serial kernel cannot do itself, such as `np.linalg.solve` or a random draw.

The function is first called on made-up arguments, to learn the type of its result. The kernel checks each real result,
and Python resumes if it is another.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exprc.ir.serial.builder import ZERO, literal
from exprc.ir.serial.kernel import CallHost, Spend
from exprc.ir.serial.recipes import HostCall, Kind, Recipe
from exprc.tracing.host_calls import purity
from exprc.tracing.nests import reads, results
from exprc.tracing.nests.arrays import memory
from exprc.tracing.nests.boxing import Boxes, call_of, number_recipe
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.reads import ArraySignature
from exprc.tracing.nests.scalars.conversions import as_number
from exprc.tracing.nests.values import (
    DTYPES,
    NONE,
    Array,
    Either,
    Formula,
    List,
    Number,
    Outside,
    Range,
    Slice,
    Table,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    described,
)
from exprc.tracing.values.introspection import MISSING, name_of

MAX_SAMPLE = 1 << 22  # This limits the elements of a made-up argument.
CALL_WORK = 64  # A call counts as this much work, besides its arrays' elements.


def call(
    nest: Nest,
    function: Callable[..., Any],
    arguments: Sequence[Value],
    keywords: Mapping[str, Value],
    writes: bool = False,
) -> Value:
    """Call a function that only computes or draws. One that `writes` also changes its first array, and gives None."""
    name = name_of(function)
    given = [in_memory(nest, value) for value in (*arguments, *keywords.values())]
    callee = functools.partial(with_keywords, function, tuple(keywords)) if keywords else function
    arrays = [value for value in given if isinstance(value, Array)]
    written = arrays[0] if writes and arrays else None
    example = _try(nest, callee, given, written, name)
    boxes = Boxes(nest)
    recipe = call_of(callee, *map(boxes.recipe, given))
    if isinstance(example, tuple) and (type(example) is tuple or _is_unpacked_at_once(nest)) and _are_apart(example):
        result = _items(nest, recipe, boxes, example, name)
    else:
        result = _result(nest, recipe, boxes, example, name, may_be_none=written is not None)
    for array in arrays:
        memory.spend_on(nest, array.shape)
    _count(nest, function, given, written)
    return result


def _are_apart(items: tuple[Any, ...]) -> bool:
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    return not any(itertools.starmap(np.may_share_memory, itertools.combinations(arrays, 2)))


def _is_unpacked_at_once(nest: Nest) -> bool:
    """Return whether the call stands as in `q, r = np.linalg.qr(a)`, where the class of the tuple does not matter."""
    match nest.frame.statement:
        case ast.Assign([ast.Tuple()], value):
            return value is nest.frame.calling
    return False


class _Waiting(threading.local):
    """This has the items of a result that the kernel has yet to take, each with a host call of its own."""

    items: list[Any]

    def keep(self, result: tuple[Any, ...]) -> int:
        self.items = list(reversed(result))
        return len(result)

    def take(self) -> Any:
        return self.items.pop()


_waiting = _Waiting()


def _items(nest: Nest, recipe: Recipe, boxes: Boxes, example: tuple[Any, ...], name: str) -> Value:
    count = as_number(_result(nest, call_of(_waiting.keep, recipe), boxes, len(example), name))
    nest.check(nest.code("equal", count.operand, len(example)))
    items: list[Value] = []
    for item in example:
        items.append(_result(nest, call_of(_waiting.take), Boxes(nest), item, name))
        nest.frame.temporaries.append(items[-1])
    return Tuple(tuple(items))


def _result(nest: Nest, recipe: Recipe, boxes: Boxes, example: Any, name: str, may_be_none: bool = False) -> Value:
    """Have the host follow the recipe, and return its result, which must be like the example."""
    signature = reads.signature_of(example)
    if isinstance(signature, ArraySignature):
        origins, slot = nest.new_memory()
        expected = Recipe(Kind.ARRAY, example.dtype, rank=example.ndim, is_written=True, is_apart=True)
    elif type(example) in DTYPES:
        origins, slot, expected = (), ZERO, number_recipe(type(example), 0)
    elif example is None and may_be_none:
        origins, slot, expected = (), ZERO, Recipe(Kind.CONSTANT)
    else:
        raise Unsupported(f"it calls {name}, whose result is no number and no new array")
    nest.host_calls.append(HostCall(recipe, expected))
    nest.code.emit(CallHost(len(nest.host_calls) - 1, tuple(boxes.operands), slot, nest.exit()))
    nest.code.emit(Spend(literal(CALL_WORK)))
    if isinstance(signature, ArraySignature):
        array = results.receive_array(nest, signature.kind, example.shape, origins, slot, signature.is_ordered)
        memory.spend_on(nest, array.shape)
        return _as_dense(nest, array) if signature.is_contiguous and example.ndim == 1 else array
    return NONE if example is None else results.receive_number(nest, type(example))


def _as_dense(nest: Nest, vector: Array) -> Array:
    """Return the vector with a fixed stride, so that loops over it are vectorised well."""
    code, (stride,) = nest.code, memory.dense_strides(nest, vector.kind, vector.shape)
    nest.check(code("bitwise_or", code("equal", vector.strides[0], stride), code("less", vector.shape[0], 2)))
    return replace(vector, strides=(stride,))


def act(nest: Nest, function: Callable[..., Any], arguments: Sequence[Value]) -> None:
    """Call a function that changes its first argument. It may keep its arguments, so none may be a list."""
    boxes = Boxes(nest)
    recipe = call_of(function, *[boxes.recipe(in_memory(nest, value)) for value in arguments])
    if _has_list(recipe):
        raise Unsupported(f"it passes a list to {name_of(function)}")
    act_by_recipe(nest, function, recipe, boxes)


def act_by_recipe(nest: Nest, function: Callable[..., Any], recipe: Recipe, boxes: Boxes) -> None:
    """Have the host follow the recipe, which calls this function for its effect."""
    nest.host_calls.append(HostCall(recipe, Recipe(Kind.ARGUMENT)))
    nest.code.emit(CallHost(len(nest.host_calls) - 1, tuple(boxes.operands), ZERO, nest.exit()))
    nest.code.emit(Spend(literal(CALL_WORK)))
    nest.tally.host_steps += ((function, nest.frame.definition.code, nest.frame.statement.lineno),)
    nest.note_other_effect()


def _has_list(recipe: Recipe) -> bool:
    return recipe.kind is Kind.LIST or any(map(_has_list, recipe.parts))


def with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def in_memory(nest: Nest, value: Value) -> Value:
    """Return the value with its formulas computed, and note the arrays as read."""
    if isinstance(value, Tuple):
        return Tuple(tuple([in_memory(nest, item) for item in value.items]), value.kind)
    if isinstance(value, Array):
        nest.origins_read += value.origins
    if isinstance(value, List | Table):
        nest.origins_read += nest.origins.values()
    return memory.settled(nest, value) if isinstance(value, Formula) else value


def _count(nest: Nest, function: Any, given: Sequence[Value], written: Array | None) -> None:
    tally = nest.tally
    tally.host_steps += ((function, nest.frame.definition.code, nest.frame.statement.lineno),)
    if nest.loop_depth:
        tally.operations += nest.trips
        tally.reduces_in_loop = True
    if written:
        nest.origins_written += written.origins
    for value in given:
        if _generator_in(nest, value):
            nest.note_draw(value)


def _generator_in(nest: Nest, value: Value) -> Any:
    """Return the random generator that the value stands for, or None."""
    example = nest.outside.examples[value.read] if isinstance(value, Outside) else constant_of(value)
    return example if purity.is_generator(example) else None


def _try(nest: Nest, callee: Callable[..., Any], given: Sequence[Value], written: Array | None, name: str) -> Any:
    """Return the result for made-up arguments. Nothing that outlasts the call is changed."""
    arrays: list[Any] = []
    source = np.random.default_rng(0)

    def sample(value: Value) -> Any:
        if generator := _generator_in(nest, value):
            return copy.deepcopy(generator)
        if (constant := constant_of(value)) is not MISSING:
            return constant
        match value:
            case Number(kind, parts):
                return kind(nest.code.estimate(parts[0], 1) if value.is_integer else 0.5)
            case Array(kind, _, shape) if memory.estimated_size(nest, shape) <= MAX_SAMPLE:
                lengths = [max(memory.estimated_size(nest, [length]), 1) for length in shape]
                array = source.random(lengths) if DTYPES[kind].kind == "f" else np.zeros(lengths) + (kind is np.bool_)
                arrays.append(array := array.astype(kind, order="C" if value.is_ordered else "F"))
                array.flags.writeable = value is written
                return array
            case Tuple(items, kind):
                return kind(map(sample, items))
            case List(list_type, _, kind) if item := list_type.shared.item:
                return kind([sample(item)] * memory.GUESSED_LENGTH)
            case Either(_, members):  # In a list, the others tend to take the type of the widest.
                return sample(
                    max(members, key=lambda x: (isinstance(x, Number), isinstance(x, Number) and not x.is_integer))
                )
            case Slice(start, stop, step):
                return slice(*map(sample, (start, stop, step)))
            case Range(count=count):
                return range(memory.estimated_size(nest, [count]))
        raise Unsupported(f"it passes {described(value)} to {name}")

    samples = [*map(sample, given)]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = callee(*samples)
    except Exception as error:
        raise Unsupported(f"the type of what {name} gives cannot be found without calling it ({error})") from None
    given_out = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, np.ndarray)]
    if any(np.may_share_memory(each, array) for each in given_out for array in arrays):
        raise Unsupported(f"it calls {name}, which gives a view")
    return result
