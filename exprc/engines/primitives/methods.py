"""These are the 2-D primitives that every engine has. Each builds a small graph, which the engine computes at once."""

import abc
import functools
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from exprc.engines.primitives import calling, table
from exprc.engines.primitives.signatures import Argument, read_signature
from exprc.engines.primitives.table import DEFAULT, Implementation
from exprc.engines.tensor import Tensor, destination_node, leaf_node
from exprc.ir.builders import creation, data_movement, matrix_views, scans
from exprc.ir.builders.elementwise import apply, cast, check_same_kind, scalar
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.interpreter import convert
from exprc.ir.graph.nodes import Node

if TYPE_CHECKING:
    from exprc.engines.engine import ComputeEngine

Array: TypeAlias = Tensor | NDArray[Any]
Method = TypeVar("Method", bound=Callable[..., Any])


def primitive(*outputs: str) -> Callable[[Method], Method]:
    """Register a method as the default kernel of its name, and send its calls through the table of kernels.

    `outputs` names the arguments that it writes. The wrapper takes `impl`, so the method itself never receives that.
    """

    def role(parameter: inspect.Parameter) -> str:
        if parameter.name in outputs:
            return "output"
        is_array = parameter.name == "array" or "Tensor" in str(parameter.annotation)
        return "input" if is_array else "attribute"

    def decorate(method: Method) -> Method:
        name = method.__name__
        engine, *parameters = inspect.signature(method).parameters.values()
        arguments = [Argument(engine.name, "engine", None)]
        arguments += [Argument(each.name, role(each), None) for each in parameters if each.name != "impl"]
        table.add(Implementation(name, "any", "any", None, DEFAULT, method, "built in", tuple(arguments)))

        @functools.wraps(method)
        def resolved(self: "ComputeEngine", *args: Any, impl: str | None = None, **kwargs: Any) -> Any:
            if impl is None and table.only_built_in(name):
                return method(self, *args, **kwargs)
            return calling.call(self, name, impl, args, kwargs)

        return typing.cast(Method, resolved)

    return decorate


