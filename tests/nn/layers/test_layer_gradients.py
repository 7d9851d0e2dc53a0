"""Every layer, loss and model: its gradients, and that a sample does not depend on the rest of its batch."""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, dsl, gradcheck, nn
from tests.helpers import assert_close, floats, refused, value
from tests.stacks import slow_on_every_engine, slow_on_gpus, slow_on_other_stacks, sweep_on_gpus

SEQUENCES, IMAGES, IDS = floats(3, 5, 8), floats(3, 2, 6, 4), np.arange(15).reshape(3, 5) % 7
PADDING = np.arange(5) >= np.array([[5], [3], [4]])

# Each takes `engine` and `dtype`, and comes with its inputs.
CASES = {
    "Linear": (lambda **at: nn.Linear(8, 3, **at), SEQUENCES),
    "BitLinear": (lambda **at: nn.BitLinear(8, 3, **at), SEQUENCES),
    "Embedding": (lambda **at: nn.Embedding(9, 4, **at), IDS),
    "Dropout": (lambda dtype, engine: nn.Dropout(0.4, engine=engine), SEQUENCES),
    **{
        name: (lambda name=name, **at: getattr(nn, name)(), SEQUENCES)
        for name in (
            "ReLU",
            "GELU",
            "SiLU",
            "SwiGLU",
            "SquaredReLUGLU",
            "Softmax",
            "Flatten",
            "SinusoidalPositions",
            "RotaryPositions",
        )
    },
    "ALiBi": (lambda **at: nn.ALiBi(), IMAGES),
    "LearnedPositions": (lambda **at: nn.LearnedPositions(7, 8, **at), SEQUENCES),
    "LayerNorm": (lambda **at: nn.LayerNorm((5, 8), **at), SEQUENCES),
    "RMSNorm": (lambda **at: nn.RMSNorm(8, 1e-6, **at), SEQUENCES),
    "BatchNorm": (lambda **at: nn.BatchNorm(2, **at), IMAGES),
    "FeedForward": (lambda **at: nn.FeedForward(8, 5, nn.SwiGLU(), **at), SEQUENCES),
    "Sequential": (lambda **at: nn.Sequential(tied := nn.Linear(8, 8, **at), nn.GELU("tanh"), tied), SEQUENCES),
    "Conv1d": (lambda **at: nn.Conv1d(2, 4, 2, padding="same", groups=2, **at), floats(3, 2, 5)),
    "Conv2d": (lambda **at: nn.Conv2d(2, 3, (3, 2), (2, 1), (2, 1), (1, 2), **at), IMAGES),
    "ConvTranspose2d": (lambda **at: nn.ConvTranspose2d(2, 3, (3, 2), 2, 1, (1, 0), **at), IMAGES),
    "MaxPool2d": (lambda **at: nn.MaxPool2d(3, 2, 1), IMAGES),
    "AvgPool2d": (lambda **at: nn.AvgPool2d(3, 2, 1, True, False), IMAGES),
    "AdaptiveAvgPool2d": (lambda **at: nn.AdaptiveAvgPool2d((4, None)), IMAGES),
    "Upsample": (lambda **at: nn.Upsample(scale_factor=1.5, mode="bilinear"), IMAGES),
    "GroupNorm": (lambda **at: nn.GroupNorm(1, 2, **at), IMAGES),
    "PatchEmbedding": (lambda **at: nn.PatchEmbedding(2, 5, (3, 2), **at), IMAGES),
    "SelfAttention": (
        lambda **at: nn.SelfAttention(8, 4, num_kv_heads=2, positions=nn.ALiBi(), **at),
        SEQUENCES,
        PADDING,
    ),
    "CausalAttention": (
        lambda **at: nn.CausalAttention(8, 2, num_kv_heads=1, positions=nn.RotaryPositions(), **at),
        SEQUENCES,
    ),
    "CrossAttention": (
        lambda **at: nn.CrossAttention(8, 2, **at),
        floats(3, 2, 8),
        SEQUENCES,
        PADDING,
        floats(3, 2, 5),
    ),
    "LinearAttention": (lambda **at: nn.LinearAttention(8, 2, num_kv_heads=1, **at), SEQUENCES, IDS % 3 == 0),
    "LSTM": (lambda **at: nn.Sequential(nn.LSTM(8, 3, batch_first=True, **at), lambda pair: pair[0]), SEQUENCES),
    "GRU": (lambda **at: nn.Sequential(nn.GRU(8, 3, batch_first=True, **at), lambda pair: pair[0]), SEQUENCES),
    "MLP": (lambda **at: nn.MLP((8, 6, 3), **at), SEQUENCES),
    "CNN": (lambda **at: nn.CNN((6, 4), 2, 3, (3, 2), **at), IMAGES),
    "ViT": (lambda **at: nn.ViT((6, 4), 2, 3, 2, 4, 1, 2, **at), IMAGES),
    "GPT": (lambda **at: nn.GPT(7, 6, 4, 1, 2, 0.1, **at), IDS),
    "LinearGPT": (lambda **at: nn.LinearGPT(7, 8, 1, 1, **at), IDS),
}
LOSSES = {
    "mse": (nn.mse_loss, SEQUENCES, floats(3, 5, 8, seed=1), PADDING[..., None]),
    "classes": (lambda *x: nn.cross_entropy(*x, label_smoothing=0.1, ignore_index=2), SEQUENCES, IDS, ~PADDING),
    "probabilities": (nn.cross_entropy, SEQUENCES, abs(floats(3, 5, 8, seed=1))),
}


