"""Monte Carlo methods."""

import math

import numpy as np

from bench.loops.field import Field

programs = Field()


@programs.add(lambda rng, n: (rng.choice([-1, 1], (n, n)), 0.44, n, rng), small=4, full=32)
def ising_metropolis(spins, beta, sweeps, rng):
    """Flips `spins` in place, and returns the magnetisation after each sweep."""
    n = spins.shape[0]
    magnetisation = []
    for _ in range(sweeps):
        for _ in range(n * n):
            i, j = rng.integers(0, n), rng.integers(0, n)
            neighbours = spins[(i + 1) % n, j] + spins[i - 1, j] + spins[i, (j + 1) % n] + spins[i, j - 1]
            delta = 2 * spins[i, j] * neighbours
            if delta <= 0 or rng.random() < math.exp(-beta * delta):
                spins[i, j] *= -1
        magnetisation.append(spins.mean())
    return np.array(magnetisation)


@programs.add(lambda rng, n: (100.0, 105.0, 0.03, 0.2, n, 80 * n, int(rng.integers(1000))), small=4, full=252)
def asian_option(spot, strike, rate, volatility, steps, paths, seed):
    """Prices a one-year call on the average price. Returns the estimate and its standard error."""
    rng = np.random.default_rng(seed)
    dt = 1 / steps
    price = np.full(paths, spot)
    running_sum = np.zeros(paths)
    for _ in range(steps):
        z = rng.standard_normal(paths)
        price *= np.exp((rate - 0.5 * volatility**2) * dt + volatility * math.sqrt(dt) * z)
        running_sum += price
    payoff = math.exp(-rate) * np.maximum(running_sum / steps - strike, 0)
    return payoff.mean(), payoff.std() / math.sqrt(paths)


@programs.add(lambda rng, n: (n, 3.0, 0.1, 0.9, rng), small=10, full=10_000)
def neutron_shielding(neutrons, thickness, absorption, scattering, rng):
    """Follows neutrons through a slab. Returns the shares that come back and get through, and where the rest stop."""
    cross_section = absorption + scattering
    reflected = transmitted = 0
    absorbed = np.zeros(20)
    for _ in range(neutrons):
        x, mu = 0.0, 1.0
        while True:
            x += -mu * math.log(1 - rng.random()) / cross_section
            if x < 0:
                reflected += 1
                break
            if x >= thickness:
                transmitted += 1
                break
            if rng.random() < absorption / cross_section:
                absorbed[int(x / thickness * len(absorbed))] += 1
                break
            mu = rng.uniform(-1, 1)
    return reflected / neutrons, transmitted / neutrons, absorbed / neutrons
