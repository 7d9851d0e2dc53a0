"""The 2-D primitives that every engine has."""

import abc
from typing import Any, TypeAlias

from numpy.typing import ArrayLike, DTypeLike, NDArray

from exprc.engines.primitives.calling import primitive
from exprc.engines.tensor import Tensor, destination_node, leaf_node
from exprc.ir.builders import creation, data_movement, matrix_views, scans
from exprc.ir.builders.elementwise import apply, cast, check_same_kind, scalar
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.nodes import Node

Array: TypeAlias = Tensor | NDArray[Any]


class Primitives(abc.ABC):
    """Operands are row-major, and `dtype` is that of the result."""

    @abc.abstractmethod
    def _new(self, node: Node, dtype: DTypeLike | None = None) -> Tensor: ...

    @abc.abstractmethod
    def _new_several(self, roots: list[Node]) -> tuple[Tensor, ...]: ...

    @abc.abstractmethod
    def _write(self, target: Node, value: Node) -> None: ...

    def _update(self, target: Node, value: Node) -> None:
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
        """The stored rows of `a` and `b` split into `batch` blocks. Their scaled products are stacked."""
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
        """The product plus `bias`, which is (M, 1), in one kernel."""
        return self._new(
            matrix_views.matmul_with_bias(leaf_node(a), leaf_node(b), leaf_node(bias), trans_a, trans_b), dtype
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
            matrix_views.line_reduce(primitive, op, matrix_views.matrix(primitive, "a", leaf_node(a)), axis), dtype
        )

    @primitive()
    def grouped_reduce_sum(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """(G·R, N) to (G, N), over each run of R rows."""
        return self._new(matrix_views.grouped_reduce("grouped_reduce_sum", "add", leaf_node(x), R, G), dtype)

    @primitive()
    def grouped_reduce_max(
        self, x: Array, G: int, R: int, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """(G·R, N) to (G, N), over each run of R rows."""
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
        """Unlike `write`, it takes any dtype of the same kind, and needs the same shape."""
        target, source = destination_node(dst), leaf_node(array)
        matrix_views.require(
            source.shape == target.shape, "copy_from", "array", source, f"the shape of dst, {target.shape}"
        )
        self._update(target, source)

    @primitive()
    def gather_rows(
        self, table: Array, indices: Array, *, dtype: DTypeLike | None = None, impl: str | None = None
    ) -> Tensor:
        """A row for each index, flattened. An index may be a whole-valued float; one out of range gives zeros."""
        return self._new(data_movement.gather_rows(leaf_node(table), leaf_node(indices)), dtype)

    @primitive("dst")
    def scatter_add_rows(self, dst: Array, indices: Array, grad: Array, *, impl: str | None = None) -> None:
        """`dst[indices[i]] += grad[i]`, in the order of `i`. An index out of range is skipped."""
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
        """(M, B·N) to (B·M, N), with `out[b*M + m, n] = x[m, b*N + n]`, or the reverse."""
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
        """(C·H·W, B) to (C·k², OH·OW·B): each window as a column, with 0 outside the image."""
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
        """The adjoint of `im2col`: windows that overlap add up."""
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
        """`out[g*dk² + i*dk + j, t] = p[g*dk + i, t] * r[g*dk + j, t]`, times `scale[g*dk, t]` if that is given."""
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
        """With A the running sum of k kᵀ and B that of v kᵀ: B p, A p, Bᵀ r, pᵀ A p and rᵀ B p, stacked.

        `return_state` gives a tuple of that and the final A and B.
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
        """With S the sum of the matrices in `d` from each step to its document's end: S x, S y and Sᵀ y, stacked."""
        starts = None if boundary is None else leaf_node(boundary)
        node = scans.scan_suffix_outer(leaf_node(d), leaf_node(x), leaf_node(y), dk, heads, causal, starts)
        return self._new(node, dtype)
