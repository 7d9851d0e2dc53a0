"""Looks for shapes, layouts and dtypes at which exprc is slower than NumPy: `python -m bench.cliffs`."""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import exprc
from bench.report import table
from bench.timing import time_calls

LEAST_ELEMENTS = 10_000  # below this, a case is timed and not judged
DTYPES = ("float32", "float64", "float16", "int32", "int64", "uint8", "bool")
LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[..., ::-1],
}
FORMULAS: dict[str, Callable[..., Any]] = {
    "a + b": lambda a, b: a + b,
    "a*b + a": lambda a, b: a * b + a,
    "a + b[0]": lambda a, b: a + b[0],
    "a > b": lambda a, b: a > b,
    "where": lambda a, b: np.where(a > b, a, b),
    "exp": lambda a, b: np.exp(a),
    "astype": lambda a, b: a.astype(np.float32),
    "transpose": lambda a, b: a.T.copy(),
    "concatenate": lambda a, b: np.concatenate([a, b], -1),
    "sum": lambda a, b: a.sum(),
    "sum(0)": lambda a, b: a.sum(0),
    "sum(-1)": lambda a, b: a.sum(-1),
    "max(0)": lambda a, b: a.max(0),
    "max(-1)": lambda a, b: a.max(-1),
    "argmax(-1)": lambda a, b: a.argmax(-1),
    "var(-1)": lambda a, b: a.var(-1),
    "cumsum(0)": lambda a, b: a.cumsum(0),
    "cumsum(-1)": lambda a, b: a.cumsum(-1),
}
SHAPES = (*((10**power,) for power in (0, 2, 4, 5, 6, 7, 8)), *((10**6 // n, n) for n in (2, 3, 10, 1000, 333_333)))
PRODUCTS = (
    *(((n, n), (n, n)) for n in (100, 333, 1000)),
    *(((100_000, k), (k, n)) for k, n in ((2, 2), (3, 3), (10, 10), (100, 3), (3, 100), (100, 1))),
    *(((m, 100_000), (100_000, n)) for m, n in ((1, 1), (3, 3), (10, 10), (1, 100), (64, 64))),
    *(((m, 1000), (1000, 1000)) for m in (1, 4, 20)),
    *(((10**6 // n**2, n, n),) * 2 for n in (2, 3, 4, 10, 32, 100)),
)
Case = tuple[str, Callable[..., Any], tuple[Any, ...], str, str]


def cases() -> Iterator[Case]:
    """Each formula at each shape in dense float32; at a few shapes in the other layouts, and in the other dtypes."""
    others = [*(("float32", x) for x in list(LAYOUTS)[1:]), *((x, "dense") for x in DTYPES[1:])]
    few = (10**6 // 3, 3), (1000, 1000)
    kinds = [*((shape, "float32", "dense") for shape in SHAPES), *((x, *y) for x in few for y in others)]
    for (shape, dtype, layout), (name, formula) in itertools.product(kinds, FORMULAS.items()):
        if len(shape) > 1 or not name.endswith("(0)"):
            yield name, formula, (shape, shape), dtype, layout
    for shapes, kind in itertools.product(PRODUCTS, [("float32", "dense"), ("float64", "dense"), others[0]]):
        yield "a @ b", np.matmul, shapes, *kind


def _seconds(function: Callable[..., Any], operands: list[Any]) -> float:
    once = time_calls(function, operands)
    return min(time_calls(function, operands, math.ceil(1e-3 / once)) for _ in range(3))


def ratio_of(formula: Callable[..., Any], operands: list[Any]) -> tuple[float, float]:
    """NumPy's time over ours, and ours. Each side waits for the other's threads to fall asleep."""
    compiled = exprc.jit(formula)
    compiled(*operands)
    ours = _seconds(compiled, operands)
    time.sleep(0.002)
    theirs = _seconds(formula, operands)
    time.sleep(0.15 * (formula is np.matmul))
    return theirs / ours, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases with one of these in their title"
    )
    parser.add_argument("--below", type=float, default=0.9, help="list the ratios under this (default: %(default)s)")
    options, random, ratios, lines = parser.parse_args(), np.random.default_rng(0), [], []
    made_for, operands = None, []
    for name, formula, shapes, dtype, layout in cases():
        title = f"{name}, {' and '.join(dict.fromkeys(map(str, shapes)))}, {dtype}, {layout}"
        if not any(text in title for text in options.only):
            continue
        if made_for != (made_for := (shapes, dtype, layout)):
            operands.clear()
            operands += [LAYOUTS[layout]((random.random(shape, "f") * 5 // 1 % 3).astype(dtype)) for shape in shapes]
        with np.errstate(all="ignore"):
            ratio, seconds = ratio_of(formula, operands)
            if ratio < options.below:  # noise seldom strikes twice
                ratio, seconds = max((ratio, seconds), ratio_of(formula, operands))
        if max(map(math.prod, shapes)) >= LEAST_ELEMENTS:
            ratios.append(ratio)
            lines += [[title, f"{seconds * 1e3:.3g}", f"{ratio:.2f}"]] * (ratio < options.below)
    print(table(["Case", "exprc, ms", "NumPy's time over ours"], lines, False, text_columns=(0,)))
    mean = statistics.geometric_mean(ratios)
    print(f"{len(lines)} of {len(ratios)} cases are listed. The geometric mean of all is {mean:.2f}.")


if __name__ == "__main__":
    main()
