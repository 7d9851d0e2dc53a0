"""With the same weights: outputs, gradients and ten steps of each optimizer. `make test-torch` runs these."""

import numpy as np
import pytest

import exprc
from exprc import nn
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.torch

SEQUENCES, IMAGES, IDS = floats(3, 5, 8), floats(3, 2, 9, 8), np.arange(15).reshape(3, 5) % 7
PADDING = np.arange(5) >= np.array([[5], [3], [4]])
ALIKE = [
    ("Linear", (8, 3), SEQUENCES),
    ("Embedding", (9, 4), IDS),
    ("ReLU", (), np.round(SEQUENCES)),
    ("GELU", (), SEQUENCES),
    ("GELU", ("tanh",), SEQUENCES),
    ("SiLU", (), SEQUENCES),
    ("Softmax", (1,), SEQUENCES),
    ("Flatten", (), SEQUENCES),
    ("LayerNorm", ((5, 8),), SEQUENCES),
    ("RMSNorm", (8,), SEQUENCES),
    ("BatchNorm1d", (5,), SEQUENCES),
    ("BatchNorm2d", (2, 1e-3, 0.3), IMAGES),
    ("Conv2d", (2, 4, 3, 1, 1), IMAGES),
    ("Conv2d", (2, 4, (3, 2), (2, 3), (2, 1), (1, 2)), IMAGES),
    ("Conv2d", (2, 36, (2, 3), 1, "same", (2, 1), 2, True, "reflect"), IMAGES),
    ("Conv2d", (4, 32, 3, 2, 1, 1, 2, False), floats(2, 4, 9, 8)),
    ("Conv1d", (5, 6, 4, 1, "same"), SEQUENCES),
    ("Conv1d", (5, 5, 3, 2, 2, 2, 5, True, "circular"), SEQUENCES),
    ("ConvTranspose2d", (2, 3, 3, 2, 1, 1), IMAGES),
    ("ConvTranspose2d", (2, 16, (2, 4), 2, (0, 1)), IMAGES),
    ("ConvTranspose2d", (4, 6, (3, 1), (2, 3), (2, 0), (1, 2), 2, False, (2, 1)), floats(2, 4, 5, 4)),
    ("MaxPool2d", (2,), np.round(IMAGES)),
    ("MaxPool2d", (3, 2, 1), IMAGES),
]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def share_weights(ours, theirs):
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    ours.load_state_dict({name: tensor.numpy() for name, tensor in theirs.state_dict().items()})


def assert_same_state(ours, theirs, tolerance=1e-4):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], tensor.numpy(), tolerance)


def compare(torch, engine, ours, theirs, inputs, call=None):
    def loss(ours, floating):
        output = ours(*floating, *inputs[len(floating) :])
        return (output * floats(*output.shape)).sum(), output

    share_weights(ours, theirs)
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    expected = (call or theirs)(*tensors)
    (expected * torch.tensor(floats(*expected.shape))).sum().backward()
    function = exprc.jit(exprc.grad(loss, (0, 1), has_aux=True), engine=engine)
    (by_name, by_input), output = function(ours, [x for x in inputs if x.dtype.kind == "f"])
    assert_close(output, expected.detach().numpy())
    for actual, tensor in zip((*by_name.values(), *by_input), (*theirs.parameters(), *tensors), strict=False):
        assert_close(actual, tensor.grad.numpy(), 1e-4)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(("name", "arguments", "x"), ALIKE, ids=[case[0] for case in ALIKE])
def test_layers(torch, engine, name, arguments, x):
    theirs = getattr(torch.nn, name)(*arguments)
    place = {"engine": engine} if theirs.state_dict() else {}
    ours = getattr(nn, name[:-2] if "BatchNorm" in name else name)(*arguments, **place)
    compare(torch, engine, ours, theirs, [x])
    theirs.zero_grad()
    compare(torch, engine, ours.eval(), theirs.eval(), [x])


@pytest.mark.parametrize("name", ["SelfAttention", "CausalAttention", "CrossAttention"])
def test_attention(torch, engine, name):
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    mask = torch.ones(5, 5, dtype=bool).triu(1) if name == "CausalAttention" else None
    inputs = [*[floats(3, 2, 8)] * (name == "CrossAttention"), SEQUENCES, PADDING]
    ours = getattr(nn, name)(8, 2, engine=engine)
    compare(torch, engine, ours, theirs, inputs, lambda *x: theirs(x[0], x[-2], x[-2], x[-1], attn_mask=mask)[0])


