"""Engines from other packages. They get a graph as a list of steps, and nothing of the planner's own types."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.config import read_settings
from exprc.engines.backend import PlainBackend, Program, fault_error
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.runner import Runner
from exprc.errors import DeviceError
from exprc.ir import operations as ir
from exprc.ir.dtypes import DType, as_dtype
from exprc.ir.interpreter import convert, evaluate
from exprc.ir.kernel import Fault
from exprc.ir.nodes import Node, leaf_identity, topological
from exprc.ir.types import Shape
from exprc.passes.driver import prepare

ENTRY_POINTS = "exprc.engines"
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


@dataclass(frozen=True)
class Step:
    """One array of a graph. `operands` are places among the graph's inputs followed by its steps."""

    op: str
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...] = ()  # of a reduction
    _meaning: Callable[..., Any] = field(default=np.asarray, repr=False)

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any]:
        """What the step means, in NumPy."""
        try:
            with np.errstate(all="ignore"):
                return np.asarray(self._meaning(*operands), self.dtype)
        except IndexError:
            raise fault_error(Fault.INDEX_OUT_OF_RANGE) from None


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


def open_engine(name: str, **options: Any) -> ComputeEngine:
    """ "cpu", "gpu", or an engine that an installed package names in the entry point group `exprc.engines`."""
    from importlib import metadata

    from exprc.engines.cpu import CpuEngine
    from exprc.engines.gpu.engine import GpuEngine

    makers: dict[str, Callable[[], Any]] = {x.name: x.load for x in metadata.entry_points(group=ENTRY_POINTS)}
    makers |= {"cpu": lambda: CpuEngine, "gpu": lambda: GpuEngine}
    if not isinstance(name, str) or name not in makers:
        raise DeviceError("unknown-engine", f"no engine is called {name!r}. There are {', '.join(sorted(makers))}.")
    engine = makers[name]()(**options)
    if not isinstance(engine, ComputeEngine):
        raise DeviceError("unknown-engine", f"the entry point {name!r} gives a {type(engine).__name__}, not an engine.")
    return engine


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
    ) -> Program:
        self.plan(roots, leaves, arguments, destinations)  # for its errors
        backend, graph = self.backend, prepare(roots)
        assert isinstance(backend, _Backend)
        given = {leaf_identity(leaf) for leaf in leaves}
        constants = [x for x in topological(graph) if x.value is not None and leaf_identity(x) not in given]
        steps, results = _steps(graph, [*leaves, *constants])
        function, inputs = backend.engine.compile(steps, results), [leaf.step for leaf in (*leaves, *constants)]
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


def _steps(roots: Sequence[Node], inputs: Sequence[Node]) -> tuple[list[Step], list[int]]:
    """Each conversion is a step of its own, and between the first and the last a narrow float is float32."""
    steps: list[Step] = []
    dtypes = [leaf.dtype if leaf.step.is_input else leaf.dtype.widest for leaf in inputs]
    given, places = {leaf_identity(leaf): number for number, leaf in enumerate(inputs)}, dict[Node, int]()

    def add(op: str, operands: Sequence[int], shape: Shape, dtype: DType, meaning: Any, axes: Shape = ()) -> int:
        steps.append(Step(op, tuple(operands), shape, dtype.numpy, axes, meaning))
        dtypes.append(dtype)
        return len(dtypes) - 1

    def converted(place: int, shape: Shape, dtype: DType) -> int:
        return place if dtypes[place] is dtype else add("astype", [place], shape, dtype, lambda x: convert(x, dtype))

    def meaning_of(bare: Node) -> Callable[..., Any]:
        return lambda *operands: evaluate(bare, list(operands))

    for node in topological(roots):
        operation, dtype = node.operation, node.dtype.arithmetic
        if node.value is not None:
            places[node] = converted(given[leaf_identity(node)], node.shape, dtype)
            continue
        wanted = node.step.operand_dtypes or [operand.dtype for operand in node.operands]
        operands = [converted(places[x], x.shape, y.arithmetic) for x, y in zip(node.operands, wanted, strict=True)]
        op, axes = "matmul" if isinstance(operation, ir.Contract) else "other", Shape()
        if isinstance(operation, ir.Elementwise) and hasattr(np, operation.op.name):
            op = operation.op.name
        elif isinstance(operation, ir.Reduce):
            op, axes = _REDUCTIONS[operation.op.name], operation.axes
        places[node] = add(op, operands, node.shape, dtype, meaning_of(Node(node.step, ())), axes)
    return steps, [converted(places[root], root.shape, root.dtype) for root in roots]
