"""This module has small whole models. Each gives logits."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, Expr
from exprc.errors import ShapeError
from exprc.nn.layers.activations import FeedForward, ReLU
from exprc.nn.layers.attention import CausalAttention, LinearAttention, SelfAttention
from exprc.nn.layers.basic import Dropout, Embedding, Flatten, Linear, Sequential
from exprc.nn.layers.checks import sizes_of
from exprc.nn.layers.convolutions import Conv2d
from exprc.nn.layers.images import PatchEmbedding
from exprc.nn.layers.norms import BatchNorm, LayerNorm
from exprc.nn.layers.pooling import MaxPool2d
from exprc.nn.layers.positions import LearnedPositions
from exprc.nn.module import Module


class MLP(Sequential):
    """An MLP has a linear layer from each of `sizes` to the next, with ReLU between them."""

    def __init__(
        self, sizes: Sequence[int], *, dtype: DTypeLike = np.float32, engine: ComputeEngine | None = None
    ) -> None:
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ShapeError(
                "bad-size", f"an MLP needs the sizes of its input, any hidden layers and its output, not {sizes!r}."
            )
        layers: list[Module] = []
        for before, after in itertools.pairwise(sizes):
            if layers:
                layers.append(ReLU())
            layers.append(Linear(before, after, dtype=dtype, engine=engine))
        super().__init__(*layers)


class CNN(Sequential):
    """A CNN has a 3×3 convolution, BatchNorm, ReLU and 2×2 pooling for each of `channels`, and then a linear layer."""

    def __init__(
        self,
        image_size: int | Sequence[int],
        in_channels: int,
        num_classes: int,
        channels: Sequence[int] = (16, 32),
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        options: dict[str, Any] = {"dtype": dtype, "engine": engine}
        layers, widths = list[Module](), (in_channels, *channels)
        for before, after in itertools.pairwise(widths):
            layers += [
                Conv2d(before, after, 3, padding=1, bias=False, **options),
                BatchNorm(after, **options),
                ReLU(),
                MaxPool2d(2),
            ]
        height, width = (
            length >> len(channels) for length in sizes_of("image_size", image_size, 2, 1 << len(channels))
        )
        super().__init__(*layers, Flatten(), Linear(widths[-1] * height * width, num_classes, **options))


class _Block(Module):
    """A _Block is one layer of a transformer: attention and a feed-forward block, each after a norm."""

    def __init__(
        self, attention: type[SelfAttention | LinearAttention], width: int, heads: int, dropout: float, **options: Any
    ) -> None:
        self.norm1, self.attention = LayerNorm(width, **options), attention(width, heads, **options)
        self.norm2, self.feed_forward = LayerNorm(width, **options), FeedForward(width, **options)
        self.dropout = Dropout(dropout, engine=options["engine"])

    def forward(self, x: Expr) -> Expr:
        return self.after_attention(x, self.attention(self.norm1(x)))

    def after_attention(self, x: Expr, attended: Expr) -> Expr:
        """Return the block's output, given its input and what its attention has made of that."""
        x = x + self.dropout.forward(attended)
        return x + self.dropout.forward(self.feed_forward.forward(self.norm2(x)))


class ViT(Module):
    """A ViT is a transformer over an image's patches, which classifies their mean."""

    def __init__(
        self,
        image_size: int | Sequence[int],
        in_channels: int,
        num_classes: int,
        patch_size: int,
        width: int,
        layers: int,
        heads: int,
        dropout: float = 0.0,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        options: dict[str, Any] = {"dtype": dtype, "engine": engine}
        self.patches = PatchEmbedding(in_channels, width, patch_size, **options)
        down, across = (length // patch_size for length in sizes_of("image_size", image_size, 2, patch_size))
        self.positions = LearnedPositions(down * across, width, **options)
        self.blocks = Sequential(*(_Block(SelfAttention, width, heads, dropout, **options) for _ in range(layers)))
        self.norm, self.head = LayerNorm(width, **options), Linear(width, num_classes, **options)

    def forward(self, images: Any) -> Expr:
        return self.head.forward(self.norm(self.blocks(self.positions(self.patches(images)))).mean(-2))


class _LanguageModel(Module):
    def __init__(
        self, attention: Any, vocab_size: int, width: int, layers: int, heads: int, dropout: float, **options: Any
    ) -> None:
        self.tokens = Embedding(vocab_size, width, **options)
        self.blocks = Sequential(*(_Block(attention, width, heads, dropout, **options) for _ in range(layers)))
        self.norm, self.head = LayerNorm(width, **options), Linear(width, vocab_size, bias=False, **options)


class GPT(_LanguageModel):
    """A GPT maps token ids (…, time) to the logits of each next token, for a time of up to `context`."""

    def __init__(
        self,
        vocab_size: int,
        context: int,
        width: int,
        layers: int,
        heads: int,
        dropout: float = 0.0,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.positions = LearnedPositions(context, width, dtype=dtype, engine=engine)
        super().__init__(CausalAttention, vocab_size, width, layers, heads, dropout, dtype=dtype, engine=engine)
        table = self.tokens.weight.data
        table.engine.scale_inplace(table, 0.02)  # as small as the positions' vectors

    def forward(self, ids: Any) -> Expr:
        return self.head.forward(self.norm(self.blocks(self.positions(self.tokens(ids)))))


class LinearGPT(_LanguageModel):
    """A LinearGPT is a GPT with `LinearAttention`, which takes sequences of any length."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        dropout: float = 0.0,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(LinearAttention, vocab_size, width, layers, heads, dropout, dtype=dtype, engine=engine)

    def forward(self, ids: Any) -> Expr:
        return self.head.forward(self.norm(self.blocks(self.tokens(ids))))

    def step(self, ids: Any, states: Sequence[Any] | None = None) -> tuple[Expr, list[Any]]:
        """Decode the next tokens. Return their logits, and the states to pass with the tokens after them."""
        x = self.tokens(ids)
        next_states = []
        for block, state in zip(self.blocks, states or [None] * len(self.blocks), strict=True):
            attended, next_state = block.attention.step(block.norm1(x), state)
            x = block.after_attention(x, attended)
            next_states.append(next_state)
        return self.head.forward(self.norm(x)), next_states