@pytest.mark.parametrize("name", ["SelfAttention", "CausalAttention", "CrossAttention"])
def test_attention_of_queries_that_see_no_key(torch, name):
    engine = exprc.CpuEngine()
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    options = {"attn_mask": torch.ones(5, 5, dtype=bool).triu(1)} if name == "CausalAttention" else {}
    inputs = [*[floats(3, 2, 8)] * (name == "CrossAttention"), SEQUENCES, np.arange(5) < np.array([[0], [2], [5]])]
    ours = getattr(nn, name)(8, 2, engine=engine)

    def call(*x):  # with the weights, PyTorch gives NaN
        return theirs(x[0], x[-2], x[-2], x[-1], need_weights=False, **options)[0]

    compare(torch, engine, ours, theirs, inputs, call)


@pytest.mark.parametrize(
    "formula",
    [
        lambda lib, x: lib.linalg.norm(x, axis=1).sum() + lib.linalg.norm(x[0]),
        lambda lib, x: lib.linalg.norm(x, 3, 1).sum() + lib.linalg.norm(x, 0.5, 1).sum(),
        lambda lib, x: lib.std(x, axis=1, correction=1).sum(),
        lambda lib, x: lib.arctan2(x[0], x[2]).sum(),
        lambda lib, x: lib.where(x > 0, lib.sqrt(x), 0).sum(),
        lambda lib, x: lib.where(x > 0, lib.log(x) * 2, 0)[1:].sum(),
        lambda lib, x: lib.nanmean((x[3] - lib.log(x[2] - 0.5)) ** 2),
        lambda lib, x: lib.nansum(lib.sqrt(x[2:] + 0.5) @ x.T),
    ],
)
def test_gradients_at_corners_and_of_dropped_elements(torch, engine, formula):
    x = np.float32([[0, 0, 0], [2, 2, 2], [-1, 0, 4], [1, 2, 3]])
    formula(torch, tensor := torch.tensor(x, requires_grad=True)).backward()
    found, is_finite = exprc.jit(exprc.grad(lambda x: formula(np, x)), engine=engine)(x), tensor.grad.isfinite().numpy()
    assert is_finite.sum() >= 6
    assert_close(found[is_finite], tensor.grad.numpy()[is_finite])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("mse_loss", floats(5, 8, seed=1), {}),
        ("cross_entropy", np.array([0, 7, -100, 3, 3]), {"label_smoothing": 0.1}),
        ("cross_entropy", abs(floats(5, 8, seed=1)), {}),
    ],
)
def test_losses(torch, engine, name, target, options, reduction):
    x, options = torch.tensor(SEQUENCES[0], requires_grad=True), options | {"reduction": reduction}
    (expected := getattr(torch.nn.functional, name)(x, torch.tensor(target), **options)).backward()
    value, gradient = exprc.jit(exprc.value_and_grad(getattr(nn, name)), engine=engine)(SEQUENCES[0], target, **options)
    assert_close(value, expected.item())
    assert_close(gradient, x.grad.numpy())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.99)}),
        ("AdamW", {}),
    ],
)
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_ten_steps_of_a_cnn(torch, engine, name, options, clip_norm):
    layers, labels = torch.nn, np.arange(3)
    body = layers.Conv2d(2, 4, 3, padding=1, bias=False), layers.BatchNorm2d(4), layers.ReLU(), layers.MaxPool2d(2)
    ours, theirs = (
        nn.CNN((9, 8), 2, 3, (4,), engine=engine),
        layers.Sequential(*body, layers.Flatten(), layers.Linear(64, 3)),
    )
    share_weights(ours, theirs)
    step = nn.train_step(
        ours, nn.cross_entropy, getattr(nn, name)(ours.parameters(), 0.003, **options), clip_norm=clip_norm
    )
    optimizer = getattr(torch.optim, name)(theirs.parameters(), 0.003, **options)
    for _ in range(10):
        optimizer.zero_grad()
        (loss := layers.functional.cross_entropy(theirs(torch.tensor(IMAGES)), torch.tensor(labels))).backward()
        layers.utils.clip_grad_norm_(theirs.parameters(), clip_norm or np.inf)
        optimizer.step()
        assert_close(step(IMAGES, labels), loss.item(), 1e-4)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("shape", [(8, 16), (16, 8)])
def test_ten_steps_of_muon(torch, engine, shape):
    """PyTorch orthogonalises in bfloat16, so the steps agree to that precision."""
    ours, theirs = nn.Linear(*shape, bias=False, engine=engine), torch.nn.Linear(*shape, bias=False)
    share_weights(ours, theirs)
    start, x, y = theirs.weight.detach().numpy().copy(), floats(32, shape[0]), floats(32, shape[1])
    step, optimizer = (
        nn.train_step(ours, nn.mse_loss, nn.Muon(ours.parameters(), 0.02)),
        torch.optim.Muon(theirs.parameters(), 0.02),
    )
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(theirs(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
        step(x, y)
    expected = theirs.weight.detach().numpy()
    assert np.linalg.norm(np.asarray(ours.weight.data) - expected) < 0.02 * np.linalg.norm(expected - start)
