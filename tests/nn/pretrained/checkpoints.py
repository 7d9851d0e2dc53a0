"""Tiny GPT-2 checkpoints, and the model's formula in NumPy float64."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 259,
    "n_positions": 24,
    "n_embd": 12,
    "n_head": 3,
    "n_layer": 2,
    "eos_token_id": None,
}
MERGES = ["h e", "l l"]


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def vocabulary():
    """A token for each byte, whose id is the byte, in GPT-2's spelling. Then two merges and the end of text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    tokens = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    return tokens | {"he": 256, "ll": 257, "<|endoftext|>": 258}


def random_weights(config):
    random, width = np.random.default_rng(0), config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    shapes = {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    matrices = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    parts = {"ln_1": (width,), "ln_2": (width,), **matrices}
    layers = {f"h.{n}.{part}": shape for n in range(config["n_layer"]) for part, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    shapes = {f"transformer.{name}": shape for name, shape in shapes.items()}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = shapes["transformer.wte.weight"]
    weights = {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["transformer.ln_f.bias"] *= 0.1  # or one token wins whatever the prompt
    return weights


class Checkpoint:
    def __init__(self, folder: Path, **options):
        self.folder, self.config = folder, CONFIG | options
        self.weights = random_weights(self.config)
        self.write_config()
        self.write_weights(self.weights)
        (folder / "vocab.json").write_text(json.dumps(vocabulary()))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]))

    def write_config(self, **changes):
        (self.folder / "config.json").write_text(json.dumps(self.config | changes, indent=2))

    def write_weights(self, weights):
        save_file(weights, self.folder / "model.safetensors")

    def shard(self):
        (self.folder / "model.safetensors").unlink()
        places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(self.weights)}
        for shard in set(places.values()):
            save_file({name: x for name, x in self.weights.items() if places[name] == shard}, self.folder / shard)
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def logits(self, ids, activation=gelu_tanh):
        config = self.config
        w = {name.removeprefix("transformer."): x.astype(np.float64) for name, x in self.weights.items()}

        def norm(x, name):
            deviation = np.sqrt(x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5))
            return (x - x.mean(-1, keepdims=True)) / deviation * w[f"{name}.weight"] + w[f"{name}.bias"]

        def linear(x, name):
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        batch, time = np.shape(ids)
        x = w["wte.weight"][ids] + w["wpe.weight"][:time]
        for n in range(config["n_layer"]):
            parts = np.split(linear(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn"), 3, -1)
            q, k, v = (part.reshape(batch, time, config["n_head"], -1) for part in parts)
            scores = np.einsum("bqhd,bkhd->bhqk", q, k)
            scores /= math.sqrt(q.shape[-1]) if config.get("scale_attn_weights", True) else 1
            scores /= n + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
            shares = np.exp(scores) * np.tri(time)
            mixed = np.einsum("bhqk,bkhd->bqhd", shares / shares.sum(-1, keepdims=True), v)
            x = x + linear(mixed.reshape(x.shape), f"h.{n}.attn.c_proj")
            x = x + linear(activation(linear(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")), f"h.{n}.mlp.c_proj")
        return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T

    def greedy(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.logits([ids])[0, -1].argmax()))
        return ids[len(prompt) :]
