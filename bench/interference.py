"""Notices other programs using the processor, which multiplies the times of thread pools that spin."""

import os
import time
from pathlib import Path

# In CPUs kept busy. An idle machine's own housekeeping stays well under it.
_TOLERATED = 0.1


class Interference:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._foreign = _foreign_seconds()

    def warning(self) -> str | None:
        """Call it once the workers have ended, since only then is their time counted as ours."""
        foreign = _foreign_seconds()
        if foreign is None or self._foreign is None:
            return None
        busy = (foreign - self._foreign) / (time.perf_counter() - self._start)
        if busy < _TOLERATED:
            return None
        return f"warning: other programs kept {busy:.1f} CPUs busy during this run, which may distort it"


def _foreign_seconds() -> float | None:
    try:
        user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    except OSError:
        return None
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
