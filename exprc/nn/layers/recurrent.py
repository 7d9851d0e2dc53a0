"""This module has the recurrent layers. Each is the plain formula of one step, which `dsl.scan` runs along time."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.nn.layers.basic import Dropout
from exprc.nn.layers.checks import floats, size
from exprc.nn.module import Module, precision_of
from exprc.nn.parameter import new_parameter
from exprc.nn.precision import product


class _Recurrent(Module):
    """This is a stack of *cells*, one for each layer and direction. A subclass gives the formula of a cell's step.

    A cell's parameters have names that end in its *suffix*, such as `_l0` or `_l1_reverse`. Its state is a tuple of
    arrays of shape (batch, width), the first of which is also its output.
    """

    _GATES: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        dtype: DTypeLike,
        engine: ComputeEngine | None,
    ) -> None:
        self.input_size, self.hidden_size = size("input_size", input_size, 1), size("hidden_size", hidden_size, 1)
        self.num_layers, self.proj_size = size("num_layers", num_layers, 1), size("proj_size", proj_size)
        if proj_size >= hidden_size:
            raise ShapeError("bad-size", f"proj_size must be less than hidden_size, {hidden_size}, not {proj_size}.")
        if not isinstance(dropout, int | float | np.number) or not 0 <= dropout <= 1:
            raise ArgumentError("bad-probability", f"dropout must be from 0 to 1, not {dropout!r}.")
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)

        gates, output_size = self._GATES * self.hidden_size, self.proj_size or self.hidden_size
        init = InitSpec.uniform(-1 / math.sqrt(hidden_size), 1 / math.sqrt(hidden_size))
        for layer in range(self.num_layers):
            width = output_size * len(self._directions()) if layer else self.input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (gates, width), "weight_hh": (gates, output_size)}
            if bias:
                shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
            if proj_size:
                shapes["weight_hr"] = (self.proj_size, self.hidden_size)
            for direction in self._directions():
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", new_parameter(shape, init, engine, dtype))
        self._between_layers = Dropout(dropout, engine=engine)

    @property
    def dropout(self) -> float:
        """This is the probability with which training drops an output of each layer but the last."""
        return self._between_layers.p

    @dropout.setter
    def dropout(self, p: float) -> None:
        self._between_layers.p = p

    def _step(self, suffix: str, state: tuple[Expr, ...], x: Expr) -> tuple[Expr, ...]:
        """Return a cell's next state."""
        raise NotImplementedError

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _linear(self, name: str, x: Expr, has_bias: bool = True) -> Expr:
        result = product(x, getattr(self, "weight_" + name).T, precision_of(self))
        return result + getattr(self, "bias_" + name) if has_bias and self.bias else result

    def _run(self, value: Any, given: dict[str, Any], widths: Sequence[int]) -> tuple[Expr, list[Expr]]:
        """Return the last layer's outputs, and each part of the last state. `given` has the first state by name."""
        weight = self.weight_ih_l0  # type: ignore[attr-defined]
        x = floats(value, weight)
        self._check_input(x)
        is_batched, result_dtype = x.ndim == 3, x.dtype if x.dtype == weight.dtype else np.dtype(np.float32)
        x = (x.swapaxes(0, 1) if self.batch_first else x) if is_batched else x[:, None]
        # The state of a narrow layer is float32, since an error in it would grow from step to step.
        dtype = np.dtype(np.float64 if result_dtype == np.float64 else np.float32)
        cells = self.num_layers * len(self._directions())
        starts = [
            self._first_state(name, start, (cells, x.shape[1], width), is_batched, dtype)
            for (name, start), width in zip(given.items(), widths, strict=True)
        ]

        states: list[tuple[Expr, ...]] = []
        for layer in range(self.num_layers):
            x = self._between_layers(x) if layer else x
            outputs = []
            for direction in self._directions():
                start = tuple([part[len(states)] for part in starts])
                state, output = self._scan(f"_l{layer}{direction}", start, x, reverse=bool(direction))
                states.append(state)
                outputs.append(output)
            x = dsl.concat(outputs, -1) if self.bidirectional else outputs[0]

        x = (x.swapaxes(0, 1) if self.batch_first else x) if is_batched else x[:, 0]
        last = [
            dsl.concat([part[None] if is_batched else part for part in parts], 0) for parts in zip(*states, strict=True)
        ]
        return _as(x, result_dtype), [_as(part, result_dtype) for part in last]

    def _scan(self, suffix: str, start: tuple[Expr, ...], x: Expr, reverse: bool) -> tuple[tuple[Expr, ...], Expr]:
        def step(state: tuple[Expr, ...], row: Expr) -> tuple[tuple[Expr, ...], Expr]:
            following = tuple([_as(part, start[0].dtype) for part in self._step(suffix, state, row)])
            return following, following[0]

        return dsl.scan(step, start, x, reverse=reverse)

    def _check_input(self, x: Expr) -> None:
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes, width = "batch, time" if self.batch_first else "time, batch", self.input_size
            raise ShapeError(
                "shape-conflict",
                f"this {type(self).__name__} takes shape ({axes}, {width}) or (time, {width}), not {x.shape}.",
            )

    def _first_state(
        self, name: str, given: Any, shape: tuple[int, int, int], is_batched: bool, dtype: np.dtype[Any]
    ) -> Expr:
        """Return one part of every cell's first state, with this shape. It is zero unless it is given."""
        if given is None:
            return dsl.broadcast_to(dsl.leaf(0.0).astype(dtype), shape)
        state, wanted = dsl.leaf(given), shape if is_batched else shape[::2]
        if state.shape != wanted:
            axes = "layers × directions, batch, width" if is_batched else "layers × directions, width"
            raise ShapeError(
                "shape-conflict", f"for this input, {name} must have shape ({axes}) = {wanted}, not {state.shape}."
            )
        return _as(state if is_batched else state[:, None], dtype)


