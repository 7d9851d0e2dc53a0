"""The command `exprc demo` runs some layers on each engine, checks their results and times them against NumPy."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from exprc import ComputeEngine, CpuEngine, DeviceError, GpuEngine, InternalError, jit
from exprc.cli import demo_layers
from exprc.cli.output import plain_console
from exprc.engines.gpu.engine import is_software

CALLS = 7
# This share of the largest value is well above float32's rounding over a row, and far below any wrong formula's error.
TOLERANCE = 2e-5


def demo() -> None:
    """Run real layer kernels on each engine, check them against NumPy, and print the speed-ups."""
    console = plain_console()
    _show(console, CpuEngine(), timed=True)
    try:
        gpu = GpuEngine()
    except DeviceError as error:
        console.print(f"The GPU engine is left out: {error.message}\n")
    else:
        _show(console, gpu, timed=not is_software(gpu))
        if is_software(gpu):
            console.print("This is a software device, whose times would say nothing of a GPU's.")
    console.print(f"Every result matches NumPy in float64. Times are the best of {CALLS} calls.")


def _show(console: Console, engine: ComputeEngine, timed: bool) -> None:
    table = Table("layer", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    timings = ("NumPy ms", "exprc ms", "speed-up") if timed else ()
    for heading in ("float32 input", "kernels", *timings, "error"):
        table.add_column(heading, justify="right")
    console.print(f"Compiling layers written in NumPy for {engine!r}\n")
    for layer in demo_layers.layers():
        table.add_row(*_table_row(engine, layer, timed))
    console.print(table, "")


def _table_row(engine: ComputeEngine, layer: demo_layers.Layer, timed: bool) -> tuple[str, ...]:
    compiled = jit(layer.formula, engine=engine)
    tensors = [engine.from_matrix(array) for array in layer.inputs]
    results = compiled(*tensors)
    error = _relative_error(results, layer.formula(*(array.astype(np.float64) for array in layer.inputs)))
    if not error <= TOLERANCE:
        raise InternalError(
            "wrong-result",
            f"{layer.name} on {engine!r} differs from NumPy by {error:.1e}, past {TOLERANCE:.0e}. "
            "Please report this with the output of `exprc devices`.",
        )
    shape, kernels = "×".join(map(str, layer.inputs[0].shape)), len(compiled.explain(*tensors).kernels)
    if not timed:
        return layer.name, shape, str(kernels), f"{error:.0e}"

    def run_to_the_end(*arguments: Any) -> None:
        with engine.batch():
            compiled(*arguments)

    ours, numpy = _best_seconds(run_to_the_end, tensors), _best_seconds(layer.formula, layer.inputs)
    times = f"{numpy * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{numpy / ours:.1f}×"
    return layer.name, shape, str(kernels), *times, f"{error:.0e}"


def _best_seconds(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return min(seconds() for _ in range(CALLS))


def _relative_error(results: Any, expected: Any) -> float:
    """Return the worst error of any output as a share of its largest value, or NaN if a result has one."""
    pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
    return float(np.max([np.abs(np.asarray(got) - want).max() / np.abs(want).max() for got, want in pairs]))
