"""LSTM and GRU, against their formulas in NumPy."""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, dsl, nn
from tests.helpers import assert_close, floats, refused
from tests.stacks import sweep, sweep_on_gpus

X = floats(5, 3, 4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_step(weights, from_x, from_h, h, c):
    i, f, g, o = np.split(from_x + from_h, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return h @ weights["weight_hr"].T if "weight_hr" in weights else h, c


def gru_step(weights, from_x, from_h, h):
    (xr, xz, xn), (hr, hz, hn) = np.split(from_x, 3, -1), np.split(from_h, 3, -1)
    z = sigmoid(xz + hz)
    return ((1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h,)


def by_formula(layer, x, *starts):
    """Return the output and the parts of the last state, for an `x` of shape (time, batch, width)."""
    step, last = lstm_step if isinstance(layer, nn.LSTM) else gru_step, []
    tensors = {name: np.asarray(tensor).astype(np.float64) for name, tensor in layer.state_dict().items()}
    for number in range(layer.num_layers):
        outputs = []
        for end in (f"_l{number}", f"_l{number}_reverse")[: 1 + layer.bidirectional]:
            weights = {name.removesuffix(end): array for name, array in tensors.items() if name.endswith(end)}
            state, rows = [start[len(last)] for start in starts], {}
            for t in sorted(range(len(x)), reverse=end.endswith("reverse")):
                from_x = x[t] @ weights["weight_ih"].T + weights.get("bias_ih", 0)
                state = step(weights, from_x, state[0] @ weights["weight_hh"].T + weights.get("bias_hh", 0), *state)
                rows[t] = state[0]
            last.append(state)
            outputs.append(np.stack([rows[t] for t in range(len(x))]))
        x = np.concatenate(outputs, -1)
    return x, *map(np.stack, zip(*last, strict=True))


def flat(result):
    output, state = result
    return [output, *(state if isinstance(state, tuple) else [state])]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        pytest.param(nn.GRU, {"bidirectional": True}, marks=sweep_on_gpus),
        pytest.param(nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2}, marks=sweep_on_gpus),
        pytest.param(nn.GRU, {"num_layers": 3, "bias": False}, marks=sweep),
    ],
)
def test_outputs_and_last_states(engine, kind, options):
    layer = kind(4, 6, **options, engine=engine)
    cells = layer.num_layers * (1 + layer.bidirectional)
    starts = (floats(cells, 3, layer.proj_size or 6), floats(cells, 3, 6, seed=1))[: 2 if kind is nn.LSTM else 1]
    found = exprc.jit(layer, engine=engine, fullgraph=True)(X, starts if kind is nn.LSTM else starts[0])
    for actual, expected in zip(flat(found), by_formula(layer, X, *starts), strict=True):
        assert_close(actual, expected)


def test_the_batch_may_come_first_or_be_left_out():
    layer, zeros = nn.LSTM(4, 6, batch_first=True), np.zeros((1, 3, 6))
    output, h, c = by_formula(layer, X, zeros, zeros)
    for actual, expected in zip(flat(exprc.jit(layer)(X.swapaxes(0, 1))), (output.swapaxes(0, 1), h, c), strict=True):
        assert_close(actual, expected)
    _, state = exprc.jit(layer)(X[:2, 1])
    for actual, expected in zip(flat(exprc.jit(layer)(X[2:, 1], state)), (output[2:], h, c), strict=True):
        assert_close(actual, expected[:, 1])


def test_an_empty_sequence_leaves_the_state():
    output, h = exprc.jit(nn.GRU(4, 6))(X[:0], floats(1, 3, 6))
    assert output.shape == (0, 3, 6)
    assert_close(h, floats(1, 3, 6))


def test_the_keys_are_those_of_pytorch():
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"]
    tensors = nn.LSTM(4, 6, 2, dropout=0.5, bidirectional=True, proj_size=5).state_dict()
    assert list(tensors) == [name + end for end in ("_l0", "_l0_reverse", "_l1", "_l1_reverse") for name in names]
    assert [tensors[name + "_l1"].shape for name in names] == [(24, 10), (24, 5), (24,), (24,), (5, 6)]


def test_dropout_acts_between_layers_and_only_in_training():
    layer, zeros = nn.GRU(4, 6, 2, dropout=1.0), np.zeros((2, 3, 6))
    output, h = by_formula(layer, X, zeros)
    dropped, last = exprc.jit(layer)(X)
    assert_close(last[0], h[0])
    assert_close(dropped, exprc.jit(layer)(X * 2)[0])  # The second layer sees only zeros.
    assert abs(dropped).min() > 0
    assert_close(exprc.jit(layer.eval())(X)[0], output)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float64", marks=sweep)])
def test_results_have_the_layers_dtype(dtype):
    layer, x = nn.GRU(4, 6, dtype=dtype), X.astype(dtype)
    for actual, expected in zip(exprc.jit(layer)(x), by_formula(layer, x, np.zeros((1, 3, 6))), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, 4 * np.finfo(dtype).eps)


@sweep
@pytest.mark.parametrize("profile", ["float32", "master_weights", "bfloat16"])
def test_training_lowers_the_loss(profile):
    model = nn.Sequential(nn.LSTM(4, 8, 2), lambda pair: pair[0], nn.Linear(8, 4))
    model.set_precision(getattr(nn.PrecisionProfile, profile)())
    step = nn.train_step(model, nn.mse_loss, nn.Adam(model.parameters(), 0.03))
    losses = [float(step(X, np.roll(X, 1, 0))) for _ in range(100)]
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda: nn.LSTM(4, 0), "bad-size", "hidden_size"),
        (lambda: nn.GRU(4, 6, 0), "bad-size", "num_layers"),
        (lambda: nn.LSTM(4, 6, proj_size=6), "bad-size", "proj_size must be less"),
        (lambda: nn.GRU(4, 6, dropout=2), "bad-probability", "dropout must be"),
        (lambda: nn.GRU(5, 6)(X), "shape-conflict", r"\(time, batch, 5\)"),
        (lambda: nn.GRU(4, 6)(X[None]), "shape-conflict", r"\(time, batch, 4\)"),
        (lambda: nn.GRU(4, 6)(X, floats(3, 6)), "shape-conflict", r"h_0 .* \(1, 3, 6\)"),
        (lambda: nn.GRU(4, 6)(X, (floats(1, 3, 6),) * 2), "not-an-array", "one array"),
        (lambda: nn.LSTM(4, 6)(X, floats(2, 3, 6)), "not-a-pair", "c_0"),
        (lambda: nn.LSTM(4, 6)(X[:, 0], (floats(1, 6), floats(1, 1, 6))), "shape-conflict", r"c_0 .* \(1, 6\)"),
    ],
)
def test_bad_arguments(call, code, words):
    with refused(ExprcError, code, words):
        call()


def test_a_layer_is_an_expression_outside_jit():
    layer = nn.GRU(4, 6, engine=(engine := CpuEngine()))
    assert_close(dsl.compute(engine, layer(X)[1]), by_formula(layer, X, np.zeros((1, 3, 6)))[1])


@sweep
def test_a_frozen_layer_gives_the_same():
    layer, x, zeros = nn.LSTM(64, 64), floats(20, 3, 64), np.zeros((1, 3, 64))
    expected = by_formula(layer, x, zeros, zeros)
    for actual, wanted in zip(flat(exprc.jit(nn.freeze(layer))(x)), expected, strict=True):
        assert_close(actual, wanted)
