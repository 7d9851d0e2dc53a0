"""Decides how each node is cut into chunks, and which nodes become Dask arrays of their own.

A node has its operands' chunks. Whatever can be computed chunk by chunk stays inside its readers' tasks.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from exprc.errors import DTypeError
from exprc.interop.dask.declared import Declared, checked, rechunked
from exprc.interop.dask.formula import Formula, Line, Recipe
from exprc.interop.dask.tasks import Chunks, Tasks
from exprc.ir.builders import views
from exprc.ir.builders.elementwise import promote_to, scalar, typed_input
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import operand_axes
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.nodes import Node, make, topological, use_counts
from exprc.passes.driver import run_graph_passes


def chunked_results(roots: Sequence[Node], recipe: Recipe) -> list[Any]:
    """A lazy array for each root. The leaves hold arrays, Dask's or not, and numbers."""
    results = run_graph_passes(roots)
    cutter = _Cutter(topological(results), recipe)
    return [cutter.result(root) for root in results]


def _refined(length: int, cuts: Sequence[Chunks]) -> Chunks:
    """Cut wherever any of them is."""
    ends = sorted({0, length, *itertools.chain(*map(itertools.accumulate, cuts))})
    return tuple([end - start for start, end in itertools.pairwise(ends)]) or (0,)


def _refusal(what: str) -> DTypeError:
    return DTypeError("unsupported-function", f"{what} does not work on Dask arrays. Rechunk that axis to one piece.")


