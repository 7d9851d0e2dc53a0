"""This module gives many arrays their memory from a few large blocks, called *slabs*.

Only a block of 2 MB or more gets huge pages. A model's matrices are often smaller, and decoding reads them all for each
token. From slabs, SmolLM2-135M decodes a tenth faster on a Zen 5 virtual machine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.support.sizes import round_up

SLAB_BYTES = 16 << 20  # No slab is larger, because any one of its arrays keeps all of it alive.
SHARED_BYTES = range(16 << 10, 2 << 20)  # Arrays of these sizes share slabs.
ALIGNMENT = 64


def in_slabs(arrays: Sequence[NDArray[Any]], allocate: Callable[[int], NDArray[np.uint8]]) -> list[NDArray[Any]]:
    """Return an array of the shape and dtype of each, with any elements. One that would gain nothing is itself."""
    slabs: list[list[tuple[int, int]]] = [[]]  # Each has the number of an array and its start, for all its arrays.
    ends = [0]
    for number, array in enumerate(arrays):
        if array.nbytes in SHARED_BYTES:
            if ends[-1] + array.nbytes > SLAB_BYTES:
                slabs, ends = [*slabs, []], [*ends, 0]
            slabs[-1].append((number, ends[-1]))
            ends[-1] += round_up(array.nbytes, ALIGNMENT)
    result = list(arrays)
    for places, end in zip(slabs, ends, strict=True):
        if end >= SHARED_BYTES.stop:
            slab = allocate(end)
            for number, start in places:
                like = arrays[number]
                result[number] = slab[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
    return result
