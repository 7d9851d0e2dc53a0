"""A training step of one LSTM layer with AdamW, against PyTorch's layer, which runs in oneDNN.

The kinds are "layer", which is `nn.LSTM`, and "formula", which is the cell as a user would write it. Every call gives
the same loss to check, because the learning rate is too small to move it.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

import exprc
from bench.contenders import SUBJECT, Call
from bench.networks.expectations import Expected
from exprc import dsl, nn

_LEARNING_RATE = 1e-12


class _OwnCell(nn.Module):
    def __init__(self, weights: dict[str, np.ndarray], engine: exprc.CpuEngine) -> None:
        self.wx = nn.Parameter(weights["weight_ih_l0"].T.copy(), engine=engine)
        self.wh = nn.Parameter(weights["weight_hh_l0"].T.copy(), engine=engine)
        self.bias = nn.Parameter(weights["bias_ih_l0"] + weights["bias_hh_l0"], engine=engine)

    def forward(self, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c = state
            i, f, g, o = np.split(x @ self.wx + h @ self.wh + self.bias, 4, -1)
            c = dsl.sigmoid(f) * c + dsl.sigmoid(i) * np.tanh(g)
            h = dsl.sigmoid(o) * np.tanh(c)
            return (h, c), h

        zeros = np.zeros(xs.shape[1:], np.float32)
        return dsl.scan(step, (zeros, zeros), xs)[1]


def _inputs(shape: tuple[int, int, int]) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Returns the weights under PyTorch's names, the sequences and their targets."""
    rng, width = np.random.default_rng(0), shape[-1]
    weights = {f"weight_{x}_l0": rng.standard_normal((4 * width, width), np.float32) for x in ("ih", "hh")}
    weights |= {f"bias_{x}_l0": rng.standard_normal(4 * width, np.float32) for x in ("ih", "hh")}
    xs = rng.standard_normal(shape, np.float32)
    return {name: array / math.sqrt(width) for name, array in weights.items()}, xs, np.tanh(xs) / 4


def _torch_layer(weights: dict[str, np.ndarray], width: int) -> Any:
    import torch

    layer = torch.nn.LSTM(width, width)
    layer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return layer


def expect(folder: Path, kind: str, shape: tuple[int, int, int]) -> Expected:
    import torch

    weights, xs, targets = _inputs(shape)
    outputs = _torch_layer(weights, shape[-1]).double()(torch.from_numpy(xs).double())[0].detach().numpy()
    # Each weight has a forward product and a gradient, and the recurrent one carries the state's gradient back.
    flops = 5 * 2 * xs.size * 4 * shape[-1]
    moved = 2 * xs.size + 6 * sum(array.size for array in weights.values())
    return Expected([np.asarray(((outputs - targets) ** 2).mean())], flops, 4 * moved)


def build(
    threads: int, target: str | None, contender: str, folder: Path, kind: str, shape: tuple[int, int, int]
) -> Call:
    weights, xs, targets = _inputs(shape)
    if contender == SUBJECT:
        engine = exprc.CpuEngine(threads, target)
        if kind == "layer":
            model = nn.Sequential(layer := nn.LSTM(shape[-1], shape[-1], engine=engine), lambda pair: pair[0])
            layer.load_state_dict(weights)
        else:
            model = _OwnCell(weights, engine)
        return Call(nn.train_step(model, nn.mse_loss, nn.AdamW(model.parameters(), _LEARNING_RATE)), (xs, targets))

    import torch

    torch.set_num_threads(threads)
    layer = _torch_layer(weights, shape[-1])
    optimizer = torch.optim.AdamW(layer.parameters(), _LEARNING_RATE, fused=True)

    @torch.enable_grad()
    def step(xs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(layer(xs)[0], targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Call(step, (torch.from_numpy(xs), torch.from_numpy(targets)))
