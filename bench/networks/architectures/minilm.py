"""MiniLM-L6, a BERT of six layers, which gives a vector for each sentence. It has the `state_dict` keys of BERT's."""

from typing import Any

from bench.formulas import Array
from bench.networks.architectures import Library
from examples.sentence_embeddings import EPSILON, HEADS, HIDDEN, LAYERS, POSITIONS, VOCABULARY, WIDTH, MiniLM


def define(library: Library) -> Any:
    return _in_torch() if library.engine is None else MiniLM(library.engine)


def _in_torch() -> Any:
    import torch
    from torch import nn
    from torch.nn import functional

    class Attention(torch.autograd.Function):
        """This is exported as ONNX Runtime's fused operator, which its optimiser does not find in the plain graph."""

        @staticmethod
        def forward(context: Any, *operands: Array) -> Array:
            return attend(*operands)

        @staticmethod
        def symbolic(graph: Any, q: Any, k: Any, v: Any, is_token: Any) -> Any:
            no_bias = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
            mask = graph.op("Cast", is_token, to_i=int(torch.onnx.TensorProtoDataType.INT32))
            fused = graph.op("com.microsoft::MultiHeadAttention", q, k, v, no_bias, mask, num_heads_i=HEADS)
            return fused.setType(q.type())

    def attend(q: Array, k: Array, v: Array, is_token: Array) -> Array:
        heads = [each.unflatten(-1, (HEADS, -1)).swapaxes(1, 2) for each in (q, k, v)]
        return functional.scaled_dot_product_attention(*heads, is_token[:, None, None]).swapaxes(1, 2).flatten(2)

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
            mix = Attention.apply if torch.onnx.is_in_onnx_export() else attend
            x = self.attention.output(mix(*[each(x) for each in self.attention.self.values()], is_token), x)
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
