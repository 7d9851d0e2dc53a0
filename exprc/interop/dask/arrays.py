"""This module decides how each node is cut into chunks, and which nodes become Dask arrays of their own.

A node is cut wherever its operands are, along the axes that its operation keeps. Whatever can be computed chunk by
chunk stays inside the tasks of its readers, and so is fused. A node gets its own array if it combines what lies in
several chunks, or if it is costly and has several readers.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from exprc.engines.engine import Recipe
from exprc.errors import DTypeError
from exprc.interop.dask.declared import Declared, checked, rechunked
from exprc.interop.dask.formula import Formula, Line
from exprc.interop.dask.tasks import Chunks, TaskBuilder, operand_grid_axes
from exprc.ir.builders import views
from exprc.ir.builders.elementwise import promote_to, scalar, typed_input
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map, operand_axes
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.nodes import Node, make, topological, use_counts
from exprc.passes.driver import run_graph_passes

# As in `ir.Slice`, each axis has a run (start, step, count), a single index, or None for all of it.
_Parts: TypeAlias = Sequence[tuple[int, int, int] | int | None]


def chunked_results(roots: Sequence[Node], recipe: Recipe | None) -> list[Any]:
    """Return a lazy Dask array for each root, whose tasks run on the recipe's engine or else on the CPU.

    The leaves may hold Dask arrays, other arrays and numbers.
    """
    results = run_graph_passes(roots)
    graph = _ChunkedGraph(topological(results), recipe)
    return [graph.result(root) for root in results]


class _ChunkedGraph:
    """This holds the chunks of every node of a graph, and the Dask arrays of those nodes that have one."""

    def __init__(self, order: Sequence[Node], recipe: Recipe | None) -> None:
        self._recipe = recipe
        self._arrays: dict[Node, Any] = {}
        self._chunks: dict[Node, tuple[Chunks, ...]] = {}
        self._from_dask: set[Node] = set()  # These depend on a Dask array.
        uses = use_counts(order)
        costly: set[Node] = set()  # Each reader's tasks would repeat a matmul or an attention to compute one of these.
        for node in order:
            if node.typed.is_input:
                self._add_input(node)
                continue
            if not self._from_dask.isdisjoint(node.operands):
                self._from_dask.add(node)
            self._chunks[node] = self._inherited_chunks(node)
            if (array := self._across_chunks(node)) is not None:
                self._keep(node, array)
            elif isinstance(node.operation, ir.Matmul | ir.Attention) or not costly.isdisjoint(node.operands):
                if uses[node] > 1:
                    self._stored(node, must=True)
                else:
                    costly.add(node)

    def result(self, node: Node) -> Any:
        """Return the Dask array for a root.

        One that no kernel makes has its chunks checked too, because `np.floor` of declared integers has left no node.
        """
        array = self._computed(node, node.dtype)
        return checked(array) if node.typed.is_input or isinstance(node.operation, ir.Slice) else array

    # The chunks of a node

    def _inherited_chunks(self, node: Node) -> tuple[Chunks, ...]:
        """Cut the node wherever an operand is cut, along each axis that it can be computed in slices of."""
        chunks = []
        for axis, length in enumerate(node.shape):
            pairs = zip(node.operands, operand_axes(node, axis) or (), strict=False)
            chunks.append(_refined(length, [self._chunks[operand][own] for operand, own in pairs if own is not None]))
        return tuple(chunks)

    def _crossed_labels(self, node: Node) -> dict[int, Chunks]:
        """Return the labels of the node's axis map along which it combines what lies in several chunks of an operand.

        Each comes with chunks that are cut wherever those of any operand are.
        """
        cuts: defaultdict[int, list[Chunks]] = defaultdict(list)
        for operand, labels in zip(node.operands, axis_map(node).operands, strict=True):
            for label, chunks in zip(labels, self._chunks[operand], strict=True):
                if label is None or len(chunks) == 1:
                    continue
                is_kept = label < node.ndim and operand_axes(node, label) is not None
                if not is_kept:
                    cuts[label].append(chunks)
        return {label: _refined(sum(each[0]), each) for label, each in sorted(cuts.items())}

    # The Dask array of a node

    def _add_input(self, node: Node) -> None:
        if isinstance(node.value, da.Array):
            self._keep(node, node.value)
            self._from_dask.add(node)
        else:  # Any other array becomes one chunk. It is copied, because nothing runs until later.
            self._keep(node, da.from_array(np.array(node.value), -1))

    def _keep(self, node: Node, array: Any) -> None:
        """Make this the node's own array, whose chunks its readers then inherit."""
        self._arrays[node] = _without_empty_chunks(array)
        self._chunks[node] = self._arrays[node].chunks

    def _stored(self, node: Node, must: bool) -> Any:
        """Return the node's own array, or None if it has none. With `must`, make one if need be."""
        if must and node not in self._arrays:
            self._arrays[node] = self._unrounded(node)
        return self._arrays.get(node)

    def _unrounded(self, node: Node) -> Any:
        """Return an array of the node in the dtype that kernels compute it in, so that storing it rounds nothing."""
        return self._computed(node, node.dtype.arithmetic)

    def _computed(self, node: Node, dtype: DType) -> Any:
        """Return an array of the node in this dtype, with a task for each chunk unless the node has just that array."""
        if node in self._arrays and self._arrays[node].dtype == dtype.numpy:
            return self._arrays[node]
        grid = self._chunks[node]
        if node not in self._from_dask:  # It has no chunks to inherit, but may be large, as an np.zeros may.
            if all(node.shape):
                grid = da.core.normalize_chunks("auto", node.shape, dtype=dtype.numpy)
            can_cut = [operand_axes(node, axis) is not None for axis in range(node.ndim)]
            grid = tuple([chunks if can_cut[axis] else (sum(chunks),) for axis, chunks in enumerate(grid)])
        tasks = self._task_builder(grid)
        tasks.value(node, tasks.grid_axes)
        return tasks.build(dtype)

    def _task_builder(self, grid: Sequence[Chunks]) -> TaskBuilder:
        return TaskBuilder(grid, self._stored, self._recipe)

    # Operations that combine several chunks

    def _across_chunks(self, node: Node) -> Any:
        """Return an array for a node that combines what lies in several chunks, or None if it needs none yet."""
        if not self._crossed_labels(node):
            return None
        operands = node.operands
        match node.operation:
            case ir.Reduce(op):
                return self._merged(op, self._partial_results(node), node.ndim)
            case ir.Matmul():
                return self._merged(OPS["add"], self._partial_results(node), node.ndim)
            case ir.Scan(False, ("terms", "start")) if operands[0].shape == node.shape:
                return self._running_sum(node)
            case ir.Slice(parts):
                return self._unrounded(operands[0])[_subscript(parts)]
            case ir.Concat(axis):
                return da.concatenate([checked(self._unrounded(piece)) for piece in operands], axis)
            case ir.Reshape(shape):
                return _reshaped(checked(self._unrounded(operands[0])), shape)
            case ir.Scatter((ir.Slice(parts),), False):
                return _assigned(checked(self._unrounded(operands[0])), parts, checked(self._unrounded(operands[1])))
            case ir.Scatter():
                raise DTypeError(
                    "unsupported-function",
                    "an assignment through anything but one plain subscript does not work on Dask arrays. "
                    "Rechunk that axis to one piece.",
                )
        return None  # It is a gather, an attention or another scan, whose tasks take those axes whole.

    def _partial_results(self, node: Node) -> Any:
        """Apply a reduction or a matmul to each chunk by itself.

        The array has the node's axes, and then one for each reduced label that is cut, with an element for each chunk.
        """
        reduced = self._crossed_labels(node)
        tasks = self._task_builder([*self._inherited_chunks(node), *reduced.values()])
        by_label = dict(zip([*range(node.ndim), *reduced], tasks.grid_axes, strict=True))
        operands = map(tasks.value, node.operands, operand_grid_axes(node, by_label))
        partial = tasks.line(node.operation, *operands)
        tasks.line(_with_axes_appended(node.ndim, len(reduced)), partial)
        return tasks.build(node.dtype.arithmetic, range(node.ndim, node.ndim + len(reduced)))

    def _merged(self, op: Op, partials: Any, rank: int) -> Any:
        """Reduce the axes of the partial results from `rank` on, in a tree of tasks."""
        dtype = as_dtype(partials.dtype)
        axes = tuple(range(rank, partials.ndim))
        declared = (Declared(partials.dtype, (None,) * partials.ndim),)
        reduction = Line(ir.Input((), dtype), arguments=(0,)), Line(ir.Reduce(op, axes), (0,))
        # The tree's inner tasks keep the reduced axes, so that Dask can join their results along those.
        keep_axes = Line(_with_axes_appended(rank, len(axes)), (1,))
        combine = Formula((*reduction, keep_axes), dtype, self._recipe, declared)
        finish = Formula(reduction, dtype, self._recipe, declared)
        meta = np.empty((0,) * rank, dtype.numpy)
        return da.reduction(
            partials, _unchanged, finish, axes, False, dtype.numpy, combine=combine, name="exprc-merge", meta=meta
        )

    def _running_sum(self, node: Node) -> Any:
        """Compute a running sum whose steps are cut. Each chunk starts from the sum of all the chunks before it."""
        terms, start = node.operands
        offsets = self._sums_of_earlier_chunks(node)
        tasks = self._task_builder(self._chunks[terms])
        terms_axes, start_axes = operand_grid_axes(node, dict(enumerate(tasks.grid_axes)))
        offset = tasks.read(offsets, tasks.grid_axes, node.dtype)
        own_start = tasks.line(ir.ELEMENTWISE["add"], offset, tasks.value(start, start_axes))
        tasks.line(node.operation, tasks.value(terms, terms_axes), own_start)
        return tasks.build(node.dtype.arithmetic)

    def _sums_of_earlier_chunks(self, node: Node) -> Any:
        """Return the exclusive running sum of the totals of a scan's chunks, with each element as a chunk."""
        terms, _ = node.operands
        last = node.ndim - 1
        totals = self._partial_results(make(ir.Reduce(OPS["add"], (last,)), terms))
        *lines, count = totals.shape
        all_totals = Node(typed_input(totals.shape, totals.dtype), (), totals.rechunk({last: -1}))
        zero = views.broadcast_to(promote_to(scalar(0), node.dtype.arithmetic), (*lines, 1))
        shifted = views.concat([zero, views.slice_axis(all_totals, last, 0, count - 1)], last)
        (sums,) = chunked_results([make(node.operation, shifted, zero)], self._recipe)
        return sums.rechunk({last: 1})


