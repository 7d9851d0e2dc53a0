"""Tells whether `np.errstate` asks for reports of floating-point errors, which only NumPy's own loops can give."""

import numpy as np
from numpy._core.umath import _extobj_contextvar

# `current()` gives an opaque object that is replaced whenever the settings change. A replay compares it by identity,
# because `np.geterr` would take longer than a whole warm call.
current = _extobj_contextvar.get


def raises() -> bool:
    """Return whether a floating-point error is to raise, or to be passed to a callback."""
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())
