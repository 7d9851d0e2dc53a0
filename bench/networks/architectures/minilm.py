"""MiniLM-L6, a BERT of six layers, which gives the mean of its tokens' last states."""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library

VOCABULARY = 30522
_POSITIONS, _WIDTH, _HIDDEN, _HEADS, _LAYERS = 512, 384, 1536, 12, 6
_EPSILON = 1e-12


def define(library: Library) -> Any:
    nn = library.nn

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.query, self.key, self.value, self.output = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
            self.feed_forward = nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _WIDTH))
            self.norm1, self.norm2 = nn.LayerNorm(_WIDTH, _EPSILON), nn.LayerNorm(_WIDTH, _EPSILON)

        def forward(self, x: Array) -> Array:
            batch, length, _ = x.shape
            projected = self.query(x), self.key(x), self.value(x)
            mixed = library.attention(*(each.reshape(batch, length, _HEADS, -1).swapaxes(1, 2) for each in projected))
            x = self.norm1(x + self.output(mixed.swapaxes(1, 2).reshape(batch, length, _WIDTH)))
            return self.norm2(x + self.feed_forward(x))

    class MiniLM(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.positions = nn.Embedding(VOCABULARY, _WIDTH), nn.Embedding(_POSITIONS, _WIDTH)
            self.norm = nn.LayerNorm(_WIDTH, _EPSILON)
            self.layers = nn.Sequential(*(Layer() for _ in range(_LAYERS)))

        def forward(self, ids: Array) -> Array:
            return self.layers(self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]])).mean(1)

    return MiniLM()
