"""This module has `QuantizedWeight`, and the linear layer and the embedding that are made of one.

They are plain formulas, whose speed comes from the compiler. Activations stay floats.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.errors import ArgumentError
from exprc.nn.layers.checks import floats, integer_ids
from exprc.nn.module import Module
from exprc.nn.parameter import Buffer, Parameter
from exprc.nn.quantized.rounding import to_int4, to_int8

KINDS = ("int8", "int4")
GROUP = 32  # So many neighbouring inputs of one output share a scale.
# So many outputs lie side by side, which lets a product read each array from its start to its end. With AVX-512,
# reading a prompt takes a tenth longer with 32.
PANEL = 64
PIECE = 1 << 16  # About so many weights are rounded at a time, which stay in the second-level cache.


def checked_kind(quantize: Any) -> str | None:
    """Return the argument `quantize`, and refuse one that names no kind."""
    if quantize is not None and not (isinstance(quantize, str) and quantize in KINDS):
        raise ArgumentError("bad-option", f"quantize must be 'int8', 'int4' or None, not {quantize!r}.")
    return quantize


class QuantizedWeight(Module):
    """A QuantizedWeight stands for a matrix of (outputs, inputs), both of which it pads to whole panels and groups.

    Its buffers have the axes (panel, group, input in the group, output in the panel). `codes` has int8 weights, or two
    of 4 bits in each uint8. A weight is its code times its entry in `scales`, plus for 4 bits that in `minimums`.
    """

    def __init__(self, outputs: int, inputs: int, kind: str, engine: ComputeEngine, transposed: bool = False) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.transposed = transposed  # A checkpoint has the matrix as (inputs, outputs).
        panels, groups = -(-outputs // PANEL), -(-inputs // GROUP)

        def buffer(depth: int, dtype: str) -> Buffer:
            shape = panels, groups, depth, PANEL
            return Buffer(engine.create_tensor(shape, dtype=dtype, init=InitSpec.uninitialized()))

        self.codes = buffer(GROUP, "int8") if kind == "int8" else buffer(GROUP // 2, "uint8")
        self.scales = buffer(1, "bfloat16")
        self.minimums = None if kind == "int8" else buffer(1, "bfloat16")

    @property
    def shape(self) -> tuple[int, int]:
        """This is the shape that a checkpoint has the matrix in."""
        return (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)

    def times(self, x: Expr) -> Expr:
        """Return `x @ matrix.T`."""
        panels, groups = self.scales.shape[:2]
        matrix = self._decoded(lambda buffer: buffer).transpose(1, 2, 0, 3).reshape(groups * GROUP, panels * PANEL)
        if padding := groups * GROUP - self.inputs:
            x = dsl.concat([x, dsl.zeros((*x.shape[:-1], padding), x.dtype)], -1)
        product = x @ matrix
        return product[..., : self.outputs] if self.outputs % PANEL else product

    def rows(self, numbers: Expr) -> Expr:
        """Return `matrix[numbers]` as float32. A number must not be negative, or name a row of the padding."""
        panels, places = numbers >> (PANEL.bit_length() - 1), numbers & (PANEL - 1)
        rows = self._decoded(lambda buffer: buffer[panels, :, :, places][..., None])
        return rows.reshape(*numbers.shape, self.scales.shape[1] * GROUP)[..., : self.inputs]

    def _decoded(self, part_of: Callable[[Buffer], Expr]) -> Expr:
        """Return the weights in a part of the buffers, whose last two axes are the group's and the panel's."""
        codes, scales = part_of(self.codes), part_of(self.scales).astype(np.float32)
        if self.minimums is None:
            return codes.astype(np.float32) * scales
        halves = dsl.concat([(codes & 15)[..., None, :], (codes >> 4)[..., None, :]], -2)
        codes = halves.reshape(*codes.shape[:-2], GROUP, codes.shape[-1])
        return codes.astype(np.float32) * scales + part_of(self.minimums).astype(np.float32)

    def fill(self, read_rows: Callable[[int, int], NDArray[Any]], rows_at_once: int) -> None:
        """Round a matrix into the buffers. `read_rows(start, stop)` gives about `rows_at_once` of its rows."""
        buffers = [buffer for buffer in (self.codes, self.scales, self.minimums) if buffer is not None]
        arrays = [np.empty(buffer.shape, buffer.dtype) for buffer in buffers]
        groups, rounded = self.scales.shape[1], to_int8 if self.minimums is None else to_int4
        panels_at_once = max(PIECE // (groups * GROUP * PANEL), 1)
        step = max(rows_at_once // (panels_at_once * PANEL), 1) * panels_at_once * PANEL
        for start in range(0, self.outputs, step):
            rows = read_rows(start, min(start + step, self.outputs))
            for first in range(0, len(rows), panels_at_once * PANEL):
                parts = rounded(_in_panels(rows[first : first + panels_at_once * PANEL], groups))
                for array, part in zip(arrays, parts, strict=False):
                    array[(start + first) // PANEL :][: len(parts.codes)] = part
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.data.engine.write(buffer.data, array)


def _in_panels(rows: NDArray[Any], groups: int) -> NDArray[np.float32]:
    """Return some rows of a matrix with the axes of the buffers."""
    padded = np.zeros((-(-len(rows) // PANEL) * PANEL, groups * GROUP), np.float32)
    padded[: len(rows), : rows.shape[1]] = rows
    padded[:, rows.shape[1] :] = padded[:, rows.shape[1] - 1, None]  # This leaves the last group's range as it is.
    return np.ascontiguousarray(padded.reshape(-1, PANEL, groups, GROUP).transpose(0, 2, 3, 1))


class QuantizedLinear(Module):
    """QuantizedLinear gives what `Linear` does."""

    def __init__(self, weight: QuantizedWeight, bias: Parameter | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.out_features = weight.outputs

    def forward(self, x: Any) -> Expr:
        result = self.weight.times(floats(x, self.weight.scales))
        return result if self.bias is None else result + self.bias


class QuantizedEmbedding(Module):
    """QuantizedEmbedding gives what `Embedding` does, as float32."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight = weight

    def forward(self, ids: Any) -> Expr:
        ids, count = integer_ids(ids), self.weight.outputs
        # An id outside the table is moved past its padding, where the bounds check sees it.
        return self.weight.rows(dsl.select((ids >= 0) & (ids < count), ids, count + PANEL))
