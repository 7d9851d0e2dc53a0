"""The plain formulas: what exprc compiles and, in float64, what every result is checked against."""

import math
from collections.abc import Callable
from typing import Any

Array = Any  # an array of any library, or an expression that stands for one

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
NORM_EPSILON = 1e-5
WINDOW = 256

INTEREST_RATE = 0.02
VOLATILITY = 0.3
DRIFT = INTEREST_RATE + VOLATILITY**2 / 2
SQRT_HALF = math.sqrt(0.5)

LEARNING_RATE = 1e-3
MEAN_DECAY = 0.9
SQUARE_DECAY = 0.999
WEIGHT_DECAY = 0.1
ADAM_EPSILON = 1e-8
STEP = 10
STEP_SIZE = LEARNING_RATE / (1 - MEAN_DECAY**STEP)
ROOT_CORRECTION = math.sqrt(1 - SQUARE_DECAY**STEP)
WEIGHT_KEPT = 1 - LEARNING_RATE * WEIGHT_DECAY


class Formulas:
    """Formulas over a library with NumPy's names. A peer overrides those that it can write better."""

    def __init__(self, library: Any, erf: Callable[[Array], Array], sigmoid: Callable[[Array], Array]) -> None:
        self.library = library
        self.erf = erf
        self.sigmoid = sigmoid

    def multiply_add(self, a: Array, b: Array, c: Array) -> Array:
        return a * b + c

    def multiply_add_into(self, a: Array, b: Array, c: Array, out: Array) -> Array:
        out[...] = a * b + c

    def gelu(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.library.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))

    def swiglu(self, gate: Array, up: Array) -> Array:
        return gate * self.sigmoid(gate) * up

    def black_scholes(self, spot: Array, strike: Array, years: Array) -> Array:
        """The price of a European call."""
        spread = VOLATILITY * self.library.sqrt(years)
        upper = (self.library.log(spot / strike) + DRIFT * years) / spread
        discounted = strike * self.library.exp(-INTEREST_RATE * years)
        return spot * self._normal_cdf(upper) - discounted * self._normal_cdf(upper - spread)

    def softmax(self, x: Array, axis: int = -1) -> Array:
        weights = self.library.exp(x - x.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    def softmax_first_axis(self, x: Array) -> Array:
        return self.softmax(x, 0)

    def layer_norm(self, x: Array, weight: Array, bias: Array, axis: int = -1) -> Array:
        deviation = self.library.sqrt(x.var(axis, keepdims=True) + NORM_EPSILON)
        return (x - x.mean(axis, keepdims=True)) / deviation * weight + bias

    def layer_norm_first_axis(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.layer_norm(x, weight, bias, 0)

    def rms_norm(self, x: Array, weight: Array) -> Array:
        return x / self.library.sqrt((x * x).mean(-1, keepdims=True) + NORM_EPSILON) * weight

    def rope(self, x: Array, cosine: Array, sine: Array) -> Array:
        half = x.shape[-1] // 2
        return x * cosine + self.library.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sine

    def dot(self, x: Array, y: Array) -> Array:
        return (x * y).sum()

    def adamw(self, weight: Array, gradient: Array, mean: Array, square: Array) -> Array:
        weight[...], mean[...], square[...] = self.adamw_values(weight, gradient, mean, square)

    def adamw_values(self, weight: Array, gradient: Array, mean: Array, square: Array) -> Array:
        mean = MEAN_DECAY * mean + (1 - MEAN_DECAY) * gradient
        square = SQUARE_DECAY * square + (1 - SQUARE_DECAY) * gradient * gradient
        scale = self.library.sqrt(square) / ROOT_CORRECTION + ADAM_EPSILON
        return WEIGHT_KEPT * weight - STEP_SIZE * mean / scale, mean, square

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def gemv(self, x: Array, matrix: Array) -> Array:
        return x @ matrix

    def batched_matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def linear_gelu(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.gelu(x @ weight + bias)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return self.softmax(self._scores(q, k)) @ v

    def causal_attention(self, q: Array, k: Array, v: Array) -> Array:
        return self.softmax(self.library.where(self._distances(q) >= 0, self._scores(q, k), -math.inf)) @ v

    def alibi_attention(self, q: Array, k: Array, v: Array) -> Array:
        slopes = 2 ** (-(self._positions(q.shape[0]).astype(q.dtype) + 1) / 2)
        distances = self._distances(q)
        biased = self._scores(q, k) - slopes[:, None, None] * distances.astype(q.dtype)
        return self.softmax(self.library.where(distances >= 0, biased, -math.inf)) @ v

    def window_attention(self, q: Array, k: Array, v: Array) -> Array:
        distances = self._distances(q)
        visible = (distances >= 0) & (distances < WINDOW)
        return self.softmax(self.library.where(visible, self._scores(q, k), -math.inf)) @ v

    def cumsum(self, x: Array) -> Array:
        return x.cumsum(-1)

    def prefix_scan(self, k: Array, v: Array, p: Array, r: Array) -> Array:
        """Operands are (batch, heads, dk, steps). `weights[s, t]` is what step s adds to step t, if it is no later."""

        def mixed(values: Array, keys: Array, queries: Array) -> Array:
            return values @ self.library.triu(keys.mT @ queries)

        blocks = [mixed(v, k, p), mixed(k, k, p), mixed(k, v, r)]
        scalars = [(x * y).sum(-2)[..., None, :] for x, y in ((p, blocks[1]), (r, blocks[0]))]
        return self.library.stack([*blocks, *(self.library.broadcast_to(x, k.shape) for x in scalars)])

    def suffix_scan(self, d: Array, x: Array, y: Array) -> Array:
        sums = self.library.flip(self.library.flip(d, (-1,)).cumsum(-1), (-1,))
        products = [(sums * x[:, :, None]).sum(3), (sums * y[:, :, None]).sum(3), (sums * y[:, :, :, None]).sum(2)]
        return self.library.stack(products)

    def _scores(self, q: Array, k: Array) -> Array:
        return q @ k.mT * q.shape[-1] ** -0.5

    def _distances(self, q: Array) -> Array:
        positions = self._positions(q.shape[-2])
        return positions[:, None] - positions

    def _positions(self, count: int) -> Array:
        return self.library.arange(count)

    def _normal_cdf(self, x: Array) -> Array:
        return 0.5 * (1 + self.erf(x * SQRT_HALF))
