"""A plan's shaders read their parameters from one block of memory, and this module lays it out.

The parameters are the plan's scalars, and the *spilled* arguments, for which the push constants have no room.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.scalars import Scalars, scalars_of
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan


class Parameters:
    """Each dispatch has a table of words. Those that need the same words share one, as the steps of an optimizer do."""

    def __init__(self, plan: Plan) -> None:
        self._constants = plan.constants
        # A table's key is how its kernel packs scalars, their numbers in the plan, and the spilled arguments.
        self._starts: dict[tuple[Scalars, tuple[int, ...], bytes], int] = {}
        self.words = 0

    def add(self, launch: Launch, spilled: bytes) -> int:
        """Make room for a dispatch's table, and return the word at which it starts."""
        scalars = scalars_of(launch.kernel)
        table = scalars, launch.scalars, spilled
        if table not in self._starts:
            self._starts[table] = self.words
            self.words += len(scalars.names) + len(spilled) // 4
        return self._starts[table]

    def pack(self, arguments: Sequence[Any]) -> NDArray[np.uint32]:
        """Return the words of all the tables, for a call with these arguments."""
        values = [*arguments, *self._constants]
        tables = []
        with np.errstate(all="ignore"):
            for scalars, numbers, spilled in self._starts:
                tables.append(scalars.pack([values[number] for number in numbers]) + spilled)
        return np.frombuffer(b"".join(tables), np.uint32)
