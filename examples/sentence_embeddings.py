"""Rank sentences by how close their meaning is to the first one's, with all-MiniLM-L6-v2. Needs exprc[models]."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import exprc
from exprc import dsl, nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY, POSITIONS, WIDTH, HIDDEN, HEADS, LAYERS, EPSILON = 30522, 512, 384, 1536, 12, 6, 1e-12
MOST_TOKENS = 256  # The model's authors cut longer texts here.
SENTENCES = [
    "A man is cooking pasta.",
    "The market fell sharply on Monday.",
    "Someone is making dinner.",
    "A child plays the violin.",
]


class Parts(nn.Module):
    """This only holds layers, so that they get the names that the checkpoint gives them."""

    def __init__(self, /, **parts: object) -> None:
        for name, part in parts.items():
            setattr(self, name, part)


class AddAndNorm(nn.Module):
    def __init__(self, inputs: int, engine: exprc.ComputeEngine) -> None:
        self.dense = nn.Linear(inputs, WIDTH, engine=engine)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPSILON, engine=engine)

    def forward(self, x: dsl.Expr, residual: dsl.Expr) -> dsl.Expr:
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, engine: exprc.ComputeEngine) -> None:
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, engine=engine) for _ in range(3))
        self.softmax = nn.Softmax()

    def forward(self, x: dsl.Expr, is_token: dsl.Expr) -> dsl.Expr:
        batch, length, _ = x.shape
        projected = self.query(x), self.key(x), self.value(x)
        queries, keys, values = (each.reshape(batch, length, HEADS, -1).swapaxes(1, 2) for each in projected)
        scores = np.where(is_token[:, None, None], queries @ keys.mT * (WIDTH // HEADS) ** -0.5, -np.inf)
        return (self.softmax(scores) @ values).swapaxes(1, 2).reshape(batch, length, WIDTH)


class Layer(nn.Module):
    def __init__(self, engine: exprc.ComputeEngine) -> None:
        self.attention = Parts(self=Attention(engine), output=AddAndNorm(WIDTH, engine))
        self.intermediate = Parts(dense=nn.Linear(WIDTH, HIDDEN, engine=engine), activation=nn.GELU())
        self.output = AddAndNorm(HIDDEN, engine)

    def forward(self, x: dsl.Expr, is_token: dsl.Expr) -> dsl.Expr:
        x = self.attention.output(self.attention.self(x, is_token), x)
        return self.output(self.intermediate.activation(self.intermediate.dense(x)), x)


class MiniLM(nn.Module):
    """This BERT encoder maps token ids (batch, length), padded with 0, to a vector of length 1 for each sentence."""

    def __init__(self, engine: exprc.ComputeEngine) -> None:
        self.embeddings = Parts(
            word_embeddings=nn.Embedding(VOCABULARY, WIDTH, engine=engine),
            position_embeddings=nn.Embedding(POSITIONS, WIDTH, engine=engine),
            token_type_embeddings=nn.Embedding(2, WIDTH, engine=engine),
            LayerNorm=nn.LayerNorm(WIDTH, EPSILON, engine=engine),
        )
        self.encoder = Parts(layer=[Layer(engine) for _ in range(LAYERS)])

    def forward(self, ids: np.ndarray) -> dsl.Expr:
        tables, is_token = self.embeddings, ids != 0
        x = tables.word_embeddings(ids) + tables.token_type_embeddings.weight[0]
        x = tables.LayerNorm(x + tables.position_embeddings.weight[: ids.shape[1]])
        for layer in self.encoder.layer:
            x = layer(x, is_token)
        total = (x * is_token[..., None]).sum(1)
        return total * dsl.rsqrt((total * total).sum(-1, keepdims=True))


def load(engine: exprc.ComputeEngine) -> MiniLM:
    model, weights = MiniLM(engine), load_file(hf_hub_download(NAME, "model.safetensors"))
    model.load_state_dict({name: weights[name] for name in model.state_dict()})  # The file has an unused head too.
    return nn.freeze(model)


def token_ids(sentences: list[str]) -> np.ndarray:
    description = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())
    description["padding"], description["truncation"]["max_length"] = None, MOST_TOKENS
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Version 1.0 needs this.
    rows = [list(tokenizer.encode(sentence).ids) for sentence in sentences]
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    embed = exprc.jit(load(exprc.open_engine("gpu" if options.gpu else "cpu")))
    vectors = embed(token_ids(options.sentences))
    for similarity, sentence in sorted(zip(vectors @ vectors[0], options.sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
