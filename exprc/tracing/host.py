"""NumPy's operations that have no formula. One that only computes is a host step, which a replay repeats."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import constants, mutation
from exprc.array.expr import Expr
from exprc.engines.tensor import leaf_node
from exprc.errors import ExprcError
from exprc.tracing import costs, unseen
from exprc.tracing.layouts import memory_order
from exprc.tracing.operands import Operands
from exprc.tracing.recording import Recording, Risk, Step, Unrecordable, layout_of
from exprc.tracing.redo import Operation, weakened
from exprc.tracing.tape import numbers_in, with_values
from exprc.tracing.values import Constant, Lazy, Method, is_plain, name_of, settled

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# NumPy's functions that take part in its dispatch only compute, but for these.
_ACTING = frozenset(
    "put place putmask copyto fill_diagonal put_along_axis save savez savez_compressed savetxt array2string array_repr "  # noqa: SIM905
    "array_str shares_memory may_share_memory broadcast_arrays".split()
)
# Of its other functions and classes, these only compute.
_COMPUTING = frozenset(
    "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require zeros ones empty full arange "  # noqa: SIM905
    "eye identity tri indices hanning hamming bartlett blackman kaiser triu_indices tril_indices diag_indices fftfreq "
    "rfftfreq dtype finfo iinfo isscalar issubdtype isdtype promote_types broadcast_shapes default_rng".split()
)
_COMPUTING_METHODS = frozenset(
    "all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod cumsum diagonal "  # noqa: SIM905
    "dot flatten max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes take trace "
    "transpose var view".split()
)
# What these give has a shape or a dtype that depends on the data, so a replay would seldom hold.
_VARYING = frozenset(
    "nonzero flatnonzero argwhere extract compress bincount trim_zeros unique unique_all unique_counts unique_inverse "  # noqa: SIM905
    "unique_values intersect1d union1d setdiff1d setxor1d roots poly eig eigvals lstsq real_if_close".split()
)
_ABOUT_LAYOUT = frozenset((np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type, np.isscalar))
_WRITING_OPERATORS = frozenset(
    getattr(operator, name)
    for name in operator.__all__
    if name in ("setitem", "delitem") or name[1:] in operator.__all__
)
_NEVER_FAILING = (np.sort, np.argsort, np.cumprod, Method("argsort"))  # on arrays of the same types and shapes


def is_numpys(function: Any) -> bool:
    """Whether it is one of the callables that `operations.apply` takes."""
    owner = getattr(function, "__self__", None) if type(function) is type(len) else None
    if type(function) in (np.ufunc, type(np.sum)) or type(owner) is np.ufunc:
        return True
    if type(function) is type and issubclass(function, np.generic):
        return True
    name = getattr(function, "__name__", "") if type(function) in _FUNCTION_TYPES or function is np.dtype else ""
    modules = np, sys.modules.get("numpy.fft"), sys.modules.get("numpy.random")
    is_listed = name in _COMPUTING and any(getattr(module, name, None) is function for module in modules)
    return is_listed or is_draw(function)


_FUNCTION_TYPES = (type(len), type(is_numpys), type)


def generator_of(function: Any) -> Any:
    """The random generator that a method draws from, if it is one of NumPy's."""
    random = sys.modules.get("numpy.random")
    if random is None or not hasattr(random, "test"):  # the latter while another thread imports it
        return None
    if function is random.seed:
        return random.normal.__self__
    owner = getattr(function, "__self__", None) if type(function).__name__.endswith("method") else None
    return owner if type(owner) in (random.Generator, random.RandomState) else None


def is_draw(function: Any) -> bool:
    random = sys.modules.get("numpy.random")
    return generator_of(function) is not None or function is getattr(random, "default_rng", np)


