"""`Parameter`, and how layers create theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exprc import ComputeEngine, InitSpec, Tensor, dsl
from exprc.engines.cpu import shared_engine
from exprc.errors import ArgumentError, DeviceError, DTypeError
from exprc.nn.kinds import is_float

_initialising = ContextVar("initialising", default=True)


class Parameter(dsl.Expr):
    """A tensor that a module owns. It stands in formulas as an expression, and is read each time that one runs.

    A tensor is used as it is. An array is copied to `engine`, and an expression is computed there.
    """

    __slots__ = ("_leaf", "_tensor")

    def __init__(self, data: Tensor | dsl.Expr | ArrayLike, *, engine: ComputeEngine | None = None) -> None:
        if isinstance(data, Tensor):
            if engine is not None and data.engine is not engine:
                raise DeviceError("wrong-engine", f"the tensor belongs to {data.engine!r}, and not to engine=.")
            tensor = data
        elif isinstance(data, dsl.Expr):
            tensor = dsl.compute(engine_or_shared(engine), data)
        else:
            # Python's floats have no width of their own, and a float64 parameter would widen all that it meets.
            is_weak = not hasattr(data, "dtype") and dsl.leaf(data).dtype.kind == "f"
            tensor = engine_or_shared(engine).from_matrix(data, np.float32 if is_weak else None)
        self._tensor = tensor
        self._leaf = dsl.leaf(tensor)

    @property
    def data(self) -> Tensor:
        return self._tensor

    @property
    def _node(self) -> Any:
        return self._leaf._node

    @_node.setter
    def _node(self, _: Any) -> None:
        # A trace undoes its writes to any expression but its own arguments, so this one would be lost in silence.
        raise ArgumentError(
            "read-only-parameter",
            "a jitted function cannot assign to a Parameter. Pass parameter.data as an argument, and assign to that.",
        )

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, dtype={self.dtype})"


def engine_or_shared(engine: ComputeEngine | None) -> ComputeEngine:
    if engine is not None and not isinstance(engine, ComputeEngine):
        raise DTypeError("not-an-engine", f"expected an engine such as CpuEngine(), not {engine!r}.")
    return engine or shared_engine()


def new_parameter(
    shape: tuple[int, ...], init: InitSpec, engine: ComputeEngine | None, dtype: DTypeLike = np.float32
) -> Parameter:
    if not is_float(dsl.zeros((), dtype).dtype):
        raise DTypeError("unsupported-dtype", f"a layer's parameters must be floats, not {np.dtype(dtype)}.")
    init = init if _initialising.get() else InitSpec.uninitialized()
    return Parameter(engine_or_shared(engine).create_tensor(shape, dtype=dtype, init=init))


@contextmanager
def without_initialisation() -> Iterator[None]:
    """Layers built in here leave their parameters' memory untouched, for a checkpoint to fill."""
    token = _initialising.set(False)
    try:
        yield
    finally:
        _initialising.reset(token)
