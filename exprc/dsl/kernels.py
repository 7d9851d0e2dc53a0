"""`register_kernel` adds a user's function to the engines' table of kernels.

It is here, above the tracer, because a kernel that is written in the DSL runs through `jit`.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from exprc.engines.primitives import table
from exprc.engines.primitives.signatures import dtype_set, read_signature
from exprc.errors import ArgumentError
from exprc.tracing.jit import jit

Function = TypeVar("Function", bound=Callable[..., Any])

BACKENDS = ("any", "cpu", "gpu")
LAYOUTS = ("any", "row-major")


def register_kernel(
    name: str,
    *,
    backend: str | None = None,
    dtypes: Any = None,
    layout: str = "any",
    impl: str = table.DEFAULT,
    arguments: Mapping[str, Mapping[str, Any]] | None = None,
) -> Callable[[Function], Function]:
    """Make a function an implementation of the primitive `name`, which `engine.call` runs. See docs/kernels.md."""
    if not (isinstance(name, str) and isinstance(impl, str) and name and impl):
        raise ArgumentError("bad-kernel", 'a kernel\'s name and impl are text, as in @exprc.register_kernel("name").')
    for option, value, allowed in (("backend", backend or "any", BACKENDS), ("layout", layout, LAYOUTS)):
        if value not in allowed:
            raise ArgumentError("bad-kernel", f"{option} must be one of {', '.join(allowed)}, not {value!r}.")
    allowed_dtypes = dtype_set(dtypes)
    dtype_names = None if allowed_dtypes is None else tuple(sorted(dtype.name for dtype in allowed_dtypes))

    def register(function: Function) -> Function:
        convention, described = read_signature(function, arguments or {})
        if convention == "array" and backend not in (None, "cpu"):
            raise ArgumentError("bad-kernel", f"{name} takes NumPy arrays, so its backend can only be 'cpu'.")
        runs_on = "cpu" if convention == "array" else backend or "any"
        compiler = jit if convention == "dsl" else None
        table.add(
            table.Implementation(name, runs_on, layout, dtype_names, impl, function, convention, described, compiler)
        )
        return function

    return register
