"""Engines from other packages. They get a graph as a list of steps, and nothing of the planner's own types."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.config import read_settings
from exprc.engines.backend import Executable, PlainBackend
from exprc.engines.custom.steps import Step, steps_of
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.runner import Runner
from exprc.errors import DeviceError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.nodes import Node, leaf_identity, topological
from exprc.ir.graph.tensor_types import Shape
from exprc.passes.driver import run_graph_passes


class CustomEngine(ComputeEngine, abc.ABC):
    """Subclass it and define three methods, and it has every primitive and layer. A buffer is never written twice."""

    def __init__(self) -> None:
        settings = read_settings(strict=False)
        super().__init__(_Backend(self, settings), settings)
        self._runner = _Runner(self, self._backend, settings)

    @abc.abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """A buffer, of any type, with a copy of the array."""

    @abc.abstractmethod
    def download(self, buffer: Any) -> NDArray[Any]: ...

    @abc.abstractmethod
    def compile(self, steps: Sequence[Step], results: Sequence[int]) -> Callable[..., Sequence[Any]]:
        """A function from the inputs' buffers to a buffer for each of the places in `results`."""


@dataclass(eq=False)
class _Stored:
    shape: Shape
    dtype: np.dtype[Any]
    buffer: Any


class _Backend(PlainBackend):
    device = Device.OTHER

    def __init__(self, engine: CustomEngine, *details: Any) -> None:
        super().__init__(*details)
        self.engine, self.steps_run = engine, 0

    def allocate(self, shape: Shape, dtype: DType) -> _Stored:
        return self.adopt(np.zeros(shape, dtype.numpy))

    def adopt(self, array: NDArray[Any]) -> _Stored:
        native = np.asarray(array, as_dtype(array.dtype).numpy, order="C")
        return _Stored(native.shape, native.dtype, self.engine.upload(native))

    def upload(self, storage: _Stored, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        whole = self.download(storage) if index else np.empty(storage.shape, storage.dtype)
        whole[index] = array
        storage.buffer = self.engine.upload(whole)

    def download(self, storage: _Stored, index: tuple[int, ...] = ()) -> NDArray[Any]:
        array = self.engine.download(storage.buffer)
        if (array.shape, array.dtype) != (storage.shape, storage.dtype):
            found, wanted = (f"{x.dtype} {x.shape}" for x in (array, storage))
            raise DeviceError("bad-buffer", f"{type(self.engine).__name__} made {found} where {wanted} was asked for.")
        return np.array(array[index])

    def launches(self) -> int:
        return self.steps_run


class _Runner(Runner):
    def load(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> Executable:
        self.plan(roots, leaves, arguments, destinations)  # for its errors
        backend, graph = self.backend, run_graph_passes(roots)
        assert isinstance(backend, _Backend)
        given = {leaf_identity(leaf) for leaf in leaves}
        constants = [x for x in topological(graph) if x.value is not None and leaf_identity(x) not in given]
        steps, results = steps_of(graph, [*leaves, *constants])
        function, inputs = backend.engine.compile(steps, results), [leaf.typed for leaf in (*leaves, *constants)]
        numbers, types = [leaf.value for leaf in constants], [root.type for root in roots]

        def run(*values: Any) -> Any:
            if len(values) + len(numbers) != len(inputs):
                return 0
            buffers = []
            for value, step in zip((*values, *numbers), inputs, strict=True):
                if not step.is_input and type(value) in (int, float):
                    value = backend.adopt(np.array(value, step.type.dtype.widest.numpy))
                elif type(value) is not _Stored or (value.shape, value.dtype) != (
                    step.type.shape,
                    step.type.dtype.numpy,
                ):
                    return 0
                buffers.append(value.buffer)
            new = []
            for buffer, kind, destination in zip(function(*buffers), types, destinations, strict=True):
                if destination is None:
                    new.append(_Stored(kind.shape, kind.dtype.numpy, buffer))
                else:
                    values[destination].buffer = buffer
            backend.steps_run += len(steps)
            return new[0] if len(new) == 1 else tuple(new) or None

        return run
