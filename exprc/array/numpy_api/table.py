"""Which of NumPy's functions work on expressions, and the errors for those that do not."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from exprc.errors import DTypeError

Function = TypeVar("Function", bound=Callable[..., Any])

TOPICS = ("elements", "statistics", "shapes", "indexing", "algebra", "signals")  # the modules that fill the table
_implementations: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[Function], Function]:
    """Parameters have NumPy's names, and by position NumPy's order. `out=` is handled for them."""

    def register(implementation: Function) -> Function:
        _implementations.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@functools.cache
def implementations() -> dict[Any, Callable[..., Any]]:
    """Loaded on first use, so that code with ufuncs and methods alone starts sooner."""
    for topic in TOPICS:
        importlib.import_module(f"{__package__}.{topic}")
    return _implementations


def unsupported(what: str, instead: str = "Compute its arguments first, or call it inside exprc.jit.") -> DTypeError:
    return DTypeError("unsupported-function", f"{what} does not work on expressions. {instead}")


def shape_depends_on_data(what: str) -> DTypeError:
    return DTypeError(
        "data-dependent",
        f"{what} has a shape that depends on the data. Keep the whole shape with np.where(mask, x, 0), count with "
        "mask.sum(), or compute the array first.",
    )
