"""Notices when a program's values grow so long that the order of a sum could change its result.

Elementwise arithmetic has NumPy's bits whatever the values are, but a sum has them only while it is exact.
"""

import re
import sys
from types import FrameType
from typing import Any, Self

import numpy as np

# Only lines that add up, or that may cast to an integer, depend on their operands being short.
_SENSITIVE = re.compile(r"sum\(|@|vdot|norm|mean|astype|\] = |fft")
# A product of complex numbers is a sum too, which NumPy rounds with an FMA for some layouts and not for others.
_MULTIPLYING = re.compile(r"\*")
_FINEST_FRACTION = 2.0**-16
_LARGEST = 2.0**30
# Broadcasting can make a sum longer than its operand, but small programs stay under this.
_FEWEST_TERMS = 64


def sums_exactly(values: np.ndarray) -> bool:
    """Tells whether the products of `values` with those of another such array add up exactly in any order."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    magnitudes = np.abs(values.astype(np.float64))
    if not magnitudes.any():
        return True
    steps = magnitudes / _FINEST_FRACTION
    if not magnitudes.max() < _LARGEST or (steps != np.rint(steps)).any():
        return False
    bits = int(np.bitwise_or.reduce(steps.astype(np.int64), axis=None))
    span = steps.max() / (bits & -bits)
    return bool(span**2 * max(values.size, _FEWEST_TERMS) <= 2.0 ** (24 if values.dtype == np.float32 else 53))


def _is_sensitive(line: str, values: Any) -> bool:
    return bool(_SENSITIVE.search(line) or (values.dtype.kind == "c" and _MULTIPLYING.search(line)))


class ExactnessWatch:
    """While it is entered, this looks at the local arrays that each sensitive line of a program names."""

    def __init__(self, filename: str, source: str) -> None:
        self.is_exact = True
        self._filename = filename
        self._lines = source.splitlines()

    def __enter__(self) -> Self:
        self._previous = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._previous)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename != self._filename or frame.f_code.co_name == "<module>":
            return None
        if event == "line":
            line = self._lines[frame.f_lineno - 1]
            for value in map(frame.f_locals.get, re.findall(r"\w+", line)):
                if isinstance(value, np.ndarray | np.generic) and _is_sensitive(line, value):
                    self.is_exact &= sums_exactly(np.asarray(value))
        return self._trace
