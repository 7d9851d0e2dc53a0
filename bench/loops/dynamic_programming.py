"""Dynamic programming."""

import numpy as np

from bench.loops.field import Field

programs = Field()


@programs.add(lambda rng, n: (rng.normal(size=n).cumsum(), rng.normal(size=n + 3).cumsum(), n // 4), small=8, full=500)
def dynamic_time_warping(s, t, window):
    n, m = len(s), len(t)
    window = max(window, abs(n - m))
    cost = np.full((n + 1, m + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(max(1, i - window), min(m, i + window) + 1):
            distance = (s[i - 1] - t[j - 1]) ** 2
            cost[i, j] = distance + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return np.sqrt(cost[n, m])


def _hidden_markov_model(rng, n, states=8, symbols=12):
    start, transition = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), states)
    return rng.integers(0, symbols, n), start, transition, rng.dirichlet(np.ones(symbols), states)


@programs.add(_hidden_markov_model, small=6, full=3000)
def viterbi(observations, start, transition, emission):
    """Finds the likeliest path of hidden states, and the logarithm of its probability."""
    steps, states = len(observations), len(start)
    log_transition, log_emission = np.log(transition), np.log(emission)
    score = np.zeros((steps, states))
    came_from = np.zeros((steps, states), dtype=np.int64)
    score[0] = np.log(start) + log_emission[:, observations[0]]
    for t in range(1, steps):
        for state in range(states):
            candidates = score[t - 1] + log_transition[:, state]
            came_from[t, state] = np.argmax(candidates)
            score[t, state] = candidates.max() + log_emission[state, observations[t]]

    path = np.zeros(steps, dtype=np.int64)
    path[-1] = np.argmax(score[-1])
    for t in range(steps - 2, -1, -1):
        path[t] = came_from[t + 1, path[t + 1]]
    return path, score[-1].max()


@programs.add(lambda rng, n: (rng.integers(5, 100, n + 1),), small=5, full=100)
def matrix_chain_order(dims):
    """Finds the fewest multiplications for a chain whose matrix i is dims[i] by dims[i + 1], and where to split it."""
    n = len(dims) - 1
    cost = np.zeros((n, n))
    split = np.zeros((n, n), dtype=int)
    for length in range(2, n + 1):
        for i in range(n - length + 1):
            j = i + length - 1
            cost[i][j] = float("inf")
            for k in range(i, j):
                trial = cost[i][k] + cost[k + 1][j] + dims[i] * dims[k + 1] * dims[j + 1]
                if trial < cost[i][j]:
                    cost[i][j] = trial
                    split[i][j] = k
    return int(cost[0][n - 1]), split


@programs.add(lambda rng, n: (rng.permutation(n),), small=10, full=1200)
def longest_increasing_subsequence(values):
    n = len(values)
    length = [1] * n
    previous = [-1] * n
    for i in range(n):
        for j in range(i):
            if values[j] < values[i] and length[j] + 1 > length[i]:
                length[i] = length[j] + 1
                previous[i] = j

    subsequence = []
    i = length.index(max(length))
    while i != -1:
        subsequence.append(values[i])
        i = previous[i]
    return np.array(subsequence[::-1])
