"""What a narrow KV cache costs in quality, on a text file: python -m bench.serving.cache_quality FILE

The first 4,096 tokens are fed in windows of 512. Each window's tokens from the 17th on are predicted one at a time.
"""

import sys
from pathlib import Path

import numpy as np

from bench.serving import MODELS
from exprc import nn
from exprc.serving import Generator
from exprc.serving.steps import Feed

WINDOWS, LENGTH, FIRST = 8, 512, 16


def predictions(generator: Generator, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability of each true token, and the likeliest token."""
    ids = np.reshape(generator.tokenizer.encode(text)[: WINDOWS * LENGTH], (WINDOWS, LENGTH))
    tables, scores, choices = 1 + np.arange(generator.total_blocks).reshape(WINDOWS, -1), [], []
    for start, stop in zip((0, *range(FIRST, LENGTH)), range(FIRST, LENGTH), strict=False):
        logits = generator._stepper.logits([Feed(x[start:stop], start, y) for x, y in zip(ids, tables, strict=True)])
        shifted = logits - logits.max(-1, keepdims=True)
        scores.append(shifted[np.arange(WINDOWS), ids[:, stop]] - np.log(np.exp(shifted).sum(-1)))
        choices.append(logits.argmax(-1))
    return np.array(scores), np.array(choices)


def main(text: str) -> None:
    for title, name in MODELS.items():
        model, results = nn.load_pretrained(name), {}
        for dtype in ("float32", "float16", "fp8"):
            generator = Generator(model, kv_dtype=dtype, cache_tokens=WINDOWS * LENGTH)
            scores, choices = results[dtype] = predictions(generator, text)
            agreement, perplexity = np.mean(choices == results["float32"][1]), np.exp(-scores.mean())
            print(f"| {title} | {dtype} | {generator.cache_bytes / 1e6:.0f} | {perplexity:.3f} | {agreement:.1%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).read_text("utf-8-sig")) if len(sys.argv) == 2 else sys.exit(__doc__)
