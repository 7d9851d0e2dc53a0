"""Adds an array operation to the pending work, if it has a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exprc.array import constants, mutation
from exprc.array.differentiating import is_differentiating
from exprc.array.expr import BUILDER, Array, Expr, view_of
from exprc.array.numpy_api import dispatch
from exprc.array.numpy_api.creation import MAKERS
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.operands import SelectionBase
from exprc.engines.tensor import Tensor, plain_array
from exprc.errors import ExprcError
from exprc.interop import foreign
from exprc.tracing import costs, limits
from exprc.tracing.error_codes import UNSUPPORTED_CODES
from exprc.tracing.host_calls import host_steps, libraries, purity, unseen
from exprc.tracing.pending import concretization, layouts, masks
from exprc.tracing.pending.eager import PendingOperation, with_placeholders
from exprc.tracing.pending.inputs import OverlapsPendingWrite
from exprc.tracing.pending.operands import Operands, lift
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, Method, Property, ReplayConstant

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_PRODUCTS = {operator.matmul, np.matmul, np.dot, Method("dot")}  # which NumPy does as well as a kernel
# Their formulas index with numbers that are in range by construction.
_SEARCHING = ("searchsorted", "diagonal", "trace", "repeat")
_IN_RANGE = {
    *(getattr(np, name) for name in (*_SEARCHING, "interp", "diag", "pad", "einsum", "convolve", "correlate")),
    *map(Method, _SEARCHING),
    sliding_window_view,
}
# Of arrays in C order, these give one in C order, and a scalar where it has no axes.
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin")
_PREDICTABLE = {*map(Method, _REDUCTIONS), *(getattr(np, name) for name in _REDUCTIONS)}
# On booleans, NumPy stops at the first element that decides.
_SEARCHES = ("any", "all", "argmax", "argmin")
_ENDING_EARLY = {*map(Method, _SEARCHES), *(getattr(np, name) for name in _SEARCHES)}

# Refusals that tiny arrays would meet too, unless NumPy takes more than exprc does.
_ABOUT_KINDS = (
    "bad-axis",
    "bad-index",
    "bad-pad",
    "dtype-conflict",
    "not-an-integer",
    "outputs-overlap",
    "untraced-output",
)
_KIND_ERRORS = (TypeError, AttributeError)  # NumPy's own refusals that depend on no size and no value


class ViewOrigin(NamedTuple):
    """The call that takes a view. It keeps the view's base alive."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: tuple[int, ...]  # of the view among the call's results


