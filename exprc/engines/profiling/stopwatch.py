"""Defines `Stopwatch`. An executable that is loaded with one adds up the time of each of its kernels there."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Host


class Stopwatch:
    """A Stopwatch has a *tally* for each piece of a step: two words, with its nanoseconds and how often it has run."""

    def __init__(self) -> None:
        # These are by the step's identity, since two equal launches may run at different places.
        self._tallies: dict[int, dict[int, NDArray[np.int64]]] = defaultdict(dict)

    def tally(self, step: Launch | Host | None, piece: int = 0) -> NDArray[np.int64]:
        """Return a tally, which native code may write to. That of None is for the time between the steps."""
        return self._tallies[id(step)].setdefault(piece, np.zeros(2, np.int64))

    def add(self, step: Launch | Host, seconds: float) -> None:
        self.tally(step)[:] += round(seconds * 1e9), 1

    def seconds_by_piece(self, step: Launch | Host) -> list[float]:
        return [int(tally[0]) / 1e9 for tally in self._tallies[id(step)].values()]

    def runs(self, step: Launch | Host) -> int:
        return int(self.tally(step)[1])

    def reset(self) -> None:
        for tallies in self._tallies.values():
            for tally in tallies.values():
                tally[:] = 0
