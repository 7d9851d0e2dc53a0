"""Signals."""

import cmath
import math

import numpy as np

from bench.loops.field import Field

programs = Field()


def _echo(rng, n, taps=16):
    far_end = rng.normal(size=n + taps)
    room = rng.normal(size=taps) * 0.7 ** np.arange(taps)
    return far_end, np.convolve(far_end, room)[: n + taps] + 0.01 * rng.normal(size=n + taps), taps, 0.5


@programs.add(_echo, small=8, full=20_000)
def cancel_echo(x, desired, taps, mu):
    """Adapts a filter by normalised least mean squares. Returns what is left of `desired`, and the filter."""
    w = np.zeros(taps)
    error = np.zeros(len(x))
    for n in range(taps, len(x)):
        recent = x[n - taps + 1 : n + 1][::-1]
        error[n] = desired[n] - np.dot(w, recent)
        w += mu * error[n] * recent / (1e-6 + np.dot(recent, recent))
    return error, w


@programs.add(lambda rng, n: (rng.normal(size=n),), small=8, full=16_384)
def radix_2_fft(signal):
    a = signal.astype(np.complex128)
    n = len(a)

    j = 0
    for i in range(1, n):
        bit = n >> 1
        while j & bit:
            j ^= bit
            bit >>= 1
        j |= bit
        if i < j:
            a[i], a[j] = a[j], a[i]

    size = 2
    while size <= n:
        half = size // 2
        root = cmath.exp(-2j * math.pi / size)
        for start in range(0, n, size):
            w = 1 + 0j
            for k in range(start, start + half):
                even, odd = a[k], w * a[k + half]
                a[k] = even + odd
                a[k + half] = even - odd
                w *= root
        size *= 2
    return a


def _noisy_tone(rng, n, rate=48_000.0):
    return np.cos(2 * np.pi * 1010 * np.arange(n) / rate + 1) + 0.2 * rng.normal(size=n), rate, 1000.0, 50.0


@programs.add(_noisy_tone, small=12, full=100_000)
def phase_locked_loop(samples, sample_rate, centre, bandwidth):
    """Tracks a tone near `centre`, and returns its frequency at each sample, in hertz."""
    natural = 2 * math.pi * bandwidth / sample_rate
    kp, ki = 2 * 0.707 * natural, natural**2
    phase, step = 0.0, 2 * math.pi * centre / sample_rate
    frequency = np.empty_like(samples)
    for i, sample in enumerate(samples):
        error = -2 * sample * math.sin(phase)
        step += ki * error
        phase += step + kp * error
        if phase > math.pi:
            phase -= 2 * math.pi
        frequency[i] = step * sample_rate / (2 * math.pi)
    return frequency
