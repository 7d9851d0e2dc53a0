"""Random float programs with every kernel form, which round, and so are compared within a tolerance."""

from random import Random

import numpy as np

from exprc import grad, jit
from tests.helpers import softmax

LENGTHS = (1, 2, 3, 5, 8, 15, 17, 32, 33, 70)
# Each takes and gives (batch, rows, columns), and keeps values near 1. `w` is (columns, columns), `b` is (columns,).
STEPS = (
    "np.tanh({x} * {y} + b)",
    "np.arctan({x}) + np.sin({y})",
    "np.arcsinh({x} - b) * 0.5",
    "np.logaddexp({x}, {y}) - 1",
    "np.hypot({x}, 1) - np.cos({y})",
    "np.where(np.arange(x.shape[2]) % {k} == 0, {x}, {y})",
    "softmax({x}, {axis})",
    "({x} - {x}.mean({axis}, keepdims=True)) / np.sqrt({x}.var({axis}, keepdims=True) + 1)",
    "{x}.cumsum({axis}) / x.shape[{axis}]",
    "np.roll({x}, {k}, {axis}) - np.flip({y}, {axis})",
    "{x}[:, np.arange(x.shape[1]) // {k}]",
    "np.tanh({x} @ w / len(w) + b)",
    "{x} @ ({y}.mT @ x) / x[0].size",
    "softmax({x} @ {y}.mT / len(w)) @ x",
    "softmax(np.where(behind >= 0, {x} @ x.mT / len(w), -np.inf)) @ {y}",
    "softmax(np.where((behind >= 0) & (behind < {k}), np.tanh({x} @ {y}.mT / len(w)), -np.inf)) @ {y}",
    "(({x}[..., None] * {y}[..., None, :]).cumsum(1) * x[..., None]).sum(2) / x[0].size",
    "(np.exp(1j * {x}) / (3 + {y} * 1j + b)).imag",
    "abs(np.sqrt({x} + 1j * (2 + {y} * {y}))) - np.angle(4 + np.tanh({x}) + 1j * b)",
    "(({x} + 1j * {y}) @ (w - 0.5j * w.T)).real / len(w)",
    "(({x} + 1j * b) ** 2).cumsum({axis}).imag / x.shape[{axis}]",
)


class SmoothProgram:
    def __init__(self, seed):
        random, numbers = Random(seed), np.random.default_rng(seed)
        shape, names = (random.randint(1, 3), *random.choices(LENGTHS, k=2)), ["x"]
        self.inputs = [numbers.uniform(-1, 1, x).astype("f") for x in (shape, shape[2:] * 2, shape[2:])]
        self.inputs[0] = np.asfortranarray(self.inputs[0]) if random.random() < 0.2 else self.inputs[0]
        lines = ["behind = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])"]
        for step in random.choices(STEPS, k=random.randint(1, 3)):
            chosen = {"x": names[-1], "y": random.choice(names), "k": random.randint(1, 9), "axis": random.randrange(3)}
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {step.format(**chosen)}")
        self.source = "\n    ".join(["def program(x, w, b):", *lines, f"return {names[-1]}"])
        exec(self.source, scope := {"np": np, "softmax": softmax})
        self.function = scope["program"]

    def __str__(self):
        return f"# {self.inputs[0].shape}\n{self.source}"

    def check_values(self, engine):
        expected = self.function(*[x.astype(np.float64) for x in self.inputs])
        np.testing.assert_allclose(jit(self.function, engine=engine)(*self.inputs), expected, 1e-4, 1e-4)

    def check_gradient(self, engine):
        """Against NumPy's finite differences in float64, along one random direction for each input."""
        numbers, wide = np.random.default_rng(0), [x.astype(np.float64) for x in self.inputs]
        weights = numbers.standard_normal(self.inputs[0].shape, "f")

        def loss(x, w, b):
            return (self.function(x, w, b) * weights).sum()

        for number, gradient in enumerate(jit(grad(loss, (0, 1, 2)), engine=engine)(*self.inputs)):
            step = numbers.standard_normal(gradient.shape) * 1e-6
            above, below = (loss(*wide[:number], wide[number] + x, *wide[number + 1 :]) for x in (step, -step))
            terms = gradient * step
            assert abs(terms.sum() - (above - below) / 2) <= 1e-3 * np.linalg.norm(terms) + 1e-10
