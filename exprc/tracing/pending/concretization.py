"""Gets the real values of lazy arrays where Python or NumPy needs them, as for `if x.sum() > 0`.

That means a flush, unless the array is a constant. It is refused where the array has no values, or where taking them
would lose a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import constants, mutation
from exprc.array.differentiating import open_marks, with_history, without_value
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.engines.tensor import Tensor
from exprc.errors import DTypeError
from exprc.interop import foreign
from exprc.ir.builders.control_flow import as_weak
from exprc.ir.graph.bodies import inside_bodies
from exprc.ir.graph.nodes import topological
from exprc.tracing.pending import expectations
from exprc.tracing.pending.dask_results import depends_on_dask
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.pending.outputs import parts_of
from exprc.tracing.values.proxies import LazyArray, is_array, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_NODES_PER_OPERATION = 8  # NumPy evaluates this many nodes in the time that it takes to plan one.


def value_of(tracer: Tracer, value: Any, why: str, only_looks: bool = False, any_will_do: bool = False) -> Any:
    """Return what NumPy would have for an array or a traced number, and anything else as it is.

    A replay cannot guard an array's values, so the recording ends, for the reason `why`. The options are those of
    `check_has_values`.
    """
    value = unwrap_computed(value)
    if type(value) is TracedNumber:
        return revealed(value)
    if not (is_array(value) or tracer.is_dask_array(value)):
        return value
    expr = value._expr if type(value) is LazyArray else None
    if isinstance(expr, Expr) and expr._is_constant() and not expr.ndim:
        # Working it out anew each time would take quadratic time in a loop that fills an array, and looks at it.
        tracer.costs.unrolled += len(topological([expr._node])) // _NODES_PER_OPERATION
        constant = constants.value_of(expr._node)
        return constant[()] if mutation.is_number(expr) else constant
    tracer.leave_trip(why)
    tracer.stop_recording(why)
    check_has_values(tracer, [value], why, only_looks, any_will_do)
    if not open_marks.get() or type(value) is not LazyArray:  # under a gradient, a lazy array keeps its formula
        tracer.work.flush()
    value = tracer.work.present(value)
    if type(value) is Tensor:
        return np.asarray(value)[()]
    if type(value) is LazyArray or isinstance(value, Expr):
        return tracer.work.peek(lift_after_writes(tracer, value))
    return value


def truth_of(tracer: Tracer, array: Any) -> bool:
    """Return the truth of an array. Where that can be done, a replay expects the same, and a rolled loop branches."""
    why = "it branches on an array's value"
    if tracer.trip is not None:
        return tracer.trip.truth(array)
    expr = array._expr if type(array) is LazyArray and array._library is None else array
    is_one_number = (isinstance(expr, Expr) or type(expr) in (np.ndarray, Tensor)) and math.prod(expr.shape) == 1
    has_values = not (open_marks.get() or tracer.has_dask or tracer.body_depth or tracer.has_no_data())
    is_plain = is_one_number and not isinstance(array, Expr) and expr.dtype.kind in "biufc"
    if not (tracer.recording and has_values and is_plain) or (isinstance(expr, Expr) and expr._is_constant()):
        return bool(value_of(tracer, array, why, only_looks=True))
    make_readable(tracer, [array], why)
    return bool(expectations.expect(tracer, array, why, as_truth=True))


def as_python_float(tracer: Tracer, scalar: Any) -> Any:
    """Return one of NumPy's float64 scalars as Python's float, in a way that replays.

    One that can have no value yet gives a weak formula. What only stands for a tensor or an expression stays as it is.
    """
    if type(scalar) is not LazyArray:
        return tracer.tape.record(float, scalar)
    if scalar._is_dense or scalar._is_dsl:
        return scalar
    if open_marks.get() or tracer.body_depth:
        return tracer.work.new_lazy(Expr(as_weak(scalar._expr._node)), is_dsl=False, is_dense=False)
    if tracer.trip is not None:
        return tracer.trip.convert(float, [scalar])
    make_readable(tracer, [scalar], "Python needs the value of a scalar beside a complex number")
    return tracer.tape.record(float, unwrap_computed(scalar))


def expect_bool(tracer: Tracer, lazy: LazyArray) -> None:
    """Compute one of Python's bools, such as `np.allclose` gives, in a way that a replay can expect."""
    if tracer.recording and tracer.trip is None and lazy._value is None and lazy._expr.dtype == bool:
        lazy._on_use = None
        lazy._value, lazy._expr = truth_of(tracer, lazy), None


def check_has_values(
    tracer: Tracer, arrays: Sequence[Any], why: str, only_looks: bool = False, any_will_do: bool = False
) -> None:
    """Refuse the call if one of the arrays has no data, or if a gradient passes through one.

    Code that `only_looks` at the values, to branch on them or to print them, loses no gradient. Code for which
    `any_will_do`, such as a host step, takes the same course for any values, and so may have made-up ones.
    """
    if not (tracer.has_dask or open_marks.get() or tracer.has_no_data() or tracer.body_depth):
        return
    lazy_or_expressions = [array for array in arrays if type(array) is LazyArray or isinstance(array, Expr)]
    exprs = [array._expr if type(array) is LazyArray else array for array in lazy_or_expressions]
    nodes = [part._node for expr in exprs for part in parts_of(expr)]
    if tracer.body_depth and inside_bodies(nodes):
        message = f"{why}, and the carry and the rows of dsl.scan have no values while its step is built."
        tracer.refuse(DTypeError("data-dependent", f"{message} Choose with np.where, or write a Python loop."))
    if tracer.has_no_data() and not any_will_do:
        has_tensor = any(type(array) is Tensor for array in arrays)
        if has_tensor or not all(map(constants.is_constant, nodes)):
            tracer.refuse_without_data(why)
    if tracer.has_dask and (any(map(foreign.is_dask_array, arrays)) or any(map(depends_on_dask, nodes))):
        tracer.refuse_without_data(why)
    off_limits = without_value(nodes) if only_looks else with_history(nodes)
    if not off_limits.isdisjoint(nodes):
        tracer.refuse_to_lose_gradient(why)


def make_readable(tracer: Tracer, arrays: Sequence[Any], why: str) -> None:
    """Make these arrays real and up to date, for NumPy's code that only reads them. The recording goes on."""
    check_has_values(tracer, arrays, why, any_will_do=True)
    if tracer.work.inputs.written or any(type(unwrap_computed(array)) is LazyArray for array in arrays):
        tracer.work.flush(arrays)
