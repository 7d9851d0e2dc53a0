"""Whether `np.errstate` asks for something that only NumPy's own loops can do."""

import numpy as np
from numpy._core.umath import _extobj_contextvar

# It gives an object that is another whenever the settings are. `np.geterr` would take longer than a whole warm call.
current = _extobj_contextvar.get


def raises() -> bool:
    """Whether a floating-point error is to raise, or to be passed to a callback."""
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())