class Primitives(abc.ABC):
    """`ComputeEngine` inherits these methods. Their operands are row-major, and `dtype` is that of the result."""

    @abc.abstractmethod
    def _new(self, node: Node, dtype: DTypeLike | None = None) -> Tensor:
        """Compute the node into a new tensor, which has this dtype if one is given."""

    @abc.abstractmethod
    def _new_several(self, roots: list[Node]) -> tuple[Tensor, ...]:
        """Compute the roots in one plan, each into a new tensor."""

    @abc.abstractmethod
    def _write(self, target: Node, value: Node) -> None:
        """Compute the value into the array of the leaf `target`."""

    def _update(self, target: Node, value: Node) -> None:
        """Write the value, converted to the target's dtype if NumPy's "same_kind" rule allows that."""
        check_same_kind(value, target.dtype)
        self._write(target, cast(value, target.dtype))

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
        return self._new(matrix_views.matmul("matmul", leaf_node(a), leaf_node(b), trans_a, trans_b), dtype)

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
        """Split the stored rows of `a` and `b` into `batch` blocks, and stack their products, each times `alpha`."""
        product = matrix_views.batched_matmul(leaf_node(a), leaf_node(b), batch, trans_a, trans_b, scalar(alpha))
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
        """Return the product plus `bias`, which is (M, 1). One launch does both."""
        result = matrix_views.matmul_with_bias(leaf_node(a), leaf_node(b), leaf_node(bias), trans_a, trans_b)
        return self._new(result, dtype)

    @primitive("a")
    def add_inplace(self, a: Array, b: Array, *, impl: str | None = None) -> None:
        self._add("add_inplace", a, b)

    @primitive("a")
    def accumulate(self, a: Array, b: Array, *, impl: str | None = None) -> None:
        """Do `a += b` in at least float32, rounded once to the type of `a`."""
        self._add("accumulate", a, b)

    def _add(self, primitive: str, a: Array, b: Array) -> None:
        target, addend = destination_node(a), leaf_node(b)
        matrix_views.require(addend.shape == target.shape, primitive, "b", addend, f"the shape of a, {target.shape}")
        self._update(target, apply("add", target, addend))

    @primitive("a")
    def scale_inplace(self, a: Array, s: float, *, impl: str | None = None) -> None:
        target = destination_node(a)
        self._update(target, matrix_views.scaled("scale_inplace", target, scalar(s)))

    @primitive("a")
    def zero(self, a: Array, *, impl: str | None = None) -> None:
        target = destination_node(a)
        self._update(target, creation.full(target.shape, scalar(0), target.dtype))

    # Reductions

    @primitive()
    def row_reduce_sum(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """Return the sum of each row, with shape (rows, 1)."""
        return self._line_reduce("row_reduce_sum", "add", a, -1, dtype)

    @primitive()
    def col_reduce_sum(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """Return the sum of each column, with shape (1, cols)."""
        return self._line_reduce("col_reduce_sum", "add", a, -2, dtype)

    @primitive()
    def col_reduce_max(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        """Return the maximum of each column, with shape (1, cols)."""
        return self._line_reduce("col_reduce_max", "maximum", a, -2, dtype)

    def _line_reduce(self, primitive: str, op: str, a: Array, axis: int, dtype: DTypeLike | None) -> Tensor:
        matrix = matrix_views.matrix(primitive, "a", leaf_node(a))
        return self._new(matrix_views.line_reduce(primitive, op, matrix, axis), dtype)

    @primitive()
    def grouped_reduce_sum(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """Sum each run of R rows, which takes (G·R, N) to (G, N)."""
        return self._new(matrix_views.grouped_reduce("grouped_reduce_sum", "add", leaf_node(x), R, G), dtype)

    @primitive()
    def grouped_reduce_max(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """Find the maximum of each run of R rows, which takes (G·R, N) to (G, N)."""
        return self._new(matrix_views.grouped_reduce("grouped_reduce_max", "maximum", leaf_node(x), R, G), dtype)

    # Moving data. A result shares nothing with its source.

    @primitive()
    def slice_rows(
        self, src: Array, start: int, count: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        return self._new(data_movement.slice_rows(leaf_node(src), start, count), dtype)

    @primitive()
    def clone(self, src: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        return self._new(leaf_node(src), dtype)

    @primitive()
    def transpose(self, a: Array, *, dtype: DTypeLike | None = None, impl: str | None = None) -> Tensor:
        return self._new(data_movement.transpose(leaf_node(a)), dtype)

    @primitive("dst")
    def insert_rows(self, dst: Array, start: int, src: Array, *, impl: str | None = None) -> None:
        target = destination_node(dst)
        self._write(target, data_movement.insert_rows(target, start, leaf_node(src)))

    @primitive("dst")
    def copy_from(self, dst: Array, array: ArrayLike, *, impl: str | None = None) -> None:
        """Copy an array into `dst`. Unlike `write`, this takes any dtype of the same kind, and needs the same shape."""
        target, source = destination_node(dst), leaf_node(array)
        matrix_views.require(
            source.shape == target.shape, "copy_from", "array", source, f"the shape of dst, {target.shape}"
        )
        self._update(target, source)

    @primitive()
    def gather_rows(
        self, table: Array, indices: Array, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """Return a row of the table for each of the flattened indices.

        An index may be a whole-valued float. One that is out of range gives zeros.
        """
        return self._new(data_movement.gather_rows(leaf_node(table), leaf_node(indices)), dtype)

    @primitive("dst")
    def scatter_add_rows(self, dst: Array, indices: Array, grad: Array, *, impl: str | None = None) -> None:
        """Do `dst[indices[i]] += grad[i]`, in the order of `i`. An index out of range is skipped."""
        target = destination_node(dst)
        self._write(target, data_movement.scatter_add_rows(target, leaf_node(indices), leaf_node(grad)))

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
        """Take (M, B·N) to (B·M, N), with `out[b*M + m, n] = x[m, b*N + n]`. With `inverse`, do the reverse."""
        return self._new(data_movement.rearrange_3d(leaf_node(x), M, B, N, inverse), dtype)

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
        """Make a column of each window, with 0 outside the image. This takes (C·H·W, B) to (C·k², OH·OW·B)."""
        geometry = data_movement.convolution("im2col", C, H, W, k, stride, pad, OH, OW)
        return self._new(data_movement.im2col(leaf_node(x), geometry), dtype)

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
        """Apply the adjoint of `im2col`, in which windows that overlap add up."""
        geometry = data_movement.convolution("col2im", C, H, W, k, stride, pad, OH, OW)
        return self._new(data_movement.col2im(leaf_node(col), geometry), dtype)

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
        """Return the outer product of each column of `p` with that of `r`, for each group of `dk` rows.

        `out[g*dk² + i*dk + j, t] = p[g*dk + i, t] * r[g*dk + j, t]`, times `scale[g*dk, t]` if that is given.
        """
        factor = None if scale is None else leaf_node(scale)
        return self._new(data_movement.outer_col(leaf_node(p), leaf_node(r), dk, factor), dtype)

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
        """Stack B p, A p, Bᵀ r, pᵀ A p and rᵀ B p, where A is the running sum of k kᵀ and B is that of v kᵀ.

        With `return_state`, the result is a tuple of that and the final A and B.
        """
        optional = (None if x is None else leaf_node(x) for x in (a0, b0, boundary))
        nodes = scans.scan_prefix_outer([*map(leaf_node, (k, v, p, r))], dk, heads, causal, *optional)
        if not return_state:
            return self._new(nodes[0], dtype)
        roots = [node if dtype is None else cast(node, as_dtype(dtype)) for node in nodes]
        return self._new_several(roots)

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
        """Stack S x, S y and Sᵀ y, where S sums the matrices in `d` from each step to the end of its document."""
        starts = None if boundary is None else leaf_node(boundary)
        node = scans.scan_suffix_outer(leaf_node(d), leaf_node(x), leaf_node(y), dk, heads, causal, starts)
        return self._new(node, dtype)


def _matmul_by_blas(
    a: np.ndarray[Any, Any],
    b: np.ndarray[Any, Any],
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> NDArray[Any]:
    """This is `engine.matmul(a, b, impl="blas")`, which leaves the product to NumPy."""
    matrix_views.matmul("matmul", leaf_node(a), leaf_node(b), trans_a, trans_b)  # This raises the default's errors.
    product = np.matmul(a.T if trans_a else a, b.T if trans_b else b)
    return product if dtype is None else convert(product, as_dtype(dtype))


table.add(
    Implementation(
        "matmul", "cpu", "any", ("float32", "float64"), "blas", _matmul_by_blas, *read_signature(_matmul_by_blas, {})
    )
)