def call(
    tracer: Tracer,
    function: Any,
    operands: Operands,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    refusal: ExprcError | None,
) -> Any:
    """`operands` has `args` and `kwargs` opened. `refusal` says why the operation has no formula."""
    others = [x for x in operands.others if not _is_index_maker(x)]
    is_ours = all(
        type(x) is Lazy and x._library is None or not tracer.is_foreign(x) and type(x) is not Lazy
        for x in operands.arrays
    )
    is_mistake = refusal is not None and refusal.code not in unseen.LACKING
    if is_ours and not others and not is_mistake and _only_computes(function, operands):
        try:
            return _step(tracer, function, operands)
        except _Declined:
            pass
    return unseen.call_on_host(tracer, function, args, kwargs, refusal)


class _Declined(Exception):
    """The operation is no host step after all, and has changed nothing."""


def _is_index_maker(value: Any) -> bool:
    return any(value is maker for maker in (np.r_, np.c_, np.mgrid, np.ogrid, np.s_, np.index_exp))


def _only_computes(function: Any, operands: Operands) -> bool:
    name = getattr(function, "__name__", "")
    if operands.kwargs.get("out") is not None or any(
        type(x) is np.ndarray and x.dtype.hasobject for x in operands.arrays
    ):
        return False
    if generator_of(function) is not None:
        return name not in ("shuffle", "set_state", "get_state", "spawn") and not name.startswith("_")
    if type(function) is Method:
        return name in _COMPUTING_METHODS
    ufunc = function if type(function) is np.ufunc else getattr(function, "__self__", None)
    if type(ufunc) is np.ufunc:  # one that `frompyfunc` made calls Python
        return name != "at" and any("O" not in types for types in ufunc.types)
    return function not in _WRITING_OPERATORS and name not in _ACTING


def _step(tracer: Tracer, function: Any, operands: Operands) -> Any:
    is_constant = all(type(x) is Lazy and isinstance(x._expr, Expr) and x._expr._is_constant() for x in operands.arrays)
    if not (operands.arrays or operands.long_lists or operands.others or is_draw(function)):
        return _of_numbers(tracer, function, operands)
    if is_constant and tracer.recording and not (operands.long_lists or is_draw(function)):
        if not numbers_in((operands.args, *operands.kwargs.values())) and _is_small(operands):
            return _of_constants(tracer, function, operands)
    if operands.arrays:
        if not unseen.are_host_arrays(tracer, operands.arrays):
            return _on_copies(tracer, function, operands)
        tracer.make_readable(operands.arrays, f"it calls {name_of(function)}")
    return _run(tracer, function, operands)


def _is_small(operands: Operands) -> bool:
    return all(math.prod(x._expr.shape) <= 16 * constants.MAX_TABLE for x in operands.arrays)


def _called(function: Any, operands: Operands, convert: Callable[[Any], Any]) -> Any:
    def converted(value: Any) -> Any:
        kind = type(value := settled(value))
        if kind is tuple or (kind is list and not any(value is x for x in operands.long_lists)):
            return kind(map(converted, value))
        if kind is slice:
            return slice(*converted((value.start, value.stop, value.step)))
        return value if kind is list else convert(value)

    try:
        return function(*converted(operands.args), **{name: converted(x) for name, x in operands.kwargs.items()})
    except Exception:  # the real call raises it again, or writes where this one could not
        raise _Declined from None


