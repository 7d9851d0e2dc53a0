"""The functions, and their inputs. `n(length)` scales a realistic length down for the tests."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

INPUTS = {}


def given(make):
    def register(function):
        INPUTS[function] = make
        return function

    return register


def inputs(function, small=False):
    def n(length):
        return max(round(length**0.4), min(length, 9)) if small else length

    return INPUTS[function](np.random.default_rng(0), n)


def single(array):
    return array.astype(np.float32)


# Grids


@given(lambda r, n: (r.random((n(2000), n(2000))), 0.1))
def heat_step(u, alpha):
    new = u.copy()
    new[1:-1, 1:-1] += alpha * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return new


@given(lambda r, n: (r.random((n(160), n(160), n(160))), r.random((n(160), n(160), n(160))), 0.01))
def jacobi_3d(p, source, h):
    new = np.zeros(p.shape)
    new[1:-1, 1:-1, 1:-1] = (
        p[2:, 1:-1, 1:-1]
        + p[:-2, 1:-1, 1:-1]
        + p[1:-1, 2:, 1:-1]
        + p[1:-1, :-2, 1:-1]
        + p[1:-1, 1:-1, 2:]
        + p[1:-1, 1:-1, :-2]
        - h * h * source[1:-1, 1:-1, 1:-1]
    ) / 6
    return new


def periodic_laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


@given(lambda r, n: (r.random((n(1024), n(1024))), r.random((n(1024), n(1024))), 0.035, 0.065))
def gray_scott(u, v, feed, kill):
    reaction = u * v * v
    return (
        u + 0.16 * periodic_laplacian(u) - reaction + feed * (1 - u),
        v + 0.08 * periodic_laplacian(v) + reaction - (feed + kill) * v,
    )


@given(lambda r, n: (r.integers(0, 2, (n(2000), n(2000)), np.uint8),))
def game_of_life(board):
    padded = np.pad(board, 1)
    rows, columns = board.shape
    neighbours = np.zeros_like(board)
    for i in range(3):
        for j in range(3):
            if i != 1 or j != 1:
                neighbours += padded[i : i + rows, j : j + columns]
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)


@given(lambda r, n: (n(800), 20))
def mandelbrot(size, steps):
    x, y = np.meshgrid(np.linspace(-2, 0.5, size), np.linspace(-1.2, 1.2, size))
    a, b = np.zeros((size, size)), np.zeros((size, size))
    counts = np.zeros((size, size), dtype=np.int32)
    for _ in range(steps):
        inside = a * a + b * b <= 4
        a, b = np.where(inside, a * a - b * b + x, a), np.where(inside, 2 * a * b + y, b)
        counts += inside
    return counts


# Points


@given(lambda r, n: (r.random((n(2000), 3)),))
def pairwise_distances(points):
    return np.sqrt(((points[:, None, :] - points[None, :, :]) ** 2).sum(axis=-1))


@given(lambda r, n: (single(r.random((n(3000), 3))), single(r.random((n(3000), 3)))))
def nearest_neighbours(queries, points):
    distances = np.linalg.norm(queries[:, None] - points[None], axis=2)
    return distances.argmin(axis=1), distances.min(axis=1)


@given(lambda r, n: (r.standard_normal((n(1500), 3)), r.random(n(1500)), 0.1))
def gravity(positions, masses, softening):
    offsets = positions[None, :, :] - positions[:, None, :]
    inverse_cubes = (np.sum(offsets**2, axis=2) + softening**2) ** -1.5
    return np.sum(offsets * (inverse_cubes * masses)[:, :, None], axis=1)


@given(lambda r, n: (r.random((n(1500), 3)) * 12, 12.0))
def lennard_jones(positions, box):
    offsets = positions[:, None] - positions[None]
    offsets -= box * np.rint(offsets / box)
    squares = (offsets * offsets).sum(-1)
    np.fill_diagonal(squares, np.inf)
    sixth = 1 / squares**3
    return 2 * np.sum(sixth * sixth - sixth)


@given(lambda r, n: (points := r.standard_normal((n(100_000), 8)), points[:10].copy()))
def k_means_step(points, centres):
    labels = np.argmin(((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2), axis=1)
    moved = np.zeros(centres.shape)
    for k in range(len(centres)):
        moved[k] = points[labels == k].mean(axis=0)
    return labels, moved


@given(lambda r, n: tuple(r.uniform(-80, 80, (4, n(2_000_000)))))
def haversine(lat1, lon1, lat2, lon2):
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    a = np.sin((phi2 - phi1) / 2) ** 2 + np.cos(phi1) * np.cos(phi2) * np.sin(np.radians(lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arctan2(np.sqrt(a), np.sqrt(1 - a))


@given(lambda r, n: (np.linspace(-4, 4, n(1000)), r.standard_normal(n(10_000)), 0.2))
def kernel_density(grid, samples, bandwidth):
    z = (grid[:, None] - samples[None, :]) / bandwidth
    return np.exp(-0.5 * z**2).sum(axis=1) / (len(samples) * bandwidth * np.sqrt(2 * np.pi))


# Finance and series


def normal_cdf(x):
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi) * series
    return np.where(x > 0, 1 - tail, tail)


@given(lambda r, n: (*r.uniform(50, 150, (2, n(2_000_000))), r.uniform(0.1, 2, n(2_000_000)), 0.03, 0.25))
def option_prices(spot, strike, years, rate, sigma):
    d1 = (np.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * np.sqrt(years))
    d2 = d1 - sigma * np.sqrt(years)
    return spot * normal_cdf(d1) - strike * np.exp(-rate * years) * normal_cdf(d2)


@given(lambda r, n: (r.standard_normal((n(20_000), n(250))), 100.0, 95.0, 0.03, 0.2))
def asian_option(shocks, spot, strike, rate, sigma):
    dt = 1 / shocks.shape[1]
    paths = spot * np.exp(np.cumsum((rate - sigma**2 / 2) * dt + sigma * np.sqrt(dt) * shocks, axis=1))
    return np.exp(-rate) * np.maximum(paths.mean(axis=1) - strike, 0).mean()


@given(lambda r, n: (r.random(n(4_000_000)), 30))
def moving_average(x, width):
    return np.convolve(x, np.ones(width) / width, mode="valid")


@given(lambda r, n: (100 + r.random(n(1_000_000)), 20))
def rolling_volatility(prices, width):
    returns = np.diff(np.log(prices))
    return sliding_window_view(returns, width).std(axis=-1) * np.sqrt(252)


@given(lambda r, n: (np.where(r.random((n(4000), n(1000))) < 0.05, np.nan, r.random((n(4000), n(1000)))),))
def standardise_with_gaps(readings):
    scores = (readings - np.nanmean(readings, axis=0)) / np.nanstd(readings, axis=0)
    scores[np.isnan(scores)] = 0
    return scores


@given(lambda r, n: (r.random(n(2_000_000)), np.sort(r.random(n(200))), r.random(n(200))))
def calibrate(raw, knots, values):
    return np.clip(np.interp(raw, knots, values), 0.05, 0.95)


@given(lambda r, n: tuple(r.standard_normal((2, n(4_000_000)))))
def wind(u, v):
    return np.hypot(u, v), (270 - np.degrees(np.arctan2(v, u))) % 360


# Images


@given(lambda r, n: (single(r.random((n(2000), n(2000)))),))
def sobel(image):
    p = np.pad(image, 1, mode="edge")
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    return np.hypot(gx, gy)


@given(lambda r, n: (r.random((n(1000), n(1000))), 1.2))
def gaussian_blur(image, sigma):
    taps = np.exp(-(np.arange(-2, 3) ** 2) / (2 * sigma**2))
    kernel = np.outer(taps, taps)
    return np.einsum("ijkl,kl->ij", sliding_window_view(image, (5, 5)), kernel / kernel.sum())


GAMMA = np.rint(255 * np.linspace(0, 1, 256) ** 0.45).astype(np.uint8)


@given(lambda r, n: (r.integers(0, 256, (n(1080), n(1920), 3), np.uint8),))
def grey_with_gamma(rgb):
    rgb = np.asarray(rgb)
    grey = 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]
    return GAMMA[grey.astype(np.uint8)]


@given(lambda r, n: (single(r.random((n(1080), n(1920), 3))),))
def srgb_to_linear(image):
    linear = np.empty_like(image)
    dark = image <= 0.04045
    linear[dark] = image[dark] / 12.92
    linear[~dark] = ((image[~dark] + 0.055) / 1.055) ** 2.4
    return linear


@given(lambda r, n: (np.sort(single(r.random((n(2000), 2, 2))), axis=1).reshape(-1, 4),))
def box_overlaps(boxes):
    corner = np.maximum(boxes[:, None, :2], boxes[None, :, :2])
    opposite = np.minimum(boxes[:, None, 2:], boxes[None, :, 2:])
    shared = np.prod(np.clip(opposite - corner, 0, None), axis=2)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return shared / (areas[:, None] + areas[None, :] - shared)


# Learning


@given(lambda r, n: (r.standard_normal((n(4000), n(1000))),))
def log_sum_exp(x):
    peak = np.max(x, axis=1, keepdims=True)
    return np.log(np.sum(np.exp(x - peak), axis=1)) + peak[:, 0]


@given(lambda r, n: (single(r.standard_normal((n(4000), n(1000)))), r.integers(0, n(1000), n(4000))))
def cross_entropy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -np.take_along_axis(logs, labels[:, None], axis=1).mean()


@given(lambda r, n: (r.standard_normal(n(40)), r.standard_normal((n(200_000), n(40))), r.choice([-1.0, 1], n(200_000))))
def logistic_regression(w, x, y):
    margins = y * np.dot(x, w)
    return np.mean(np.logaddexp(0, -margins)), -np.dot(y / (1 + np.exp(margins)), x) / len(y)


@given(lambda r, n: tuple(single(r.standard_normal((2, n(2000), n(128))))))
def cosine_similarity(a, b):
    return np.dot(a, b.T) / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


@given(lambda r, n: tuple(single(r.standard_normal((3, 4, 8, n(256), n(64))))))
def attention(q, k, v):
    scores = np.einsum("bhqd,bhkd->bhqk", q, k) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("bhqk,bhkd->bhqd", weights / weights.sum(axis=-1, keepdims=True), v)


@given(lambda r, n: (r.standard_normal((n(100_000), n(32))), r.standard_normal(n(32)), r.random((n(32), n(32)))))
def mahalanobis(x, mean, precision):
    centred = x - mean
    return np.einsum("ni,ij,nj->n", centred, precision, centred, optimize=True)
