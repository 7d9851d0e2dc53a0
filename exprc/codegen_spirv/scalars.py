"""This module turns the scalars of a launch into the words that a shader reads.

Python's numbers arrive in 64 bits. The host converts them, and does any 64-bit arithmetic among them, so that
`x * 0.5` needs no float64 on the device and no invocation repeats the work.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT32, INT64
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.interpreter import convert
from exprc.ir.kernel.kernel import Kernel, literal_value


@functools.lru_cache(maxsize=1 << 10)
def host_values(kernel: Kernel) -> frozenset[int]:
    """Return the instructions that the host evaluates: the scalars, their conversions, and float64, int64 or bool ops.

    The operands of such an instruction are host values or literals, and at least one is a host value. An integer
    power is left to the device, since NumPy would raise where a kernel reports a fault.
    """
    found: set[int] = set()
    for number, (op, _, operands, _) in enumerate(kernel.body):
        variables = [operand for operand in operands if kernel.body[operand].op != "literal"]
        dtype = kernel.body[operands[-1]].dtype if op in OPS else None
        suits_host = op in ("convert", "narrow") or dtype in (FLOAT64, BOOL) or (dtype is INT64 and op != "power")
        if op == "scalar" or (suits_host and variables and found.issuperset(variables)):
            found.add(number)
    return frozenset(found)


class Scalars:
    """This evaluates and packs the host values that a kernel's shader reads, which `numbers` lists in order."""

    def __init__(self, kernel: Kernel) -> None:
        on_host = host_values(kernel)
        in_shader = kernel.reached(kernel.roots, on_host.__contains__)
        self.numbers = [number for number in in_shader if number in on_host]
        self._body = kernel.body
        self._evaluated = kernel.reached(self.numbers)

    @property
    def names(self) -> list[str]:
        """The GLSL name of each packed word. A 64-bit value takes two words."""
        names = []
        for number in self.numbers:
            is_wide = self._body[number].dtype.size == 8
            names += [f"scalar{number}_low", f"scalar{number}_high"] if is_wide else [f"scalar{number}"]
        return names

    def pack(self, scalars: Sequence[float]) -> bytes:
        """Return the words for these scalars of a launch. NumPy's floating-point warnings must be off."""
        values: dict[int, Any] = {}
        for number in self._evaluated:
            op, dtype, operands, detail = self._body[number]
            value: Any
            if op == "scalar" and dtype.kind == "f":
                value = scalars[detail]
            elif op == "scalar":
                value = np.uint64(int(scalars[detail]) % 2**64).view(dtype.numpy)
            elif op == "literal":
                value = literal_value(detail)
            elif op in OPS:
                value = OPS[op].meaning(*[values[operand] for operand in operands])
            else:
                value = convert(values[operands[0]], detail or dtype)
            values[number] = np.asarray(value, dtype.numpy)
        words = [values[n] if values[n].itemsize >= 4 else values[n].astype(INT32.numpy) for n in self.numbers]
        return b"".join([word.tobytes() for word in words])


@functools.lru_cache(maxsize=1 << 10)
def scalars_of(kernel: Kernel) -> Scalars:
    return Scalars(kernel)
