"""Classify the 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI). Needs exprc[examples]."""

import numpy as np
import training_loop
from sklearn.datasets import load_digits

import exprc
from exprc import nn

BATCH, HELD_OUT = 64, 360


def main() -> None:
    parser = training_loop.parser(__doc__, "digits", steps=400)
    parser.add_argument("--model", choices=("cnn", "mlp", "vit"), default="cnn")
    options = parser.parse_args()
    engine, digits = exprc.open_engine("gpu" if options.gpu else "cpu"), load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order].astype(np.int64)
    if options.model == "cnn":
        model = nn.CNN(8, in_channels=1, num_classes=10, engine=engine)
    elif options.model == "vit":
        model = nn.ViT(8, in_channels=1, num_classes=10, patch_size=2, width=48, layers=3, heads=4, engine=engine)
    else:
        model, images = nn.MLP((64, 128, 64, 10), engine=engine), images.reshape(len(images), -1)

    def batch_at(step: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = np.random.default_rng(step).integers(HELD_OUT, len(images), BATCH)
        return images[chosen], labels[chosen]

    training_loop.train(model, batch_at, 3e-3, options)
    guesses = exprc.jit(model, engine=engine)(images[:HELD_OUT]).argmax(-1)
    print(f"held-out accuracy: {np.mean(guesses == labels[:HELD_OUT]):.1%}")


if __name__ == "__main__":
    training_loop.run(main)