def _as(x: Expr, dtype: np.dtype[Any]) -> Expr:
    return x if x.dtype == dtype else x.astype(dtype)


def _split(x: Expr, count: int) -> list[Expr]:
    """Return `count` equal runs of the last axis."""
    width = x.shape[-1] // count
    return [x[:, number * width : (number + 1) * width] for number in range(count)]


class LSTM(_Recurrent):
    """LSTM is a stack of long short-term memory layers. `lstm(x, (h_0, c_0))` gives `output, (h_n, c_n)`.

    `x` has shape (time, batch, input_size), or (batch, time, input_size) with `batch_first`, or (time, input_size). The
    states have shape (layers × directions, batch, width), and start at zero unless they are given. With `proj_size`,
    `h` is projected down to that width.
    """

    _GATES = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size, dtype, engine
        )

    def forward(self, x: Any, hx: Sequence[Any] | None = None) -> tuple[Expr, tuple[Expr, Expr]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise DTypeError("not-a-pair", "an LSTM's state is a pair, so give it as lstm(x, (h_0, c_0)).")
        h, c = (None, None) if hx is None else hx
        output, (h, c) = self._run(x, {"h_0": h, "c_0": c}, (self.proj_size or self.hidden_size, self.hidden_size))
        return output, (h, c)

    def _step(self, suffix: str, state: tuple[Expr, ...], x: Expr) -> tuple[Expr, ...]:
        h, c = state
        write, keep, candidate, read = _split(self._linear("ih" + suffix, x) + self._linear("hh" + suffix, h), 4)
        c = dsl.sigmoid(keep) * c + dsl.sigmoid(write) * dsl.tanh(candidate)
        h = dsl.sigmoid(read) * dsl.tanh(c)
        return self._linear("hr" + suffix, h, has_bias=False) if self.proj_size else h, c


class GRU(_Recurrent):
    """GRU is a stack of gated recurrent layers. `gru(x, h_0)` gives `output, h_n`, with the shapes that `LSTM` has."""

    _GATES = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, dtype, engine
        )

    def forward(self, x: Any, hx: Any = None) -> tuple[Expr, Expr]:
        if isinstance(hx, tuple):
            raise DTypeError("not-an-array", "a GRU's state is one array, so give it as gru(x, h_0).")
        output, (h,) = self._run(x, {"h_0": hx}, (self.hidden_size,))
        return output, h

    def _step(self, suffix: str, state: tuple[Expr, ...], x: Expr) -> tuple[Expr, ...]:
        (h,) = state
        x_reset, x_keep, x_new = _split(self._linear("ih" + suffix, x), 3)
        h_reset, h_keep, h_new = _split(self._linear("hh" + suffix, h), 3)
        candidate = dsl.tanh(x_new + dsl.sigmoid(x_reset + h_reset) * h_new)
        return (candidate + dsl.sigmoid(x_keep + h_keep) * (h - candidate),)
