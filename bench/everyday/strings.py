"""The functions whose work is mostly elementwise, rewritten for numexpr."""

# ruff: noqa: F841, RUF059  (numexpr reads the local variables)

import numpy as np
from numexpr import evaluate


def heat_step(u, alpha):
    new, centre, south, north, east, west = (
        u.copy(),
        u[1:-1, 1:-1],
        u[2:, 1:-1],
        u[:-2, 1:-1],
        u[1:-1, 2:],
        u[1:-1, :-2],
    )
    evaluate("centre + alpha * (south + north + east + west - 4 * centre)", out=new[1:-1, 1:-1])
    return new


def pairwise_distances(points):
    (a, b, c), (x, y, z) = points.T.copy()[:, :, None], points.T.copy()
    return evaluate("sqrt((a - x)**2 + (b - y)**2 + (c - z)**2)")


def haversine(lat1, lon1, lat2, lon2):
    k = np.pi / 180
    a = evaluate("sin((lat2*k - lat1*k) / 2)**2 + cos(lat1*k) * cos(lat2*k) * sin((lon2 - lon1) * k / 2)**2")
    return evaluate("2 * 6371.0 * arctan2(sqrt(a), sqrt(1 - a))")


def kernel_density(grid, samples, bandwidth):
    column = grid[:, None]
    weights = evaluate("exp(-0.5 * ((column - samples) / bandwidth)**2)")
    return weights.sum(axis=1) / (len(samples) * bandwidth * np.sqrt(2 * np.pi))


def _normal_cdf(x):
    t, root = evaluate("1 / (1 + 0.2316419 * abs(x))"), np.sqrt(2 * np.pi)
    series = "t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))"
    tail = evaluate(f"exp(-0.5 * x * x) / root * {series}")
    return evaluate("where(x > 0, 1 - tail, tail)")


def option_prices(spot, strike, years, rate, sigma):
    d1 = evaluate("(log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * sqrt(years))")
    first, second = _normal_cdf(d1), _normal_cdf(evaluate("d1 - sigma * sqrt(years)"))
    return evaluate("spot * first - strike * exp(-rate * years) * second")


def wind(u, v):
    k = 180 / np.pi
    return evaluate("sqrt(u * u + v * v)"), evaluate("(270 - arctan2(v, u) * k) % 360")


def srgb_to_linear(image):
    edge, slope, shift, scale, power = np.float32([0.04045, 12.92, 0.055, 1.055, 2.4])
    return evaluate("where(image <= edge, image / slope, ((image + shift) / scale)**power)")


def log_sum_exp(x):
    peak = x.max(axis=1, keepdims=True)
    return np.log(evaluate("exp(x - peak)").sum(axis=1)) + peak[:, 0]
