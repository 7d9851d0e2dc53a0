"""Compiles a call of an `np.vectorize` object, whose function NumPy would call once for each element.

NumPy calls it first on its own scalars, to find the result's dtype, and then on Python's numbers. A function without a
loop becomes a formula, and so a part of a map. Any other is called from a loop in a serial kernel.
"""

from __future__ import annotations

import ast
import functools
import math
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.differentiating import open_marks
from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import require
from exprc.engines.runner import runner_of
from exprc.errors import ArgumentError, ExprcError
from exprc.ir.builders import views
from exprc.ir.builders.elementwise import apply, cast, scalar
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.nodes import Node
from exprc.ir.serial.recipes import Kind, Recipe
from exprc.tracing.array_calls import operations
from exprc.tracing.array_calls.array_call import OwnOperation
from exprc.tracing.loops import passing, predication, serial
from exprc.tracing.loops.sites import Site, Wishes
from exprc.tracing.nests import reads
from exprc.tracing.nests.compiling import CompiledNest
from exprc.tracing.nests.reads import FUNCTION, ArraySignature, Read, Step
from exprc.tracing.nests.resuming import Resumption
from exprc.tracing.nests.syntax.definitions import Definition
from exprc.tracing.nests.values import DTYPES, Unsupported
from exprc.tracing.pending import layouts
from exprc.tracing.python.visibility import is_seen
from exprc.tracing.syntax.source import Source, parse
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, ReplayConstant, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# NumPy spends this much on each element, in the unit of `costs`.
CALL_COST = 200
MIN_ELEMENTS = 256  # NumPy is done with fewer before a kernel could start.

# These are compiled for each number of arguments. They take NumPy's functions as parameters, and so need no guards.
_FIRST = "def vectorized(function, {names}): return function({names})"
_ELEMENT = "def vectorized(function, convert, {names}): return convert(function({numbers}))"
_LOOP = """
def vectorized(function, dtype, size, empty, full, range, {names}):
    {names}, = {arrays},
    result = empty(size, full(1, function({firsts})).dtype if dtype is None else dtype)
    for index in range(size):
        result[index] = function({elements})
    return result
"""


@functools.lru_cache(maxsize=64)
def _made_up(template: str, are_arrays: tuple[bool, ...]) -> tuple[Site, types.FunctionType]:
    pairs = list(zip(_names(len(are_arrays)), are_arrays, strict=True))
    module = parse(
        template.format(
            names=", ".join(name for name, _ in pairs),
            numbers=", ".join(f"{name}.item()" for name, _ in pairs),
            arrays=", ".join(name if is_array else f"full(1, {name})" for name, is_array in pairs),
            firsts=", ".join(f"{name}[0]" for name, _ in pairs),
            elements=", ".join(f"{name}[{'index' if is_array else 0}].item()" for name, is_array in pairs),
        )
    )
    code = next(x for x in compile(module, __file__, "exec").co_consts if isinstance(x, types.CodeType))
    (tree,) = module.body
    assert isinstance(tree, ast.FunctionDef)
    return Site(Definition(Source(tree), code), None), types.FunctionType(code, {})


def _names(count: int) -> list[str]:
    return [f"argument{number}" for number in range(count)]


def _as_local(tracer: Tracer, function: types.FunctionType) -> types.FunctionType:
    """Let the tracer take a made-up function for one that the call has made."""
    if recording := tracer.recording:
        recording.sources.remember(function.__globals__, recording.sources.constant(function.__globals__))
    return tracer.local_objects.add(function)


def call(tracer: Tracer, vectorized: np.vectorize, args: Sequence[Any]) -> Any:
    """Return the result of the call, or MISSING if NumPy is to make it."""
    if tracer.sizes:  # `rolling.py` says why.
        tracer.stop_recording("it calls np.vectorize")
    args = [*map(unwrap_computed, args)]
    signatures: list[Any] = [*map(reads.signature_of, args)]
    arrays = [value for value, signature in zip(args, signatures, strict=True) if isinstance(signature, ArraySignature)]
    are_numerical = all(isinstance(each, ArraySignature) or each in DTYPES for each in signatures)
    if (
        not (arrays and are_numerical and all(map(_is_in_c_order, arrays)))
        or open_marks.get()
        or tracer.effects.pending
    ):
        return MISSING
    function, settings = vectorized.pyfunc, _settings(vectorized)
    if settings is None or type(function) is not types.FunctionType or not is_seen(function):
        return MISSING
    try:
        shape = np.broadcast_shapes(*[tracer.attribute(array, "shape") for array in arrays])
    except ValueError:
        return MISSING
    if math.prod(shape) < (1 if tracer.fullgraph else MIN_ELEMENTS):
        return MISSING
    function = tracer.attribute(vectorized, "pyfunc")
    if vectorized not in tracer.local_objects:
        tracer.guard("{}({}) == {}", ReplayConstant(_settings), vectorized, settings)
    dtype = np.dtype(settings) if settings else None
    samples = [np.ones((), each.kind if isinstance(each, ArraySignature) else each)[()] for each in signatures]
    result = _as_map(tracer, function, dtype, args, samples, math.prod(shape))
    if result is MISSING:
        return _as_loop(tracer, function, dtype, args, shape)
    return result


def _settings(vectorized: np.vectorize) -> str | None:
    """Return the code of the result's dtype, or "" if that is not given, or None if a kernel cannot make the call."""
    types_given = vectorized.otypes
    if vectorized.signature is not None or vectorized.excluded or vectorized.cache:
        return None
    if types_given is None:
        return ""
    dtype = np.dtype(types_given[0])
    return dtype.char if len(types_given) == 1 and dtype.type in DTYPES and dtype.isnative else None


