"""JAX: the whole step under one `jit`, with its state donated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp

from bench import training


def _loss(weights: dict[str, jax.Array], ids: jax.Array, targets: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}weight"].T + weights.get(f"{name}bias", 0)

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}weight"] + weights[f"{name}bias"]

    x = (weights["tokens.weight"][ids] + weights["positions.weight"]).reshape(ids.size, -1)
    for block in (f"blocks.{number}." for number in range(training.LAYERS)):
        projected = linear(f"{block}attention.in_proj_", norm(f"{block}norm1.", x))
        heads = [part.reshape(*ids.shape, training.HEADS, -1) for part in jnp.split(projected, 3, -1)]
        x = x + linear(
            f"{block}attention.out_proj.", jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        )
        hidden = jax.nn.gelu(linear(f"{block}feed_forward.linear1.", norm(f"{block}norm2.", x)), approximate=False)
        x = x + linear(f"{block}feed_forward.linear2.", hidden)
    return -jnp.take_along_axis(jax.nn.log_softmax(linear("head.", norm("norm.", x))), targets.reshape(-1, 1), 1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: tuple[Any, ...], ids: jax.Array, targets: jax.Array) -> tuple[tuple[Any, ...], jax.Array]:
    weights, means, squares, count = *state[:3], state[3] + 1
    loss, gradients = jax.value_and_grad(_loss)(weights, ids, targets)
    means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
    squares = jax.tree.map(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)

    def updated(weight: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        step = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return weight - training.LEARNING_RATE * (step + training.WEIGHT_DECAY * weight)

    return (jax.tree.map(updated, weights, means, squares), means, squares, count), loss


def build(threads: int, target: str | None) -> Callable[[], float]:
    weights, batch = {name: jnp.array(array) for name, array in training.weights()}, [*map(jnp.array, training.batch())]
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(0))

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(_step(state, *batch))
        return float(loss)

    return step
