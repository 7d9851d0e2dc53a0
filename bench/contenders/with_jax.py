"""`jax.jit`, on arrays that are already JAX's. Donated buffers stand in for updates in place."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from bench.contenders import Call, Contender, aligned_copy
from bench.formulas import Array, Formulas
from bench.operations import OPERATIONS, Case


class Jax(Contender):
    def __init__(self, threads: int, target: str | None) -> None:
        super().__init__(threads, target)
        # Every call is waited for, so handing it to another thread would only add latency.
        jax.config.update("jax_cpu_enable_async_dispatch", False)

    def describe(self) -> str:
        cap = re.search(r"max_isa=(\S+)", os.environ.get("XLA_FLAGS", ""))
        return f"{jax.__version__} ({f'{cap[1]}, without YNNPACK' if cap else 'native'})"

    def build(self, name: str) -> Callable[..., Any]:
        formula = getattr(_Formulas(jnp, jax.lax.erf, jax.nn.sigmoid), name)
        if written := OPERATIONS[name].written:
            return jax.jit(formula, donate_argnums=written, keep_unused=True)
        compiled = jax.jit(formula)
        return lambda *arguments: compiled(*arguments).block_until_ready()

    def upload(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(aligned_copy(array)).block_until_ready()

    def bind(self, case: Case) -> Call | None:
        call = super().bind(case)
        written = case.operation.written
        if call is None or not written:
            return call
        state = list(call.arguments)
        for index in written:
            state[index] = jnp.copy(state[index])  # JAX can only donate memory that it owns

        def step() -> tuple[jax.Array, ...]:
            results = call.function(*state)
            for index, result in zip(written, results, strict=True):
                state[index] = result.block_until_ready()
            return results

        return Call(step, ())


class _Formulas(Formulas):
    def multiply_add_into(self, a: Array, b: Array, c: Array, out: Array) -> Array:
        return (a * b + c,)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=True)

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return jax.nn.softmax(x, axis)

    def prefix_scan(self, k: Array, v: Array, p: Array, r: Array) -> Array:
        def step(states: tuple[Array, Array], vectors: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            k, v, p, r = vectors
            a, b = (state + x[..., None] * k[..., None, :] for state, x in zip(states, (k, v), strict=True))
            bp, ap, br = (b * p[..., None, :]).sum(-1), (a * p[..., None, :]).sum(-1), (b * r[..., None]).sum(-2)
            scalars = [jnp.broadcast_to(x.sum(-1, keepdims=True), k.shape) for x in (p * ap, r * bp)]
            return (a, b), jnp.stack([bp, ap, br, *scalars])

        zeros = jnp.zeros((*k.shape[:3], k.shape[2]), k.dtype)
        return jnp.moveaxis(
            jax.lax.scan(step, (zeros, zeros), [jnp.moveaxis(x, -1, 0) for x in (k, v, p, r)])[1], 0, -1
        )

    def adamw(self, weight: Array, gradient: Array, mean: Array, square: Array) -> Array:
        return self.adamw_values(weight, gradient, mean, square)
