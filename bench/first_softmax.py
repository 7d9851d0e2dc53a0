"""The program whose start is timed. It is also the source that its registry is scanned from."""

import numpy as np

import exprc


@exprc.anchor(exprc.Spec((8, 64)))
@exprc.jit
def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


if __name__ == "__main__":
    assert abs(softmax(np.ones((32, 256), np.float32)).sum() - 32) < 1e-3
