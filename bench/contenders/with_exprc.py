"""exprc: the plain formulas, through the public interface, on NumPy arrays."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

import exprc
from bench.contenders import Call, Contender
from bench.formulas import Formulas
from bench.operations import Case
from exprc import dsl


class _Formulas(Formulas):
    def prefix_scan(self, k: Any, v: Any, p: Any, r: Any) -> Any:
        _, heads, dk, steps = k.shape
        return dsl.scan_prefix_outer(*(x.reshape(-1, steps) for x in (k, v, p, r)), dk, heads).reshape(5, *k.shape)

    def suffix_scan(self, d: Any, x: Any, y: Any) -> Any:
        _, heads, dk, steps = x.shape
        return dsl.scan_suffix_outer(*(z.reshape(-1, steps) for z in (d, x, y)), dk, heads).reshape(3, *x.shape)

    def _positions(self, count: int) -> Any:
        """NumPy's would be worked out while tracing, and the mask made of them would be an array to read."""
        return dsl.arange(count)


class Exprc(Contender):
    def __init__(self, threads: int | None, target: str | None) -> None:
        super().__init__(threads, target)
        self._engine = exprc.CpuEngine(threads=threads, target=target)
        self._formulas = _Formulas(np, dsl.erf, dsl.sigmoid)

    def describe(self) -> str:
        return f"{metadata.version('exprc')} (llvmlite {metadata.version('llvmlite')})"

    def build(self, name: str) -> Callable[..., Any]:
        return exprc.jit(getattr(self._formulas, name), engine=self._engine, fullgraph=True)

    def compiles(self) -> int:
        return self._engine.stats().compiles

    def bind(self, case: Case) -> Call | None:
        if case.traced:
            return super().bind(case)
        assert case.name == "multiply_add", "only this formula is written out with leaves"
        engine = self._engine
        return Call(lambda a, b, c: dsl.compute(engine, dsl.leaf(a) * dsl.leaf(b) + dsl.leaf(c)), case.make_inputs())


class ExprcOnGpu(Exprc):
    """On tensors. A call returns before the device is done, so timing needs `wait`."""

    def __init__(self, engine: exprc.GpuEngine) -> None:
        super().__init__(None, None)
        self._engine = engine

    def upload(self, array: np.ndarray) -> exprc.Tensor:
        return self._engine.from_matrix(array)

    def wait(self) -> None:
        with self._engine.batch():
            pass
