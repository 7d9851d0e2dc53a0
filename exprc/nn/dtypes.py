"""What kind of number a dtype holds. NumPy itself takes the floats of `ml_dtypes` for raw bytes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl


def is_float(dtype: np.dtype[Any]) -> bool:
    """Of a dtype that exprc supports."""
    return dtype.kind not in "biu"


def dtype_of(description: DTypeLike) -> np.dtype[Any]:
    """It must be one that exprc supports."""
    return dsl.zeros((), description).dtype
