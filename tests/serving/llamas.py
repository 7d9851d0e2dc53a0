"""Tiny Llama checkpoints, and the model's formula in NumPy float64."""

import numpy as np

from tests.helpers import softmax
from tests.nn.pretrained.checkpoints import Checkpoint

CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "max_position_embeddings": 160,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "rms_norm_eps": 1e-5,
    "eos_token_id": None,
}
MATRICES = {"q": (24, 40), "k": (12, 40), "v": (12, 40), "o": (40, 24)}
MLP = {"gate": (52, 40), "up": (52, 40), "down": (40, 52)}


class LlamaCheckpoint(Checkpoint):
    def __init__(self, folder, dtype="float32", biased="", **options):
        super().__init__(folder)
        self.config = CONFIG | options
        block = {f"self_attn.{name}_proj.weight": shape for name, shape in MATRICES.items()}
        block |= {f"self_attn.{name}_proj.bias": MATRICES[name][:1] for name in biased}
        block |= {f"mlp.{name}_proj.weight": shape for name, shape in MLP.items()}
        block |= {f"{name}_layernorm.weight": (40,) for name in ("input", "post_attention")}
        shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
        shapes |= {"model.embed_tokens.weight": (259, 40), "model.norm.weight": (40,)}
        shapes |= {} if self.config.get("tie_word_embeddings") else {"lm_head.weight": (259, 40)}
        random = np.random.default_rng(0)
        self.weights = {
            name: random.normal(len(shape) == 1, 0.25, shape).astype(dtype) for name, shape in shapes.items()
        }
        self.write_config()
        self.write_weights(self.weights)

    def logits(self, ids):
        """Without rotary scaling."""
        w = {name.removeprefix("model."): x.astype(np.float64) for name, x in self.weights.items()}
        (batch, time), x = np.shape(ids), w["embed_tokens.weight"][ids]
        turns = np.exp(1j * np.arange(time)[:, None, None] / self.config.get("rope_theta", 1e4) ** (np.arange(3) / 3))
        behind = np.arange(time)[:, None] - np.arange(time)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

        def linear(x, name):
            return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

        for layer in ("layers.0.", "layers.1."):
            y = norm(x, f"{layer}input_layernorm")
            q, k, v = (linear(y, f"{layer}self_attn.{name}").reshape(batch, time, -1, 6) for name in "qkv")
            q, k = ((z[..., :3] + 1j * z[..., 3:]) * turns for z in (q, k))
            scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2).conj()).real / 6**0.5
            shares = softmax(
                np.where((behind >= 0) & (behind < self.config.get("sliding_window", time)), scores, -np.inf)
            )
            x = x + linear(
                np.einsum("bhqk,bkhd->bqhd", shares, v.repeat(2, 2)).reshape(batch, time, 24), f"{layer}self_attn.o"
            )
            gate, up = (
                linear(norm(x, f"{layer}post_attention_layernorm"), f"{layer}mlp.{name}") for name in ("gate", "up")
            )
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}mlp.down")
        return norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T
