"""Engines by name."""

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
    """The engine "cpu", "gpu", or one that an installed package names in the entry point group `exprc.engines`."""
    from importlib import metadata  # slow to import

    points = metadata.entry_points(group=ENTRY_POINTS)
    for point in points.select(name=name):
        forks.wait_for_imports_of(point.module)
    makers: dict[str, Callable[[], Any]] = {point.name: point.load for point in points}
    makers |= {"cpu": lambda: CpuEngine, "gpu": lambda: GpuEngine}
    if not isinstance(name, str) or name not in makers:
        raise DeviceError("unknown-engine", f"no engine is called {name!r}. There are {', '.join(sorted(makers))}.")
    engine = makers[name]()(**options)
    if not isinstance(engine, ComputeEngine):
        raise DeviceError("unknown-engine", f"the entry point {name!r} gives a {type(engine).__name__}, not an engine.")
    return engine
