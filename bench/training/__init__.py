"""The training row: one AdamW step of a small GPT. Each module builds it with one library, from the same weights."""

from collections.abc import Iterator

import numpy as np

VOCABULARY, TIME, WIDTH, LAYERS, HEADS, BATCH = 256, 128, 256, 4, 4, 8
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


def batch() -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (BATCH, TIME + 1))
    return ids[:, :-1].copy(), ids[:, 1:].copy()


def weights() -> Iterator[tuple[str, np.ndarray]]:
    """One at a time, so that they add little to the peak of memory. The names are those of `exprc.nn.GPT`."""
    shapes = {
        "positions.weight": (TIME, WIDTH),
        "tokens.weight": (VOCABULARY, WIDTH),
        "head.weight": (VOCABULARY, WIDTH),
    }
    layers = {"norm.": (WIDTH,)}
    for number in range(LAYERS):
        block = {
            "norm1.": (WIDTH,),
            "attention.in_proj_": (3 * WIDTH, WIDTH),
            "attention.out_proj.": (WIDTH, WIDTH),
            "norm2.": (WIDTH,),
        }
        block |= {"feed_forward.linear1.": (4 * WIDTH, WIDTH), "feed_forward.linear2.": (WIDTH, 4 * WIDTH)}
        layers |= {f"blocks.{number}.{name}": shape for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    random = np.random.default_rng(1)
    for name, shape in shapes.items():
        yield name, random.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1 and name.endswith("weight"))
