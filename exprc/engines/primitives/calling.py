"""This module runs a kernel. It converts the arrays to what the kernel takes, and makes tensors of what it returns."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.engines.primitives import table
from exprc.engines.primitives.signatures import Argument
from exprc.engines.primitives.table import Implementation
from exprc.engines.records import Device
from exprc.engines.tensor import Tensor, plain_array
from exprc.errors import DeviceError, DTypeError
from exprc.interop import foreign
from exprc.ir.graph.dtypes import as_dtype

if TYPE_CHECKING:
    from exprc.engines.engine import ComputeEngine


@dataclass(frozen=True)
class Shader:
    """A kernel on tensors returns a Shader to have a GLSL compute shader run.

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


def call(engine: ComputeEngine, name: str, impl: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the kernel that the table picks for these arguments, and return its result."""
    kernel, given = table.resolve(name, engine.device().value, impl, args, kwargs)
    arrays = [x for x in kernel._arguments if x.role in ("input", "output") and given.get(x.name) is not None]
    foreign.check_labels([given[argument.name] for argument in arrays])
    if kernel._convention != "built in":
        for argument in arrays:
            given[argument.name] = _converted(engine, kernel, argument, given[argument.name])
    given |= {argument.name: engine for argument in kernel._arguments if argument.role == "engine"}
    bound = inspect.BoundArguments(inspect.signature(kernel._function), given)
    result = kernel._runnable(*bound.args, **bound.kwargs)

    if isinstance(result, Shader):
        return _run_shader(engine, kernel, result, [(given[x.name], x.role == "output") for x in arrays])
    if kernel._convention != "array" or result is None:
        return result
    is_tuple = isinstance(result, tuple)
    results = list(result) if is_tuple else [result]
    del result  # Any reference to an array besides the list's is now the function's, or an argument's.
    tensors = tuple([_tensor_of(engine, results, number) for number in range(len(results))])
    return tensors if is_tuple else tensors[0]


def _converted(engine: ComputeEngine, kernel: Implementation, argument: Argument, value: Any) -> Any:
    """Return an array argument as a NumPy array if the kernel takes those, and else as a tensor."""
    storage = engine._runner.argument(value) if isinstance(value, Tensor) else plain_array(value)
    is_output = argument.role == "output"
    if is_output:
        engine._runner.check_writable(storage)
    if kernel._convention == "array":
        view = np.asarray(value if isinstance(value, Tensor) else storage).view()
        view.flags.writeable = is_output
        return view
    if isinstance(value, Tensor):
        return value
    if engine.device() is Device.CPU:  # An input may be copied, but an output must be the caller's own memory.
        return engine.borrow(storage) if is_output else Tensor(engine, engine._backend.adopt(storage))
    if is_output:
        raise DTypeError("not-a-tensor", f"{kernel.name}: off the CPU, the output {argument.name} must be a Tensor.")
    return engine.from_matrix(storage)


# The next functions count the references to an array. They take a list and an index, because a parameter or a variable
# that held the array would be one more.


def _references(values: list[Any], number: int) -> int:
    return sys.getrefcount(values[number])


_ONLY_THE_LIST = _references([[]], 0)  # This is the count for an object that nothing but its list refers to.


def _has_memory_to_itself(arrays: list[Any], number: int) -> bool:
    """Return whether nothing but the list leads to an array's memory."""
    if type(arrays[number]) is not np.ndarray or _references(arrays, number) > _ONLY_THE_LIST:
        return False
    if arrays[number].flags.owndata:
        return True
    bases = [arrays[number].base]  # The view holds the one other reference that its base may have.
    return type(bases[0]) is np.ndarray and bases[0].flags.owndata and _references(bases, 0) == _ONLY_THE_LIST + 1


def _tensor_of(engine: ComputeEngine, results: list[Any], number: int) -> Tensor:
    """Make a tensor of a result. It is copied if its memory is shared, as with an argument or a kernel's own buffer."""
    is_unshared = _has_memory_to_itself(results, number)
    array = plain_array(results[number])
    if is_unshared and array.flags.writeable and array.flags.c_contiguous:
        return Tensor(engine, engine._backend.adopt(array))
    return engine.from_matrix(array)


def _run_shader(engine: ComputeEngine, kernel: Implementation, shader: Shader, tensors: list[tuple[Any, bool]]) -> Any:
    """Run a kernel's shader, and return its new tensor or None. Each tensor comes with whether it is written."""
    if kernel._convention != "tensor":
        raise DeviceError("bad-kernel", f"{kernel.name} returns a Shader, so its arrays must be annotated as Tensor.")
    result = None if shader.result is None else engine._allocate(shader.result.shape, as_dtype(shader.result.dtype))
    storages = [(engine._storage(tensor), is_written) for tensor, is_written in tensors]
    result_storage = None if result is None else result._storage
    engine._backend.run_shader(kernel.name, shader.source, shader.groups, shader.constants, storages, result_storage)
    return result
