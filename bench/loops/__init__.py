"""Twenty programs with loops, from six fields, written with no thought for a compiler.

They stand for code that exprc has not seen, so none of them is ever changed to suit exprc or a peer.
"""

import functools
from collections.abc import Callable
from typing import Any

from bench.loops import dynamic_programming, fluids, graphs, linear_algebra, monte_carlo, signals
from bench.ordinary import Maker

FIELDS = (linear_algebra, dynamic_programming, fluids, signals, graphs, monte_carlo)


def cases(size: str) -> dict[str, tuple[Callable[..., Any], Maker]]:
    """Maps each name to the function and to a maker of its arguments. `size` is "small" or "full"."""
    return {
        program.function.__name__: (program.function, functools.partial(program.make, n=program.lengths[size]))
        for field in FIELDS
        for program in field.programs.members
    }
