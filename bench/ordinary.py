"""Ordinary NumPy programs, written with no thought for a compiler. `jit` must get each right, and not slow it down.

`cases(size)` maps each name to the function and to a maker of its arguments, which takes a random generator.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Maker = Callable[[np.random.Generator], tuple[Any, ...]]

SIZES = ("small", "medium", "full")
NEED_SCIPY = ("edge_strength", "gamma_log_likelihood")

_PROGRAMS: dict[str, tuple[Callable[..., Any], Callable[..., tuple[Any, ...]], dict[str, int]]] = {}


def cases(size: str) -> dict[str, tuple[Callable[..., Any], Maker]]:
    return {
        name: (function, functools.partial(make, n=lengths[size]))
        for name, (function, make, lengths) in _PROGRAMS.items()
    }


def _program(lengths: tuple[int, int, int], make: Callable[..., tuple[Any, ...]]) -> Callable[[Any], Any]:
    """Registers a function. `make(rng, n)` gives its arguments, and `lengths` holds `n` for each of `SIZES`."""

    def register(function: Any) -> Any:
        _PROGRAMS[function.__name__] = function, make, dict(zip(SIZES, lengths, strict=True))
        return function

    return register


# Loops over time.


@_program((8, 100, 1500), lambda rng, n: (rng.normal(size=8 * n), 0.25, n))
def vibrating_string(shape, courant, steps):
    before, now = shape.copy(), shape.copy()
    for _ in range(steps):
        after = np.zeros_like(now)
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + courant * (now[2:] - 2 * now[1:-1] + now[:-2])
        before, now = now, after
    return now


@_program((5, 100, 2000), lambda rng, n: (np.array([0.99, 0.01, 0.0]), 0.3, 0.1, n))
def epidemic(shares, contact, recovery, days):
    def slope(state):
        susceptible, infected, _ = state
        caught = contact * susceptible * infected
        return np.array([-caught, caught - recovery * infected, recovery * infected])

    course = [shares]
    for _ in range(days):
        shares = shares + slope(shares + 0.5 * slope(shares))
        course.append(shares)
    return np.stack(course)


@_program((6, 48, 256), lambda rng, n: (rng.random((n, n)) < 0.3, n // 2))
def game_of_life(alive, generations):
    for _ in range(generations):
        cells = alive.astype(np.uint8)
        around = sum(np.roll(cells, (down, right), (0, 1)) for down in (-1, 0, 1) for right in (-1, 0, 1)) - cells
        alive = (around == 3) | (alive & (around == 2))
    return alive


# Solvers that stop at a tolerance.


@_program((6, 100, 1000), lambda rng, n: (rng.random((n, n)) ** 8, 0.85))
def page_rank(links, damping, tolerance=1e-12):
    moves = links / links.sum(axis=0)
    rank = np.full(len(links), 1 / len(links))
    while True:
        updated = damping * (moves @ rank) + (1 - damping) / len(links)
        if np.abs(updated - rank).sum() < tolerance:
            return updated
        rank = updated


@_program((8, 2000, 200_000), lambda rng, n: (rng.uniform(0.1, 20, n),))
def lambert_w(x):
    w = np.log1p(x)
    for _ in range(50):
        growth = np.exp(w)
        correction = (w * growth - x) / (growth * (w + 1))
        w -= correction
        if np.all(np.abs(correction) < 1e-11):
            break
    return w


@_program((12, 500, 20_000), lambda rng, n: (rng.normal(size=(n, 2)) + 6 * (np.arange(n) % 3)[:, None], 3))
def k_means(points, count):
    centres = points[:count].copy()
    moved = np.inf
    while moved > 1e-9:
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        updated = np.array([points[nearest == cluster].mean(axis=0) for cluster in range(count)])
        moved, centres = np.abs(updated - centres).max(), updated
    return centres, nearest


# Loops over elements.


@_program((6, 300, 10_000), lambda rng, n: (rng.random(n), 3 + rng.random(n), rng.random(n), rng.normal(size=n)))
def tridiagonal_solve(below, diagonal, above, right):
    diagonal, x = diagonal.copy(), right.copy()
    for row in range(1, len(x)):
        factor = below[row] / diagonal[row - 1]
        diagonal[row] -= factor * above[row - 1]
        x[row] -= factor * x[row - 1]
    x[-1] /= diagonal[-1]
    for row in reversed(range(len(x) - 1)):
        x[row] = (x[row] - above[row] * x[row + 1]) / diagonal[row]
    return x


@_program((4, 25, 120), lambda rng, n: (rng.integers(1, 9, n), rng.integers(1, 50, n), 3 * n))
def knapsack(weights, prices, capacity):
    best = np.zeros(capacity + 1, np.int64)
    for weight, price in zip(weights, prices, strict=True):
        for room in range(capacity, weight - 1, -1):
            if best[room - weight] + price > best[room]:
                best[room] = best[room - weight] + price
    return best[capacity]


@_program((4, 30, 150), lambda rng, n: (np.cov(rng.normal(size=(n, 4 * n))),))
def cholesky_by_hand(matrix):
    lower = np.zeros_like(matrix)
    for row in range(len(matrix)):
        for column in range(row + 1):
            rest = matrix[row, column] - lower[row, :column] @ lower[column, :column]
            lower[row, column] = np.sqrt(rest) if row == column else rest / lower[column, column]
    return lower


@_program((16, 2000, 100_000), lambda rng, n: (rng.integers(0, 256, n, np.uint8),))
def fletcher_checksum(message):
    low = high = 0
    for byte in message:
        low = (low + int(byte)) % 255
        high = (high + low) % 255
    return high << 8 | low


# Fourier transforms and complex numbers.


@_program((16, 4096, 1 << 19), lambda rng, n: (rng.normal(size=n), 0.1))
def low_pass(signal, cutoff):
    response = 1 / np.sqrt(1 + (np.fft.rfftfreq(len(signal)) / cutoff) ** 8)
    return np.fft.irfft(np.fft.rfft(signal - signal.mean()) * response, len(signal))


@_program((8, 5000, 500_000), lambda rng, n: (rng.uniform(0.1, 50, n), 4.0, 0.2))
def bode_plot(frequency, resonance, damping):
    s = 1j * frequency
    transfer = resonance**2 / (s * s + 2 * damping * resonance * s + resonance**2)
    return 20 * np.log10(np.abs(transfer)), np.degrees(np.angle(transfer))


# Sorting, percentiles and counting.


@_program((12, 5000, 500_000), lambda rng, n: (rng.standard_t(3, n),))
def without_outliers(samples):
    first, third = np.percentile(samples, [25, 75])
    reach = 1.5 * (third - first)
    kept = samples[(samples > first - reach) & (samples < third + reach)]
    return (kept - np.median(kept)) / kept.std()


@_program((10, 5000, 500_000), lambda rng, n: (rng.lognormal(size=n),))
def gini_coefficient(incomes):
    shares = np.cumsum(np.sort(incomes)) / incomes.sum()
    return 1 + (1 - 2 * shares.sum()) / len(incomes)


@_program((12, 5000, 500_000), lambda rng, n: (rng.zipf(1.5, n) % 1000,))
def entropy(symbols):
    _, counts = np.unique(symbols, return_counts=True)
    chances = counts / counts.sum()
    return -(chances * np.log2(chances)).sum()


# Records and dates.


def _orders(rng, n):
    orders = np.zeros(n, [("shop", np.int32), ("quantity", np.int16), ("price", np.float64)])
    orders["shop"], orders["quantity"], orders["price"] = rng.integers(0, 8, n), rng.integers(1, 20, n), rng.random(n)
    return (orders,)


@_program((10, 5000, 500_000), _orders)
def revenue_by_shop(orders):
    discount = np.where(orders["quantity"] >= 10, 0.9, 1.0)
    return np.bincount(orders["shop"], orders["quantity"] * orders["price"] * discount, minlength=8)


@_program((10, 5000, 300_000), lambda rng, n: (np.datetime64("2024-01-01") + rng.integers(0, 365, n), rng.random(n)))
def late_fees(due, amounts):
    days_late = (np.datetime64("2024-09-30") - due).astype(np.int64)
    fees = amounts * np.expm1(0.0005 * np.maximum(days_late, 0))
    return fees[np.is_busday(due)].sum(), due.max()


# SciPy. It is imported where it is used, so that the other programs run without it.


@_program((6, 64, 768), lambda rng, n: (rng.random((n, n), np.float32),))
def edge_strength(image):
    from scipy import ndimage

    smooth = ndimage.uniform_filter(np.sqrt(image), 3)
    return np.tanh(np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1)))


@_program((8, 5000, 500_000), lambda rng, n: (rng.gamma(2, 1, n), rng.uniform(1, 3, n), 1.5))
def gamma_log_likelihood(x, shape, rate):
    from scipy import special

    return np.mean(shape * np.log(rate) + (shape - 1) * np.log(x) - rate * x - special.gammaln(shape))


# Objects as arguments and results.

Flight = collections.namedtuple("Flight", "height speed")


@_program((8, 5000, 1_000_000), lambda rng, n: (Flight(rng.random(n), rng.normal(size=n)), 0.05))
def bounce(flight, interval):
    speed = flight.speed - interval * (9.81 + 0.1 * flight.speed * np.abs(flight.speed))
    height = flight.height + interval * speed
    return Flight(np.abs(height), np.where(height < 0, -0.8 * speed, speed))


@dataclasses.dataclass
class Classifier:
    weights: np.ndarray
    bias: float

    def chances(self, features):
        return 1 / (1 + np.exp(-(features @ self.weights + self.bias)))


def _training_set(rng, n):
    return Classifier(rng.normal(size=8), 0.1), rng.normal(size=(n, 8)), rng.random(n) < 0.5


@_program((8, 2000, 200_000), _training_set)
def gradient_step(classifier, features, labels):
    errors = classifier.chances(features) - labels
    return Classifier(classifier.weights - features.T @ errors / len(labels), classifier.bias - errors.mean())


# No arrays at all.


@_program((2, 12, 360), lambda rng, n: (250_000.0, 0.004, n))
def loan_interest(principal, rate, months):
    payment = principal * rate / -np.expm1(-months * np.log1p(rate))
    interest = 0.0
    for _ in range(months):
        interest += principal * rate
        principal += principal * rate - payment
    return payment, interest
