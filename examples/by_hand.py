"""Train on the engine alone: Linear + ReLU in (features, batch) layout and float16, with a hand-written backward pass.

python examples/by_hand.py [--gpu]
"""

import argparse

import numpy as np

import exprc
from exprc import ComputeEngine, InitSpec, Tensor, dsl

INPUTS, HIDDEN, BATCH, RATE = 8, 64, 256, 0.1


class Linear:
    def __init__(self, engine: ComputeEngine, inputs: int, outputs: int) -> None:
        self.engine = engine
        self.weight = engine.create_tensor(outputs, inputs, dtype=np.float16, init=InitSpec.normal(0, inputs**-0.5))
        self.bias = engine.create_tensor(outputs, 1, dtype=np.float16)

    def forward(self, x: Tensor) -> Tensor:
        self.x = x
        return self.engine.matmul_with_bias(self.weight, x, self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        """Takes a step against the batch's mean gradient, and gives the input's."""
        below = self.engine.matmul(self.weight, gradient, trans_a=True)
        step = dsl.matmul(gradient, self.x, trans_b=True) * (RATE / BATCH)
        dsl.compute_into(self.engine, dsl.leaf(self.weight) - step, self.weight)
        dsl.compute_into(self.engine, dsl.leaf(self.bias) - dsl.row_reduce_sum(gradient) * (RATE / BATCH), self.bias)
        return below


class ReLU:
    def __init__(self, engine: ComputeEngine) -> None:
        self.engine = engine

    def forward(self, x: Tensor) -> Tensor:
        self.x = x
        return dsl.compute(self.engine, dsl.max(x, 0))

    def backward(self, gradient: Tensor) -> Tensor:
        return dsl.compute(self.engine, dsl.select(dsl.leaf(self.x) > 0, gradient, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="run on a Vulkan device")
    engine = exprc.open_engine("gpu" if parser.parse_args().gpu else "cpu")
    points = np.random.default_rng(0).standard_normal((INPUTS, BATCH))
    x, target = (engine.from_matrix(array, np.float16) for array in (points, abs(points[:1]) - points[1:2]))
    layers = [Linear(engine, INPUTS, HIDDEN), ReLU(engine), Linear(engine, HIDDEN, 1)]
    for step in range(201):
        with engine.batch():  # one submission on the GPU
            flowing = x
            for layer in layers:
                flowing = layer.forward(flowing)
            error = dsl.leaf(flowing) - target
            flowing, loss = dsl.compute(engine, (error, (error * error).mean()), dtype=(np.float16, np.float32))
            for layer in reversed(layers):
                flowing = layer.backward(flowing)
        if step % 50 == 0:
            print(f"step {step}: loss {float(loss):.4f}")


if __name__ == "__main__":
    main()
