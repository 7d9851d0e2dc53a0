"""This module has the layers that are built of no other layer."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec, engine_in_trace, is_tracing, stop_gradient, untraced
from exprc.errors import ArgumentError, BoundsError, DTypeError
from exprc.nn.layers.checks import features, floats, integer_ids, size
from exprc.nn.module import Module, precision_of
from exprc.nn.parameter import RandomCounter, engine_or_shared, new_parameter, update
from exprc.nn.precision import product


class Sequential(Module):
    """Sequential applies modules, or plain functions of an expression, one after another."""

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

    def __exprc_attributes__(self) -> Mapping[str, Any]:
        """Return the attributes, with each layer under its number, as PyTorch names them."""
        numbered = {str(number): layer for number, layer in enumerate(self._layers)}
        return numbered | {name: value for name, value in vars(self).items() if name != "_layers"}


class Linear(Module):
    """Linear gives `x @ weight.T + bias` along the last axis. `weight` has shape (out_features, in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.in_features, self.out_features = size("in_features", in_features), size("out_features", out_features)
        bound = 1 / math.sqrt(in_features) if in_features else 0
        init = InitSpec.uniform(-bound, bound)
        self.weight = new_parameter((out_features, in_features), init, engine, dtype)
        self.bias = new_parameter((out_features,), init, engine, dtype) if bias else None

    def forward(self, x: Any) -> Expr:
        result = product(features(self, x, (self.in_features,), self.weight), self._matrix().T, precision_of(self))
        return result if self.bias is None else result + self.bias

    def _matrix(self) -> Expr:
        return self.weight


class BitLinear(Linear):
    """BitLinear is a `Linear` whose weights act as -1, 0 or 1 times their mean magnitude.

    Gradients pass straight through that rounding.
    """

    def _matrix(self) -> Expr:
        scale = dsl.max(abs(self.weight).mean(), 1e-5)
        ternary = dsl.round(self.weight / scale).clip(-1, 1) * scale
        result: Expr = stop_gradient(ternary) + (self.weight - stop_gradient(self.weight))
        return result


class Embedding(Module):
    """Embedding gives the rows of `weight` that integer ids name.

    An id outside the table, even a negative one, raises `BoundsError`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.num_embeddings = size("num_embeddings", num_embeddings)
        self.embedding_dim = size("embedding_dim", embedding_dim)
        self.weight = new_parameter((num_embeddings, embedding_dim), InitSpec.normal(0, 1), engine, dtype)

    def forward(self, ids: Any) -> Expr:
        ids = integer_ids(ids)
        # Indexing would count a negative id from the end, so it is moved to where the bounds check sees it.
        return self.weight[dsl.select(ids < 0, self.num_embeddings, ids)]


class Dropout(Module):
    """In training, Dropout zeroes each element with probability `p`, afresh on each call, and scales the rest up."""

    def __init__(self, p: float = 0.5, *, engine: ComputeEngine | None = None) -> None:
        if not 0 <= p <= 1:
            raise ArgumentError("bad-probability", f"p must be from 0 to 1, not {p}.")
        self.p = float(p)
        self._seed = _new_seed(engine)  # checkpoints store it under this name

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dropout":
        """Return a copy that has draws of its own."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo), _seed=_new_seed(self._seed.data.engine))
        return duplicate

    def forward(self, x: Any) -> Expr:
        x = floats(x, None)
        if not (self.training and self.p):
            return dsl.leaf(x)
        self._move_seed(engine_in_trace())
        seed = self._seed.copy() if is_tracing() else int(np.asarray(self._seed.data))
        update((self._seed, self._seed + 1))
        gain = 1 / (1 - self.p) if self.p < 1 else 0.0
        return dsl.select(dsl.uniform(x.shape, seed) < self.p, 0, x * gain)

    @untraced("prepares")
    def _move_seed(self, engine: ComputeEngine | None) -> None:
        """Move the counter to the input's engine, so that a layer without parameters needs no `engine=`."""
        if engine and engine is not self._seed.data.engine:
            self._seed.replace_data(engine.from_matrix(np.asarray(self._seed.data)))


def _new_seed(engine: ComputeEngine | None) -> RandomCounter:
    """Return a counter with 24 random bits from the engine's generator, above 38 bits that count the calls."""
    draw = engine_or_shared(engine).create_tensor(1, init=InitSpec.uniform(0, 1))
    return RandomCounter(np.array(int(float(draw) * 2**24) << 38, np.int64), engine=engine)


class Flatten(Module):
    """Flatten makes one axis of all those from `start_dim` on."""

    def __init__(self, start_dim: int = 1) -> None:
        self.start_dim = start_dim

    def forward(self, x: Any) -> Expr:
        x = dsl.leaf(x)
        return dsl.reshape(x, *x.shape[: self.start_dim], math.prod(x.shape[self.start_dim :]))