def in_float64(inputs):
    return [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]


def test_no_layer_is_left_out():
    classes = [getattr(nn, name) for name in nn.__all__]
    assert set(CASES) == {x.__name__ for x in classes if isinstance(x, type) and issubclass(x, nn.Module)} - {
        "Module",
        "Decoder",
    }


@pytest.mark.parametrize("name", CASES)
def test_layers_in_float64(name):
    build, *inputs = CASES[name]
    engine = CpuEngine()
    assert gradcheck(engine, build(engine=engine, dtype=np.float64), *in_float64(inputs))


# The large models are made of the other layers, are checked in float64 above, and train in `tests/nn/test_training.py`.
IN_FLOAT32 = (
    dict.fromkeys(["CNN", "ViT", "GPT", "LinearGPT"], slow_on_every_engine)
    | dict.fromkeys(["SelfAttention", "CrossAttention"], slow_on_gpus)
    | dict.fromkeys(["CausalAttention", "LinearAttention"], (slow_on_other_stacks, sweep_on_gpus))
    | dict.fromkeys(["LSTM", "GRU", "AvgPool2d", "AdaptiveAvgPool2d", "Upsample", "GroupNorm"], sweep_on_gpus)
)


@pytest.mark.parametrize("name", [pytest.param(name, marks=IN_FLOAT32.get(name, ())) for name in CASES])
def test_layers_in_float32(engine, name):
    build, *inputs = CASES[name]
    assert gradcheck(engine, build(engine=engine, dtype=np.float32), *inputs)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(engine, name):
    loss, *inputs = LOSSES[name]
    assert gradcheck(CpuEngine(), loss, *in_float64(inputs)) and gradcheck(engine, loss, *inputs)


@pytest.mark.parametrize("name", CASES)
def test_each_sample_is_as_when_alone(name):
    build, *inputs = CASES[name]
    layer = build(engine=(engine := CpuEngine()), dtype=np.float32).eval()
    whole = value(engine, layer(*inputs))
    assert whole.dtype == np.float32
    assert_close(value(engine, layer(*(x[1:2] for x in inputs))), whole[1:2])


class Scale(nn.Module):
    def __init__(self, engine, error):
        self.weight, self.error = nn.Parameter(floats(8), engine=engine), error

    def forward(self, x):
        return dsl.sin(x) * self.weight

    def backward(self, gradient, x):
        return gradient * dsl.cos(x) * self.weight, (gradient * dsl.sin(x)).sum((0, 1)) + self.error


def test_a_hand_written_backward_is_used_and_checked(engine):
    assert gradcheck(engine, nn.Sequential(nn.Linear(8, 8, engine=engine), Scale(engine, 0)), SEQUENCES)
    with refused(ExprcError, "gradient-mismatch", "1.weight is wrong"):
        gradcheck(engine, nn.Sequential(nn.ReLU(), Scale(engine, 1)), SEQUENCES)
    model = Scale(engine, 100)
    expected = np.sin(SEQUENCES).sum((0, 1)) + 100
    assert_close(exprc.grad(lambda model, x: model(x).sum())(model, SEQUENCES)["weight"], expected)
    nn.train_step(model, lambda output, _: output.sum(), nn.SGD(model.parameters(), 1))(SEQUENCES, IDS)
    assert_close(model.weight.data, floats(8) - expected)