class _Cutter:
    def __init__(self, order: Sequence[Node], recipe: Recipe) -> None:
        self._recipe = recipe
        self._arrays: dict[Node, Any] = {}
        self._chunks: dict[Node, tuple[Chunks, ...]] = {}
        self._lazy: set[Node] = set()  # those that depend on a Dask array
        uses, costly = use_counts(order), set[Node]()
        for node in order:
            if node.typed.is_input:
                given = node.value
                # A copy, because nothing runs until later.
                self._keep(node, given if isinstance(given, da.Array) else da.from_array(np.array(given), -1))
                self._lazy |= {node} if isinstance(given, da.Array) else set()
                continue
            self._lazy |= {node} if self._lazy.intersection(node.operands) else set()
            self._chunks[node] = tuple([self._along(node, axis) for axis in range(node.ndim)])
            if (array := self._across_chunks(node)) is not None:
                self._keep(node, array)
            elif isinstance(node.operation, ir.Matmul | ir.Attention) or costly.intersection(node.operands):
                if uses[node] > 1:
                    self._stored(node, True)
                else:
                    costly.add(node)

    def result(self, node: Node) -> Any:
        """One that no kernel makes is checked too, because `np.floor` of declared integers has left no node."""
        array = self._computed(node, node.dtype)
        return checked(array) if node.typed.is_input or isinstance(node.operation, ir.Slice) else array

    def _computed(self, node: Node, dtype: DType) -> Any:
        if node in self._arrays and self._arrays[node].dtype == dtype.numpy:
            return self._arrays[node]
        grid = self._chunks[node]
        if node not in self._lazy:  # such as a large np.zeros
            grid = da.core.normalize_chunks("auto", node.shape, dtype=dtype.numpy) if all(node.shape) else grid
            grid = tuple([x if operand_axes(node, k) is not None else (sum(x),) for k, x in enumerate(grid)])
        tasks = self._tasks(grid)
        tasks.value(node, tasks.labels(range(node.ndim)))
        return tasks.mapped(dtype)

    def _tasks(self, grid: Sequence[Chunks]) -> Tasks:
        return Tasks(grid, self._stored, self._recipe)

    def _keep(self, node: Node, array: Any) -> None:
        self._arrays[node] = _without_empty_chunks(array)
        self._chunks[node] = self._arrays[node].chunks

    def _stored(self, node: Node, must: bool) -> Any:
        if must and node not in self._arrays:
            self._arrays[node] = self._computed(node, node.dtype.arithmetic)
        return self._arrays.get(node)

    def _wide(self, node: Node) -> Any:
        return self._computed(node, node.dtype.arithmetic)

    def _along(self, node: Node, axis: int) -> Chunks:
        pairs = zip(node.operands, operand_axes(node, axis) or (), strict=False)
        return _refined(node.shape[axis], [self._chunks[x][k] for x, k in pairs if k is not None])

    def _is_cut(self, node: Node, axis: int) -> bool:
        return len(self._chunks[node][axis]) > 1

    def _across_chunks(self, node: Node) -> Any:
        """The node's array, if it combines what lies in several chunks."""
        operands, operation = node.operands, node.operation
        followed = [operand_axes(node, axis) for axis in range(node.ndim)]
        crossed = [
            (number, axis)
            for number, operand in enumerate(operands)
            for axis in range(operand.ndim)
            if self._is_cut(operand, axis) and not any(axes and axes[number] == axis for axes in followed)
        ]
        if not crossed:
            return None
        match operation:
            case ir.Reduce(op):
                swept = [axis for _, axis in crossed]
                return self._merged(op, self._partial_reduction(node, swept), node.ndim)
            case ir.Matmul():
                return self._merged(OPS["add"], self._partial_product(node), node.ndim)
            case ir.Scan(False, ("terms", "start")) if operands[0].shape == node.shape:
                return self._running_sum(node)
            case ir.Slice(parts):
                return self._wide(operands[0])[_key(parts)]
            case ir.Concat(axis):
                return da.concatenate([checked(self._wide(piece)) for piece in operands], axis)
            case ir.Reshape(shape):
                return _reshaped(checked(self._wide(operands[0])), shape)
            case ir.Scatter((ir.Slice(parts),), False):
                return _assigned(checked(self._wide(operands[0])), parts, checked(self._wide(operands[1])))
            case ir.Scatter():
                raise _refusal("an assignment through anything but one plain subscript")
        return None  # a gather, a fold or another scan, whose tasks take those axes whole

    def _partial_reduction(self, node: Node, swept: list[int]) -> Any:
        """With an axis at the end for each that is `swept`, and an element there for each chunk."""
        (operand,), operation = node.operands, node.operation
        assert isinstance(operation, ir.Reduce)
        order = [axis for axis in range(operand.ndim) if axis not in operation.axes] + swept
        tasks = self._tasks([self._chunks[operand][axis] for axis in order])
        labels = dict(zip(order, tasks.labels(range(len(order))), strict=True))
        total = tasks.line(operation, tasks.value(operand, tuple(map(labels.get, range(operand.ndim)))))
        tasks.line(ir.Rearrange((*range(node.ndim), *[None] * len(swept))), total)
        return tasks.mapped(node.dtype.arithmetic, range(node.ndim, len(order)))

    def _partial_product(self, node: Node) -> Any:
        left, right = node.operands
        depth = _refined(left.shape[-1], [self._chunks[left][-1], self._chunks[right][-2]])
        tasks = self._tasks([*self._chunks[node], depth])
        *batch, row, column, swept = tasks.labels(range(node.ndim + 1))

        def factor(x: Node, *last: int | None) -> int:
            labels = [*batch[len(batch) + 2 - x.ndim :], *last]
            return tasks.value(x, tuple([None if n == 1 else label for n, label in zip(x.shape, labels, strict=True)]))

        product = tasks.line(node.operation, factor(left, row, swept), factor(right, swept, column))
        tasks.line(ir.Rearrange((*range(node.ndim), None)), product)
        return tasks.mapped(node.dtype.arithmetic, [node.ndim])

    def _merged(self, op: Op, partials: Any, rank: int) -> Any:
        """Folds the axes from `rank` on, in a tree."""
        dtype, axes = as_dtype(partials.dtype), tuple(range(rank, partials.ndim))
        lines = Line(ir.Input((), dtype), blocks=(0,)), Line(ir.Reduce(op, axes), (0,))
        kept = Line(ir.Rearrange((*range(rank), *[None] * len(axes))), (1,))
        declared = Declared(partials.dtype, (None,) * partials.ndim)
        combine, finish = (Formula(each, dtype, self._recipe, (declared,)) for each in ((*lines, kept), lines))
        meta = np.empty((0,) * rank, dtype.numpy)
        return da.reduction(
            partials, _unchanged, finish, axes, False, dtype.numpy, combine=combine, name="exprc-merge", meta=meta
        )

    def _running_sum(self, node: Node) -> Any:
        """Each chunk starts from the sum of the totals of those before it."""
        (terms, start), last, dtype = node.operands, node.ndim - 1, node.dtype.arithmetic
        totals = self._partial_reduction(make(ir.Reduce(OPS["add"], (last,)), terms), [last])
        counted = Node(typed_input(totals.shape, totals.dtype), (), totals.rechunk({last: -1}))
        zero = views.broadcast_to(promote_to(scalar(0), dtype), (*totals.shape[:-1], 1))
        earlier = views.concat([zero, views.take_run(counted, last, 0, totals.shape[-1] - 1)], last)
        (offsets,) = chunked_results([make(node.operation, earlier, zero)], self._recipe)
        tasks = self._tasks(self._chunks[terms])
        labels = tasks.labels(range(node.ndim))
        own = [x if length > 1 else None for x, length in zip(labels, start.shape, strict=True)]
        before = tasks.read(offsets.rechunk({last: 1}), labels, node.dtype)
        begun = tasks.line(ir.ELEMENTWISE["add"], before, tasks.value(start, tuple(own)))
        tasks.line(node.operation, tasks.value(terms, labels), begun)
        return tasks.mapped(dtype)


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def _key(parts: Sequence[tuple[int, int, int] | int | None]) -> tuple[Any, ...]:
    def run(start: int, step: int, count: int) -> slice:
        return slice(start, end if (end := start + step * count) >= 0 else None, step)

    return tuple([slice(None) if part is None else part if isinstance(part, int) else run(*part) for part in parts])


def _assigned(base: Any, parts: Sequence[tuple[int, int, int] | int | None], value: Any) -> Any:
    """Through rising slices alone, because Dask mixes up an integer with a falling slice."""
    runs = [
        (0, 1, n) if x is None else (x, 1, 1) if isinstance(x, int) else x
        for x, n in zip(parts, base.shape, strict=True)
    ]
    turned = [None if isinstance(x, int) else slice(None, None, -1 if x and x[1] < 0 else 1) for x in parts]
    rising = [(min(start, start + step * (count - 1)), abs(step), count) for start, step, count in runs]
    written = base.copy()
    if value.size:
        written[_key(rising)] = value[tuple(turned)]
    return written


def _without_empty_chunks(array: Any) -> Any:
    return rechunked(array, tuple([_refined(sum(chunks), [chunks]) for chunks in array.chunks]))


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """Dask only merges axes or splits them."""
    try:
        return array.reshape(shape)
    except NotImplementedError:
        return array.reshape(-1).reshape(shape)
