"""Train a GPT on the characters of a text file, and have it write more. Needs exprc[examples]."""

import codecs
from pathlib import Path

import numpy as np
import training_loop

import exprc
from exprc import nn

CONTEXT, WIDTH, LAYERS, HEADS = 64, 128, 3, 4


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return path.read_text(encoding)
    except UnicodeDecodeError:
        return path.read_text("cp1252", errors="replace")


def main() -> None:
    parser = training_loop.parser(__doc__, "char_gpt", steps=1000)
    parser.add_argument("text", type=Path)
    parser.add_argument("--linear", action="store_true", help="use ReLU linear attention")
    parser.add_argument("--batch", type=int, default=16, help="passages in a step (default: %(default)s)")
    parser.add_argument("--sample", type=int, default=300, help="characters to write (default: %(default)s)")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error("--batch must be 1 or more")
    alphabet, ids = np.unique(np.frombuffer(read_text(options.text).encode("utf-32-le"), "<u4"), return_inverse=True)
    if len(ids) <= CONTEXT or len(alphabet) < 2:
        parser.error(f"{options.text} needs over {CONTEXT} characters, of two kinds or more")
    engine = exprc.open_engine("gpu" if options.gpu else "cpu")
    if options.linear:
        model = nn.LinearGPT(len(alphabet), WIDTH, LAYERS, HEADS, engine=engine)
    else:
        model = nn.GPT(len(alphabet), CONTEXT, WIDTH, LAYERS, HEADS, engine=engine)

    def batch_at(step: int) -> tuple[np.ndarray, np.ndarray]:
        places = np.random.default_rng(step).integers(0, len(ids) - CONTEXT, (options.batch, 1)) + np.arange(CONTEXT)
        return ids[places], ids[places + 1]

    training_loop.train(model, batch_at, 3e-3, options)
    predict, written, random = exprc.jit(model, engine=engine), list(ids[:CONTEXT]), np.random.default_rng(0)
    for _ in range(options.sample):
        logits = predict(np.array([written[-CONTEXT:]]))[0, -1]
        written.append(np.argmax(logits / 0.8 + random.gumbel(size=len(alphabet))))  # a draw from the softmax
    print("".join(map(chr, alphabet[written])))


if __name__ == "__main__":
    training_loop.run(main)
