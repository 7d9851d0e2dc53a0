"""MiniLM-L6, a BERT of six layers, which gives a vector for each sentence. It has the `state_dict` keys of BERT's."""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library
from examples.sentence_embeddings import EPSILON, HEADS, HIDDEN, LAYERS, POSITIONS, VOCABULARY, WIDTH, MiniLM


def define(library: Library) -> Any:
    return _in_torch() if library.engine is None else MiniLM(library.engine)


def _in_torch() -> Any:
    from torch import nn
    from torch.nn import functional

    class AddAndNorm(nn.Module):
        def __init__(self, inputs: int) -> None:
            super().__init__()
            self.dense, self.LayerNorm = nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH, EPSILON)

        def forward(self, x: Array, residual: Array) -> Array:
            return self.LayerNorm(self.dense(x) + residual)

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            projections = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")})
            self.attention = nn.ModuleDict({"self": projections, "output": AddAndNorm(WIDTH)})
            self.intermediate, self.output = nn.ModuleDict({"dense": nn.Linear(WIDTH, HIDDEN)}), AddAndNorm(HIDDEN)

        def forward(self, x: Array, is_token: Array) -> Array:
            batch, length, _ = x.shape
            heads = [each(x).reshape(batch, length, HEADS, -1).swapaxes(1, 2) for each in self.attention.self.values()]
            mixed = functional.scaled_dot_product_attention(*heads, is_token[:, None, None])
            x = self.attention.output(mixed.swapaxes(1, 2).reshape(batch, length, WIDTH), x)
            return self.output(functional.gelu(self.intermediate.dense(x)), x)

    class Encoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            rows = {"word": VOCABULARY, "position": POSITIONS, "token_type": 2}
            tables = {f"{name}_embeddings": nn.Embedding(count, WIDTH) for name, count in rows.items()}
            self.embeddings = nn.ModuleDict(tables | {"LayerNorm": nn.LayerNorm(WIDTH, EPSILON)})
            self.encoder = nn.ModuleDict({"layer": nn.ModuleList(Layer() for _ in range(LAYERS))})

        def forward(self, ids: Array) -> Array:
            tables, is_token = self.embeddings, ids != 0
            x = tables.word_embeddings(ids) + tables.token_type_embeddings.weight[0]
            x = tables.LayerNorm(x + tables.position_embeddings.weight[: ids.shape[1]])
            for layer in self.encoder.layer:
                x = layer(x, is_token)
            return functional.normalize((x * is_token[..., None]).sum(1))

    return Encoder()
