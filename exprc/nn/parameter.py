"""This module defines `Parameter` and `Buffer`, and the functions with which layers create and update theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, InitSpec, Tensor, TensorRef, is_tracing, shared_engine
from exprc.errors import ArgumentError, DeviceError, DTypeError
from exprc.nn.dtypes import dtype_of, is_float
from exprc.nn.members import history

_initialising = ContextVar("initialising", default=True)


class Parameter(TensorRef):
    """A Parameter is a tensor that a module owns and an optimizer trains.

    It stands in formulas as an expression, and is read each time that one runs. If `data` is a tensor, it is used as it
    is. An array is copied to `engine`, and an expression is computed there.
    """

    optimizer_dtype: np.dtype[Any] | None = None  # the type of its optimizer's state, if a precision profile sets one

    def __init__(self, data: Tensor | dsl.Expr | ArrayLike, *, engine: ComputeEngine | None = None) -> None:
        super().__init__(_own_tensor(data, engine))
        history.note_parameter(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":  # PyTorch's switch, which would be kept and ignored
            raise ArgumentError("bad-option", "to freeze a parameter, leave it out of those that the optimizer gets.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, dtype={self.dtype})"


class ParameterName(str):
    """A ParameterName is a key of a module's gradients, which also tells an optimizer which parameter is meant."""

    parameter: Parameter

    def __new__(cls, text: str, parameter: Parameter) -> "ParameterName":
        name = super().__new__(cls, text)
        name.parameter = parameter
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Buffer(TensorRef):
    """A Buffer is state that a module owns and no optimizer trains, such as a random projection or a running mean.

    It is made, read and saved as a `Parameter` is. A jitted function changes it with `buffer[...] = value`.
    """

    def __init__(self, data: Tensor | dsl.Expr | ArrayLike, *, engine: ComputeEngine | None = None) -> None:
        super().__init__(_own_tensor(data, engine))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            raise ArgumentError("bad-option", "a buffer is never trained. For a tensor that is, use nn.Parameter.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Buffer(shape={self.shape}, dtype={self.dtype})"


class RandomCounter(Buffer):
    """A RandomCounter holds the position of a layer's random draws.

    Checkpoints have it, but `state_dict` does not, because its keys are PyTorch's.
    """


def _own_tensor(data: Tensor | dsl.Expr | ArrayLike, engine: ComputeEngine | None) -> Tensor:
    """Return the tensor for a new parameter or buffer."""
    history.up_to_date.clear()  # any module may be about to gain it
    if dsl.leaf(data).dtype.kind == "c":
        raise DTypeError("unsupported-dtype", "a layer cannot hold complex numbers. Keep the two parts as two arrays.")
    if isinstance(data, Tensor):
        if engine is not None and data.engine is not engine:
            raise DeviceError("wrong-engine", f"the tensor belongs to {data.engine!r}, and not to engine=.")
        return data
    if isinstance(data, dsl.Expr):
        computed: Tensor = dsl.compute(engine_or_shared(engine), data)
        return computed
    # Python's floats have no width of their own, and a float64 parameter would widen all that it meets.
    is_weak = not hasattr(data, "dtype") and dsl.leaf(data).dtype.kind == "f"
    return engine_or_shared(engine).from_matrix(data, np.float32 if is_weak else None)


def new_buffer(shape: tuple[int, ...], value: float, dtype: DTypeLike, engine: ComputeEngine | None) -> Buffer:
    return Buffer(np.full(shape, value, dtype), engine=engine)


def update(*changes: tuple[Buffer, Any]) -> None:
    """Give each buffer its new value: as a part of the plan in a jitted function, and elsewhere at once."""
    buffers, values = zip(*changes, strict=True)
    if not is_tracing():
        dsl.compute_into(buffers[0].data.engine, values, tuple([buffer.data for buffer in buffers]))
        return
    for buffer, value in changes:
        buffer[...] = value


def engine_or_shared(engine: ComputeEngine | None) -> ComputeEngine:
    """Return a layer's `engine=` argument after checking it, or the shared engine if it is None."""
    if engine is not None and not isinstance(engine, ComputeEngine):
        raise DTypeError("not-an-engine", f"expected an engine such as CpuEngine(), not {engine!r}.")
    return engine or shared_engine()


def new_parameter(
    shape: tuple[int, ...], init: InitSpec, engine: ComputeEngine | None, dtype: DTypeLike = np.float32
) -> Parameter:
    if not is_float(dtype_of(dtype)):
        raise DTypeError("unsupported-dtype", f"a layer's parameters must be floats, not {np.dtype(dtype)}.")
    init = init if _initialising.get() else InitSpec.uninitialized()
    return Parameter(engine_or_shared(engine).create_tensor(shape, dtype=dtype, init=init))


@contextmanager
def without_initialisation() -> Iterator[None]:
    """Have the layers that are built in this block leave their parameters' memory for a checkpoint to fill."""
    token = _initialising.set(False)
    try:
        yield
    finally:
        _initialising.reset(token)
