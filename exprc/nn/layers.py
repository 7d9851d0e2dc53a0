"""The basic layers. Each takes an expression, a tensor or an array, and gives an expression."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import ComputeEngine, InitSpec, dsl
from exprc.dsl import Expr
from exprc.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from exprc.nn import formulas
from exprc.nn.kinds import is_float
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter, new_parameter


class Sequential(Module):
    """Applies modules, or plain functions of an expression, one after another."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise DTypeError("not-a-layer", f"Sequential takes layers, as in Sequential(GELU()), not {layer!r}.")
        self._layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return Sequential(*self._layers[place])
        if not -len(self) <= place < len(self):
            raise BoundsError("index-out-of-range", f"there is no layer {place} among {len(self)}.")
        return self._layers[place]

    def _attributes(self) -> Mapping[str, Any]:
        numbered = {str(number): layer for number, layer in enumerate(self._layers)}
        return numbered | {name: value for name, value in vars(self).items() if name != "_layers"}


class Linear(Module):
    """`x @ weight.T + bias` along the last axis. `weight` is (out_features, in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.in_features, self.out_features = _size("in_features", in_features), _size("out_features", out_features)
        bound = 1 / math.sqrt(in_features) if in_features else 0
        init = InitSpec.uniform(-bound, bound)
        self.weight = new_parameter((out_features, in_features), init, engine, dtype)
        self.bias = new_parameter((out_features,), init, engine, dtype) if bias else None

    def forward(self, x: Any) -> Expr:
        product = _features(self, x, (self.in_features,), self.weight) @ self.weight.T
        return product if self.bias is None else product + self.bias


class Embedding(Module):
    """The rows of `weight` that integer ids name. An id outside the table, even a negative one, is a `BoundsError`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.num_embeddings = _size("num_embeddings", num_embeddings)
        self.embedding_dim = _size("embedding_dim", embedding_dim)
        self.weight = new_parameter((num_embeddings, embedding_dim), InitSpec.normal(0, 1), engine, dtype)

    def forward(self, ids: Any) -> Expr:
        ids = dsl.leaf(ids)
        if ids.dtype.kind not in "iu":
            raise DTypeError("bad-ids", f"Embedding takes integer ids, not {ids.dtype}.")
        # Indexing would count a negative id from the end, so it is moved to where the bounds check sees it.
        return self.weight[dsl.select(ids < 0, self.num_embeddings, ids.astype(np.int64))]


class LayerNorm(Module):
    """Normalises over the last axes, whose lengths are `normalized_shape`, then scales and shifts."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        lengths = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.normalized_shape = shape = tuple(_size("normalized_shape", length) for length in lengths)
        self.eps = float(eps)  # a NumPy float64 would widen the result
        self.weight = new_parameter(shape, InitSpec.constant(1), engine, dtype) if elementwise_affine else None
        self.bias = new_parameter(shape, InitSpec.zero(), engine, dtype) if elementwise_affine and bias else None

    def forward(self, x: Any) -> Expr:
        inputs = _features(self, x, self.normalized_shape, self.weight)
        axes = tuple(range(-len(self.normalized_shape), 0))
        result = (inputs - inputs.mean(axes, keepdims=True)) * dsl.rsqrt(inputs.var(axes, keepdims=True) + self.eps)
        if self.weight is not None:
            result = result * self.weight
        return result if self.bias is None else result + self.bias


class GELU(Module):
    """`x · Φ(x)`, exactly or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ArgumentError("bad-approximation", f'approximate must be "none" or "tanh", not {approximate!r}.')
        self.approximate = approximate

    def forward(self, x: Any) -> Expr:
        return (formulas.gelu_tanh if self.approximate == "tanh" else formulas.gelu)(_floats(x, None))


def _size(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 0:
        raise ShapeError("bad-size", f"{name} must be a whole number from 0 up, not {value!r}.")
    return int(value)


def _floats(value: Any, weight: Parameter | None) -> Expr:
    """The input in a type that does not promote the layer to float64, as NumPy's rules would for int64 or float64."""
    x = dsl.leaf(value)
    if weight is not None and weight.dtype == np.float64:
        return x.astype(np.float64)
    if not is_float(x.dtype) or (weight is not None and x.dtype == np.float64):
        return x.astype(np.float32)
    return x


def _features(layer: Module, value: Any, last_axes: tuple[int, ...], weight: Parameter | None) -> Expr:
    x = _floats(value, weight)
    if x.shape[max(x.ndim - len(last_axes), 0) :] != last_axes:
        wanted = ", ".join(map(str, ("…", *last_axes)))
        raise ShapeError("shape-conflict", f"this {type(layer).__name__} takes shape ({wanted}), not {x.shape}.")
    return x
