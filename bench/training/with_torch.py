"""PyTorch, with its fused attention and its fused AdamW."""

from collections.abc import Callable

import torch
from torch.nn import functional

from bench import training


def _loss(weights: dict[str, torch.Tensor], ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}weight"], weights.get(f"{name}bias"))

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}weight"], weights[f"{name}bias"])

    x = functional.embedding(ids, weights["tokens.weight"]) + weights["positions.weight"]
    for block in (f"blocks.{number}." for number in range(training.LAYERS)):
        projected = linear(f"{block}attention.in_proj_", norm(f"{block}norm1.", x))
        heads = [part.unflatten(-1, (training.HEADS, -1)).transpose(1, 2) for part in projected.chunk(3, -1)]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(f"{block}attention.out_proj.", mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(linear(f"{block}feed_forward.linear1.", norm(f"{block}norm2.", x)))
        x = x + linear(f"{block}feed_forward.linear2.", hidden)
    return functional.cross_entropy(linear("head.", norm("norm.", x)).flatten(0, 1), targets.flatten())


def build(threads: int, target: str | None) -> Callable[[], float]:
    torch.set_num_threads(threads)
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in training.weights()}
    optimizer = torch.optim.AdamW(
        weights.values(), training.LEARNING_RATE, weight_decay=training.WEIGHT_DECAY, fused=True
    )
    batch = [*map(torch.from_numpy, training.batch())]

    @torch.enable_grad()
    def step() -> float:
        loss = _loss(weights, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


# The first optimizer imports much of PyTorch, whose memory would otherwise count as the step's.
torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
