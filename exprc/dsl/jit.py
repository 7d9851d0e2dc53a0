"""`jit`: traces a function of arrays once, and replays its plan afterwards."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast, overload
from weakref import WeakValueDictionary

import numpy as np

from exprc.caches import BoundedCache, cached_property
from exprc.dsl import captures, tracing, trees
from exprc.dsl.computing import runner_of
from exprc.dsl.expr import Expr
from exprc.dsl.live import Live
from exprc.dsl.mutation import is_tracing
from exprc.dsl.traced_float import TracedFloat
from exprc.dsl.tracing import Returned, Trace, is_array, is_float_number
from exprc.engines import calling, foreign
from exprc.engines.backend import Program
from exprc.engines.cpu import shared_engine
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.report import Report, report
from exprc.engines.runner import MAX_LAYOUTS, Runner, storages
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError, DTypeError

MAX_SIGNATURES = 256
_OWN = (np.ndarray, np.generic, Tensor, Expr, TracedFloat, type)


class _Replay(NamedTuple):
    trace: Trace
    runner: Runner
    program: Program


class _Call(NamedTuple):
    """The arguments of one call, taken apart."""

    structure: trees.Structure
    values: list[Any]
    arrays: list[Any]
    floats: list[Any]
    key: Hashable


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Jitted:
    """What `jit` returns."""

    def __init__(self, function: Callable[..., Any], engine: ComputeEngine | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._engine = engine
        self._replays: BoundedCache[Hashable, list[_Replay]] = BoundedCache(MAX_SIGNATURES)
        # The latest plan, if it can take a call's arguments just as they come.
        self._direct: tuple[Program, Sequence[captures.Watch], Runner] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._direct and not kwargs:
            program, watches, runner = self._direct
            for read, expected in watches:
                if read() is not expected:
                    break
            else:
                result = program(*args)
                if type(result) is not int:
                    return result
                if result:
                    raise runner.backend.error(result)
        return self._call(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _recipe(self) -> Callable[[], ComputeEngine] | None:
        return None if self._engine is None else self._engine._recipe()

    def __reduce__(self) -> tuple[Any, ...]:
        module: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        has_its_name = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module) is self
        function = self._by_name if has_its_name and type(self._function) is types.FunctionType else self._function
        return _unpickled, (function, self._recipe())

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        return Jitted(copy.deepcopy(self._function, memo), self._engine)

    @cached_property
    def _by_name(self) -> Callable[..., Any]:
        """The function under a name that pickle can look up, now that its own names this object."""
        plain = self._function
        twin = types.FunctionType(plain.__code__, plain.__globals__, None, plain.__defaults__, plain.__closure__)
        twin.__kwdefaults__, twin.__module__ = plain.__kwdefaults__, plain.__module__
        twin.__qualname__, _owners[id(twin)] = f"{plain.__qualname__}._by_name", self
        return twin

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """The kernels that a call would run. Nothing is run or compiled."""
        call = _take_apart(args, kwargs)
        trace, graph = tracing.trace(self._function, call.structure, call.values)
        runner, arrays = self._runner(call, trace), [*call.arrays, *trace.captured]
        arguments = _arguments(runner, arrays, trace, trace.tape.values)
        return report(runner.plan(*graph, arguments, trace.destinations), runner.backend)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _take_apart(args, kwargs)
        if call.key is None:  # it was given expressions, so it is part of a larger one
            tracer = tracing.active.get()
            return tracer.call(self._function, args, kwargs) if tracer else self._function(*args, **kwargs)
        if any(map(foreign.is_chunked, call.arrays)):
            return self._lazily(call)
        known = [x for x in self._replays.get(call.key, ()) if all(read() is old for read, old in x.trace.watches)]
        for replay in known:
            if replay.trace.may_draw_for(call.arrays) and (floats := replay.trace.tape.replay(call.floats)) is not None:
                arrays = [*call.arrays, *replay.trace.afresh()]
                arguments = _arguments(replay.runner, arrays, replay.trace, floats)
                if type(result := replay.program(*arguments)) is not int or result:
                    return self._finish(replay, call, arrays, arguments, floats, result)
        trace, graph = tracing.trace(self._function, call.structure, call.values)
        runner, arrays = self._runner(call, trace), [*call.arrays, *trace.captured]
        arguments = _arguments(runner, arrays, trace, trace.tape.values)
        replay = _Replay(trace, runner, runner.load(*graph, arguments, trace.destinations))
        # One that differs only in a switch, such as a layer's `training`, will be wanted again.
        kept = [
            x
            for x in self._replays.get(call.key, ())
            if all(type(old) is bool or read() is old for read, old in x.trace.watches)
        ]
        self._replays.keep(call.key, [replay, *kept[: MAX_LAYOUTS - 1]])
        return self._finish(replay, call, arrays, arguments, trace.tape.values, replay.program(*arguments))

    def _lazily(self, call: _Call) -> Any:
        """On Dask arrays."""
        from exprc.chunked.arrays import chunked_results

        trace, graph = tracing.trace(self._function, call.structure, [*map(_outline, call.values)])
        if trace.written:
            raise ArgumentError(
                "read-only-output", "on Dask arrays a function cannot write to an argument. Write `x = x + y`."
            )
        arrays, floats = [*call.arrays, *trace.captured], trace.tape.values
        leaves = dict(zip(graph.leaves, [*arrays, *[floats[number] for number in trace.used]], strict=True))
        new = chunked_results(graph.roots, leaves, self._recipe())
        return _returned(trace, {"new": new, "array": arrays, "float": floats})

    def _runner(self, call: _Call, trace: Trace) -> Runner:
        owners = (value.engine for value in (*call.arrays, *trace.captured) if isinstance(value, Tensor))
        return runner_of(self._engine or next(owners, None) or shared_engine())

    def _finish(
        self, replay: _Replay, call: _Call, arrays: list[Any], arguments: list[Any], floats: list[Any], result: Any
    ) -> Any:
        trace, runner, _ = replay
        new = storages(runner.finish(result, arrays, arguments, trace.written))
        as_tensors = any(isinstance(array, Tensor) for array in call.arrays)
        wrapped = [Tensor(runner.engine, x) if as_tensors else runner.backend.download(x) for x in new]
        if direct := _direct_program(replay, call, arguments, as_tensors):
            self._direct = direct, trace.watches, runner
        return _returned(trace, {"new": wrapped, "array": arrays, "float": floats})


def _returned(trace: Trace, sources: dict[str, list[Any]]) -> Any:
    leaves = [
        which if source == "constant" else sources["new"][which].T if source == "transposed" else sources[source][which]
        for source, which in trace.returned
    ]
    return trees.unflatten(trace.structure, iter(leaves))


def _outline(value: Any) -> Any:
    """For a Dask array, one of its shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if foreign.is_chunked(value) else value


