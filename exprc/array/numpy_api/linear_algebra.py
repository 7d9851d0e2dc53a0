"""Holds the formulas of products and norms.

`np.einsum` and `np.tensordot` give each axis of each operand a *label*, and multiply along the axes whose labels are
equal. Such a contraction becomes a chain of matrix products, with a plain sum of products where there is no matrix.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.differentiating import flat_at_zero
from exprc.array.numpy_api.indexing import diagonal
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.shapes import moveaxis
from exprc.array.numpy_api.table import FormulaTable
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders.arguments import axes_of, integer
from exprc.ir.graph.elementwise.dtype_rules import promote

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()

_EINSUM_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")

# Contractions


class _Factor(NamedTuple):
    """A factor is an operand of a contraction, with a label for each axis."""

    value: Expr
    labels: list[Hashable]

    def arrange(self, labels: Sequence[Hashable]) -> Expr:
        """Return the value with these axes in this order. An axis that the factor lacks gets length 1."""
        ordered = self.value.transpose([self.labels.index(label) for label in labels if label in self.labels])
        key = [slice(None) if label in self.labels else None for label in labels]
        return ordered[(*key, ...)]

    def sum_except(self, kept: Collection[Hashable]) -> _Factor:
        """Sum over each axis whose label is not in `kept`."""
        axes = tuple([axis for axis, label in enumerate(self.labels) if label not in kept])
        total = self.value.sum(axes, self.value.dtype) if axes else self.value
        return _Factor(total, [label for label in self.labels if label in kept])


def _contract(build: ExprBuilder, factors: Sequence[_Factor], result_labels: Sequence[Hashable]) -> Expr:
    """Multiply the factors, and sum over the labels that the result lacks.

    The order is greedy: each step multiplies the pair whose product adds the fewest elements.
    """
    lengths = _label_lengths(factors)
    dtype = promote([factor.value._node.type for factor in factors])
    remaining = [_simplify_axes(build, build.promote(value, dtype), labels, lengths) for value, labels in factors]

    def labels_needed_after(pair: tuple[int, int]) -> set[Hashable]:
        others = [factor.labels for index, factor in enumerate(remaining) if index not in pair]
        return set(result_labels).union(*others)

    def growth(pair: tuple[int, int]) -> int:
        a, b = remaining[pair[0]], remaining[pair[1]]
        product_labels = labels_needed_after(pair) & {*a.labels, *b.labels}
        return _size(product_labels, lengths) - a.value.size - b.value.size

    while len(remaining) > 1:
        first, second = min(itertools.combinations(range(len(remaining)), 2), key=growth)
        kept = labels_needed_after((first, second))
        remaining[first] = _multiply_pair(remaining[first], remaining[second], kept, lengths)
        del remaining[second]
    return remaining[0].sum_except(result_labels).arrange(result_labels).copy()


def _label_lengths(factors: Sequence[_Factor]) -> dict[Hashable, int]:
    """Return the length of each label's axes. A length of 1 broadcasts, and is left out."""
    lengths: dict[Hashable, int] = {}
    for value, labels in factors:
        for label, length in zip(labels, value.shape, strict=True):
            if length != 1 and lengths.setdefault(label, length) != length:
                shapes = " and ".join(str(factor.value.shape) for factor in factors)
                raise ShapeError("shape-conflict", f"cannot contract {shapes}: {lengths[label]} and {length} differ.")
    return lengths


def _size(labels: Collection[Hashable], lengths: dict[Hashable, int]) -> int:
    return math.prod(lengths.get(label, 1) for label in labels)


def _simplify_axes(build: ExprBuilder, value: Expr, labels: list[Hashable], lengths: dict[Hashable, int]) -> _Factor:
    """Take the diagonal wherever a label repeats, and drop the axes that are broadcast."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if value.shape[pair[0]] != value.shape[pair[1]]:
            raise ShapeError("shape-conflict", f"axes {pair} of {value.shape} have one subscript and two lengths.")
        value = diagonal(build, value, 0, *pair)
        labels = [label for axis, label in enumerate(labels) if axis not in pair] + [repeated[0]]
    broadcast = [axis for axis, label in enumerate(labels) if value.shape[axis] == 1 and label in lengths]
    kept_labels = [label for axis, label in enumerate(labels) if axis not in broadcast]
    return _Factor(value.squeeze(tuple(broadcast)), kept_labels)


def _multiply_pair(a: _Factor, b: _Factor, kept: set[Hashable], lengths: dict[Hashable, int]) -> _Factor:
    """Multiply two factors, and sum over the labels that are not in `kept`."""
    a, b = a.sum_except({*kept, *b.labels}), b.sum_except({*kept, *a.labels})
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label in b.labels and label not in kept]
    is_matrix_by_matrix = bool(depth and rows and columns)
    is_matrix_by_vector = not batch and len(depth) == 1 and len(rows + columns) == 1
    if not (is_matrix_by_matrix or is_matrix_by_vector):
        larger, smaller = (a, b) if a.value.size >= b.value.size else (b, a)
        labels = list(dict.fromkeys(larger.labels + smaller.labels))
        return _Factor(a.arrange(labels) * b.arrange(labels), labels).sum_except(kept)

    def shape_of(labels: list[Hashable]) -> list[int]:
        return [lengths.get(label, 1) for label in labels]

    def as_matrices(factor: _Factor, first: list[Hashable], second: list[Hashable]) -> Expr:
        """Merge the axes in `first` into a matrix's rows, and those in `second` into its columns."""
        value = factor.arrange([*batch, *first, *second])
        if len(first) == len(second) == 1:
            return value
        return value.reshape([*shape_of(batch), _size(first, lengths), _size(second, lengths)])

    product = as_matrices(a, rows, depth) @ as_matrices(b, depth, columns)
    labels = [*batch, *rows, *columns]
    return _Factor(product if len(rows) == len(columns) == 1 else product.reshape(shape_of(labels)), labels)


