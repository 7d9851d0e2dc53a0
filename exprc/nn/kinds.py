"""What kind of number a dtype holds. NumPy itself takes the floats of `ml_dtypes` for raw bytes."""

from typing import Any

import numpy as np


def is_float(dtype: np.dtype[Any]) -> bool:
    """Of a dtype that exprc supports."""
    return dtype.kind not in "biu"
