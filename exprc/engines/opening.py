"""`open_engine` makes an engine from its name, so that a program can take the name from its configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import ComputeEngine
from exprc.engines.gpu.engine import GpuEngine
from exprc.errors import DeviceError
from exprc.support import forks

ENTRY_POINTS = "exprc.engines"


def open_engine(name: str, **options: Any) -> ComputeEngine:
    """Make the engine "cpu" or "gpu", or one that a package names in the entry point group `exprc.engines`."""
    from importlib import metadata  # This is slow to import.

    points = metadata.entry_points(group=ENTRY_POINTS)
    for point in points.select(name=name):
        forks.wait_for_imports_of(point.module)
    # Each loader returns what makes the engine, so only the chosen package is imported.
    loaders: dict[str, Callable[[], Any]] = {point.name: point.load for point in points}
    loaders |= {"cpu": lambda: CpuEngine, "gpu": lambda: GpuEngine}
    if not isinstance(name, str) or name not in loaders:
        raise DeviceError("unknown-engine", f"no engine is called {name!r}. There are {', '.join(sorted(loaders))}.")
    make_engine = loaders[name]()
    engine = make_engine(**options)
    if not isinstance(engine, ComputeEngine):
        raise DeviceError("unknown-engine", f"the entry point {name!r} gives a {type(engine).__name__}, not an engine.")
    return engine