def _refined(length: int, cuts: Sequence[Chunks]) -> Chunks:
    """Return the chunks of an axis that is cut wherever any of these is. None is empty, unless the axis is."""
    ends = sorted({0, length, *itertools.chain(*map(itertools.accumulate, cuts))})
    return tuple([end - start for start, end in itertools.pairwise(ends)]) or (0,)


def _without_empty_chunks(array: Any) -> Any:
    return rechunked(array, tuple([_refined(sum(chunks), [chunks]) for chunks in array.chunks]))


def _with_axes_appended(rank: int, count: int) -> ir.Rearrange:
    """Return the operation that appends `count` axes of length 1 to an array of this rank."""
    return ir.Rearrange((*range(rank), *[None] * count))


def _unchanged(chunk: Any, **_: Any) -> Any:
    return chunk


def _subscript(parts: _Parts) -> tuple[Any, ...]:
    """Return the parts of a slice as a Python subscript."""
    subscript: list[Any] = []
    for part in parts:
        if isinstance(part, tuple):
            start, step, count = part
            end = start + step * count
            subscript.append(slice(start, end if end >= 0 else None, step))
        else:
            subscript.append(slice(None) if part is None else part)
    return tuple(subscript)


def _assigned(base: Any, parts: _Parts, value: Any) -> Any:
    """Return a copy of `base` with the value written to a slice of it.

    The write goes through rising slices alone, because Dask mixes up an integer with a falling slice.
    """
    rising = []
    fitting: list[slice | None] = []  # This subscript gives the value an axis for each integer, and reverses as needed.
    for part, length in zip(parts, base.shape, strict=True):
        if isinstance(part, int):
            rising.append((part, 1, 1))
            fitting.append(None)
        else:
            start, step, count = (0, 1, length) if part is None else part
            rising.append((min(start, start + step * (count - 1)), abs(step), count))
            fitting.append(slice(None, None, -1 if step < 0 else 1))
    written = base.copy()
    if value.size:
        written[_subscript(rising)] = value[tuple(fitting)]
    return written


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """Dask can only merge axes or split them, so any other reshape goes through one axis."""
    try:
        return array.reshape(shape)
    except NotImplementedError:
        return array.reshape(-1).reshape(shape)
