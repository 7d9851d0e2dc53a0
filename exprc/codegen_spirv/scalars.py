"""A launch's scalars, as the words that a shader reads.

Python's numbers arrive in 64 bits. The host converts them, and does any float64 arithmetic among them, so that
`x * 0.5` needs no float64 on the device and no invocation repeats the work.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT32
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.interpreter import convert
from exprc.ir.kernel.kernel import Kernel, operands_of


@functools.lru_cache(maxsize=1 << 10)
def prepared_values(kernel: Kernel) -> frozenset[int]:
    """The instructions that the host works out."""
    found: set[int] = set()
    for number, (op, _, operands, _) in enumerate(kernel.body):
        variable = [x for x in operands if kernel.body[x].op != "literal"]
        on_host = op in ("convert", "narrow") or (op in OPS and kernel.body[operands[-1]].dtype in (FLOAT64, BOOL))
        if op == "scalar" or (on_host and variable and found.issuperset(variable)):
            found.add(number)
    return frozenset(found)


class Scalars:
    """Gives the words of the prepared values that a kernel's shader reads, in order."""

    def __init__(self, kernel: Kernel) -> None:
        prepared = prepared_values(kernel)
        self._body = kernel.body
        self.numbers = [n for n in kernel.reached(operands_of(kernel.stores), prepared.__contains__) if n in prepared]
        self._steps = kernel.reached(self.numbers)

    @property
    def names(self) -> list[str]:
        parts = {True: ("_low", "_high"), False: ("",)}
        return [f"scalar{n}{part}" for n in self.numbers for part in parts[self._body[n].dtype.size == 8]]

    def pack(self, scalars: Sequence[float]) -> bytes:
        """Needs NumPy's floating-point warnings to be off."""
        values: dict[int, Any] = {}
        for number in self._steps:
            op, dtype, operands, detail = self._body[number]
            if op == "scalar":
                value = (
                    scalars[detail] if dtype.kind == "f" else np.uint64(int(scalars[detail]) % 2**64).view(dtype.numpy)
                )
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


def literal_value(detail: str) -> float:
    if detail in ("True", "False"):
        return detail == "True"
    return int(detail) if detail.lstrip("-").isdecimal() else float(detail)