def apply(tracer: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's operations. Without a formula, it is a host step or a real call."""
    operands, refusal = Operands(tracer, args, kwargs, opens_all=is_differentiating()), None
    if tracer.plain_reason is not None:  # it has turned plain in the middle of a built-in function
        return tracer.call(function, *args, **kwargs)
    if _may_have_formula(tracer, function, operands):
        result, refusal = ArrayCall(tracer, function, operands, is_dsl=False).run()
        if result is not MISSING:
            return result
    result = host_steps.call(tracer, function, operands, refusal)
    return unseen.call_on_host(tracer, function, args, kwargs, refusal) if result is MISSING else result


def _may_have_formula(tracer: Tracer, function: Any, operands: Operands) -> bool:
    if operands.others or operands.long_lists or not (operands.arrays or function in MAKERS):
        return False
    if function in MAKERS and any(map(tracer.is_on_another_engine, operands.arrays)):
        return False
    if purity.writes(function) and tracer.is_dask_array(target := operands.args[0]):
        return id(target) in tracer.options.dask_ids  # which is refused. One that Dask has made is left to it
    # Kernels write only this machine's byte order, as ufuncs do. Copies and views keep the order that they are given.
    is_operator = purity.is_operator(function) and function is not operator.getitem
    is_computed = is_operator or purity.ufunc_of(function) is not None or function in _PREDICTABLE
    if operands.names_swapped_dtype() or (operands.has_swapped_array() and not is_computed):
        return is_differentiating()
    is_search = function in _ENDING_EARLY and len(operands.args) == 1 and not operands.kwargs
    return not (is_search and _is_long_mask_in_memory(tracer, operands.args[0]))


def _is_long_mask_in_memory(tracer: Tracer, array: Any) -> bool:
    is_long_mask = type(array) is np.ndarray and array.dtype == bool and array.size >= costs.LARGE_ARRAY
    return is_long_mask and not tracer.work.inputs.written and tracer.may_be_plain()


def build(tracer: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of exprc's own functions of expressions."""
    operands = Operands(tracer, args, kwargs, opens_all=True)
    if any(foreign.is_array_like(x) for x in operands.others):  # its own code gives its elements
        converted = [_as_array(tracer, x) for x in operands.args]
        operands = Operands(tracer, tuple(converted), kwargs, opens_all=True)
    return ArrayCall(tracer, function, operands, is_dsl=True).run()[0]


def _as_array(tracer: Tracer, value: Any) -> Any:
    if type(value) in (list, tuple):
        return tracer.local_objects.add([_as_array(tracer, item) for item in value])
    is_other = foreign.is_array_like(value) and not (isinstance(value, np.generic) or tracer.takes_for_array(value))
    return tracer.run_unseen(f"it converts a {type(value).__name__}", plain_array, value) if is_other else value


class ArrayCall:
    def __init__(self, tracer: Tracer, function: Any, operands: Operands, is_dsl: bool) -> None:
        self._tracer, self._function, self._operands, self._builds = tracer, function, operands, is_dsl
        arrays = operands.arrays
        self._is_dsl = is_dsl or any(x._is_dsl if type(x) is LazyArray else isinstance(x, Expr) for x in arrays)
        has_no_views = any(
            x._is_dense if type(x) is LazyArray else type(x) is Tensor or foreign.is_chunked(x) for x in arrays
        )
        self._is_dense = self._is_dsl or has_no_views or tracer.gives_tensors
        self._library: Any = None
        self._given: tuple[Any, ...] = ()  # the arguments as expressions
        self._named: dict[str, Any] = {}
        self._bases: set[int] = set()  # the identities of the arrays that a view among the results would show
        self._samples: list[Any] = []
        self.writes: list[tuple[Expr, Any]] = []  # each array that is written, with its node from before
        self.requirements: list[Requirement] = []

    def run(self) -> tuple[Any, ExprcError | None]:
        """The result, or MISSING and perhaps the reason why there is none."""
        tracer, outer = self._tracer, self._tracer.array_call
        tracer.array_call = self
        try:
            if not self._keeps_meaning():
                return MISSING, None
            self._given, self._named = self._operands.expressions()
            result = self._formula(self._given, self._named)
            self._check_kinds_with_numpy()
        except OverlapsPendingWrite:
            self._undo()
            tracer.stop_recording("it uses an array after writing to another that overlaps it")
            tracer.work.flush()
            return self._again(self._operands.args, self._operands.kwargs), None
        except Exception as error:
            needs_integers = getattr(error, "code", "") == "not-an-integer" and any(
                map(_is_integer, self._operands.exprs)
            )
            # Under a gradient NumPy cannot take the operation over.
            is_lacking = isinstance(error, AttributeError) or getattr(error, "code", "") in UNSUPPORTED_CODES
            needs_places = (
                is_lacking and is_differentiating() and masks.are_among(tracer, self._function, self._operands)
            )
            if self._builds and not (needs_integers or needs_places):
                raise
            self._undo()
            if not (needs_integers or needs_places):
                return MISSING, self._refusal(error)
        else:
            return self._added(result), None
        finally:
            tracer.array_call = outer
        if needs_places:
            return self._again(masks.by_places(tracer, self._function, self._operands), self._operands.kwargs), None
        args, kwargs = self._operands.converted(self._with_value)
        return self._again(args, kwargs), None

    def stays_in_range(self) -> bool:
        return self._function in _IN_RANGE

    def _with_value(self, operand: Any) -> Any:
        """A length, an axis or a slice's bound cannot stay lazy."""
        is_array = self._tracer.takes_for_array(operand) and libraries.template_of(operand) is None
        if is_array and _is_integer(lift(self._tracer, operand)):
            return concretization.value_of(self._tracer, operand, "a shape depends on the data")[()]
        return operand

    def _again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each list among the arguments is the operation's own copy."""
        for value in (*args, *kwargs.values()):
            _adopt(self._tracer, value)
        return (build if self._builds else apply)(self._tracer, self._function, *args, **kwargs)

    def _undo(self) -> None:
        for expr, node in reversed(self.writes):
            expr._node = node

    def _refusal(self, error: Exception) -> ExprcError | None:
        """NumPy decides what is an error, wherever it can be asked."""
        if not isinstance(error, ExprcError):
            return None
        tracer = self._tracer
        is_costly_to_ask = self._is_dense or is_differentiating() or tracer.is_dry_run or tracer.fullgraph
        if error.code in UNSUPPORTED_CODES or not is_costly_to_ask:
            error.__context__ = None
            return error.with_traceback(None)  # which would keep the operands alive
        is_about_sizes = error.code not in _ABOUT_KINDS or not self._given
        if is_about_sizes or layouts.as_in_numpy(self._function, self._given, self._named) is MISSING:
            raise error
        return None

    def _keeps_meaning(self) -> bool:
        """Whether another library's arrays would give what NumPy's do. Beside an expression, they are NumPy's."""
        tracer, operands = self._tracer, self._operands
        templates = [x for x in map(libraries.template_of, operands.arrays) if x is not None]
        if not templates:
            return True
        if libraries.keeps(self._function) or (self._is_dsl and self._meets_expression()):
            foreign.check_labels(templates)
            self._expect_labels(templates)
            self._library = templates[0] if libraries.keeps(self._function) else None
            return True
        for array in operands.arrays:
            if type(array) is not LazyArray and libraries.library_of(array):
                is_shared = libraries.shared_array(array) is not None
                tracer.guard(f"{{}}({{}}) is {'not ' * is_shared}None", ReplayConstant(libraries.shared_array), array)
                if not is_shared:
                    return False
        operands.expressions()
        if not libraries.means_the_same(self._function, operands.args, operands.kwargs, operands.exprs):
            return False
        self._expect_labels(templates)
        self._library = libraries.result_template(self._function, operands.args)
        return True

    def _meets_expression(self) -> bool:
        arrays = self._operands.arrays
        return self._builds or any(
            x._is_dsl and x._library is None if type(x) is LazyArray else isinstance(x, Expr) for x in arrays
        )

    def _expect_labels(self, templates: list[Any]) -> None:
        first, *rest = [x for x in templates if libraries.is_labelled(x)] or [None]
        for other in rest:
            if other is not first and not libraries.have_same_labels(first, other):
                self._tracer.stop_recording("it matches labelled arrays of different kinds")
            elif other is not first:
                self._tracer.guard("{}({}, {})", ReplayConstant(libraries.have_same_labels), first, other)

    def _formula(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function
        if function is operator.setitem and not self._is_dense and type(args[0]) is Expr and not args[0].ndim:
            result = NotImplemented  # a scalar
        elif function in MAKERS:
            result = MAKERS[function](BUILDER, *args, **kwargs)
        elif type(function) is purity.DISPATCHED and not any(
            isinstance(x, SelectionBase) for x in self._operands.exprs
        ):
            result = dispatch.call_function(BUILDER, function, args, kwargs)
        elif self._builds or _is_answered_by_expressions(function, args):
            return function(*args, **kwargs)
        else:
            result = NotImplemented
        if result is NotImplemented:
            raise unsupported(name_of(function))
        return result

    def _check_kinds_with_numpy(self) -> None:
        """A function's formula may take more than NumPy does, so NumPy is asked with tiny arrays.

        It has no say where it lacks the dtype or the array, and a ufunc's call follows its type rules already.
        """
        function, exprs = self._function, self._operands.exprs
        is_ufuncs_method = type(function) is not np.ufunc and purity.ufunc_of(function) is not None
        is_named = is_ufuncs_method or (type(function) in (purity.DISPATCHED, Method) and function not in MAKERS)
        is_numpys = not self._is_dense and all(isinstance(x, Expr) and not _is_narrow(x) for x in exprs)
        if is_named and is_numpys:
            self._samples = [layouts.as_in_numpy(function, self._given, self._named, raises=_KIND_ERRORS)]

    def _added(self, result: Any) -> Any:
        tracer, work, operands = self._tracer, self._tracer.work, self._operands
        self._bases = {
            id(mutation.base_of(x)) for x in operands.exprs if id(x) in operands.originals and isinstance(x, Expr)
        }
        first_lazy = work.next_number()
        given = self._for_user(result, ())
        made = [
            x for x in (result if type(result) in (tuple, list) else [result]) if isinstance(x, Expr | SelectionBase)
        ]
        if not (made or self.writes or self.requirements):
            return given
        line, effects = tracer.line(), len(tracer.effects.pending)
        tracer.last_line = line
        is_checked = (tracer.try_depth or not self._is_dsl) and not self.stays_in_range()
        requirements = [x for x in self.requirements if is_checked and not _holds_for_constants(x)]
        args, kwargs = operands.converted(with_placeholders)
        error = requirements[0].error if requirements else None
        work.operations.append(
            PendingOperation(self._function, args, kwargs, with_placeholders(given), line, effects, error)
        )
        work.can_run_eagerly &= not self._is_dense
        tracer.needs_kernels |= self._is_dense or any(_is_narrow(x) for x in (*made, *operands.exprs))
        self._count(made)
        if requirements:
            before = {id(expr): node for expr, node in reversed(self.writes)}
            versions = [(x, before.get(id(x.expr), x.expr._node)) for x in work.inputs.written]
            work.requirements += [Requirement(*x[:4], line, effects, first_lazy, versions) for x in requirements]
        if requirements and (tracer.try_depth or tracer.effects.exposes_local_object):
            self._verify_now()
        limits.check_budget(tracer)
        if self._samples and type(self._samples[0]) in (bool, int) and not is_differentiating():
            given._on_use = functools.partial(
                _compute, tracer, f"Python uses the number that {name_of(self._function)} gives"
            )
        return given

    def _verify_now(self) -> None:
        try:
            self._tracer.work.verify()
        except ExprcError:
            if not self._tracer.work.is_empty():  # the handler may go on with the arrays as they were
                self._undo()
            raise

    def _count(self, made: list[Any]) -> None:
        exprs = [x for x in (*made, *self._operands.exprs) if isinstance(x, Expr)]
        is_view = (
            bool(made)
            and not self.writes
            and all(isinstance(x, Expr) and id(mutation.base_of(x)) in self._bases for x in made)
        )
        is_subscript = self._function in (operator.getitem, operator.setitem)
        if is_subscript:  # which touches only a part of its array
            exprs = [x for x in exprs if x is not self._given[0]]
        elements = max([math.prod(x._node.shape) for x in exprs], default=1)
        weight = costs.weight_of(made[0]._node) if made and isinstance(made[0], Expr) else 1
        weight = 0 if is_view or self._function in _PRODUCTS else weight
        passes = weight * max([costs.pass_over(x._node) for x in exprs], default=0)
        self._tracer.work.masked += masks.masked_work(self._function, [*made, *self._operands.exprs])
        self._tracer.costs.add_operation(0 if is_subscript and elements == 1 else max(elements, 1), passes)

    def _for_user(self, result: Any, place: tuple[int, ...]) -> Any:
        tracer, operands, kind = self._tracer, self._operands, type(result)
        if kind is tuple or kind is list:
            items = [self._for_user(item, (*place, number)) for number, item in enumerate(result)]
            return tuple(items) if kind is tuple else tracer.local_objects.add(items)
        if not isinstance(result, Expr | SelectionBase):
            return result
        original = operands.originals.get(id(result))
        if original is not None:
            is_expression = original._is_dsl if type(original) is LazyArray else isinstance(original, Expr)
            if (
                not self._builds
                or is_expression
                or libraries.keeps(self._function)
                or isinstance(result, SelectionBase)
            ):
                return original
            result = view_of(result, result._node, result._node)
        is_view = self._is_view(result)
        if not is_view and isinstance(result, Expr):
            result = self._new_array(result, place)
        lazy = tracer.work.new_lazy(result, is_dsl=self._is_dsl, is_dense=self._is_dense, library=self._library)
        if is_view and not self._is_dense:
            lazy._origin = ViewOrigin(self._function, operands.args, operands.kwargs, place)
        return lazy

    def _is_view(self, result: Any) -> bool:
        if isinstance(result, SelectionBase):
            return self._function is operator.getitem and isinstance(self._given[0], SelectionBase)
        return id(mutation.base_of(result)) in self._bases

    def _new_array(self, result: Expr, place: tuple[int, ...]) -> Expr:
        function = self._function
        if function in MAKERS:
            self._tracer.work.made_by_numpy.add(result._node)
        if self._is_dense:
            is_own_base = mutation.base_of(result) is result
            return result if is_own_base and function not in MAKERS else Array(result._node)
        if function in MAKERS and not self._operands.exprs:
            return result if type(result) is Array else Array(result._node)
        if result.ndim == 1 or (self._is_predictable() and not any(map(_is_turned, self._operands.exprs))):
            return Expr(result._node)
        self._samples = self._samples or [layouts.as_in_numpy(function, self._given, self._named)]
        sample = self._samples[0]
        for number in place:
            sample = sample[number] if type(sample) in (tuple, list) and number < len(sample) else MISSING
        if sample is MISSING and not result.ndim and not mutation.is_number(result):
            return Array(result._node)
        return layouts.like(result, sample)

    def _is_predictable(self) -> bool:
        function = self._function
        if function is operator.getitem:
            return False
        is_ufunc = type(function) is np.ufunc and not self._named
        return is_ufunc or purity.is_operator(function) or function in _PREDICTABLE


def _is_answered_by_expressions(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether calling it brings the operation to an expression's own methods."""
    if type(function) in (Method, Property) or purity.is_operator(function):
        return True
    is_dispatched = purity.ufunc_of(function) is not None or type(function) is purity.DISPATCHED
    return is_dispatched and any(isinstance(x, Expr | SelectionBase) for x in args)


def _adopt(tracer: Tracer, value: Any) -> None:
    if type(value) is list:
        tracer.local_objects.add(value)
    if type(value) in (list, tuple):
        for item in value:
            _adopt(tracer, item)


def _is_integer(expr: Any) -> bool:
    return isinstance(expr, Expr) and not expr.ndim and expr._node.dtype.is_integer


def _compute(tracer: Tracer, why: str, number: LazyArray) -> None:
    tracer.stop_recording(why)
    concretization.check_has_values(tracer, [number], why)
    tracer.work.flush()


def _holds_for_constants(requirement: Requirement) -> bool:
    condition = requirement.holds()._node
    is_small = math.prod(condition.shape) <= constants.MAX_TABLE
    return is_small and constants.is_constant(condition) and bool(constants.value_of(condition).all())


def _is_narrow(expr: Any) -> bool:
    return isinstance(expr, Expr) and expr._node.dtype.is_narrow


def _is_turned(expr: Any) -> bool:
    return isinstance(expr, Expr) and layouts.memory_order(expr) is not None
