"""This module chooses the next token from its logits, on the host: the likeliest, or one drawn by probability."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exprc.errors import ArgumentError
from exprc.serving.checks import whole_number


@dataclass(frozen=True)
class Sampling:
    """These are a request's sampling options. A temperature of 0 is greedy, and `top_k=0` or `top_p=1` cuts nothing."""

    temperature: float
    top_k: int
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float | np.number) and 0 <= self.temperature < math.inf):
            raise ArgumentError("bad-option", f"temperature must be a number from 0 up, not {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float | np.number) and 0 < self.top_p <= 1):
            raise ArgumentError("bad-option", f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        whole_number("top_k", self.top_k, 0)
        if self.seed is not None:
            whole_number("seed", self.seed, 0)

    def choose(self, logits: NDArray[np.float32], draw: float) -> int:
        """Return the token that `draw`, a uniform random number in [0, 1), selects.

        The temperature applies first, then top-k and then top-p, as in transformers.
        """
        best = int(logits.argmax())
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        if 0 < self.top_k < len(logits):
            lowest_kept_logit = np.partition(logits, -self.top_k)[-self.top_k]
            weights[logits < lowest_kept_logit] = 0
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            sums = descending.cumsum()
            lowest_kept_weight = descending[np.searchsorted(sums, self.top_p * sums[-1])]
            weights[weights < lowest_kept_weight] = 0
        sums = weights.cumsum()
        return int(np.searchsorted(sums, draw * sums[-1], "right"))
