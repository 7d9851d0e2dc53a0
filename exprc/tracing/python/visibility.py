"""Decides which Python functions the tracer sees into.

To see into a function is to run an instrumented copy of it. A call of any other function is unseen code, which needs
real arrays and ends the recording, unless the tracer has a rule for that very function.

The user's code is seen, and so are most packages. exprc's own code is unseen, since most of it makes and runs plans.
A module or a package of exprc that is written to run under the tracer says so with `__traceable__ = True`. That holds
for everything inside it, down to a module or a package that says `__traceable__ = False`.
"""

import functools
import sys
import types

from exprc.tracing.frames import is_standard

_THIS_PACKAGE = __name__.partition(".")[0]
# Seeing into these packages would give the right result too, but slowly and to no purpose.
_UNSEEN_PACKAGES = frozenset(
    (
        *("numpy", "scipy", "pandas", "xarray", "dask", "distributed", "torch", "jax", "jaxlib", "sklearn", "skimage"),
        *("matplotlib", "numba", "numexpr", "sympy", "PIL", "cv2", "h5py", "pyarrow", "polars", "tqdm", "rich"),
        *("IPython", "pytest", "_pytest", "ml_dtypes", "threadpoolctl"),
    )
)
# These parts of the standard library hold the user's values or call the user's functions. The rest of it is unseen.
_SEEN_STANDARD_MODULES = frozenset(
    ("collections", "collections.abc", "_collections_abc", "contextlib", "dataclasses", "enum", "functools", "typing")
)


def is_seen(function: types.FunctionType) -> bool:
    """Return whether the tracer should see into the function, which depends on the module that defines it."""
    return is_seen_module(str(function.__globals__.get("__name__")), function.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def is_seen_module(module: str, file: str) -> bool:
    """Return whether the tracer sees into the functions of the module with this name and file."""
    package = module.partition(".")[0]
    if package == _THIS_PACKAGE:
        return _is_declared_traceable(module)
    if package in sys.stdlib_module_names and package != "__main__":
        # A user's module may have the name of a standard one, so the file decides.
        return module in _SEEN_STANDARD_MODULES or not is_standard(file)
    return package not in _UNSEEN_PACKAGES


def _is_declared_traceable(module: str) -> bool:
    """Return the `__traceable__` of the module, or else of the nearest package around it that has one."""
    while module:
        declared = getattr(sys.modules.get(module), "__traceable__", None)
        if declared is not None:
            return bool(declared)
        module = module.rpartition(".")[0]
    return False
