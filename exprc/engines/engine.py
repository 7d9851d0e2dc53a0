"""`ComputeEngine` is the interface that users and layers see, whatever the device.

It checks and converts their arguments. It then leaves graphs to its `Runner`, and memory and batches to its `Backend`.
"""

import atexit
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from exprc.config import Settings
from exprc.engines.backend import Backend
from exprc.engines.frozen.storage import FrozenStorage
from exprc.engines.primitives import calling
from exprc.engines.primitives.methods import Primitives
from exprc.engines.records import Device, InitSpec, PoolStats, Stats
from exprc.engines.runner import Runner, storages
from exprc.engines.tensor import Tensor, destination_node, leaf_node, plain_array
from exprc.errors import BoundsError, DeviceError, DTypeError, ShapeError
from exprc.ir.builders import creation
from exprc.ir.builders.arguments import integers, shape_of
from exprc.ir.builders.elementwise import apply, cast, check_fits, scalar, typed_input
from exprc.ir.builders.indexing import checked_index
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.support.diagnostics import report_memory

_ZERO = InitSpec.zero()
# This is odd and has well-mixed bits, so nearby seeds and counts give unrelated random numbers.
_SEED_STEP = 0x9E3779B97F4A7C15

# A recipe can be pickled, which an engine cannot. Calling it gives an engine like the one that it came from.
Recipe: TypeAlias = Callable[[], "ComputeEngine"]