@formulas.implements(np.einsum)
def _einsum(build: ExprBuilder, subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Expr:
    """Parse the subscripts and contract. `optimize` is ignored, because the order of the products is always chosen."""
    if not isinstance(subscripts, str):
        raise unsupported("np.einsum with lists for subscripts", "Write them as a string.")
    operand_terms, arrow, result_term = subscripts.replace(" ", "").partition("->")
    terms = operand_terms.split(",")
    values = [build.strong(operand) if dtype is None else build.promote(operand, dtype) for operand in operands]

    def parse(term: str, rank: int) -> list[Hashable]:
        """Return a term's labels. Those of the axes that `...` stands for are negative integers."""
        before, dots, after = term.partition("...")
        unnamed = rank - len(before + after)
        if not _EINSUM_TERM.fullmatch(term) or unnamed < 0 or (unnamed and not dots):
            raise ArgumentError("bad-subscripts", f"in {subscripts!r}, {term!r} does not describe {rank} axes.")
        return [*before, *range(-unnamed, 0), *after]

    if len(terms) != len(values):
        raise ArgumentError("bad-subscripts", f"{subscripts!r} names {len(terms)} operands, not {len(values)}.")
    factors = [_Factor(value, parse(term, value.ndim)) for term, value in zip(terms, values, strict=True)]
    counts = Counter(itertools.chain.from_iterable(factor.labels for factor in factors))
    if not arrow:
        unrepeated_letters = [label for label in counts if isinstance(label, str) and counts[label] == 1]
        result_term = "..." + "".join(sorted(unrepeated_letters))
    ellipsis_rank = sum(isinstance(label, int) for label in counts)
    result_labels = parse(result_term, len(result_term.replace("...", "")) + ellipsis_rank)
    if len(set(result_labels)) < len(result_labels) or not set(result_labels) <= set(counts):
        raise ArgumentError("bad-subscripts", f"in {subscripts!r}, a subscript of the result is repeated or unknown.")
    is_view_in_numpy = len(factors) == 1 and len(result_labels) == len(counts) and dtype is None
    if not is_view_in_numpy:
        return _contract(build, factors, result_labels)

    def gather(x: Expr) -> Expr:
        return _contract(build, [_Factor(x, factors[0].labels)], result_labels)

    return build.expr_of(operands[0])._read_only_view(gather, functools.partial(np.einsum, subscripts))


@formulas.implements(np.tensordot)
def _tensordot(build: ExprBuilder, a: Any, b: Any, axes: Any = 2) -> Expr:
    x, y = build.strong(a), build.strong(b)
    if not isinstance(axes, tuple | list):
        axes = range(-integer(axes, "axes"), 0), range(axes)
    x_axes, y_axes = axes_of(axes[0], x.ndim), axes_of(axes[1], y.ndim)
    if [x.shape[axis] for axis in x_axes] != [y.shape[axis] for axis in y_axes]:
        raise ShapeError("shape-conflict", f"cannot contract axes {x_axes} of {x.shape} with {y_axes} of {y.shape}.")
    partners = dict(zip(y_axes, x_axes, strict=True))
    x_labels: list[Hashable] = list(range(x.ndim))
    y_labels: list[Hashable] = [partners.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    result_labels = [label for label in x_labels + y_labels if label not in x_axes]
    return _contract(build, [_Factor(x, x_labels), _Factor(y, y_labels)], result_labels)


# Other products


@formulas.implements(np.dot)
def _dot(build: ExprBuilder, a: Any, b: Any) -> Expr:
    x, y = build.strong(a), build.strong(b)
    if not (x.ndim and y.ndim):
        return x * y
    return x @ y if y.ndim <= 2 else _tensordot(build, x, y, (-1, -2))


@formulas.implements(np.inner)
def _inner(build: ExprBuilder, a: Any, b: Any) -> Expr:
    if build.strong(a).ndim and build.strong(b).ndim:
        return _tensordot(build, a, b, (-1, -1))
    return _dot(build, a, b)


@formulas.implements(np.vecdot)
def _vecdot(build: ExprBuilder, x1: Any, x2: Any, *, axis: int = -1) -> Expr:
    x, y = (moveaxis(build.strong(operand), axis, -1) for operand in (x1, x2))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError("shape-conflict", f"vectors of lengths {x.shape[-1]} and {y.shape[-1]} have no dot product.")
    products = x.conj() * y
    return products.sum(-1, products.dtype)


def _as_matrices(build: ExprBuilder, array: Any) -> Expr:
    x = build.strong(array)
    if x.ndim < 2:
        raise ShapeError("shape-conflict", f"a matrix needs two axes, and this has shape {x.shape}.")
    return x


@formulas.implements(np.matvec)
def _matvec(build: ExprBuilder, x1: Any, x2: Any) -> Expr:
    return (_as_matrices(build, x1) @ build.strong(x2)[..., None])[..., 0]


@formulas.implements(np.vecmat)
def _vecmat(build: ExprBuilder, x1: Any, x2: Any) -> Expr:
    return (build.strong(x1).conj()[..., None, :] @ _as_matrices(build, x2))[..., 0, :]


formulas.implements(np.matmul)(lambda build, x1, x2: build.expr_of(x1) @ x2)
formulas.implements(np.vdot)(lambda build, a, b: _vecdot(build, build.strong(a).ravel(), build.strong(b).ravel()))
formulas.implements(np.outer)(lambda build, a, b: build.strong(a).ravel()[:, None] * build.strong(b).ravel())


@formulas.implements(np.linalg.multi_dot)
def _multi_dot(build: ExprBuilder, arrays: Any) -> Expr:
    operands = [build.strong(array) for array in arrays]
    ranks = [operand.ndim for operand in operands]
    is_chain = len(ranks) > 2 and {ranks[0], ranks[-1]} <= {1, 2} and set(ranks[1:-1]) == {2}
    if not (len(ranks) == 2 or is_chain):
        raise ShapeError("shape-conflict", f"np.linalg.multi_dot takes a chain of matrices, and got ranks {ranks}.")
    return functools.reduce(functools.partial(_dot, build), operands)


@formulas.implements(np.kron)
def _kron(build: ExprBuilder, a: Any, b: Any) -> Expr:
    """Interleave the axes of the two operands, multiply, and merge each pair of axes."""
    x, y = build.strong(a), build.strong(b)
    rank = max(x.ndim, y.ndim)
    x, y = (operand[(*[None] * (rank - operand.ndim), ...)] for operand in (x, y))
    product = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return product.reshape([x_length * y_length for x_length, y_length in zip(x.shape, y.shape, strict=True)])


@formulas.implements(np.cross)
def _cross(build: ExprBuilder, a: Any, b: Any, *, axis: int = -1) -> Expr:
    x, y = (moveaxis(build.strong(operand), axis, -1) for operand in (a, b))
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError("shape-conflict", f"np.cross takes vectors of length 3, not {x.shape[-1]} and {y.shape[-1]}.")
    return build.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


# Norms


@formulas.implements(np.linalg.norm)
def _norm(build: ExprBuilder, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Expr:
    value = build.floating(x)
    axes = tuple(range(value.ndim)) if axis is None else axes_of(axis, value.ndim)

    def extreme(magnitudes: Expr) -> Expr:
        return magnitudes.max(axes, keepdims=keepdims) if ord > 0 else magnitudes.min(axes, keepdims=keepdims)

    is_default = ord is None and (axis is None or len(axes) < 3)
    if is_default or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return build.norm_root(build.squared_magnitude(value).sum(axes, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        summed_axis = axes[0] if abs(ord) == 1 else axes[1]
        return extreme(abs(value).sum(summed_axis, keepdims=True))
    if len(axes) != 1 or isinstance(ord, str):
        raise unsupported(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes")
    if abs(ord) == np.inf:
        return extreme(abs(value))
    if ord == 0:
        return (value != 0).sum(axes, value.real.dtype, keepdims=keepdims)
    powers = abs(value) ** float(ord)
    if 0 < ord < 1:  # Each power then has a corner at zero too, as the norm has.
        powers = build.from_node(flat_at_zero(powers._node))
    norm = powers.sum(axes, keepdims=keepdims) ** (1 / float(ord))
    return build.from_node(flat_at_zero(norm._node))
