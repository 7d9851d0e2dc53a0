"""Losses that leave out some rows of `x`. Each runs in plain NumPy too, which gives the tests their expected values."""

import numpy as np

from tests.helpers import softmax

ROWS, WIDTH = 6, 4
KEEP = np.array([True, False, True, True, False, False])
FIRST = np.arange(ROWS) < 3
SOME = np.array([0, 2, 2, 3])  # rows that are kept


def _overwritten(w, x):
    y = np.sqrt(x * w[0])
    y[[1, 4, 5]] = w[1]
    return (y * y * y).sum()


def _overwritten_tail(w, x):
    y = np.log(x * w[0])
    y[3:] = 1
    return (y**2).sum()


def _written_and_sliced(w, x):
    y = np.zeros((ROWS + 1, WIDTH), x.dtype)
    y[1:] = np.log(x * w[0])
    return (y[:4] ** 2).sum()


def _normalised(w, x):
    h = x @ w
    h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1) * w[0]
    return np.where(KEEP, (softmax(h) * w[1]).sum(-1), 0).sum()


def _attention(mask):
    def loss(w, x):
        h = x * 0.3 @ w
        return np.where(KEEP[:, None], softmax(mask(h @ (x * w[0]).T)) @ np.sqrt(x * w[1]), 0).sum()

    return loss


def _causal(w, x):
    q, k, v = (x * 0.3 @ np.concatenate([w, w.T, w * w], 1)).reshape(ROWS, 3, 2, 2).transpose(1, 2, 0, 3)
    places = np.arange(ROWS)
    mixed = softmax(np.where(places <= places[:, None], q @ k.mT, -np.inf)) @ v
    return (np.tanh(mixed.transpose(1, 0, 2).reshape(ROWS, WIDTH) @ w * 0.1)[FIRST]).sum()


def _linear_attention(w, x):
    q, k, v = x * w[0], x * w[1], np.sqrt(x * w[2])
    return np.where(FIRST[:, None], (np.cumsum(k[:, :, None] * v[:, None], 0) * q[:, :, None]).sum(1), 0).sum()


def _in_a_loop(w, x):
    y = np.sqrt(x * w[0])
    return sum((y[row] * y[row + 1]).sum() for row in range(2))


# By name: the rows that are kept, and the loss.
LOSSES = {
    "where": (KEEP, lambda w, x: np.where(KEEP[:, None], np.sqrt(x * w[0]) / w[1], 0).sum()),
    "other_branch": (KEEP, lambda w, x: np.where(~KEEP[:, None], w[1], np.log(x * w[0])).sum()),
    "nested": (KEEP & FIRST, lambda w, x: np.where(FIRST, np.where(KEEP, np.log(x @ w[0]), 0) ** 2, 1).sum()),
    "mask": (KEEP, lambda w, x: (np.log(x * w[0])[KEEP] ** 2).mean()),
    "where_argument": (KEEP, lambda w, x: np.sum(np.exp(x * w[0]), where=KEEP[:, None])),
    "select": (KEEP, lambda w, x: np.select([KEEP], [np.sqrt(x @ w[0])], 0).sum()),
    "reductions": (KEEP, lambda w, x: np.where(KEEP, np.log(x * w[0]).max(1) + (x * w[1]).prod(1), 0).sum()),
    "products": (KEEP, lambda w, x: np.where(KEEP[:, None], np.tanh(np.sqrt(x) @ w * 0.1) @ w, 0).sum()),
    "right_operand": (KEEP, lambda w, x: np.where(KEEP, (w @ x.T) ** 2, 0).sum()),
    "pairs": (KEEP, lambda w, x: np.where(KEEP & KEEP[:, None], np.sqrt(x @ w @ x.T), 0).sum()),
    "batches": (KEEP, lambda w, x: np.where(KEEP.reshape(2, 3, 1), np.log(x.reshape(2, 3, WIDTH) @ w), 0).sum()),
    "batches_on_the_right": (KEEP, lambda w, x: np.where(KEEP.reshape(2, 1, 3), w @ x.reshape(2, 3, -1).mT, 0).sum()),
    "normalised": (KEEP, _normalised),
    "flattened": (KEEP, lambda w, x: np.where(np.repeat(KEEP, WIDTH), np.log(x @ w).ravel(), 0).sum()),
    "joined": (KEEP, lambda w, x: np.concatenate([np.log(x * w[0]), w])[np.append(KEEP, [True] * WIDTH)].sum()),
    "slice": (FIRST, lambda w, x: np.log(x @ w)[:3].sum()),
    "reversed_slices": (np.arange(ROWS) % 2 == 1, lambda w, x: np.log(x @ w)[::-1][::2].sum()),
    "masked_slice": (KEEP, lambda w, x: np.where(KEEP[:4], np.log(x @ w)[:4, 1], 0).sum()),
    "loop": (FIRST, _in_a_loop),
    "indices": (KEEP, lambda w, x: np.log(x @ w)[SOME, [0, 1, 2, 3]].sum()),
    "masked_indices": (KEEP, lambda w, x: np.where(KEEP[::-1], np.log(x @ w).T[:, np.arange(ROWS)[::-1]], 0).sum()),
    "overwritten": (KEEP, _overwritten),
    "overwritten_tail": (FIRST, _overwritten_tail),
    "written_and_sliced": (FIRST, _written_and_sliced),
    "running_sums": (FIRST, lambda w, x: np.where(FIRST[:, None], np.log(np.cumsum(x * w[0], 0)), 0).sum()),
    "attention": (KEEP, _attention(lambda scores: np.where(KEEP, scores, -np.inf))),
    "added_mask": (KEEP, _attention(lambda scores: (scores + np.where(KEEP, 0, -np.inf).astype(np.float32)) * 0.5)),
    "causal_attention": (FIRST, _causal),
    "linear_attention": (FIRST, _linear_attention),
}


def inputs():
    random = np.random.default_rng(0)
    return random.uniform(0.5, 1.5, (WIDTH, WIDTH)), random.uniform(0.5, 1.5, (ROWS, WIDTH))


def by_differences(loss, arrays, which):
    slopes = np.zeros_like(arrays[which])
    for place in np.ndindex(slopes.shape):
        for sign in (1, -1):
            moved = [x.copy() for x in arrays]
            moved[which][place] += sign * 1e-6
            slopes[place] += sign * loss(*moved) / 2e-6
    return slopes