def _is_in_c_order(array: Any) -> bool:
    """NumPy lays the result out as the arguments are."""
    if type(array) is LazyArray:
        return layouts.memory_order(array._expr) is None
    return layouts.order_of(array.shape, array.strides) is None


# As a formula


class _Compiled(NamedTuple):
    nest: CompiledNest
    values: list[Any]  # These are what its reads give.
    parameters: dict[int, int]  # This has the position among the call's arguments of each read that gives one.


def _compiled(tracer: Tracer, template: str, samples: Sequence[Any], **others: Any) -> _Compiled | None:
    """Compile a made-up function for numbers like the samples, and guard what it reads."""
    site, function = _made_up(template, (False,) * len(samples))
    starts = dict(zip(_names(len(samples)), samples, strict=True)) | others | {FUNCTION: _as_local(tracer, function)}
    version, _ = site.find(starts, Wishes(may_be_handled=False))
    if isinstance(version.outcome, Unsupported):
        return None
    all_reads = version.assumptions.reads
    parameters = {
        all_reads.index(Read(Step.START, 0, name)): number for number, name in enumerate(_names(len(samples)))
    }
    return _Compiled(version.outcome, serial.guarded_reads(tracer, version, starts), parameters)


def _is_resumption(recipe: Recipe) -> bool:
    return recipe.kind is Kind.CALL and isinstance(recipe.parts[0].subject, Resumption)


def _dtypes_given(recipe: Recipe) -> set[Any]:
    """Return the dtypes that NumPy would take from what a recipe makes, with None for what is no number."""
    if recipe.kind is Kind.EITHER:
        return {dtype for part in recipe.parts if part.subject is not MISSING for dtype in _dtypes_given(part)}
    kind = type(recipe.subject) if recipe.kind is Kind.CONSTANT else getattr(recipe.subject, "type", recipe.subject)
    return {np.dtype(kind) if kind in DTYPES and recipe.kind is not Kind.ARRAY else None}


def _as_map(
    tracer: Tracer, function: Any, given_dtype: Any, args: Sequence[Any], samples: Sequence[Any], size: int
) -> Any:
    passed = passing.with_sources(tracer, [function])
    if not passed or not runner_of(tracer.engine()).backend.has_float64 or any(map(np.iscomplexobj, samples)):
        return MISSING
    dtypes = {given_dtype}
    if given_dtype is None and (first := _compiled(tracer, _FIRST, samples, function=function)):
        endings = [recipe for recipe in first.nest.program.exits[1:] if not _is_resumption(recipe)]
        dtypes = {dtype for recipe in endings for dtype in _dtypes_given(recipe)}
    dtype = dtypes.pop() if len(dtypes) == 1 else None  # With several, the first element decides.
    if dtype is None or dtype.kind == "c":
        return MISSING
    if (found := _compiled(tracer, _ELEMENT, samples, function=function, convert=dtype.type)) is None:
        return MISSING
    compiled, values, parameters = found
    operands, places = list(args), {}
    for read, recipe in zip(compiled.arguments, compiled.program.arguments, strict=True):
        if read in parameters:
            places[recipe.place] = parameters[read]
        elif recipe.kind is not Kind.ARGUMENT:
            places[recipe.place] = len(operands)
            operands.append(values[read])

    def formula(builder: Any, *given: Any) -> Expr:
        nodes = [*map(node_of, given)]
        result, fails = _evaluated(compiled, {place: nodes[position] for place, position in places.items()}, dtype)
        if fails is not None:
            error = ArgumentError("bad-argument", "the function that np.vectorize calls fails on an element.")
            require(lambda: Expr(apply("invert", fails)), error)
        return Expr(views.broadcast_to(result, np.broadcast_shapes(*[node.shape for node in nodes])))

    try:
        _evaluated(compiled, dict.fromkeys(places, scalar(0)), dtype)
    except (Unsupported, ExprcError, KeyError):  # The last is a word of an array, a list or a complex number.
        return MISSING
    in_numpy = np.vectorize(passed[0].value, otypes=[dtype])
    tracer.costs.passes += CALL_COST * size
    operation = OwnOperation("np.vectorize", lambda *given: in_numpy(*given[: len(args)]), formula)
    return operations.apply(tracer, operation, *operands)


def _evaluated(compiled: CompiledNest, words: dict[int, Node], dtype: Any) -> tuple[Node, Node | None]:
    """Return the formula of the result, and that of the mask of the elements that Python has to work out."""
    result, fails = None, None
    for exit, mask, operands in predication.exits_of(compiled.program.kernel, words):
        recipe = compiled.program.exits[exit]
        if _is_resumption(recipe):
            fails = mask if fails is None else apply("bitwise_or", fails, mask)
            continue
        value = cast(scalar(recipe.subject) if recipe.kind is Kind.CONSTANT else operands[0], as_dtype(dtype))
        result = value if result is None else apply("where", mask, value, result)
    if result is None:
        raise Unsupported("it never returns")
    return result, fails


# As a loop


def _as_loop(tracer: Tracer, function: Any, dtype: Any, args: Sequence[Any], shape: tuple[int, ...]) -> Any:
    are_arrays = tuple(map(tracer.takes_for_array, args))
    site, looping = _made_up(_LOOP, are_arrays)
    flat = [
        operations.apply(tracer, np.ravel, operations.apply(tracer, np.broadcast_to, value, shape))
        if is_array
        else value
        for value, is_array in zip(args, are_arrays, strict=True)
    ]
    given = function, dtype, math.prod(shape), np.empty, np.full, range, *flat
    result = serial.roll_call(tracer, site, _as_local(tracer, looping), given, {}, is_whole_call=False)
    return result if result is MISSING or len(shape) == 1 else operations.apply(tracer, np.reshape, result, shape)
