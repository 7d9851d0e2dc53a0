"""Each compiler on the same source. numexpr takes only strings, so it has those that someone would write for it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.everyday import functions
from bench.rebinding import rebound


def build(threads: int, target: str | None, contender: str, name: str) -> Callable[[], Any]:
    """The call to time. It gives None if the contender cannot run the function."""
    function = getattr(functions, name)
    inputs = functions.inputs(function)
    if contender == "exprc":
        import exprc

        function = exprc.jit(function, engine=exprc.CpuEngine(threads, target))
    elif contender != "numpy":
        try:
            function, inputs = {"numba": _numba, "jax": _jax, "numexpr": _numexpr}[contender](function, inputs)
            function(*inputs)
        except Exception:
            return lambda: None
    return lambda: function(*inputs)


def _numba(function: Any, inputs: Any) -> tuple[Any, Any]:
    import numba

    return rebound(function, {}, numba.njit(parallel=True)), inputs


def _jax(function: Any, inputs: Any) -> tuple[Any, Any]:
    import jax

    from bench.contenders import aligned_copy

    jax.config.update("jax_enable_x64", True)
    changes = {"np": jax.numpy, "GAMMA": jax.numpy.asarray(functions.GAMMA)}
    static = [number for number, x in enumerate(inputs) if type(x) is int]
    compiled = jax.jit(rebound(function, changes, lambda x: x), static_argnums=static)
    placed = [jax.device_put(aligned_copy(x)) if isinstance(x, np.ndarray) else x for x in inputs]
    # NumPy's view costs no copy. A JAX array would arrive in the checking process as float32.
    return lambda *arguments: jax.tree.map(np.asarray, compiled(*arguments)), placed


def _numexpr(function: Any, inputs: Any) -> tuple[Any, Any]:
    from bench.everyday import strings

    return getattr(strings, function.__name__), inputs
