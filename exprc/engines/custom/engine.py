"""`CustomEngine` is the base class for engines from other packages.

Such an engine gets a graph as a list of steps, and sees none of the compiler's own types, so those are free to change.
The private classes here fit its three methods to what `ComputeEngine` expects of a backend and a runner.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.config import Settings, read_settings
from exprc.engines.backend import Executable, PlainBackend
from exprc.engines.custom.steps import Step, steps_of
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.runner import Runner
from exprc.errors import DeviceError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.nodes import Node, TypedOperation, leaf_identity, topological
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.program import Block, Program
from exprc.passes.driver import run_graph_passes


class CustomEngine(ComputeEngine, abc.ABC):
    """Subclass it and define three methods, and it has every primitive and layer. A buffer is never written twice."""

    def __init__(self) -> None:
        settings = read_settings(strict=False)
        super().__init__(_CustomBackend(self, settings), settings)
        self._runner = _CustomRunner(self, self._backend, settings)

    @abc.abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """Return a buffer, of any type, that holds a copy of the array."""

    @abc.abstractmethod
    def download(self, buffer: Any) -> NDArray[Any]:
        """Return a buffer's elements as an array, with the shape and the dtype that they were made with."""

    @abc.abstractmethod
    def compile(self, steps: Sequence[Step], results: Sequence[int]) -> Callable[..., Sequence[Any]]:
        """Return a function that takes the inputs' buffers, and returns a buffer for each place in `results`."""


@dataclass(eq=False)
class _BufferStorage:
    """This is the storage of a custom engine's tensor. A write gives it a new buffer, and leaves the old one alone."""

    shape: Shape
    dtype: np.dtype[Any]
    buffer: Any


class _CustomBackend(PlainBackend):
    """This backend keeps its arrays in the buffers of a custom engine, and counts each step as a launch."""

    device = Device.OTHER

    def __init__(self, engine: CustomEngine, settings: Settings) -> None:
        super().__init__(settings)
        self.engine = engine
        self.steps_run = 0

    def allocate(self, shape: Shape, dtype: DType) -> _BufferStorage:
        return self.adopt(np.zeros(shape, dtype.numpy))

    def adopt(self, array: NDArray[Any]) -> _BufferStorage:
        native = np.asarray(array, as_dtype(array.dtype).numpy, order="C")
        return _BufferStorage(native.shape, native.dtype, self.engine.upload(native))

    def upload(self, storage: _BufferStorage, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        whole = self.download(storage) if index else np.empty(storage.shape, storage.dtype)
        whole[index] = array
        storage.buffer = self.engine.upload(whole)

    def download(self, storage: _BufferStorage, index: tuple[int, ...] = ()) -> NDArray[Any]:
        array = self.engine.download(storage.buffer)
        if (array.shape, array.dtype) != (storage.shape, storage.dtype):
            found, wanted = (f"{x.dtype} {x.shape}" for x in (array, storage))
            raise DeviceError("bad-buffer", f"{type(self.engine).__name__} made {found} where {wanted} was asked for.")
        return np.array(array[index])

    def launches(self) -> int:
        return self.steps_run


class _CustomRunner(Runner):
    """This runner has the custom engine compile the unfused graph, where another would load a plan."""

    backend: _CustomBackend
    fuses_loops = False

    def load(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> Executable:
        plan = self.plan(roots, leaves, arguments, destinations)  # This raises the errors that any other engine would.
        if isinstance(plan, Program):
            return self.backend.load_program(plan, arguments, self._load_block)
        return self._compile(roots, leaves, destinations)

    def _load_block(self, block: Block, arguments: Sequence[Any]) -> Executable:
        return self._compile(block.roots, block.leaves, block.plan.call.destinations)

    def _compile(self, roots: Sequence[Node], leaves: Sequence[Node], destinations: Sequence[int | None]) -> Executable:
        graph = run_graph_passes(roots)
        # The scalars that the passes have made, and the literals of a replay, are inputs that no caller gives.
        given = {leaf_identity(leaf) for leaf in leaves}
        constants = [node for node in topological(graph) if node.value is not None and leaf_identity(node) not in given]
        inputs = [*leaves, *constants]
        steps, results = steps_of(graph, inputs)
        backend = self.backend
        function = backend.engine.compile(steps, results)

        # The executable is cached, so it must hold no node, which would keep this call's arrays alive.
        expected = [leaf.typed for leaf in inputs]
        constant_values = [leaf.value for leaf in constants]
        result_types = [root.type for root in roots]

        def run(*values: Any) -> Any:
            if len(values) + len(constant_values) != len(expected):
                return 0
            buffers = _input_buffers(backend, [*values, *constant_values], expected)
            if buffers is None:
                return 0
            new = []
            for buffer, result_type, destination in zip(function(*buffers), result_types, destinations, strict=True):
                if destination is None:
                    new.append(_BufferStorage(result_type.shape, result_type.dtype.numpy, buffer))
                else:
                    values[destination].buffer = buffer
            backend.steps_run += len(steps)
            return new[0] if len(new) == 1 else tuple(new) or None

        return run


def _input_buffers(backend: _CustomBackend, values: list[Any], expected: list[TypedOperation]) -> list[Any] | None:
    """Return a buffer for each value, uploading the numbers. Return None if a value is not what its leaf expects."""
    buffers = []
    for value, leaf in zip(values, expected, strict=True):
        shape, dtype = leaf.type.shape, leaf.type.dtype
        if not leaf.is_input and type(value) in (int, float):
            buffers.append(backend.adopt(np.array(value, dtype.widest.numpy)).buffer)
        elif type(value) is _BufferStorage and (value.shape, value.dtype) == (shape, dtype.numpy):
            buffers.append(value.buffer)
        else:
            return None
    return buffers
