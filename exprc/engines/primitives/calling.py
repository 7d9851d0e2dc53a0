"""Runs a registered kernel: gives it its arrays in the form that it takes, and makes tensors of what it returns."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from exprc.engines.primitives import table
from exprc.engines.primitives.signatures import Argument
from exprc.engines.primitives.table import DEFAULT, Implementation, register_kernel
from exprc.engines.tensor import Tensor, leaf_node, plain_array
from exprc.errors import DeviceError, DTypeError
from exprc.interop import foreign
from exprc.ir.builders import matrix_views
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.interpreter import convert

if TYPE_CHECKING:
    from exprc.engines.engine import ComputeEngine

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Shader:
    """What a kernel on tensors returns to have a GLSL compute shader run.

    Its storage buffers are the kernel's arrays in order, from binding 0 of set 0, and then the new tensor that
    `result`, a `Spec`, asks for. `constants` are its push constants: ints, bools and floats, of 32 bits each.
    """

    source: str
    groups: int | tuple[int, ...]
    constants: tuple[float, ...] = ()
    result: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not (self.result is None or hasattr(self.result, "dtype")):
            raise DTypeError("bad-kernel", "a Shader's source is GLSL text, and its result is an exprc.Spec or None.")


# The package `dsl` lies above this one, and sets this to `jit`.
compile_function: list[Callable[..., Callable[..., Any]]] = []
_compiled: weakref.WeakKeyDictionary[Implementation, Callable[..., Any]] = weakref.WeakKeyDictionary()


def primitive(*outputs: str) -> Callable[[Method], Method]:
    """Registers an engine's method as its own default implementation, and has calls go through the registry."""

    def decorate(method: Method) -> Method:
        def role(parameter: inspect.Parameter) -> str:
            is_array = parameter.name == "array" or "Tensor" in str(parameter.annotation)
            return "output" if parameter.name in outputs else "input" if is_array else "attribute"

        name, (this, *parameters) = method.__name__, inspect.signature(method).parameters.values()
        own = (Argument(x.name, role(x), None) for x in parameters if x.name != "impl")
        arguments = (Argument(this.name, "engine", None), *own)
        table.add(Implementation(name, "any", "any", None, DEFAULT, method, "built in", arguments))

        @functools.wraps(method)
        def resolved(self: ComputeEngine, *args: Any, impl: str | None = None, **kwargs: Any) -> Any:
            if impl is None and table.only_built_in(name):
                return method(self, *args, **kwargs)
            return call(self, name, impl, args, kwargs)

        return cast(Method, resolved)

    return decorate


def call(engine: ComputeEngine, name: str, impl: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    chosen, given = table.resolve(name, engine.device().value, impl, args, kwargs)
    named = [x for x in chosen._arguments if x.role in ("input", "output") and given.get(x.name) is not None]
    foreign.check_labels([given[argument.name] for argument in named])
    for argument in named if chosen._form != "built in" else ():
        given[argument.name] = _converted(engine, chosen, argument, given[argument.name])
    given |= {argument.name: engine for argument in chosen._arguments if argument.role == "engine"}
    function = chosen._function
    if chosen._form == "dsl":
        function = _compiled.get(chosen) or _compiled.setdefault(chosen, compile_function[0](function))
    bound = inspect.BoundArguments(inspect.signature(chosen._function), given)
    result = function(*bound.args, **bound.kwargs)
    if isinstance(result, Shader):
        return _run_shader(engine, chosen, result, [(given[x.name], x.role == "output") for x in named])
    if chosen._form == "array" and result is not None:
        is_tuple, arrays = isinstance(result, tuple), list(result) if isinstance(result, tuple) else [result]
        del result  # so that any other reference to an array is the function's, or an argument's
        tensors = tuple([_tensor_of(engine, arrays, number) for number in range(len(arrays))])
        return tensors if is_tuple else tensors[0]
    return result


def _converted(engine: ComputeEngine, chosen: Implementation, argument: Argument, value: Any) -> Any:
    storage = engine._storage(value) if isinstance(value, Tensor) else plain_array(value)
    is_output = argument.role == "output"
    if is_output:
        engine._backend.check_writable(storage)
    if chosen._form == "array":
        view = storage.view()
        view.flags.writeable = is_output
        return view
    if isinstance(value, Tensor):
        return value
    if engine.device().value == "cpu":
        return Tensor(engine, engine._backend.adopt(storage)) if not is_output else engine.borrow(storage)
    if is_output:
        raise DTypeError("not-a-tensor", f"{chosen.name}: off the CPU, the output {argument.name} must be a Tensor.")
    return engine.from_matrix(storage)


def _references(values: list[Any], number: int) -> int:
    return sys.getrefcount(values[number])


_ONLY_THE_LIST = _references([[]], 0)


def _has_memory_to_itself(arrays: list[Any], number: int) -> bool:
    """Whether nothing but the list leads to an array's memory."""
    if type(arrays[number]) is not np.ndarray or _references(arrays, number) > _ONLY_THE_LIST:
        return False
    if arrays[number].flags.owndata:
        return True
    bases = [arrays[number].base]  # the view holds it too
    return type(bases[0]) is np.ndarray and bases[0].flags.owndata and _references(bases, 0) == _ONLY_THE_LIST + 1


def _tensor_of(engine: ComputeEngine, results: list[Any], number: int) -> Tensor:
    """Without a copy, unless the memory is shared, as with an argument or a buffer that the kernel keeps."""
    is_own, array = _has_memory_to_itself(results, number), plain_array(results[number])
    if is_own and array.flags.writeable and array.flags.c_contiguous:
        return Tensor(engine, engine._backend.adopt(array))
    return engine.from_matrix(array)


def _run_shader(engine: ComputeEngine, chosen: Implementation, shader: Shader, tensors: list[tuple[Any, bool]]) -> Any:
    if chosen._form != "tensor":
        raise DeviceError("bad-kernel", f"{chosen.name} returns a Shader, so its arrays must be annotated as Tensor.")
    result = None if shader.result is None else engine._allocate(shader.result.shape, as_dtype(shader.result.dtype))
    bound = [(tensor._storage, is_written) for tensor, is_written in tensors]
    new = None if result is None else result._storage
    engine._backend.run_shader(chosen.name, shader.source, shader.groups, shader.constants, bound, new)
    return result


@register_kernel("matmul", dtypes=("float32", "float64"), impl="blas")
def _matmul_by_blas(
    a: np.ndarray[Any, Any],
    b: np.ndarray[Any, Any],
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> NDArray[Any]:
    matrix_views.matmul("matmul", leaf_node(a), leaf_node(b), trans_a, trans_b)  # for its errors
    product = np.matmul(a.T if trans_a else a, b.T if trans_b else b)
    return product if dtype is None else convert(product, as_dtype(dtype))
