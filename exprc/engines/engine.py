"""`ComputeEngine`: the interface that layer code sees. It checks and converts; a backend only implements."""

import atexit
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from exprc.config import Settings
from exprc.diagnostics import report_memory
from exprc.engines import calling
from exprc.engines.backend import Backend
from exprc.engines.calling import primitive
from exprc.engines.records import Device, InitSpec, PoolStats, Stats
from exprc.engines.runner import Runner, storages
from exprc.engines.tensor import Tensor, leaf_node, plain_array
from exprc.errors import BoundsError, DeviceError, DTypeError, ShapeError
from exprc.ir.build import makers, matrices, moving, scans
from exprc.ir.build.arguments import integers, shape_of
from exprc.ir.build.elementwise import apply, cast, check_fits, check_same_kind, input_step, parameter
from exprc.ir.build.indexing import checked_place
from exprc.ir.dtypes import DType, as_dtype
from exprc.ir.nodes import Node
from exprc.ir.types import Shape

Array: TypeAlias = Tensor | NDArray[Any]

_ZERO = InitSpec.zero()
_SEED_STEP = 0x9E3779B97F4A7C15  # odd, with well-mixed bits: nearby seeds and counts give unrelated keys


class ComputeEngine:
    """Holds tensors and runs expressions. The 2-D primitives are row-major, and take `dtype` for their result."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._runner = Runner(self, backend, settings)
        self._created = itertools.count()
        if settings.memory_stats:
            report_memory("engine-init", backend.pool_stats())
            atexit.register(lambda: report_memory("exit", backend.pool_stats()))

    def device(self) -> Device:
        return self._backend.device

    def _recipe(self) -> Callable[[], "ComputeEngine"]:
        """Pickles, and gives an engine like this one in another process."""
        raise DeviceError("not-picklable", f"{self!r} cannot go to another process.")

    def stats(self) -> Stats:
        counts = self._backend.store.counts
        return Stats(self._backend.launches(), counts["jit"], counts["registry"], counts["disk"])

    def call(self, name: str, /, *args: Any, impl: str | None = None, **kwargs: Any) -> Any:
        """Run a kernel of `exprc.kernels()`. Like this, each primitive below takes `impl` to choose among them."""
        return calling.call(self, name, impl, args, kwargs)

    # Matrices

    @primitive()
    def matmul(
        self,
        a: Array,
        b: Array,
        trans_a: bool = False,
        trans_b: bool = False,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        return self._new(matrices.matmul("matmul", leaf_node(a), leaf_node(b), trans_a, trans_b), dtype)

    @primitive()
    def batched_matmul(
        self,
        a: Array,
        b: Array,
        batch: int,
        trans_a: bool = False,
        trans_b: bool = False,
        alpha: float = 1.0,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """The stored rows of `a` and `b` split into `batch` blocks. Their scaled products are stacked."""
        product = matrices.batched_matmul(leaf_node(a), leaf_node(b), batch, trans_a, trans_b, parameter(alpha))
        return self._new(product, dtype)

    @primitive()
    def matmul_with_bias(
        self,
        a: Array,
        b: Array,
        bias: Array,
        trans_a: bool = False,
        trans_b: bool = False,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """The product plus `bias`, which is (M, 1), in one kernel."""
        return self._new(
            matrices.matmul_with_bias(leaf_node(a), leaf_node(b), leaf_node(bias), trans_a, trans_b), dtype
        )

    @primitive("a")
    def add_inplace(self, a: Array, b: Array, *, impl: str | None = None) -> None:
        self._add("add_inplace", a, b)

    @primitive("a")
    def accumulate(self, a: Array, b: Array, *, impl: str | None = None) -> None:
        """`a += b` in at least float32, rounded once to the type of `a`."""
        self._add("accumulate", a, b)

    def _add(self, primitive: str, a: Array, b: Array) -> None:
        target, addend = destination_node(a), leaf_node(b)
        matrices.require(addend.shape == target.shape, primitive, "b", addend, f"the shape of a, {target.shape}")
        self._update(target, apply("add", target, addend))

    @primitive("a")
    def scale_inplace(self, a: Array, s: float, *, impl: str | None = None) -> None:
        target = destination_node(a)
        self._update(target, matrices.scaled("scale_inplace", target, parameter(s)))

    @primitive("a")
    def zero(self, a: Array, *, impl: str | None = None) -> None:
        target = destination_node(a)
        self._update(target, makers.full(target.shape, parameter(0), target.dtype))

    # Reductions

    @primitive()
    def row_reduce_sum(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """(rows, 1)"""
        return self._line_reduce("row_reduce_sum", "add", a, -1, dtype)

    @primitive()
    def col_reduce_sum(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """(1, cols)"""
        return self._line_reduce("col_reduce_sum", "add", a, -2, dtype)

    @primitive()
    def col_reduce_max(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """(1, cols)"""
        return self._line_reduce("col_reduce_max", "maximum", a, -2, dtype)

    def _line_reduce(self, primitive: str, op: str, a: Array, axis: int, dtype: DTypeLike | None) -> Tensor:
        return self._new(
            matrices.line_reduce(primitive, op, matrices.matrix(primitive, "a", leaf_node(a)), axis), dtype
        )

    @primitive()
    def grouped_reduce_sum(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """(G·R, N) to (G, N), over each run of R rows."""
        return self._new(matrices.grouped_reduce("grouped_reduce_sum", "add", leaf_node(x), R, G), dtype)

    @primitive()
    def grouped_reduce_max(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """(G·R, N) to (G, N), over each run of R rows."""
        return self._new(matrices.grouped_reduce("grouped_reduce_max", "maximum", leaf_node(x), R, G), dtype)

    # Moving data. A result shares nothing with its source.

    @primitive()
    def slice_rows(
        self, src: Array, start: int, count: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        return self._new(moving.slice_rows(leaf_node(src), start, count), dtype)

    @primitive()
    def clone(self, src: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        return self._new(leaf_node(src), dtype)

    @primitive()
    def transpose(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        return self._new(moving.transpose(leaf_node(a)), dtype)

    @primitive("dst")
    def insert_rows(self, dst: Array, start: int, src: Array, *, impl: str | None = None) -> None:
        target = destination_node(dst)
        self._runner.compute([moving.insert_rows(target, start, leaf_node(src))], [target])

    @primitive("dst")
    def copy_from(self, dst: Array, array: ArrayLike, *, impl: str | None = None) -> None:
        """Unlike `write`, it takes any dtype of the same kind, and needs the same shape."""
        target, source = destination_node(dst), leaf_node(array)
        matrices.require(
            source.shape == target.shape, "copy_from", "array", source, f"the shape of dst, {target.shape}"
        )
        self._update(target, source)

    @primitive()
    def gather_rows(
        self, table: Array, indices: Array, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """A row for each index, flattened. An index may be a whole-valued float; one out of range gives zeros."""
        return self._new(moving.gather_rows(leaf_node(table), leaf_node(indices)), dtype)

    @primitive("dst")
    def scatter_add_rows(self, dst: Array, indices: Array, grad: Array, *, impl: str | None = None) -> None:
        """`dst[indices[i]] += grad[i]`, in the order of `i`. An index out of range is skipped."""
        target = destination_node(dst)
        self._runner.compute([moving.scatter_add_rows(target, leaf_node(indices), leaf_node(grad))], [target])

    @primitive()
    def rearrange_3d(
        self,
        x: Array,
        M: int,
        B: int,
        N: int,
        inverse: bool = False,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """(M, B·N) to (B·M, N), with `out[b*M + m, n] = x[m, b*N + n]`, or the reverse."""
        return self._new(moving.rearrange_3d(leaf_node(x), M, B, N, inverse), dtype)

    @primitive()
    def im2col(
        self,
        x: Array,
        C: int,
        H: int,
        W: int,
        k: int,
        stride: int,
        pad: int,
        OH: int,
        OW: int,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """(C·H·W, B) to (C·k², OH·OW·B): each window as a column, with 0 outside the image."""
        geometry = moving.convolution("im2col", C, H, W, k, stride, pad, OH, OW)
        return self._new(moving.im2col(leaf_node(x), geometry), dtype)

    @primitive()
    def col2im(
        self,
        col: Array,
        C: int,
        H: int,
        W: int,
        k: int,
        stride: int,
        pad: int,
        OH: int,
        OW: int,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """The adjoint of `im2col`: windows that overlap add up."""
        geometry = moving.convolution("col2im", C, H, W, k, stride, pad, OH, OW)
        return self._new(moving.col2im(leaf_node(col), geometry), dtype)

    @primitive()
    def outer_col(
        self,
        p: Array,
        r: Array,
        dk: int,
        scale: Array | None = None,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """`out[g*dk² + i*dk + j, t] = p[g*dk + i, t] * r[g*dk + j, t]`, times `scale[g*dk, t]` if that is given."""
        factor = None if scale is None else leaf_node(scale)
        return self._new(moving.outer_col(leaf_node(p), leaf_node(r), dk, factor), dtype)

    # State scans. Operands are (B·H·dk, seq), and `boundary` is (1, B·seq), non-zero where a document starts.

    @primitive()
    def scan_prefix_outer(
        self,
        k: Array,
        v: Array,
        p: Array,
        r: Array,
        dk: int,
        heads: int,
        causal: bool = True,
        a0: Array | None = None,
        b0: Array | None = None,
        boundary: Array | None = None,
        return_state: bool = False,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Any:
        """With A the running sum of k kᵀ and B that of v kᵀ: B p, A p, Bᵀ r, pᵀ A p and rᵀ B p, stacked.

        `return_state` gives a tuple of that and the final A and B.
        """
        optional = (None if x is None else leaf_node(x) for x in (a0, b0, boundary))
        nodes = scans.scan_prefix_outer([*map(leaf_node, (k, v, p, r))], dk, heads, causal, *optional)
        if not return_state:
            return self._new(nodes[0], dtype)
        roots = [node if dtype is None else cast(node, as_dtype(dtype)) for node in nodes]
        return tuple([Tensor(self, storage) for storage in storages(self._runner.compute(roots))])

    @primitive()
    def scan_suffix_outer(
        self,
        d: Array,
        x: Array,
        y: Array,
        dk: int,
        heads: int,
        causal: bool = True,
        boundary: Array | None = None,
        *,
        dtype: DTypeLike | None = None,
        impl: str | None = None,
    ) -> Tensor:
        """With S the sum of the matrices in `d` from each step to its document's end: S x, S y and Sᵀ y, stacked."""
        starts = None if boundary is None else leaf_node(boundary)
        node = scans.scan_suffix_outer(leaf_node(d), leaf_node(x), leaf_node(y), dk, heads, causal, starts)
        return self._new(node, dtype)

    # Creating and reading

    def create_tensor(self, *shape: Any, dtype: DTypeLike = np.float32, init: InitSpec = _ZERO) -> Tensor:
        """A random `init` mixes its seed with the number of tensors that this engine has created."""
        lengths, element = shape_of(shape), as_dtype(dtype)
        if not isinstance(init, InitSpec):
            raise DTypeError("bad-init", f"init must be an InitSpec, such as InitSpec.constant(1), not {init!r}.")
        seed = parameter((init._seed * _SEED_STEP + next(self._created)) * _SEED_STEP % 2**63)
        match init._kind, init._numbers:
            case "constant", (value,):
                return self._new(makers.full(lengths, parameter(value), element))
            case "uniform" | "normal" as kind, (offset, scale):
                draws = (makers.uniform if kind == "uniform" else makers.normal)(lengths, seed, element)
                return self._new(apply("add", apply("multiply", draws, scale), offset))
        return self._allocate(lengths, element)

    def from_matrix(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor with a copy of an array of any rank."""
        source = leaf_node(plain_array(array))
        if dtype is not None and as_dtype(dtype) is not source.dtype:
            return self._new(source, dtype)
        tensor = self._allocate(source.shape, source.dtype)
        self._backend.upload(tensor._storage, source.value)
        return tensor

    def to_matrix(self, tensor: Tensor, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """An array with a copy of a tensor of any rank."""
        storage = self._storage(tensor)
        if dtype is not None and as_dtype(dtype).numpy != storage.dtype:
            storage = self._new(leaf_node(tensor), dtype)._storage
        values = self._backend.download(storage)
        return values.copy() if self.device() is Device.CPU else values

    def borrow(self, array: NDArray[Any]) -> Tensor:
        """A tensor in the array's own memory. CPU only."""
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
        """Copy into an array of the same dtype and size."""
        storage = self._storage(tensor)
        if not (isinstance(out, np.ndarray) and out.flags.writeable):
            raise DTypeError("read-only-output", "read: out must be a writable NumPy array.")
        _check_exact("read", "out", tensor, out)
        out[...] = self._backend.download(storage).reshape(out.shape)

    def write(self, tensor: Tensor, array: NDArray[Any]) -> None:
        """Copy from an array of the same dtype and size into the tensor's existing memory."""
        storage, source = self._storage(tensor), plain_array(array)
        _check_exact("write", "array", tensor, source)
        self._backend.check_writable(storage)
        self._backend.upload(storage, source.reshape(tensor.shape))

    def get_index(self, tensor: Tensor, *index: Any) -> Any:
        return self._backend.download(self._storage(tensor), _place(tensor, index))[()]

    def set_index(self, tensor: Tensor, *index: Any, value: float | None = None) -> None:
        """The value is `value=`, or else the last positional argument."""
        if value is None and index:
            value, index = index[-1], index[:-1]
        storage, place, number = self._storage(tensor), _place(tensor, index), parameter(value)
        check_fits(number, as_dtype(tensor.dtype))
        self._backend.check_writable(storage)
        converted = self._new(number, tensor.dtype)._storage
        self._backend.upload(storage, self._backend.download(converted), place)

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
        self.begin_batch()
        try:
            yield
        finally:
            self.end_batch()

    def pool_stats(self) -> PoolStats:
        return self._backend.pool_stats()

    def release_idle_pool_blocks(self) -> None:
        self._backend.release_idle()

    def _storage(self, tensor: Tensor) -> Any:
        if not isinstance(tensor, Tensor):
            raise DTypeError("not-a-tensor", f"expected a Tensor, not {type(tensor).__name__}.")
        return self._runner.argument(tensor)

    def _allocate(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor(self, self._backend.allocate(input_step(shape, dtype).type.shape, dtype))

    def _new(self, node: Node, dtype: DTypeLike | None = None) -> Tensor:
        return Tensor(self, self._runner.compute([node if dtype is None else cast(node, as_dtype(dtype))]))

    def _update(self, target: Node, value: Node) -> None:
        check_same_kind(value, target.dtype)
        self._runner.compute([cast(value, target.dtype)], [target])


def destination_node(out: Any) -> Node:
    if not isinstance(out, Tensor | np.ndarray):
        raise DTypeError("not-an-array", f"expected a Tensor or a NumPy array, not {type(out).__name__}.")
    return leaf_node(out)


def _check_exact(primitive: str, name: str, tensor: Tensor, array: NDArray[Any]) -> None:
    if as_dtype(array.dtype).numpy != tensor.dtype:
        raise DTypeError("dtype-conflict", f"{primitive}: {name} is {array.dtype}, and needs to be {tensor.dtype}.")
    if array.size != math.prod(tensor.shape):
        raise ShapeError(
            "bad-operand", f"{primitive}: {name} has shape {array.shape}, and needs the size of {tensor.shape}."
        )


def _place(tensor: Tensor, index: tuple[Any, ...]) -> tuple[int, ...]:
    numbers = integers(index, "an index")
    if len(numbers) != tensor.ndim:
        raise BoundsError(
            "bad-index", f"a tensor of shape {tensor.shape} needs {tensor.ndim} indices, not {len(numbers)}."
        )
    return tuple([checked_place(number, axis, tensor.shape[axis]) for axis, number in enumerate(numbers)])


@functools.lru_cache(maxsize=16)
def reopened(kind: type[ComputeEngine], *arguments: Any, **options: Any) -> ComputeEngine:
    """One engine in a process for all the tasks that ask for it."""
    return kind(*arguments, **options)