class ComputeEngine(Primitives):
    """An engine holds tensors and runs expressions. Make a `CpuEngine` or a `GpuEngine`."""

    _reopen: Recipe | None = None  # A subclass sets this if its engines can go to another process.

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._runner = Runner(self, backend, settings)
        self._created_count = itertools.count()
        if settings.memory_stats:
            report_memory("engine-init", backend.pool_stats())
            atexit.register(lambda: report_memory("exit", backend.pool_stats()))

    def device(self) -> Device:
        return self._backend.device

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model or an optimizer stays on its engine."""
        return self

    def __reduce__(self) -> NoReturn:
        raise DeviceError(
            "not-picklable",
            "an engine cannot be pickled, nor can its tensors and layers. Use nn.save for a model, and np.asarray for "
            "a tensor.",
        )

    def stats(self) -> Stats:
        counts = self._backend.store.counts
        return Stats(self._backend.launches(), counts["jit"], counts["registry"], counts["disk"])

    def call(self, name: str, /, *args: Any, impl: str | None = None, **kwargs: Any) -> Any:
        """Run the kernel of this name in `exprc.kernels()`. Here and in each primitive, `impl` picks among several."""
        return calling.call(self, name, impl, args, kwargs)

    # Creating and reading

    def create_tensor(self, *shape: Any, dtype: DTypeLike = np.float32, init: InitSpec = _ZERO) -> Tensor:
        """Return a new tensor. A random `init` mixes its seed with the count of tensors that the engine has created."""
        lengths, element_type = shape_of(shape), as_dtype(dtype)
        if not isinstance(init, InitSpec):
            raise DTypeError("bad-init", f"init must be an InitSpec, such as InitSpec.constant(1), not {init!r}.")
        seed = scalar((init._seed * _SEED_STEP + next(self._created_count)) * _SEED_STEP % 2**63)
        match init._kind, init._numbers:
            case "constant", (value,):
                return self._new(creation.full(lengths, scalar(value), element_type))
            case "uniform" | "normal" as kind, (offset, scale):
                distribution = creation.uniform if kind == "uniform" else creation.normal
                samples = distribution(lengths, seed, element_type)
                return self._new(apply("add", apply("multiply", samples, scale), offset))
        return self._allocate(lengths, element_type)

    def from_matrix(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Return a tensor that holds a copy of an array of any rank."""
        source = leaf_node(plain_array(array))
        if dtype is not None and as_dtype(dtype) is not source.dtype:
            return self._new(source, dtype)
        tensor = self._allocate(source.shape, source.dtype)
        self._backend.upload(tensor._storage, source.value)
        return tensor

    def to_matrix(self, tensor: Tensor, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """Return an array that holds a copy of a tensor of any rank."""
        storage = self._storage(tensor)
        if dtype is not None and as_dtype(dtype).numpy != storage.dtype:
            storage = self._new(leaf_node(tensor), dtype)._storage
        values = self._backend.download(storage)
        return values.copy() if self.device() is Device.CPU else values  # Only the CPU's download is a view.

    def borrow(self, array: NDArray[Any]) -> Tensor:
        """Return a tensor in the array's own memory. Only the CPU engine can."""
        if self.device() is not Device.CPU:
            raise DeviceError("cannot-borrow", "only the CPU engine can borrow an array. Use from_matrix.")
        plain = plain_array(destination_node(array).value)
        storage = self._backend.adopt(plain.view())
        if plain.size and not np.may_share_memory(storage, plain):
            raise DTypeError(
                "cannot-borrow", "the array's byte order or strides need a copy, which from_matrix will make."
            )
        return Tensor(self, storage)

    def read(self, tensor: Tensor, out: NDArray[Any]) -> None:
        """Copy the tensor into an array of the same dtype and size."""
        storage = self._storage(tensor)
        if not (isinstance(out, np.ndarray) and out.flags.writeable):
            raise DTypeError("read-only-output", "read: out must be a writable NumPy array.")
        _check_dtype_and_size("read", "out", tensor, out)
        out[...] = self._backend.download(storage).reshape(out.shape)

    def write(self, tensor: Tensor, array: NDArray[Any]) -> None:
        """Copy from an array of the same dtype and size into the tensor's existing memory."""
        storage, source = self._storage(tensor, to_write=True), plain_array(array)
        _check_dtype_and_size("write", "array", tensor, source)
        self._backend.upload(storage, source.reshape(tensor.shape))

    def read_pieces(self, tensor: Tensor, length: int) -> Iterator[NDArray[Any]]:
        """Yield the tensor's elements in C order, `length` at a time, so that the host need not hold them all.

        A piece may be a view of the tensor's own memory.
        """
        if not (isinstance(length, int | np.integer) and length >= 1):
            raise ShapeError("bad-length", f"read_pieces: length must be a whole number from 1 up, not {length!r}.")
        pieces = self._backend.pieces(self._storage(tensor), length)
        return map(np.copy, pieces) if tensor.is_frozen else pieces

    def check_writable(self, tensor: Tensor) -> None:
        """Raise the error that a write to the tensor would raise, as for one that borrows a read-only array."""
        self._storage(tensor, to_write=True)

    def get_index(self, tensor: Tensor, *index: Any) -> Any:
        """Return one element, as a NumPy scalar."""
        return self._backend.download(self._storage(tensor), _checked_index(tensor, index))[()]

    def set_index(self, tensor: Tensor, *index: Any, value: float | None = None) -> None:
        """Set one element. Its value is `value=`, or else the last positional argument."""
        if value is None and index:
            value, index = index[-1], index[:-1]
        storage = self._storage(tensor, to_write=True)
        checked_index = _checked_index(tensor, index)
        number = scalar(value)
        check_fits(number, as_dtype(tensor.dtype))
        converted = self._new(number, tensor.dtype)._storage
        self._backend.upload(storage, self._backend.download(converted), checked_index)

    # Batching and memory

    def begin_batch(self) -> None:
        """Gather the launches up to `end_batch` into one submission. The CPU runs them at once."""
        self._backend.begin_batch()

    def flush_batch(self) -> None:
        """Submit what the batch holds so far, without waiting."""
        self._backend.flush_batch()

    def end_batch(self) -> None:
        """Close a batch. The outermost one waits for its work."""
        self._backend.end_batch()

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Make a batch of the launches inside a `with` block."""
        self.begin_batch()
        try:
            yield
        finally:
            self.end_batch()

    def pool_stats(self) -> PoolStats:
        return self._backend.pool_stats()

    def report_memory(self, tag: str) -> None:
        """Print `pool_stats()` after `tag` on stderr, if the environment asks for memory statistics."""
        report_memory(tag, self.pool_stats())

    def release_idle_pool_blocks(self) -> None:
        self._backend.release_idle()

    # What the methods above and the primitives are built on

    def _storage(self, tensor: Tensor, to_write: bool = False) -> Any:
        """Return the backend's storage for a tensor, after checking that it is a tensor of this engine."""
        if not isinstance(tensor, Tensor):
            raise DTypeError("not-a-tensor", f"expected a Tensor, not {type(tensor).__name__}.")
        storage = self._runner.argument(tensor)
        if to_write:
            self._runner.check_writable(storage)
        return storage.dense() if type(storage) is FrozenStorage else storage

    def _allocate(self, shape: Shape, dtype: DType) -> Tensor:
        checked_shape = typed_input(shape, dtype).type.shape
        return Tensor(self, self._backend.allocate(checked_shape, dtype))

    def _new(self, node: Node, dtype: DTypeLike | None = None) -> Tensor:
        return Tensor(self, self._runner.compute([node if dtype is None else cast(node, as_dtype(dtype))]))

    def _new_several(self, roots: list[Node]) -> tuple[Tensor, ...]:
        return tuple([Tensor(self, storage) for storage in storages(self._runner.compute(roots))])

    def _write(self, target: Node, value: Node) -> None:
        self._runner.compute([value], [target])


def _check_dtype_and_size(primitive: str, name: str, tensor: Tensor, array: NDArray[Any]) -> None:
    if as_dtype(array.dtype).numpy != tensor.dtype:
        raise DTypeError("dtype-conflict", f"{primitive}: {name} is {array.dtype}, and needs to be {tensor.dtype}.")
    if array.size != math.prod(tensor.shape):
        raise ShapeError(
            "bad-operand", f"{primitive}: {name} has shape {array.shape}, and needs the size of {tensor.shape}."
        )


def _checked_index(tensor: Tensor, index: tuple[Any, ...]) -> tuple[int, ...]:
    numbers = integers(index, "an index")
    if len(numbers) != tensor.ndim:
        raise BoundsError(
            "bad-index", f"a tensor of shape {tensor.shape} needs {tensor.ndim} indices, not {len(numbers)}."
        )
    return tuple([checked_index(number, axis, tensor.shape[axis]) for axis, number in enumerate(numbers)])


def recipe_of(engine: ComputeEngine) -> Recipe:
    """Return what to pickle in an engine's place, so that another process can make one like it."""
    if engine._reopen is None:
        raise DeviceError("not-picklable", f"{engine!r} cannot go to another process.")
    return engine._reopen


@functools.lru_cache(maxsize=16)
def reopened(kind: type[ComputeEngine], *arguments: Any, **options: Any) -> ComputeEngine:
    """Return an engine with these arguments. Recipes call this, so the tasks of a process share one and its plans."""
    return kind(*arguments, **options)