def _unpickled(function: Callable[..., Any], recipe: Callable[[], ComputeEngine] | None) -> Jitted:
    """A function that went by name finds the object that it belongs to here, with its plans."""
    return _owners.get(id(function)) or Jitted(function, recipe and recipe())


_owners: WeakValueDictionary[int, Jitted] = WeakValueDictionary()


class _Method(functools.partial[Any]):
    """A jitted function that is bound to an instance."""

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        return cast(Jitted, self.func).explain(*self.args, *args, **kwargs)


def _take_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    values: list[Any] = []
    structure = trees.flatten((args, kwargs), values)
    if others := [k for k, x in enumerate(values) if not isinstance(x, _OWN) and foreign.is_array_like(x)]:
        for number, array in zip(others, foreign.as_arrays([values[k] for k in others]), strict=True):
            values[number] = array
    arrays, floats, key = [], [], list[Any]([structure])
    for value in values:
        described: Any
        if isinstance(value, Live) and not is_tracing():  # a layer's parameter, which the trace captures
            key.append(_Identity(value))
            continue
        if isinstance(value, Expr | TracedFloat):
            return _Call(structure, values, [], [], None)
        if is_array(value) or foreign.is_chunked(value):
            arrays.append(value)
            described = (value.shape, value.dtype, value.engine if type(value) is Tensor else None)
        elif is_float_number(value):
            floats.append(value)
            described = type(value)
        elif isinstance(value, Hashable) and not isinstance(value, complex | np.complexfloating):
            described = (type(value), value)
        else:
            raise DTypeError(
                "bad-argument",
                f"a jitted function cannot take a {type(value).__name__}. It takes arrays, tensors, real numbers and "
                "hashable constants, also in tuples, lists and dicts.",
            )
        key.append(described)
    return _Call(structure, values, arrays, floats, tuple(key))