def _of_numbers(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """An operation on no array gives a number or a constant table, or else an array of traced numbers."""
    result = _called(function, operands, with_values)
    has_numbers = bool(numbers_in((operands.args, *operands.kwargs.values())))
    if is_plain(result):
        return tracer.tape.compute(function, operands.args, operands.kwargs) if has_numbers else result
    return _recorded(tracer, function, operands, result) if has_numbers else _tables(tracer, function, operands, result)


def _of_constants(tracer: Tracer, function: Any, operands: Operands) -> Any:
    values: list[Any] = []

    def value_of(operand: Any) -> Any:
        if type(operand) is not Lazy:
            return operand
        values.append(_constant_value(operand._expr))
        return values[-1]

    result = _called(function, operands, value_of)
    if any(
        np.may_share_memory(x, value) for x in _arrays_in(result) for value in values
    ):  # a view must follow its base
        tracer.make_readable(operands.arrays, f"it calls {name_of(function)}")
        return _run(tracer, function, operands)
    return _tables(tracer, function, operands, result)


def _constant_value(expr: Expr) -> Any:
    """A constant's value, with the memory order that NumPy would have given it."""
    value, order = constants.value_of(expr._node), memory_order(expr)
    if order:
        value = np.ascontiguousarray(value.transpose(order)).transpose(np.argsort(order))
        value.flags.writeable = False
    return value[()] if mutation.is_number(expr) else value


def _arrays_in(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [array for item in result for array in _arrays_in(item)]
    return [result] if isinstance(result, np.ndarray) else []


def _tables(tracer: Tracer, function: Any, operands: Operands, result: Any) -> Any:
    """Constant arrays become lazy ones, so that a replay holds them and never gives out the ones that it holds."""
    if not tracer.recording and not operands.arrays:
        return unseen.from_host(tracer, result)
    arrays = _arrays_in(result)
    are_apart = not any(np.may_share_memory(x, y) for number, x in enumerate(arrays) for y in arrays[:number])
    if not (are_apart and all(map(_can_be_table, arrays)) and _is_data(result)):
        if operands.arrays:
            tracer.make_readable(operands.arrays, f"it calls {name_of(function)}")
        return _recorded(tracer, function, operands, result)

    def lazily(value: Any) -> Any:
        if type(value) is not np.ndarray:
            return _rebuilt(tracer, value, lazily)
        table = mutation.Array(leaf_node(value), value.strides)
        tracer.work.made_by_numpy.add(table._node)
        return tracer.work.new_lazy(table, is_dsl=False, is_dense=tracer.gives_tensors)

    given = lazily(result)
    if arrays:
        args, kwargs = weakened(operands.args), {name: weakened(x) for name, x in operands.kwargs.items()}
        results = weakened(tuple(given) if isinstance(given, tuple) else given)
        tracer.work.operations.append(Operation(function, args, kwargs, results, None, 0, None))
        tracer.costs.add_operation(1, 0)
    return given


def _can_be_table(array: Any) -> bool:
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    try:
        return bool(
            type(array) is np.ndarray
            and array.flags.writeable
            and is_dense
            and array.dtype.isnative
            and leaf_node(array)
        )
    except ExprcError:
        return False


def _is_data(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return all(map(_is_data, result))
    return is_plain(result) or (type(result) is np.ndarray and not result.dtype.hasobject)


def _rebuilt(tracer: Tracer, value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is list:
        return tracer.own.add([*map(convert, value)])
    return tuple.__new__(type(value), [*map(convert, value)]) if isinstance(value, tuple) else value


def _read_only(value: Any) -> Any:
    """So that a function which would write to its argument raises instead."""
    if not isinstance(value := with_values(value), np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def _run(tracer: Tracer, function: Any, operands: Operands) -> Any:
    def current(value: Any) -> Any:
        return tracer.work.shadows.get(id(value := with_values(value)), (value, value))[1]

    generator = generator_of(function)
    if generator is not None and tracer.is_explaining:
        function, original = getattr(tracer.stand_in_for(generator), function.__name__), function
        return _recorded(tracer, original, operands, _called(function, operands, current))
    result = _called(function, operands, lambda value: _read_only(current(value)))
    inputs = [x for x in map(current, operands.arrays) if isinstance(x, np.ndarray)]
    if generator is None and any(np.may_share_memory(x, y) or not x.size for x in _arrays_in(result) for y in inputs):
        result = _called(function, operands, current)  # for a view that can be written to
    return _recorded(tracer, function, operands, result)


def _on_copies(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """For tensors and the like, whose values must first be brought to the host."""
    if generator_of(function) is not None and tracer.is_explaining:
        raise _Declined
    why = f"it calls {name_of(function)}, which has no kernel, on a tensor or an expression"
    result = _called(function, operands, lambda value: _read_only(unseen.on_host(tracer, value, why)))
    if any(x.base is not None and not x.flags.writeable for x in _arrays_in(result)):
        raise _Declined
    tracer.note_host_step(function)
    return unseen.from_host(tracer, result)


def _recorded(tracer: Tracer, function: Any, operands: Operands, result: Any) -> Any:
    tracer.costs.spent += costs.OPERATION
    tracer.costs.unrolled += 1
    if function in _ABOUT_LAYOUT:
        return result
    tracer.note_host_step(function)
    if _has_varying_shape(function, operands):
        tracer.stop_recording(f"the shape of what {name_of(function)} gives depends on the data")
    if tracer.recording:
        with tracer.recorded() as recording:
            result = _record(tracer, recording, function, operands, result)
    tracer.keep_within_budget()
    return unseen.from_host(tracer, result)


def _has_varying_shape(function: Any, operands: Operands) -> bool:
    name = getattr(function, "__name__", "")
    if function is operator.getitem:
        return any(getattr(settled(x), "dtype", None) == bool for x in operands.arrays[1:])
    is_repeat = name == "repeat" and len(operands.arrays) > 1
    return bool(operands.arrays) and (name in _VARYING or is_repeat or (name == "where" and len(operands.args) == 1))


def _record(tracer: Tracer, recording: Recording, function: Any, operands: Operands, result: Any) -> Any:
    name, generator = recording.variable("r"), generator_of(function)
    args = tuple([Constant(x) if _is_index_maker(x) else x for x in operands.args])
    if generator is not None and recording.known(generator):
        text = recording.call(Method(function.__name__), (generator, *args), operands.kwargs)
    elif generator is None or generator is sys.modules["numpy.random"].normal.__self__:
        text = recording.call(function, args, operands.kwargs)
    else:
        raise Unrecordable("it draws from a generator that exprc cannot follow from call to call")
    is_ufunc = type(function) is np.ufunc or getattr(function, "__module__", "") == "_operator"
    varies = bool(operands.arrays or operands.long_lists or numbers_in((args, *operands.kwargs.values())))
    has_integers = any(getattr(settled(x), "dtype", np.dtype(float)).kind in "iu" for x in operands.arrays[1:])
    is_certain = (
        not varies
        or function in _NEVER_FAILING
        or (
            is_ufunc
            and not has_integers
            and not operands.long_lists
            and not numbers_in(args[1:] if function is operator.getitem else ())
        )
    )
    conditions: list[str] = []
    parts: list[Step] = []

    def described(value: Any, source: str) -> Any:
        if isinstance(value, tuple | list):
            conditions.append(f"len({source}) == {len(value)}")
            numbers = iter(range(len(value)))
            return _rebuilt(tracer, value, lambda item: described(item, f"{source}[{next(numbers)}]"))
        if value is None or isinstance(value, np.dtype) or recording.known(value):
            return value
        is_number = isinstance(value, int | float | np.number | np.bool_) and type(value) is not bool
        if not (
            is_number
            or generator_of(getattr(value, "random", None)) is value
            or (_is_data(value) and not is_plain(value))
        ):
            raise Unrecordable(f"Python needs the {type(value).__name__} that {name_of(function)} gives")
        conditions.append(f"type({source}) is {recording.name(type(value))}")
        if type(value) is np.ndarray:
            conditions.append(f"{recording.constant(layout_of)}({source}) == {recording.constant(layout_of(value))}")
        if source != name:
            parts.append(Step(f"{(part := recording.variable('r'))} = {source}"))
        return recording.made(value, name if source == name else part)

    given = described(result, name)
    check = "" if is_certain else " and ".join(conditions)
    if generator is None:
        recording.add(Step(f"{name} = {text}", Risk.NONE if is_certain else Risk.MAY_FAIL, check))
    else:
        source = recording.known(generator) or recording.constant(generator)
        recording.add(Step(f"{name} = {text}", Risk.DRAWS, check, generator=source))
    recording.steps += parts
    recording.readers += bool(operands.arrays)
    return given
