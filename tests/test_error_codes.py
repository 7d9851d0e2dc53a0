"""Refusals that no other test meets."""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, dsl, nn
from tests.helpers import floats, refused

X = floats(2, 3)


def nested(depth):
    return X if depth == 0 else [nested(depth - 1)]


def reshaped_later():
    expr = dsl.leaf(array := X.copy()) + 1
    array.resize((3, 2), refcheck=False)
    dsl.compute(CpuEngine(), expr)


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("bad-model-name", lambda: nn.load_pretrained(3)),
        ("bad-option", lambda: nn.BatchNorm(3, momentum=None)),
        ("bad-positions", lambda: nn.SelfAttention(4, 2, positions="rotary")),
        ("bad-probability", lambda: nn.Dropout(2)),
        ("bad-probability", lambda: nn.cross_entropy(X, X, label_smoothing=2)),
        ("bad-reduction", lambda: nn.mse_loss(X, X, reduction="all")),
        ("bad-state-dict", lambda: nn.Linear(2, 2).load_state_dict([])),
        ("leaf-changed", reshaped_later),
        ("nesting-limit", lambda: exprc.grad(len)(nested(70))),
        ("no-forward", lambda: nn.Module()(X)),
        ("no-length", lambda: len(dsl.leaf(X).sum())),
        ("not-a-function", lambda: exprc.jit(CpuEngine())),
        ("not-a-pair", lambda: exprc.grad(np.sum, has_aux=True)(X)),
        ("not-a-tensor", lambda: CpuEngine().write(X, X)),
        ("nothing-to-check", lambda: exprc.gradcheck(CpuEngine(), np.sum, np.arange(3))),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_has_its_code(code, call):
    with refused(ExprcError, code):
        call()
