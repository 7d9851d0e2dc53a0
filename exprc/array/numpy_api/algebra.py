"""Products and norms. Every contraction becomes matrix products, or a sum where there is no matrix."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.array import functions as f
from exprc.array import mutation
from exprc.array.differentiating import flat_at_zero
from exprc.array.expr import Expr
from exprc.array.functions import expr_of
from exprc.array.numpy_api.elements import as_type, inexact, strong
from exprc.array.numpy_api.indexing import diagonal
from exprc.array.numpy_api.shapes import moveaxis
from exprc.array.numpy_api.statistics import root
from exprc.array.numpy_api.table import implements, unsupported
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders.arguments import axes_of, integer
from exprc.ir.graph.elementwise.dtype_rules import promote

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Factor(NamedTuple):
    value: Expr
    labels: list[Hashable]  # one for each axis

    def arranged(self, labels: Sequence[Hashable]) -> Expr:
        """With these axes in this order. One that it lacks has length 1."""
        ordered = self.value.transpose([self.labels.index(x) for x in labels if x in self.labels])
        return ordered[(*[slice(None) if x in self.labels else None for x in labels], ...)]

    def summed(self, kept: Collection[Hashable]) -> "_Factor":
        lost = tuple([axis for axis, label in enumerate(self.labels) if label not in kept])
        total = self.value.sum(lost, self.value.dtype) if lost else self.value
        return _Factor(total, [label for label in self.labels if label in kept])


def _contract(factors: Sequence[_Factor], result: Sequence[Hashable]) -> Expr:
    lengths: dict[Hashable, int] = {}
    for label, length in itertools.chain(*[zip(x.labels, x.value.shape, strict=True) for x in factors]):
        if length != 1 and lengths.setdefault(label, length) != length:
            shapes = " and ".join(str(x.value.shape) for x in factors)
            raise ShapeError("shape-conflict", f"cannot contract {shapes}: {lengths[label]} and {length} differ.")
    dtype = promote([x.value._node.type for x in factors])
    rest = [_distinct(_Factor(as_type(value, dtype), labels), lengths) for value, labels in factors]

    def wanted(*pair: int) -> set[Hashable]:
        return {*result, *(label for k, x in enumerate(rest) if k not in pair for label in x.labels)}

    def growth(pair: tuple[int, int]) -> int:
        kept = wanted(*pair) & {*rest[pair[0]].labels, *rest[pair[1]].labels}
        return math.prod(lengths.get(label, 1) for label in kept) - sum(rest[k].value.size for k in pair)

    while len(rest) > 1:
        first, second = min(itertools.combinations(range(len(rest)), 2), key=growth)
        kept = wanted(first, second)
        rest[first] = _product(rest[first], rest.pop(second), kept, lengths)
    return rest[0].summed(result).arranged(result).copy()


def _distinct(factor: _Factor, lengths: dict[Hashable, int]) -> _Factor:
    """Takes the diagonal where a label repeats, and drops the axes that are broadcast."""
    value, labels = factor
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if value.shape[pair[0]] != value.shape[pair[1]]:
            raise ShapeError("shape-conflict", f"axes {pair} of {value.shape} have one subscript and two lengths.")
        value, labels = diagonal(value, 0, *pair), [*(x for k, x in enumerate(labels) if k not in pair), repeated[0]]
    stretched = tuple([axis for axis, x in enumerate(labels) if value.shape[axis] == 1 != lengths.get(x, 1)])
    return _Factor(value.squeeze(stretched), [x for axis, x in enumerate(labels) if axis not in stretched])


def _product(a: _Factor, b: _Factor, kept: set[Hashable], lengths: dict[Hashable, int]) -> _Factor:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    batch, depth = ([x for x in a.labels if x in b.labels and (x in kept) == stays] for stays in (True, False))
    is_plain_vector = not batch and len(depth) == len(rows + columns) == 1
    if not (depth and ((rows and columns) or is_plain_vector)):
        every = list(dict.fromkeys(a.labels + b.labels if a.value.size >= b.value.size else b.labels + a.labels))
        return _Factor(a.arranged(every) * b.arranged(every), every).summed(kept)

    def shape(*groups: Sequence[Hashable]) -> list[int]:
        return [math.prod(lengths.get(x, 1) for x in group) for group in groups]

    def matrices(factor: _Factor, first: list[Hashable], second: list[Hashable]) -> Expr:
        value = factor.arranged([*batch, *first, *second])
        return value if len(first) == len(second) == 1 else value.reshape(shape(*zip(batch), first, second))

    product, labels = matrices(a, rows, depth) @ matrices(b, depth, columns), [*batch, *rows, *columns]
    return _Factor(product if len(rows) == len(columns) == 1 else product.reshape(shape(*zip(labels))), labels)


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Expr:
    """The order of the products is always chosen, greedily."""
    if not isinstance(subscripts, str):
        raise unsupported("np.einsum with lists for subscripts", "Write them as a string.")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms, values = left.split(","), [strong(x) if dtype is None else as_type(x, dtype) for x in operands]

    def labelled(term: str, rank: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        spare = rank - len(before + after)
        if not _SUBSCRIPTS.fullmatch(term) or spare < 0 or (spare and not dots):
            raise ArgumentError("bad-subscripts", f"in {subscripts!r}, {term!r} does not describe {rank} axes.")
        return [*before, *range(-spare, 0), *after]

    if len(terms) != len(values):
        raise ArgumentError("bad-subscripts", f"{subscripts!r} names {len(terms)} operands, not {len(values)}.")
    factors = [_Factor(x, labelled(term, x.ndim)) for term, x in zip(terms, values, strict=True)]
    counts = Counter([label for factor in factors for label in factor.labels])
    right = right if arrow else "..." + "".join(sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    result = labelled(right, len(right.replace("...", "")) + sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ArgumentError("bad-subscripts", f"in {subscripts!r}, a subscript of the result is repeated or unknown.")
    if len(factors) == 1 and len(result) == len(counts) and dtype is None:  # NumPy gives a view
        in_numpy = functools.partial(np.einsum, subscripts)
        return mutation.read_only_view(
            expr_of(operands[0]), lambda x: _contract([_Factor(x, factors[0].labels)], result), in_numpy
        )
    return _contract(factors, result)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Expr:
    x, y = strong(a), strong(b)
    if not isinstance(axes, tuple | list):
        axes = range(-integer(axes, "axes"), 0), range(axes)
    first, second = axes_of(axes[0], x.ndim), axes_of(axes[1], y.ndim)
    if [x.shape[k] for k in first] != [y.shape[k] for k in second]:
        raise ShapeError("shape-conflict", f"cannot contract axes {first} of {x.shape} with {second} of {y.shape}.")
    partners = dict(zip(second, first, strict=True))
    left: list[Hashable] = list(range(x.ndim))
    right: list[Hashable] = [partners.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    return _contract([_Factor(x, left), _Factor(y, right)], [label for label in left + right if label not in first])


@implements(np.dot)
def _dot(a: Any, b: Any) -> Expr:
    x, y = strong(a), strong(b)
    return x * y if not (x.ndim and y.ndim) else x @ y if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Expr:
    return _tensordot(a, b, (-1, -1)) if strong(a).ndim and strong(b).ndim else _dot(a, b)


@implements(np.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Expr:
    x, y = (moveaxis(strong(operand), axis, -1) for operand in (x1, x2))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError("shape-conflict", f"vectors of lengths {x.shape[-1]} and {y.shape[-1]} have no dot product.")
    return (x * y).sum(-1, (x * y).dtype)


def _matrices(x: Any) -> Expr:
    if strong(x).ndim < 2:
        raise ShapeError("shape-conflict", f"a matrix needs two axes, and this has shape {strong(x).shape}.")
    return strong(x)


implements(np.matmul)(lambda x1, x2: expr_of(x1) @ x2)
implements(np.matvec)(lambda x1, x2: (_matrices(x1) @ strong(x2)[..., None])[..., 0])
implements(np.vecmat)(lambda x1, x2: (strong(x1)[..., None, :] @ _matrices(x2))[..., 0, :])
implements(np.vdot)(lambda a, b: _vecdot(strong(a).ravel(), strong(b).ravel()))
implements(np.outer)(lambda a, b: strong(a).ravel()[:, None] * strong(b).ravel())


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Expr:
    ranks = [strong(x).ndim for x in arrays]
    is_chain = len(ranks) > 2 and {ranks[0], ranks[-1]} <= {1, 2} and set(ranks[1:-1]) == {2}
    if not (len(ranks) == 2 or is_chain):
        raise ShapeError("shape-conflict", f"np.linalg.multi_dot takes a chain of matrices, and got ranks {ranks}.")
    return functools.reduce(_dot, map(strong, arrays))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Expr:
    rank = max(strong(a).ndim, strong(b).ndim)
    x, y = (each[(*[None] * (rank - each.ndim), ...)] for each in map(strong, (a, b)))
    product = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return product.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Expr:
    x, y = (moveaxis(strong(operand), axis, -1) for operand in (a, b))
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError("shape-conflict", f"np.cross takes vectors of length 3, not {x.shape[-1]} and {y.shape[-1]}.")
    return f.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Expr:
    value = inexact(x)
    axes = tuple(range(value.ndim)) if axis is None else axes_of(axis, value.ndim)
    if (ord is None and (axis is None or len(axes) < 3)) or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return root((value * value).sum(axes, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(value).sum(axes[abs(ord) != 1], keepdims=True)
        return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise unsupported(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes")
    if abs(ord) == np.inf:
        return (abs(value).max if ord > 0 else abs(value).min)(axes, keepdims=keepdims)
    if ord == 0:
        return (value != 0).sum(axes, value.dtype, keepdims=keepdims)
    powers = abs(value) ** float(ord)
    powers = Expr(flat_at_zero(powers._node)) if 0 < ord < 1 else powers  # each has a corner of its own
    return Expr(flat_at_zero((powers.sum(axes, keepdims=keepdims) ** (1 / float(ord)))._node))