def _arguments(runner: Runner, arrays: list[Any], trace: Trace, floats: list[Any]) -> list[Any]:
    runner.check_writable(arrays, trace.written)
    return [*map(runner.argument, arrays), *[float(floats[number]) for number in trace.used]]


def _direct_program(replay: _Replay, call: _Call, arguments: list[Any], as_tensors: bool) -> Program | None:
    """The program as a stand-in for the function, if its own checks and results are all that a call needs."""
    trace, runner, program = replay
    if trace.returned == [Returned("transposed", 0)]:
        plain = replay._replace(trace=dataclasses.replace(trace, returned=[Returned("new", 0)]))
        inner = _direct_program(plain, call, arguments, as_tensors)
        return None if inner is None else lambda *args: result if type(result := inner(*args)) is int else result.T
    count = sum(returned.source == "new" for returned in trace.returned)
    flat_call = (tuple, None, ((tuple, None, (None,) * len(call.values)), (dict, (), ())))
    flat_result = (tuple, None, (None,) * count) if count > 1 else None
    given, captured = len(call.arrays), arguments[len(call.arrays) :][: len(trace.captured)]
    if not (
        (as_tensors or runner.backend.device is Device.CPU)
        and call.structure == flat_call
        and trace.structure == flat_result
        and trace.returned == ([Returned("new", number) for number in range(count)] or [Returned("constant", None)])
        and not (trace.tape.entries or trace.draws)
        and all(map(is_array, call.values[:given]))
        and all(type(value) is float for value in call.values[given:])
        and all(x is y or isinstance(y, Tensor) for x, y in zip(captured, trace.captured, strict=True))
    ):
        return None
    if as_tensors:
        return (
            _on_tensors(program, runner.engine, given, captured)
            if all(type(x) is Tensor for x in call.arrays)
            else None
        )
    return (lambda *args: program(*args[:given], *captured, *args[given:])) if captured else program


def _on_tensors(program: Program, engine: ComputeEngine, given: int, captured: list[Any]) -> Program:
    def run(*args: Any) -> Any:
        own = [x._storage if type(x) is Tensor and x._engine is engine else None for x in args[:given]]
        result = program(*own, *captured, *args[given:])
        if type(result) is tuple:
            return tuple([Tensor(engine, storage) for storage in result])
        return result if result is None or type(result) is int else Tensor(engine, result)

    return run


@overload
def jit(fn: Callable[..., Any], *, engine: ComputeEngine | None = None) -> Jitted: ...
@overload
def jit(*, engine: ComputeEngine | None = None) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(fn: Callable[..., Any] | None = None, *, engine: ComputeEngine | None = None) -> Any:
    """Compile a function of arrays, written with NumPy or the DSL, into fused kernels.

    The function runs once for each new signature, with expressions for its arrays. Arrays in give arrays out, and
    tensors give tensors. Assigning to an argument updates the caller's array. `engine` defaults to the tensors'
    own, else to a shared CPU engine.
    """
    if engine is not None:
        runner_of(engine)
    if fn is None:
        return functools.partial(jit, engine=engine)
    if not callable(fn):
        raise DTypeError("not-a-function", f"jit takes a function, not {type(fn).__name__}. An engine goes in engine=.")
    return Jitted(fn, engine)


calling.compile_function.append(jit)
