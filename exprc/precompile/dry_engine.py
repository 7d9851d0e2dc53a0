"""`DryEngine` plans and does nothing else. It has no data and no device, so a model of any size runs at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.config import read_settings
from exprc.engines.backend import Executable, PlainBackend
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.runner import Runner
from exprc.engines.tensor import Tensor
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.program import Plan


@dataclass(frozen=True, eq=False)
class _Phantom:
    """The storage of a tensor that has no elements behind it."""

    shape: Shape
    dtype: np.dtype[Any]


class _DryBackend(PlainBackend):
    device = Device.OTHER
    has_data = False

    def allocate(self, shape: Shape, dtype: DType) -> _Phantom:
        return _Phantom(shape, dtype.numpy)

    def adopt(self, array: NDArray[Any]) -> _Phantom:
        return self.allocate(array.shape, as_dtype(array.dtype))

    def upload(self, storage: _Phantom, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        """There is nowhere to put it."""

    def download(self, storage: _Phantom, index: tuple[int, ...] = ()) -> NDArray[Any]:
        """Make up values for a host step: floats that make a matrix invertible, and indices that are in range."""
        shape = storage.shape[len(index) :]
        is_float = as_dtype(storage.dtype).is_inexact
        return np.asarray(np.random.default_rng(0).random(shape) if is_float else np.zeros(shape), storage.dtype)

    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        """Return an executable that accepts only its first call, so that every call is planned."""
        results = tuple([self.allocate(layout.shape, layout.dtype) for layout in plan.results])
        has_run = False

        def run(*_: Any) -> Any:
            nonlocal has_run
            if has_run:
                return 0  # This says that the arguments are not those that it was planned for.
            has_run = True
            return results[0] if len(results) == 1 else results or None

        return run


class _DryRunner(Runner):
    """This runner takes any engine's tensors, and never writes to a NumPy array."""

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.engine is not self.engine:
            return _Phantom(value.shape, value.dtype)
        return super().argument(value)

    def finish(self, result: Any, values: Sequence[Any], arguments: Sequence[Any], destinations: Sequence[int]) -> Any:
        return result


class DryEngine(ComputeEngine):
    def __init__(self) -> None:
        settings = read_settings(strict=False)
        super().__init__(_DryBackend(settings), settings)
        self._runner = _DryRunner(self, self._backend, settings)
        self._runner.plans_by_size = False
