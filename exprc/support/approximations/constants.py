"""These constants have more bits than any float, because range reduction needs more than the result does."""

import math
from fractions import Fraction

from exprc.support.approximations.coefficients import LN2_BITS, LN10_BITS, PI_BITS

LN2, LN10, PI = (Fraction(bits, 2**256) for bits in (LN2_BITS, LN10_BITS, PI_BITS))


def split_constant(constant: Fraction, *widths: int) -> list[float]:
    """Return positive floats with these numbers of significant bits, whose sum is close to `constant`."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(constant)[1] - width)
        piece = constant // unit * unit
        pieces.append(float(piece))
        constant -= piece
    return pieces
