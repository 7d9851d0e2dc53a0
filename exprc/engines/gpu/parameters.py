"""The words that a plan's shaders read from memory: scalars, and the integers that push constants have no room for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.scalars import Scalars, scalars_of
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Plan


class Parameters:
    """Dispatches that need the same words share them, as the steps of an optimizer do."""

    def __init__(self, plan: Plan) -> None:
        self._constants = plan.constants
        self._starts: dict[tuple[Scalars, tuple[int, ...], bytes], int] = {}
        self.words = 0

    def add(self, launch: Launch, spilled: bytes) -> int:
        """The word at which the dispatch's table starts."""
        scalars = scalars_of(launch.kernel)
        table = scalars, launch.scalars, spilled
        if table not in self._starts:
            self._starts[table] = self.words
            self.words += len(scalars.names) + len(spilled) // 4
        return self._starts[table]

    def pack(self, arguments: Sequence[Any]) -> NDArray[np.uint32]:
        values = [*arguments, *self._constants]
        with np.errstate(all="ignore"):
            tables = [x.pack([values[number] for number in numbers]) + spilled for x, numbers, spilled in self._starts]
        return np.frombuffer(b"".join(tables), np.uint32)
