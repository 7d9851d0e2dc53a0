"""Writes the fixtures of the installed exprc's checkpoint format: `python write.py FOLDER`.

Stored ones are never written again. Those of format 1 come from commit aa94bcc, and `1.safetensors` is older still.
"""

import sys
import types
from pathlib import Path

import numpy as np

from exprc import nn
from exprc.nn.checkpoints.saving import FORMAT

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 3
Y = X[:, :2] * 2


def narrow(engine=None):
    layers = nn.Linear(3, 2, engine=engine), nn.BatchNorm(2, engine=engine), nn.Dropout(0.3, engine=engine)
    model = nn.Sequential(*layers).set_precision(nn.PrecisionProfile.bfloat16())
    return model, nn.AdamW(model.parameters(), 0.05)


def scaled(engine=None):
    model = nn.Linear(3, 2, engine=engine).set_precision(nn.PrecisionProfile.master_weights())
    return model, nn.SGD(model.parameters(), 0.01, momentum=0.9)


def hidden(engine=None):
    """Format 1 sees neither `parts`, nor the first of the two keys that are spelt alike."""
    model = nn.Linear(3, 2, engine=engine)
    model.parts = types.SimpleNamespace(gain=nn.Parameter([7.0], engine=engine))
    model.keyed = {1: nn.Parameter([1.0], engine=engine), "1": nn.Parameter([2.0], engine=engine)}
    trained = [x for x in model.parameters() if x is not model.keyed[1]]
    return model, nn.SGD(trained, 0.01, momentum=0.9)


def write(path, model, optimizer, batches, accumulate):
    step = nn.train_step(model, nn.mse_loss, optimizer, accumulate=accumulate)
    for x in batches:
        step(x, Y)
    nn.save(path, model, optimizer)


if __name__ == "__main__":
    folder, spoiled = Path(sys.argv[1]), X * np.nan
    write(folder / f"{FORMAT}-narrow.safetensors", *narrow(), [X] * 5, 2)
    write(folder / f"{FORMAT}-scaled.safetensors", *scaled(), [X, X, spoiled], 2)
    write(folder / f"{FORMAT}-hidden.safetensors", *hidden(), [X] * 3, 1)
